// The list of conversations: search, rename, delete and restore, export and import.

import * as conversation from "./conversation.js";
import { $, button, element, notify, rebuild } from "./dom.js";
import { VERSION, parseExport } from "./formats.js";
import * as replies from "./replies.js";
import * as store from "./store.js";

const DAY_MS = 24 * 3600 * 1000;
const MAX_IMPORT_BYTES = 500e6;
const MAX_EXPORT_BYTES = 400e6;
const months = new Intl.DateTimeFormat("en", { month: "long", year: "numeric" });
const narrow = matchMedia("(max-width: 50rem)");

export function render(open) {
  const words = fold($("filter").value).split(/\s+/).filter(Boolean);
  const all = conversation.listed();
  const found = all.filter((chat) => !chat.deleted && matches(chat, words));
  const rows = found.map(({ id, label, updated }) => ({ id, label, group: dateGroup(updated) }));
  rebuild($("chats"), [rows, open.id, words], () => {
    if (!rows.length) return [element("p", { textContent: words.length ? "Nothing matches." : "No conversations yet." })];
    return [...Map.groupBy(rows, ({ group }) => group)].flatMap(([group, chats]) => [
      element("h2", { textContent: group }),
      element("ul", {}, ...chats.map((chat) => chatRow(chat, open.id))),
    ]);
  });
  const deleted = all.filter((chat) => chat.deleted).map(({ id, label }) => ({ id, label }));
  $("bin").hidden = !deleted.length;
  rebuild($("deleted"), deleted, () => deleted.map(({ id, label }) => element(
    "li",
    {},
    element("span", { textContent: label }),
    button("Restore", () => restore(id), { ariaLabel: `Restore ${label}` }),
  )));
}

export function offerUndo(chat) {
  notify("The conversation was deleted.", { label: "Undo", run: () => restore(chat.id) });
}

// A history that one import couldn't take is saved as several files.
async function exportChats(chats, name) {
  let parts = [];
  let size = 0;
  for (const { id, draftFiles } of chats) {
    // A reload orders messages by id, which can swap a question and the reply begun with it.
    const messages = store.messagesOf(id).sort((a, b) => a.created - b.created || b.role.localeCompare(a.role));
    const ids = new Set([...messages.flatMap(({ files }) => files), ...draftFiles].map((file) => file.id));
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

function chatRow({ id, label }, openId) {
  const open = () => {
    conversation.open(id);
    $("drawer").close();
  };
  return element(
    "li",
    {},
    button(label, open, { name: `open ${id}`, className: "title", ariaCurrent: id === openId ? "page" : null }),
    button("⋯", () => showOptions(id), { name: `options ${id}`, ariaLabel: `Options for ${label}` }),
  );
}

function showOptions(id) {
  const find = () => conversation.listed().find((chat) => chat.id === id);
  const dialog = $("options");
  $("title").value = find().label;
  $("rename").onsubmit = () => conversation.change({ title: $("title").value.trim() }, id);
  $("export-one").onclick = () => exportChats([find()], find().label.slice(0, 40)).catch(reportExportError);
  $("delete").onclick = () => {
    dialog.close();
    $("drawer").close();
    replies.stop(id);
    offerUndo(conversation.change({ deleted: Date.now() }, id));
  };
  dialog.showModal();
  $("title").select();
}

function restore(id) {
  if (conversation.change({ deleted: 0 }, id)) conversation.open(id);
}

// An import only adds. A conversation that is here already gets the messages that it lacks.
async function importFile(file) {
  try {
    if (file.size > MAX_IMPORT_BYTES) throw new Error("it is over 500 MB");
    const conversations = parseExport(await file.text());
    for (const { chat, messages, files } of conversations) {
      store.put("chats", { ...store.chats.get(chat.id) ?? chat, deleted: 0 });
      for (const message of messages) {
        if (!store.messages.has(message.id)) store.put("messages", message);
      }
      for (const each of files) {
        if (!await store.getFile(each.id)) store.put("files", each);
      }
    }
    notify(`Imported ${conversations.length} ${conversations.length === 1 ? "conversation" : "conversations"}.`);
  } catch (error) {
    notify(`${file.name} can't be imported (${error.message}); choose a file that this page has exported.`);
  }
  $("drawer").close();
}

function fold(text) {
  return text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
}

const folded = new WeakMap();

function matches({ id, label }, words) {
  const textOf = (message) => folded.get(message) ?? folded.set(message, fold(message.content)).get(message);
  return words.every((word) => fold(label).includes(word) || store.messagesOf(id).some((message) => textOf(message).includes(word)));
}

function dateGroup(time) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY_MS);
  if (days <= 0) return "Today";
  if (days === 1) return "Yesterday";
  if (days < 7) return "Previous 7 days";
  return months.format(time);
}

// On a phone the list lives in a modal dialog, which holds the focus and closes with Esc.
function place() {
  $("drawer").close();
  if (narrow.matches) $("drawer").append($("sidebar"));
  else document.body.prepend($("sidebar"));
}

narrow.onchange = place;
place();
$("open-drawer").onclick = () => $("drawer").showModal();
$("filter").oninput = () => render(conversation.current());
$("new").onclick = () => {
  conversation.openNew();
  $("drawer").close();
  $("input").focus();
};
$("export").onclick = exportAll;
$("import").onclick = () => $("import-picker").click();
$("import-picker").onchange = async ({ target }) => {
  await importFile(target.files[0]);
  target.value = "";
};
$("empty-bin").onclick = () => {
  if (confirm("Erase the deleted conversations for good?")) conversation.emptyBin();
};
