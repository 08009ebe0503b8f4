// One message on the screen. Only the server's sanitised Markdown is ever set as HTML.

import { toHtml } from "./server.js";

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function copyButton(text, className = "") {
  const button = element("button", { textContent: "Copy", className });
  button.onclick = async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text());
    } else { // Browsers offer the clipboard API only on HTTPS and localhost.
      const field = document.body.appendChild(element("textarea", { value: text() }));
      field.select();
      document.execCommand("copy");
      field.remove();
      button.focus();
    }
    button.textContent = "Copied";
    setTimeout(() => { button.textContent = "Copy"; }, 1500);
  };
  return button;
}

export class MessageView {
  #message;
  #rendered = "";
  #rendering = false;

  // `actions` maps a button's label to what it does.
  constructor(message, actions) {
    this.#message = message;
    this.node = document.getElementById("message").content.firstElementChild.cloneNode(true);
    this.node.className = message.role;
    this.node.ariaLabel = message.role === "user" ? "You" : "Reply";
    const buttons = Object.entries(actions).map(([textContent, onclick]) => element("button", { textContent, onclick }));
    this.#part(".actions").append(copyButton(() => message.content), ...buttons);
    this.#part(".text").classList.add("plain");
    this.#part(".text").textContent = message.content;
    this.update();
  }

  update() {
    const { role, reasoning = "", sources = [], problems = [], timings } = this.#message;
    this.#part(".reasoning").hidden = !reasoning;
    this.#part(".reasoning p").textContent = reasoning;
    this.#part(".problem").textContent = problems.join("\n");
    this.#part(".sources").replaceChildren(...sources.filter(({ url }) => /^https?:/.test(url)).map(({ url, title }) => {
      const item = element("li");
      item.append(element("a", { href: url, textContent: title || url, target: "_blank", rel: "noreferrer" }));
      return item;
    }));
    if (timings) this.#showStats();
    if (role === "assistant") this.#render();
  }

  edit(onDone) {
    const field = element("textarea", { value: this.#message.content, ariaLabel: "Edit the message" });
    const send = () => onDone(field.value);
    field.onkeydown = (event) => {
      if (isSend(event)) send();
      if (event.key === "Escape") onDone(null);
    };
    this.#part(".text").replaceWith(field);
    this.#part(".actions").replaceChildren(
      element("button", { textContent: "Cancel", onclick: () => onDone(null) }),
      element("button", { textContent: "Send again", onclick: send }),
    );
    field.focus();
  }

  // The server renders the Markdown. Send one request at a time, however fast tokens arrive.
  async #render() {
    if (this.#rendering) return;
    this.#rendering = true;
    const box = this.#part(".text");
    while (this.#rendered !== this.#message.content) {
      const text = this.#rendered = this.#message.content;
      const html = await toHtml(text).catch(() => null);
      box.classList.toggle("plain", html === null);
      if (html === null) box.textContent = text;
      else box.innerHTML = html;
      for (const code of box.querySelectorAll("pre code")) code.after(copyButton(() => code.textContent, "copy"));
      await new Promise((resolve) => setTimeout(resolve, 80 + text.length / 100));
    }
    this.#rendering = false;
  }

  #showStats() {
    const { timings: t, written, model } = this.#message;
    const counts = {
      cached: t.cached_tokens,
      drafted: t.accepted_tokens,
      forced: t.forced_tokens,
      computed: t.evaluated_tokens + Math.max(0, written - t.accepted_tokens - t.forced_tokens),
    };
    const labels = [model, `${(t.first_token_ms / 1000).toFixed(2)} s to first token`];
    if (written > 1 && t.total_ms > t.first_token_ms) {
      labels.push(`${(1000 * (written - 1) / (t.total_ms - t.first_token_ms)).toFixed(1)} tok/s`);
    }
    this.#part(".stats").hidden = false;
    this.#part(".stats p").replaceChildren(
      ...labels.map((textContent) => element("span", { textContent })),
      ...Object.entries(counts).map(([className, n]) => element("span", { className, textContent: `${n} ${className}` })),
    );
    this.#part(".bar").replaceChildren(...Object.entries(counts).filter(([, n]) => n).map(([className, n]) => {
      const segment = element("span", { className });
      segment.style.flex = n;
      return segment;
    }));
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

// Enter sends, unless Shift is held or it confirms a word in an input method (IME).
export function isSend(event) {
  const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (sends) event.preventDefault();
  return sends;
}
