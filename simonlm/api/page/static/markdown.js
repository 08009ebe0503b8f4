// A reply's text on the screen. Only the server's sanitised Markdown is ever set as HTML.

import { copyButton, element } from "./dom.js";
import { access, json } from "./server.js";

const KEY_POLL_MS = 300;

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
        const { html } = await json("page/markdown", { body: { text: source }, quiet: true });
        patch(this.#node, withCodeBars(html));
        this.#node.classList.remove("plain");
      } catch {
        this.#showPlain(source);
        if (access.refused) { // The text is rendered once the user has entered the key.
          while (access.refused) await pause(KEY_POLL_MS);
          continue;
        }
      }
      this.#rendered = source;
      await pause(60 + source.length / 100);
    }
    this.#rendering = false;
  }

  #showPlain(text) {
    this.#node.classList.add("plain");
    this.#node.textContent = text;
  }
}

function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

function withCodeBars(html) {
  const { content } = element("template", { innerHTML: html });
  for (const pre of content.querySelectorAll("pre")) {
    const block = element("div", { className: "code" });
    const copy = copyButton(() => copy.closest(".code").querySelector("pre").textContent);
    pre.replaceWith(block);
    block.append(element("div", { className: "code-bar" }, element("span", { textContent: pre.dataset.language ?? "" }), copy), pre);
  }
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
