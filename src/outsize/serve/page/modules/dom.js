// Small helpers for the document.

const NEAR_END_PIXELS = 40;

export const $ = (id) => document.getElementById(id);
export const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);

/** Writes only a change, or each poll would repeat to a screen reader and end a selection. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

/** Makes a change to the log, and follows its end unless the reader has scrolled away. */
export function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  const wasAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS;
  change();
  if (wasAtEnd) scrollToEnd();
}

/** Returns a new id. crypto.randomUUID is missing on plain HTTP from another machine. */
export function newId() {
  return crypto.getRandomValues(new Uint32Array(2)).join("-");
}
