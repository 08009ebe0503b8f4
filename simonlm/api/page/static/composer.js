// The message box with its files and switches, and the conversation's settings.

import * as conversation from "./conversation.js";
import { $, isSend, notify, rebuild, setText } from "./dom.js";
import { keep, preview } from "./files.js";
import * as replies from "./replies.js";
import * as store from "./store.js";

// Each control's id, with the chat's field that it edits.
const TEXT_FIELDS = { input: "draft", system: "system", think: "think", search: "search" };
const NUMBER_FIELDS = { temperature: "temperature", "max-tokens": "maxTokens" };

let filesBeingRead = 0;

export function render(chat) {
  for (const [id, field] of Object.entries(TEXT_FIELDS)) {
    if ($(id).value !== chat[field]) $(id).value = chat[field];
  }
  for (const [id, field] of Object.entries(NUMBER_FIELDS)) {
    if (document.activeElement !== $(id)) $(id).value = chat[field] ?? "";
  }
  const remove = (file) => () => {
    conversation.change({ draftFiles: conversation.current().draftFiles.filter(({ id }) => id !== file.id) });
    store.eraseFile(file.id);
    $("input").focus();
  };
  rebuild($("draft-files"), chat.draftFiles, () => chat.draftFiles.map((file) => preview(file, remove(file))));
  // Stop has a place of its own, so that a second click on Send can't land on it.
  const isBusy = Boolean(replies.inProgress(chat.id));
  if (!isBusy && document.activeElement === $("stop")) $("input").focus();
  $("stop").hidden = !isBusy;
  $("send").ariaDisabled = !canSend(chat);
  $("suggestions").hidden = Boolean(chat.draft); // A suggestion would replace the draft.
  $("system-sign").hidden = !chat.system.trim();
  setText($("system-sign").lastElementChild, chat.system.trim().slice(0, 200));
}

function canSend(chat) {
  const hasContent = chat.draft.trim() || chat.draftFiles.length;
  return Boolean(hasContent) && !filesBeingRead && !replies.inProgress(chat.id);
}

async function attach(files) {
  const { id } = conversation.current();
  filesBeingRead += 1;
  for (const file of files) {
    try {
      const reference = await keep(file, id);
      conversation.change({ draftFiles: [...store.chats.get(id).draftFiles, reference] }, id);
    } catch (error) {
      notify(error.message);
    }
  }
  filesBeingRead -= 1;
}

for (const [id, field] of Object.entries(TEXT_FIELDS)) {
  $(id).oninput = () => conversation.change({ [field]: $(id).value });
}
$("system").addEventListener("input", () => conversation.change({ prompted: true }));
for (const [id, field] of Object.entries(NUMBER_FIELDS)) {
  $(id).oninput = () => {
    if ($(id).validity.valid) conversation.change({ [field]: $(id).value === "" ? null : $(id).valueAsNumber });
  };
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const chat = conversation.current();
  if (!canSend(chat)) return;
  const parent = conversation.path(chat).at(-1)?.message.id ?? "";
  const question = conversation.add(chat.id, parent, { role: "user", content: chat.draft, files: chat.draftFiles });
  conversation.change({ draft: "", draftFiles: [] });
  $("input").value = "";
  replies.answer(question);
};
$("input").onkeydown = (event) => {
  if (isSend(event)) $("composer").requestSubmit();
};
$("stop").onclick = () => replies.stop(conversation.current().id);
addEventListener("keydown", (event) => {
  const isTaken = event.defaultPrevented || event.isComposing || event.target === $("filter") || document.querySelector("dialog[open]");
  if (event.key === "Escape" && !isTaken) replies.stop(conversation.current().id);
});

$("attach").onclick = () => $("file-picker").click();
$("file-picker").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
$("input").onpaste = (event) => {
  // Office programs put a picture of the copied text beside the text itself.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach([...event.clipboardData.files]);
};
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

$("open-settings").onclick = $("system-sign").onclick = () => $("settings").showModal();
for (const suggestion of $("suggestions").children) {
  suggestion.onclick = () => {
    conversation.change({ draft: suggestion.lastElementChild.textContent });
    $("input").focus();
  };
}
