// Conversations, in this browser's localStorage. Each has its own key, so that two tabs don't
// overwrite each other. docs/page.md describes the format, which later releases must read.

const PREFIX = "simonlm.chat.";
const VERSION = 1;

export function newChat() {
  const id = `${Date.now()}-${Math.random().toString(36).slice(2)}`;
  return { version: VERSION, id, updated: 0, model: "default", system: "", messages: [] };
}

function read(key) {
  try {
    const chat = JSON.parse(localStorage.getItem(key));
    return chat.version === VERSION && Array.isArray(chat.messages) ? [chat] : [];
  } catch {
    return []; // Leave the stored value alone, since another release may read it.
  }
}

export function all() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  return keys.flatMap(read).sort((a, b) => b.updated - a.updated);
}

// Returns false if the browser's storage is full.
export function save(chat) {
  // If another tab has changed this chat, save ours under a new id, so that both survive.
  const [stored] = read(PREFIX + chat.id);
  if (stored && stored.updated !== chat.updated) chat.id = newChat().id;
  try {
    const updated = Date.now();
    localStorage.setItem(PREFIX + chat.id, JSON.stringify({ ...chat, updated }));
    chat.updated = updated;
    return true;
  } catch {
    return false;
  }
}

export function remove(chat) {
  localStorage.removeItem(PREFIX + chat.id);
}
