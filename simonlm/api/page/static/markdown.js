// A reply's text on the screen. Only the server's sanitised Markdown is ever set as HTML.

import { copyButton, element } from "./dom.js";
import { access, authorization } from "./server.js";

const KEY_POLL_MS = 300;
const RETRY_MS = 2000;
// The server gives these for a text that is past its limits, so asking again would not help.
const TOO_LARGE = [400, 413];

export class MarkdownView {
  #node;
  #wanted = "";
  #rendered = "";
  #rendering = false;

  constructor(node) {
    this.#node = node;
  }

  // One request is sent at a time, however fast tokens arrive.
  async show(text) {
    this.#wanted = text;
    if (this.#rendering) return;
    this.#rendering = true;
    if (!this.#node.hasChildNodes()) this.#showPlain(text);
    while (this.#rendered !== this.#wanted) {
      const source = this.#wanted;
      try {
        const html = await render(source);
        if (html === null) this.#showPlain(source);
        else this.#showHtml(html);
      } catch { // The text is rendered once the server is back, or the user has entered the key.
        this.#showPlain(this.#wanted);
        this.#rendered = null;
        await pause(access.refused ? KEY_POLL_MS : RETRY_MS);
        while (access.refused && this.#node.isConnected) await pause(KEY_POLL_MS);
        if (this.#node.isConnected) continue;
        break;
      }
      this.#rendered = source;
      await pause(60 + source.length / 100);
    }
    this.#rendering = false;
  }

  #showPlain(text) {
    this.#node.classList.add("plain");
    if (this.#node.childElementCount || this.#node.textContent !== text) this.#node.textContent = text;
  }

  #showHtml(html) {
    patch(this.#node, prepared(html));
    this.#node.classList.remove("plain");
  }
}

// Resolves to the text's HTML, or to null if it has to stay plain.
async function render(text) {
  const response = await fetch("page/markdown", { method: "POST", headers: authorization(), body: JSON.stringify({ text }) });
  if (TOO_LARGE.includes(response.status)) return null;
  if (!response.ok) throw new Error(`The server answered ${response.status}.`);
  return (await response.json()).html;
}

function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

function prepared(html) {
  const { content } = element("template", { innerHTML: html });
  for (const pre of content.querySelectorAll("pre")) {
    const block = element("div", { className: "code" });
    const copy = copyButton(() => copy.closest(".code").querySelector("pre").textContent);
    pre.replaceWith(block);
    block.append(element("div", { className: "code-bar" }, element("span", { textContent: pre.dataset.label ?? "" }), copy), pre);
  }
  // The security policy ignores a `style` in HTML, but a script may set one.
  for (const part of content.querySelectorAll("[data-style]")) part.style.cssText = part.dataset.style;
  // What scrolls sideways must be reachable by keyboard.
  for (const wide of content.querySelectorAll("pre, table, math[display=block]")) wide.setAttribute("tabindex", "0");
  return content;
}

// Changes only what differs, so that a selection or a click on Copy outlasts the next token.
function patch(node, model) {
  const wanted = [...model.childNodes];
  wanted.forEach((next, index) => {
    const old = node.childNodes[index];
    if (!old) node.append(next);
    else if (old.nodeName === "BUTTON" && next.nodeName === "BUTTON") return;
    else if (old.nodeType === Node.TEXT_NODE && next.nodeType === Node.TEXT_NODE) setData(old, next.data);
    else if (old.cloneNode().isEqualNode(next.cloneNode())) patch(old, next);
    else old.replaceWith(next);
  });
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
}

function setData(text, data) {
  if (data.startsWith(text.data)) text.appendData(data.slice(text.length));
  else text.data = data;
}
