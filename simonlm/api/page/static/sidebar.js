// The list of conversations: search, rename, delete and restore.

import { exportAll, exportOne, importFile } from "./backups.js";
import * as conversation from "./conversation.js";
import { $, button, element, notify, rebuild } from "./dom.js";
import * as replies from "./replies.js";
import { bestMatch, matches, wordsOf } from "./search.js";
import * as store from "./store.js";
import { showMatch } from "./thread.js";

const DAY_MS = 24 * 3600 * 1000;
const months = new Intl.DateTimeFormat("en", { month: "long", year: "numeric" });
const narrow = matchMedia("(max-width: 50rem)");
// A title that was typed but not confirmed waits here, by its chat's id, until the dialog opens again.
const typedTitles = new Map();

export function render(open) {
  const words = wordsOf($("filter").value);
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
  const isPossible = () => Boolean(store.chats.get(chat.id)?.deleted);
  notify("The conversation was deleted.", { label: "Undo", run: () => restore(chat.id), isPossible });
}

function chatRow({ id, label }, openId) {
  const open = () => {
    conversation.open(id);
    const words = wordsOf($("filter").value);
    showMatch(bestMatch(conversation.current(), words), words);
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
  const dialog = $("options");
  $("title").value = typedTitles.get(id) ?? conversation.labelOf(store.chats.get(id));
  $("title").oninput = () => typedTitles.set(id, $("title").value);
  $("rename").onsubmit = () => {
    typedTitles.delete(id);
    conversation.change({ title: $("title").value.trim() }, id);
  };
  $("export-one").onclick = () => exportOne(store.chats.get(id));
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
$("close-drawer").onclick = () => $("drawer").close();
$("filter").oninput = () => {
  showMatch();
  render(conversation.current());
};
$("new").onclick = () => {
  conversation.openNew();
  $("drawer").close();
  $("input").focus();
};
$("export").onclick = exportAll;
$("import").onclick = () => $("import-picker").click();
$("import-picker").onchange = async ({ target }) => {
  if (!target.files.length) return;
  await importFile(target.files[0]);
  $("drawer").close();
  target.value = "";
};
$("empty-bin").onclick = () => {
  if (confirm("Erase the deleted conversations for good?")) conversation.emptyBin();
};
