// Small helpers for building and updating elements.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", textContent: text, onclick, ...properties });
}

export function banner(text, ...controls) {
  return element("div", { className: "banner" }, element("span", { textContent: text }), ...controls);
}

export function fromTemplate(id) {
  return $(id).content.firstElementChild.cloneNode(true);
}

// Setting a text again would clear the user's selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const shown = new WeakMap();

// Rebuilds a node's children only if `data` has changed. A control with the same `name` keeps the focus.
export function rebuild(node, data, build) {
  const signature = JSON.stringify(data);
  if (shown.get(node) === signature) return;
  shown.set(node, signature);
  const focused = node.contains(document.activeElement) ? document.activeElement.name : "";
  node.replaceChildren(...build().filter(Boolean));
  if (focused) [...node.querySelectorAll("[name]")].find(({ name }) => name === focused)?.focus();
}

// Makes `nodes` the children of `parent`, and moves none that is already in its place.
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

export function copyButton(getText) {
  const control = button("Copy", async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(getText());
    } else { // Browsers offer the clipboard API only on HTTPS and localhost.
      const field = document.body.appendChild(element("textarea", { value: getText() }));
      field.select();
      document.execCommand("copy");
      field.remove();
      control.focus();
    }
    control.textContent = "Copied";
    setTimeout(() => { control.textContent = "Copy"; }, 1500);
  });
  return control;
}

// Enter sends, unless Shift is held or it confirms a word in an input method (IME). A touch
// screen's keyboard has no Shift+Enter, so there Enter makes a new line, and Ctrl+Enter sends.
export function isSend(event) {
  const isNewLine = event.shiftKey || (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey);
  const sends = event.key === "Enter" && !isNewLine && !event.isComposing;
  if (sends) event.preventDefault();
  return sends;
}

export function formatSize(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.round(bytes / 1e3)} kB`;
}

const NOTICE_MS = 20_000;
let noticeTimer = 0;
let noticeAction;

// A short notice above the message box. `action` is a button's `label`, what it does (`run`), and
// perhaps whether it still can (`isPossible`). The notice clears itself, unless it is being read.
export function notify(text, action) {
  const dismiss = () => {
    clearNotice();
    $("input").focus();
  };
  clearNotice();
  noticeAction = action;
  const control = action && button(action.label, () => { dismiss(); action.run(); });
  $("notice").append(banner(text, control, button("Dismiss", dismiss)));
  noticeTimer = setInterval(() => {
    if (!document.hidden && !$("notice").matches(":hover, :focus-within")) clearNotice();
  }, NOTICE_MS);
}

export function clearNotice() {
  clearInterval(noticeTimer);
  noticeAction = undefined;
  $("notice").replaceChildren();
}

export function clearOutdatedNotice() {
  if (noticeAction?.isPossible?.() === false) clearNotice();
}
