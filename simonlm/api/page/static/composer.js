// The message box with its files and switches, and the conversation's settings.

import * as conversation from "./conversation.js";
import { $, isSend, notify, rebuild, setText } from "./dom.js";
import { attach, namesBeingRead, preview, whenRead } from "./files.js";
import * as replies from "./replies.js";
import * as store from "./store.js";

// Each control's id, with the chat's field that it edits.
const TEXT_FIELDS = { input: "draft", system: "system", think: "think", search: "search" };
const NUMBER_FIELDS = { temperature: "temperature", "max-tokens": "maxTokens" };

// The ids of the chats whose message is sent as soon as its files are read.
const waiting = new Set();
// The reply during which the user last tried to send.
let blockingReplyId = "";
// The chat as it was when its settings were opened.
let beforeSettings = null;

export function render(chat) {
  for (const [id, field] of Object.entries(TEXT_FIELDS)) {
    if ($(id).value !== chat[field]) $(id).value = chat[field];
  }
  for (const [id, field] of Object.entries(NUMBER_FIELDS)) {
    if (document.activeElement !== $(id) && $(id).validity.valid) $(id).value = chat[field] ?? "";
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
  setText($("composer-status"), statusOf(chat));
  $("suggestions").hidden = Boolean(chat.draft); // A suggestion would replace the draft.
  $("system-sign").hidden = !chat.system.trim();
  setText($("system-sign").lastElementChild, chat.system.trim().slice(0, 200));
}

function canSend(chat) {
  const hasContent = chat.draft.trim() || chat.draftFiles.length || namesBeingRead(chat.id).length;
  return Boolean(hasContent) && !replies.inProgress(chat.id);
}

function statusOf({ id }) {
  const names = namesBeingRead(id).join(", ");
  if (names) return waiting.has(id) ? `Reading ${names}, and then sending…` : `Reading ${names}…`;
  return replies.inProgress(id)?.id === blockingReplyId ? "Not sent yet: wait for the reply to end, or stop it." : "";
}

// If a file can't be attached, the message stays in the box. So does what is typed during the wait.
async function send({ id, draft: entered }) {
  waiting.add(id);
  store.announce();
  const areAttached = await whenRead(id);
  waiting.delete(id);
  const chat = store.chats.get(id);
  if (!areAttached || !chat || chat.deleted || !canSend(chat)) return;
  const content = chat.draft.startsWith(entered) ? entered : chat.draft;
  const parent = conversation.path(chat).at(-1)?.message.id ?? "";
  const question = conversation.add(chat.id, parent, { role: "user", content, files: chat.draftFiles });
  conversation.change({ draft: chat.draft.slice(content.length), draftFiles: [] }, chat.id);
  $("input").value = conversation.current().draft;
  replies.answer(question);
}

for (const [id, field] of Object.entries(TEXT_FIELDS)) {
  $(id).oninput = () => conversation.change({ [field]: $(id).value });
}
$("system").addEventListener("input", () => conversation.change({ prompted: true }));
for (const [id, field] of Object.entries(NUMBER_FIELDS)) {
  // A number that is out of range must not leave its first digits in force.
  $(id).oninput = () => {
    const typed = $(id).value === "" ? null : $(id).valueAsNumber;
    conversation.change({ [field]: $(id).validity.valid ? typed : beforeSettings[field] });
  };
}

function openSettings() {
  beforeSettings = conversation.current();
  $("settings").showModal();
}

// Done refuses a wrong number, but Esc and the backdrop close the dialog all the same.
$("settings").onclose = () => {
  const problems = [];
  for (const [id, field] of Object.entries(NUMBER_FIELDS)) {
    if (!$(id).validity.valid) problems.push(`“${$(id).labels[0].textContent.trim()}” wasn't changed, since it takes ${$(id).title}.`);
    $(id).value = conversation.current()[field] ?? "";
  }
  if (problems.length) notify(problems.join(" "), { label: "Open the settings", run: openSettings });
};

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const chat = conversation.current();
  if (!canSend(chat)) {
    if (chat.draft.trim() || chat.draftFiles.length) blockingReplyId = replies.inProgress(chat.id).id;
    store.announce();
  } else if (!waiting.has(chat.id)) {
    send(chat);
  }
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
// Wherever the focus is, pasted files are attached. Text goes to the message box, unless another field takes it.
addEventListener("paste", (event) => {
  if (document.body.inert || document.querySelector("dialog[open]")) return;
  const { files, types } = event.clipboardData;
  const field = document.activeElement.closest("textarea, input");
  // Office programs put a picture of the copied text beside the text itself.
  const areFiles = files.length > 0 && !types.includes("text/rtf");
  if (field && !areFiles) return;
  event.preventDefault();
  if (!field?.dataset.editing) $("input").focus();
  if (areFiles) return attach([...files], field?.dataset.editing);
  $("input").setRangeText(event.clipboardData.getData("text/plain"), $("input").selectionStart, $("input").selectionEnd, "end");
  conversation.change({ draft: $("input").value });
});
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files], event.target.dataset?.editing);
});

$("open-settings").onclick = $("system-sign").onclick = openSettings;
for (const suggestion of $("suggestions").children) {
  suggestion.onclick = () => {
    conversation.change({ draft: suggestion.lastElementChild.textContent });
    $("input").focus();
  };
}
