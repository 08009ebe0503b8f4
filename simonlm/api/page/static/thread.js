// The open conversation's messages, and scrolling with a reply as it grows.

import * as conversation from "./conversation.js";
import { $ } from "./dom.js";
import { MessageView } from "./message.js";

const scroller = $("scroller");
let views = new Map();
let shownChat = "";
let following = true;
let lastTop = 0;

export function render(chat) {
  const steps = conversation.path(chat);
  const list = $("messages");
  const focused = document.activeElement;
  const focusedAt = [...list.children].findIndex((node) => node.contains(focused));
  const next = new Map(steps.map(({ message }) => [message.id, views.get(message.id) ?? new MessageView(message)]));
  for (const [id, view] of views) {
    if (!next.has(id)) view.node.remove();
  }
  steps.forEach(({ message, versions }, index) => {
    const view = next.get(message.id);
    view.update(message, versions, chat);
    if (list.children[index] !== view.node) list.insertBefore(view.node, list.children[index]);
  });
  const last = steps.at(-1)?.message;
  const hasNewReply = last?.state === "streaming" && !views.has(last.id);
  views = next;
  // Another version replaces the message, so its control of the same name takes the focus over.
  if (focusedAt >= 0 && !focused.isConnected && focused.name) {
    list.children[focusedAt]?.querySelector(`[name=${focused.name}]`)?.focus({ preventScroll: true });
  }
  $("welcome").hidden = steps.length > 0;
  if (chat.id !== shownChat || hasNewReply) scrollToEnd();
  shownChat = chat.id;
}

function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};

// A code block's Copy button holds still under the pointer, so that a click on it lands.
new ResizeObserver(() => {
  if (following && !scroller.querySelector(".code-bar button:is(:hover, :active)")) scroller.scrollTop = scroller.scrollHeight;
}).observe($("messages"));
