// Exporting conversations to a file, and importing them.

import * as conversation from "./conversation.js";
import { element, notify } from "./dom.js";
import { VERSION, parseExport } from "./formats.js";
import * as store from "./store.js";

const MAX_IMPORT_BYTES = 500e6;
const MAX_EXPORT_BYTES = 400e6;

// A history that one import couldn't take is saved as several files.
async function exportChats(chats, name) {
  let parts = [];
  let size = 0;
  for (const { id, draftFiles, edits } of chats) {
    // A reload orders messages by id, which can swap a question and the reply begun with it.
    const messages = store.messagesOf(id).sort((a, b) => a.created - b.created || b.role.localeCompare(a.role));
    const ids = new Set([...[...messages, ...Object.values(edits)].flatMap(({ files }) => files), ...draftFiles].map((file) => file.id));
    const files = (await Promise.all([...ids].map(store.getFile))).filter(Boolean);
    const part = new Blob([JSON.stringify({ chat: store.chats.get(id), messages, files })]);
    if (parts.length && size + part.size > MAX_EXPORT_BYTES) {
      saveExport(parts, name);
      [parts, size] = [[], 0];
    }
    parts.push(part);
    size += part.size;
  }
  saveExport(parts, name);
}

function saveExport(conversations, name) {
  const list = conversations.flatMap((part) => [",", part]).slice(1);
  const blob = new Blob([`{"version":${VERSION},"conversations":[`, ...list, "]}"], { type: "application/json" });
  const link = element("a", { href: URL.createObjectURL(blob), download: `${name}.json` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function reportExportError(error) {
  notify(`The export failed (${error.message}); export the conversations one by one.`);
}

export function exportAll() {
  return exportChats(conversation.listed().filter(({ deleted }) => !deleted), "simonlm-conversations").catch(reportExportError);
}

export function exportOne(chat) {
  return exportChats([chat], conversation.labelOf(chat).slice(0, 40)).catch(reportExportError);
}

// What the user has deleted or erased stays so, unless they ask for it.
export async function importFile(file) {
  try {
    if (file.size > MAX_IMPORT_BYTES) throw new Error("it is over 500 MB");
    const conversations = parseExport(await file.text());
    const isDeleted = ({ chat }) => store.isErased(chat.id) || store.chats.get(chat.id)?.deleted;
    const deleted = conversations.filter(isDeleted);
    const outcomes = [];
    for (const each of conversations.filter((other) => !isDeleted(other))) outcomes.push(await merge(each));
    const total = (outcome) => outcomes.filter((each) => each === outcome).length;
    notify([
      `Imported ${count(total("new"))}.`,
      total("extended") && `Added messages to ${count(total("extended"))}.`,
      total("known") && `Already here: ${count(total("known"))}.`,
      deleted.length && `Left out ${count(deleted.length)} that you had deleted.`,
    ].filter(Boolean).join(" "), deleted.length ? { label: "Restore the deleted", run: () => restore(deleted) } : undefined);
  } catch (error) {
    notify(`${file.name} can't be imported (${error.message}); choose a file that this page has exported.`);
  }
}

// An import only adds. Returns whether the conversation was "new", was "extended" or was all "known".
async function merge({ chat, messages, files }) {
  const isNew = !store.chats.has(chat.id);
  const missing = messages.filter(({ id }) => !store.messages.has(id));
  if (isNew) store.put("chats", { ...chat, deleted: 0 });
  missing.forEach((message) => store.put("messages", message));
  // A file that the user has since taken out of a draft is in no message.
  const inMessages = new Set(messages.flatMap((message) => message.files.map(({ id }) => id)));
  for (const file of files) {
    if ((isNew || inMessages.has(file.id)) && !await store.getFile(file.id)) store.put("files", file);
  }
  if (isNew) return "new";
  return missing.length ? "extended" : "known";
}

async function restore(conversations) {
  for (const each of conversations) {
    store.readmit(each.chat.id);
    conversation.change({ deleted: 0 }, each.chat.id);
    await merge(each);
  }
  notify(`Restored ${count(conversations.length)}.`);
}

function count(number) {
  return `${number} ${number === 1 ? "conversation" : "conversations"}`;
}
