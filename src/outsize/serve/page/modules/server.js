// Talks to the server, and puts its failures in a person's words.

import { readTabValue, writeTabValue } from "./storage.js";

const PATIENCE_MS = 10_000;
const SILENCE_MS = 15_000; // A stream has a comment every 5 s, even while it waits.
const MESSAGES = {
  401: "The server did not accept the key.",
  429: "The queue is full. Try again soon.",
  502: "The server does not answer.",
  503: "The server is not taking messages just now.",
};

let key = readTabValue("key") ?? "";

// A browser has six connections to a server for all its tabs. When answers take them all, no poll
// gets through, so the tabs tell each other that their answers are arriving.
const otherTabs = new BroadcastChannel("outsize");
let heardAt = -Infinity;
otherTabs.onmessage = () => { heardAt = performance.now(); };

export class ServerError extends Error {
  /** `kind` is "lost", "too long", "key" or "other". */
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

export const hasKey = () => key !== "";

export function setKey(text) {
  key = text.trim();
  writeTabValue("key", key);
}

function request(path, { headers, ...options }) {
  // fetch refuses a URL with credentials, which a relative one inherits from http://user:key@host/.
  const url = new URL(path, location.origin + location.pathname);
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  const ownHeaders = {
    "X-Requested-With": "fetch", // With this, a 401 does not open the browser's password dialog.
    ...(key && { Authorization: `Bearer ${keyBytes}` }),
  };
  return fetch(url, { cache: "no-store", headers: { ...ownHeaders, ...headers }, ...options });
}

/**
 * Returns `{health, status}`, or null if the poll could not get past the answers that are arriving.
 * `health.status` is the server's own, or "locked" or "gone".
 */
export async function readState(requestId) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  try {
    const health = await (await request("health", { signal })).json();
    if (!["ready", "draining"].includes(health.status)) return { health };
    const response = await request(`status?request=${requestId ?? ""}`, { signal });
    if (response.status === 401) return { health: { status: "locked" } };
    if (response.ok) return { health, status: await response.json() };
  } catch {
    if (signal.aborted && performance.now() - heardAt < SILENCE_MS) return null;
  }
  return { health: { status: "gone" } };
}

/** Returns Markdown as sanitized HTML, or null if it is to stay plain. Throws if there is no reply. */
export async function renderMarkdown(text) {
  const response = await request("markdown", { method: "POST", body: text });
  if (!response.ok) throw new Error(response.statusText);
  return (await response.json()).html;
}

function errorOf(httpStatus, error) {
  if (httpStatus === 413 || error?.code === "context_length_exceeded") {
    return new ServerError("too long", "The message is too long for this model. Shorten it.");
  }
  // The API starts a message with the name of the field at fault, which means nothing here.
  const field = `${error?.param}: `;
  const text = error?.message?.startsWith(field) ? error.message.slice(field.length) : error?.message;
  const sentence = text && text[0].toUpperCase() + text.slice(1);
  const message = MESSAGES[httpStatus] || sentence || `The server failed (HTTP ${httpStatus}).`;
  return new ServerError(httpStatus === 401 ? "key" : "other", message);
}

/** Yields the events of a streamed answer. Throws a ServerError if it is refused or cut short. */
export async function* streamEvents(path, body, requestId, signal) {
  const lost = () => { throw new ServerError("lost", "The connection to the server was lost."); };
  const response = await request(path, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Request-Id": requestId },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  }).catch(lost);
  if (!response.ok) {
    throw errorOf(response.status, (await response.json().catch(() => null))?.error);
  }

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost();
    heardAt = performance.now();
    otherTabs.postMessage("heard");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw errorOf(500, event.error);
      yield event;
    }
  }
}
