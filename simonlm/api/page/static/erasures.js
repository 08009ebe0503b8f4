// Telling the server of erased conversations, so that their text leaves its prefix cache.
// Each is noted in localStorage until the server has answered, since it may be down.

import { call } from "./server.js";
import { setLocal } from "./store.js";

const PREFIX = "simonlm.erase.";
const MAX_TAG_LENGTH = 200;
const MAX_TAGS = 1000;

const pending = new Set();

// The `cache_tag` of a conversation's requests. An imported id can have any length.
export function tagOf(chatId) {
  return chatId.slice(0, MAX_TAG_LENGTH);
}

export function add(chatId) {
  pending.add(tagOf(chatId));
  setLocal(PREFIX + tagOf(chatId), "");
}

export async function send() {
  for (const key of Object.keys(localStorage)) {
    if (key.startsWith(PREFIX)) pending.add(key.slice(PREFIX.length));
  }
  const tags = [...pending].slice(0, MAX_TAGS);
  if (!tags.length) return;
  await call("cache/erase", { body: { tags }, quiet: true });
  for (const tag of tags) {
    pending.delete(tag);
    localStorage.removeItem(PREFIX + tag);
  }
}
