// Pictures, PDFs and text files: storing them, showing them and sending them.

import { button, element, formatSize } from "./dom.js";
import * as store from "./store.js";

const MAX_BYTES = 20e6;
// Every turn sends all the pictures again, so a large one is sent as a smaller copy.
const MAX_SENT_BYTES = 2e6;
const SENT_EDGE = 2048;

// Returns the `{id, name, type}` that a message refers to the file by.
export async function keep(file, chatId) {
  if (file.size > MAX_BYTES) throw new Error(`${file.name} has ${formatSize(file.size)}, and the limit is ${formatSize(MAX_BYTES)}.`);
  const type = await typeOf(file);
  const record = { id: store.newId(), chat: chatId, name: file.name, url: await dataUrl(file.slice(0, file.size, type)) };
  if (isPicture({ type }) && file.size > MAX_SENT_BYTES) record.sent = await smallCopy(file).catch(() => undefined);
  store.put("files", record);
  await store.write(); // A closing tab's journal has no room for files.
  return { id: record.id, name: file.name, type };
}

export async function contentPart(reference) {
  const file = await store.getFile(reference.id);
  if (!file) return { type: "text", text: `(${reference.name} is no longer stored)` };
  if (isPicture(reference)) return { type: "image_url", image_url: { url: file.sent ?? file.url } };
  return { type: "file", file: { filename: file.name, file_data: file.url } };
}

export function preview(reference, onRemove) {
  const item = element("li");
  if (isPicture(reference)) {
    const image = item.appendChild(element("img", { alt: reference.name }));
    store.getFile(reference.id).then((file) => {
      if (file?.url.startsWith("data:")) image.src = file.url;
    });
  } else {
    item.append(element("span", { className: "document", textContent: reference.name }));
  }
  if (onRemove) item.append(button("×", onRemove, { ariaLabel: `Remove ${reference.name}`, className: "remove" }));
  return item;
}

export function isPicture({ type }) {
  return String(type).startsWith("image/");
}

async function typeOf(file) {
  const isDrawing = file.type === "image/svg+xml";
  if (file.type === "application/pdf" || (isPicture(file) && !isDrawing)) return file.type;
  const start = await file.slice(0, 4096).text();
  if (start.startsWith("%PDF")) return "application/pdf";
  if (file.size && (file.type.startsWith("text/") || !start.includes("\0"))) return "text/plain";
  throw new Error(`${file.name} is not a picture, a PDF or text.`);
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

async function smallCopy(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, SENT_EDGE / Math.sqrt(bitmap.width * bitmap.height));
  const canvas = new OffscreenCanvas(Math.round(bitmap.width * scale), Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return dataUrl(await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 }));
}
