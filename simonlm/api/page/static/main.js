// The current conversation: sending, stopping, editing, regenerating and saving.

import * as history from "./history.js";
import { MessageView, isSend } from "./message.js";
import * as picker from "./picker.js";
import { chunks } from "./server.js";

const $ = (id) => document.getElementById(id);
const scroller = document.querySelector("main");
let chat = history.all()[0] ?? history.newChat();
let running = null;
let autoScroll = true;

function save(conversation = chat) {
  if (conversation.messages.length && !history.save(conversation)) {
    $("status").textContent = "This browser has no room for the conversation; delete an older one.";
  }
}

function listChats() {
  const others = history.all().filter(({ id }) => id !== chat.id);
  const title = ({ messages }) => messages[0]?.content.slice(0, 60) ?? "New conversation";
  $("chats").replaceChildren(...[chat, ...others].map((each) => new Option(title(each), each.id)));
}

function add(message) {
  const before = () => chat.messages.slice(0, chat.messages.indexOf(message));
  const edited = (text) => (text?.trim() ? generate([...before(), { role: "user", content: text }]) : open(() => chat));
  const view = new MessageView(message, message.role === "user"
    ? { Edit: async () => { await stop(); view.edit(edited); } }
    : { Regenerate: () => generate(before()) });
  $("messages").append(view.node);
  return view;
}

function show() {
  $("messages").replaceChildren();
  chat.messages.forEach(add);
  $("system").value = chat.system;
  autoScroll = true;
  listChats();
  $("input").focus();
}

async function stop() {
  running?.controller.abort();
  await running?.finished;
}

async function open(getChat) {
  await stop();
  chat = getChat();
  show();
  refreshModels(true);
}

async function generate(messages) {
  await stop();
  const firstChanged = chat.messages.findIndex((message, index) => message !== messages[index]);
  const unchanged = firstChanged < 0 ? chat.messages.length : firstChanged;
  [...$("messages").children].slice(unchanged).forEach((node) => node.remove());
  const turns = messages.filter(({ content }) => content).map(({ role, content }) => ({ role, content }));
  const request = {
    model: $("model").value || chat.model,
    messages: chat.system.trim() ? [{ role: "system", content: chat.system }, ...turns] : turns,
    think: $("think").indeterminate ? null : $("think").checked,
    web_search: $("search").checked,
    truncation: "auto",
  };
  const reply = { role: "assistant", content: "", reasoning: "", problems: [] };
  const dropped = chat.messages.slice(unchanged);
  // An edit that drops more than one exchange starts a new chat, so that the old one stays saved.
  if (dropped.length > 2) chat.id = history.newChat().id;
  chat.messages = [...messages, reply];
  const view = chat.messages.slice(unchanged).map(add).at(-1);
  autoScroll = true;
  if (dropped.length !== 1) save();
  listChats();
  const controller = new AbortController();
  running = { controller, finished: receive(request, view, reply, controller.signal) };
  await running.finished;
  if (dropped.length === 1 && dropped[0].content && !reply.content) { // Regenerating failed, so restore the old reply.
    Object.assign(reply, dropped[0], { problems: reply.problems });
    view.update();
    save();
  }
}

async function receive(request, view, reply, signal) {
  setBusy(view, true);
  try {
    for await (const chunk of chunks(request, signal)) {
      const { delta = {}, finish_reason: reason } = chunk.choices[0] ?? {};
      reply.model = chunk.model;
      reply.content += delta.content ?? "";
      reply.reasoning += delta.reasoning_content ?? "";
      reply.problems.push(...chunk.warnings ?? []);
      if (reason === "length") reply.problems.push("The reply reached its token limit.");
      if (delta.annotations) reply.sources = delta.annotations.map((note) => note.url_citation);
      if (chunk.usage) Object.assign(reply, { timings: chunk.timings, written: chunk.usage.completion_tokens });
      if (reply.content || reply.reasoning) $("status").textContent = reply.content ? "Writing…" : "Thinking…";
      view.update();
    }
  } catch (error) {
    reply.problems.push(signal.aborted ? "Stopped." : error.message);
  }
  running = null;
  view.update();
  setBusy(view, false);
  save();
}

function setBusy(view, busy) {
  view.node.ariaBusy = busy;
  $("send").hidden = busy;
  $("stop").hidden = !busy;
  $("status").textContent = busy ? "Waiting for the model…" : "";
  $("input").focus();
}

async function refreshModels(skipKeyPrompt) {
  const problem = await picker.refresh(() => chat.model, skipKeyPrompt).then((model) => model?.problem, (error) => error.message);
  if (problem !== refreshModels.lastProblem && !running) $("status").textContent = refreshModels.lastProblem = problem ?? null;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !$("input").value.trim()) return;
  generate([...chat.messages, { role: "user", content: $("input").value }]);
  $("input").value = "";
};
$("input").onkeydown = (event) => { if (isSend(event)) $("composer").requestSubmit(); };
$("stop").onclick = stop;
$("new").onclick = () => open(() => ({ ...history.newChat(), model: chat.model, system: chat.system }));
$("chats").onchange = ({ target: { value } }) => open(() => history.all().find(({ id }) => id === value) ?? chat);
$("delete").onclick = () => confirm("Delete this conversation?") && open(() => {
  history.remove(chat);
  return history.all()[0] ?? history.newChat();
});
$("model").onchange = () => { chat.model = $("model").value; save(); refreshModels(true); };
$("system").oninput = () => { chat.system = $("system").value; save(); };
addEventListener("keydown", (event) => { if (event.key === "Escape") stop(); });
addEventListener("pagehide", () => { if (running) save(); });

// Scroll with a growing reply, unless the user has scrolled up.
let lastTop = 0;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  autoScroll = atEnd || (autoScroll && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
new ResizeObserver(() => { if (autoScroll) scroller.scrollTop = scroller.scrollHeight; }).observe($("messages"));

$("think").indeterminate = true;
show();
await refreshModels(false);
setInterval(() => { if (!document.hidden) refreshModels(true); }, 2000);
