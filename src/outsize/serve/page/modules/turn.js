// Draws one turn. The only HTML that it inserts is what the server has rendered and sanitized.

import { copyOf, following, setText } from "./dom.js";
import { renderMarkdown } from "./server.js";

// Rendering takes the server's time, so a growing answer is rendered less often as it grows.
const RENDER_PAUSE_MS = 300;
const RENDER_PAUSE_MS_PER_CHARACTER = 0.1;
const COPIED_MS = 1500;

let lastRendering = Promise.resolve(); // A tab renders one text at a time, to spare connections.

export class TurnView {
  #turn;
  #renderedText = "";
  #triedText = "";
  #isRendering = false;

  constructor(turn) {
    this.#turn = turn;
    this.element = copyOf("turn");
    this.#part("prompt").textContent = turn.prompt;
    copyOnClick(this.#part("copy"), () => turn.answer);
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }

  /** Shows the turn as it now stands. Text that is not rendered yet follows the rest, plain. */
  update() {
    const { answer, reasoning, note, isOpen, isPlain } = this.#turn;
    following(() => {
      this.element.setAttribute("aria-busy", isOpen);
      this.element.querySelector("details").hidden = !reasoning;
      this.element.querySelector("footer .copy").hidden = !answer;
      extendText(this.#part("reasoning"), reasoning);
      extendText(this.#part("plain"), answer.slice(this.#renderedText.length));
      setText(this.#part("note"), note);
    });
    if (!isPlain && !this.#isRendering && answer !== this.#triedText) this.#render();
  }

  /** Renders the answer if the server could not be reached for that before. */
  retry() {
    this.#triedText = this.#renderedText;
    this.update();
  }

  showAsFirstSeen(isFirstSeen) {
    this.#part("forgotten").hidden = !isFirstSeen;
  }

  async #render() {
    this.#isRendering = true;
    lastRendering = lastRendering.then(async () => {
      if (!this.element.isConnected) return;
      const text = this.#turn.answer;
      this.#triedText = text;
      const html = await renderMarkdown(text).catch(() => null);
      if (html !== null) following(() => this.#showHtml(text, html));
    });
    await lastRendering;
    const pause = RENDER_PAUSE_MS + RENDER_PAUSE_MS_PER_CHARACTER * this.#triedText.length;
    setTimeout(() => {
      this.#isRendering = false;
      if (this.element.isConnected) this.update();
    }, pause);
  }

  #showHtml(text, html) {
    const fresh = document.createElement("div");
    fresh.innerHTML = html;
    for (const pre of fresh.querySelectorAll("pre")) {
      const frame = copyOf("code");
      pre.replaceWith(frame);
      frame.append(pre);
      copyOnClick(frame.querySelector(".copy"), () => pre.textContent);
    }
    // The blocks that have not changed stay, with whatever is selected or scrolled in them.
    const shown = this.#part("rendered");
    const blocks = [...fresh.children];
    let numSame = 0;
    while (blocks[numSame]?.isEqualNode(shown.children[numSame])) numSame += 1;
    [...shown.children].slice(numSame).forEach((block) => block.remove());
    shown.append(...blocks.slice(numSame));
    this.#renderedText = text;
    setText(this.#part("plain"), this.#turn.answer.slice(text.length));
  }
}

/** Sets an element's text, by appending if it can, which leaves a selection in place. */
function extendText(element, text) {
  const shown = element.textContent;
  if (!text.startsWith(shown)) element.textContent = text;
  else if (text !== shown) element.append(text.slice(shown.length));
}

function copyOnClick(button, readText) {
  button.addEventListener("click", async () => {
    button.textContent = (await copy(readText())) ? "Copied" : "Could not copy";
    setTimeout(() => { button.textContent = "Copy"; }, COPIED_MS);
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // On plain HTTP from another machine, only the older way exists.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  return document.execCommand("copy");
}
