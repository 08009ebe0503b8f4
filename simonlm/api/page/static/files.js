// Attached files: reading them, showing them and sending them. The server decides what a file is.

import * as conversation from "./conversation.js";
import { button, element, formatSize, notify } from "./dom.js";
import * as store from "./store.js";

const MAX_BYTES = 20e6;
// Every turn sends all the pictures again, so a large one is sent as a smaller copy.
const MAX_SENT_BYTES = 2e6;
const SENT_EDGE = 2048;
const UNKNOWN_TYPE = "application/octet-stream";

// Each batch of files that is being read, as `{chatId, names, done}`.
const readings = new Set();

// Adds files to the open conversation's draft, or to the edit of the message with the id `editing`.
export function attach(files, editing) {
  const reading = { chatId: conversation.current().id, names: files.map(({ name }) => name) };
  readings.add(reading);
  store.announce();
  reading.done = keepAll(files, reading.chatId, editing).finally(() => {
    readings.delete(reading);
    store.announce();
  });
}

export function namesBeingRead(chatId) {
  return readingsOf(chatId).flatMap(({ names }) => names);
}

// Resolves, once none of a chat's files is being read, to whether they were all attached.
export async function whenRead(chatId) {
  while (readingsOf(chatId).length) {
    const outcomes = await Promise.all(readingsOf(chatId).map(({ done }) => done));
    if (outcomes.includes(false)) return false;
  }
  return true;
}

// Resolves to nothing if the file is no longer stored.
export async function contentPart({ id }) {
  const file = await store.getFile(id);
  return file && { type: "file", file: { filename: file.name, file_data: file.sent ?? file.url } };
}

export function preview(reference, onRemove) {
  const item = element("li");
  const label = element("span", { className: "document", textContent: reference.name });
  if (isPicture(reference)) {
    const image = item.appendChild(element("img", { alt: reference.name, onerror: () => image.replaceWith(label) }));
    store.getFile(reference.id).then((file) => {
      if (file?.url.startsWith("data:")) image.src = file.url;
      else image.replaceWith(label);
    });
  } else {
    item.append(label);
  }
  if (onRemove) item.append(button("×", onRemove, { ariaLabel: `Remove ${reference.name}`, className: "remove" }));
  return item;
}

export function isPicture({ type }) {
  return String(type).startsWith("image/");
}

function readingsOf(chatId) {
  return [...readings].filter((reading) => reading.chatId === chatId);
}

async function keepAll(files, chatId, editing) {
  const problems = [];
  for (const file of files) {
    try {
      addTo(chatId, editing, await keep(file, chatId));
    } catch (error) {
      problems.push(`${file.name} wasn't attached: ${error.message}`);
    }
  }
  if (problems.length) notify(problems.join(" "));
  return !problems.length;
}

function addTo(chatId, editing, reference) {
  const chat = store.chats.get(chatId);
  const edit = chat?.edits[editing];
  if (edit) conversation.change({ edits: { ...chat.edits, [editing]: { ...edit, files: [...edit.files, reference] } } }, chatId);
  else if (chat) conversation.change({ draftFiles: [...chat.draftFiles, reference] }, chatId);
}

// Returns the `{id, name, type}` that a message refers to the file by. Its `type` says only
// whether the browser could draw the content, since a file's own label may be wrong.
async function keep(file, chatId) {
  if (file.size > MAX_BYTES) throw new Error(`it has ${formatSize(file.size)}, and the limit is ${formatSize(MAX_BYTES)}.`);
  const content = file.slice(0, file.size, UNKNOWN_TYPE);
  const record = { id: store.newId(), chat: chatId, name: file.name, url: await dataUrl(content) };
  const bitmap = await createImageBitmap(content).catch(() => null);
  if (bitmap && file.size > MAX_SENT_BYTES && !await isTiff(content)) record.sent = await smallCopy(bitmap).catch(() => undefined);
  bitmap?.close();
  store.put("files", record);
  await store.write(); // A closing tab's journal has no room for files.
  return { id: record.id, name: file.name, type: bitmap ? "image/*" : UNKNOWN_TYPE };
}

// Safari draws a TIFF's first page, so a copy would lose the others.
async function isTiff(blob) {
  return ["II", "MM"].includes(await blob.slice(0, 2).text());
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

async function smallCopy(bitmap) {
  const scale = Math.min(1, SENT_EDGE / Math.sqrt(bitmap.width * bitmap.height));
  const canvas = new OffscreenCanvas(Math.round(bitmap.width * scale), Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return dataUrl(await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 }));
}
