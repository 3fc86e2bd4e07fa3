// Keeps chats in localStorage, and this tab's own key and choice of chat in sessionStorage.

import { newId } from "./dom.js";

const CHAT_PREFIX = "outsize.v1.chat.";
const TAB_PREFIX = "outsize.v1.tab.";

/** Returns what `action` returns, or null if storage is blocked, full or damaged. */
function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

export const readTabValue = (name) => attempt(() => sessionStorage.getItem(TAB_PREFIX + name));
export const writeTabValue = (name, value) => (
  attempt(() => sessionStorage.setItem(TAB_PREFIX + name, value))
);

/**
 * Returns an empty chat. A turn has `prompt`, `reasoning`, `answer`, `note`, `tokens` and `isOpen`.
 * The model is sent the turns from `firstSeen` on.
 */
export function newChat() {
  return { id: newId(), changedAt: 0, draft: "", turns: [], firstSeen: 0 };
}

export function loadChat(id) {
  const chat = attempt(() => JSON.parse(localStorage.getItem(CHAT_PREFIX + id)));
  return Array.isArray(chat?.turns) ? chat : null;
}

/** Saves a chat unless it is empty. Returns false if the browser refuses. */
export function saveChat(chat) {
  if (!chat.turns.length && !chat.draft) {
    deleteChat(chat);
    return true;
  }
  chat.changedAt = Date.now();
  return attempt(() => localStorage.setItem(CHAT_PREFIX + chat.id, JSON.stringify(chat))) !== null;
}

export function deleteChat(chat) {
  attempt(() => localStorage.removeItem(CHAT_PREFIX + chat.id));
}

/** Returns the saved chats, the latest first. */
export function savedChats() {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  return keys
    .filter((key) => key.startsWith(CHAT_PREFIX))
    .map((key) => loadChat(key.slice(CHAT_PREFIX.length)))
    .filter(Boolean)
    .sort((a, b) => b.changedAt - a.changedAt);
}

/** Calls `listener` with a chat's id whenever another tab saves or deletes it. */
export function onChangeElsewhere(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(CHAT_PREFIX)) listener(key.slice(CHAT_PREFIX.length));
  });
}
