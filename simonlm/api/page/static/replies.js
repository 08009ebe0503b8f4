// Asking for replies. Each conversation has at most one in progress, which goes on while another is open.

import * as conversation from "./conversation.js";
import { refusedFile, send } from "./requests.js";
import { chunks } from "./server.js";
import * as store from "./store.js";

// The server sends something at least every 30 s, so a reply that is silent longer has lost its tab.
const ABANDONED_MS = 45_000;

const running = new Map();
const stops = new BroadcastChannel("simonlm.stop");
let leaving = false;

// One of "streaming", "done", "stopped", "failed" and "interrupted".
export function stateOf(message) {
  if (message.state !== "streaming") return message.state ?? "done";
  const isOurs = running.get(message.chat)?.id === message.id;
  return isOurs || Date.now() - message.heard < ABANDONED_MS ? "streaming" : "interrupted";
}

export function inProgress(chatId) {
  return store.messagesOf(chatId).find((message) => stateOf(message) === "streaming");
}

// The tab that receives the reply is told too, since its next token could overwrite this change.
export function stop(chatId) {
  const message = inProgress(chatId);
  if (!message) return;
  stops.postMessage(message.id);
  change(message.id, { state: "stopped" });
}

// A reply that has ended no longer changes.
function change(id, fields) {
  if (store.messages.get(id)?.state === "streaming") store.update("messages", id, { ...fields, heard: Date.now() });
}

// Adds a new version of the reply to the user's message `question`.
export async function answer(question) {
  stop(question.chat);
  const chat = store.chats.get(question.chat);
  const { id } = conversation.add(chat.id, question.id, { role: "assistant", state: "streaming", heard: Date.now(), asked: chat.model });
  const controller = new AbortController();
  running.set(chat.id, { id, controller });
  try {
    const { response, warnings } = await send(chat, question, controller.signal);
    change(id, { problems: warnings, branch: decodeURIComponent(response.headers.get("X-SimonLM-Branch") ?? "") });
    for await (const chunk of chunks(response)) change(id, fieldsOf(chunk, store.messages.get(id)));
    change(id, { state: "done" });
  } catch (error) {
    const { problems = [] } = store.messages.get(id) ?? {};
    change(id, leaving ? { state: "interrupted" } : { state: "failed", problems: [...problems, error.message], refused: refusedFile(question, error) });
  }
  if (running.get(chat.id)?.id === id) running.delete(chat.id);
}

function fieldsOf(chunk, reply) {
  const { delta = {}, finish_reason: reason } = chunk.choices[0] ?? {};
  const problems = [...chunk.warnings ?? [], ...reason === "length" ? ["The reply reached its token limit."] : []];
  return {
    model: chunk.model,
    content: reply.content + (delta.content ?? ""),
    reasoning: reply.reasoning + (delta.reasoning_content ?? ""),
    problems: [...reply.problems, ...problems],
    sources: chunk.sources ?? reply.sources,
    progress: chunk.prompt_progress ?? reply.progress,
    ...chunk.usage && { timings: chunk.timings, written: chunk.usage.completion_tokens },
  };
}

stops.onmessage = ({ data: id }) => change(id, { state: "stopped" });

store.changes.addEventListener("change", () => {
  for (const { id, controller } of running.values()) {
    if (store.messages.get(id)?.state !== "streaming") controller.abort();
  }
});

// Some browsers cancel a page's requests as soon as it begins to leave, which is no server's fault.
addEventListener("beforeunload", (event) => {
  leaving = true;
  setTimeout(() => { leaving = false; }, 2000);
  if (store.wouldLoseData()) event.preventDefault();
});

addEventListener("pagehide", () => {
  for (const { id } of running.values()) change(id, { state: "interrupted" });
  store.journal();
});
