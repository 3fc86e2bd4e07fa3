// Holds the page's state, and joins its controls to the chat and the server.

import { answerLastTurn } from "./modules/answer.js";
import { $, copyOf, newId, scrollToEnd, setText } from "./modules/dom.js";
import { showLoad } from "./modules/load.js";
import { hasKey, readState, setKey } from "./modules/server.js";
import * as storage from "./modules/storage.js";
import { TurnView } from "./modules/turn.js";

const POLL_MS = 1000;
const SAVE_MS = 1000;
const STATES = {
  ready: { label: "Ready", notice: "" },
  loading: { label: "Loading", notice: "The model is not ready yet." },
  locked: { label: "Key needed", notice: "This server needs its key, the one given to --api-key." },
  draining: { label: "Shutting down", notice: "The server finishes its answers, and takes no new ones." },
  failed: { label: "Server has failed", notice: "The server's terminal or log says why it failed." },
  gone: { label: "Server is gone", notice: "The server does not answer. This page keeps trying." },
};

let state = "loading";
let model = null; // the latest body of /status
let chat = null;
let views = []; // one for each of the chat's turns
let answering = null; // the request in flight: {requestId, controller, chat}
let errorKind = null;
let savedAt = 0;
const deletedChats = [];

/** Shows a problem. `kind` says which change makes it out of date. */
function showError(message, kind = null) {
  errorKind = kind;
  $("error").classList.toggle("calm", kind === "back" || kind === "busy");
  setText($("error"), message);
}

function clearError(...kinds) {
  if (kinds.includes(errorKind)) showError("");
}

// The server's state

function showState({ health, status }) {
  const hasChanged = state !== health.status;
  state = health.status in STATES ? health.status : "gone";
  let { label, notice } = STATES[state];
  if (state === "loading") {
    const isKnown = typeof health.progress === "number";
    label = (health.phase || label) + (isKnown ? ` ${Math.floor(100 * health.progress)}%` : "");
    if (isKnown) $("progress").value = health.progress;
    else $("progress").removeAttribute("value");
  }
  if (state === "locked" && hasKey()) {
    label = "Wrong key";
    notice = "That key is wrong. Enter the one that the server was given with --api-key.";
  }
  document.body.dataset.state = state;
  setText($("state"), label);
  setText($("connection"), notice);
  $("progress").hidden = state !== "loading";
  $("key-form").hidden = state !== "locked";
  showLoad(status);
  if (status) showModel(status);
  showButtons();

  if (hasChanged && state === "locked") $("key").focus();
  if (state === "ready") clearError("key", "not ready");
  if (state === "ready" && errorKind === "lost") showError("The server answers again.", "back");
  if (hasChanged && state === "ready") views.forEach((view) => view.retry());
}

function showModel(status) {
  model = status;
  document.title = `${model.model} · outsize`;
  setText($("model"), model.model);
  const advice = model.has_chat_template
    ? "Ask anything."
    : "This model has no chat template, so it continues your text.";
  setText($("hint"), `${advice} The context holds ${model.context_tokens.toLocaleString("en")} tokens.`);
}

/** Says what the server is doing with a message that has no answer yet. */
function showWait({ request, running }) {
  const turn = chat.turns.at(-1);
  if (answering?.chat !== chat || turn.answer || turn.reasoning) return;
  if (request) {
    const share = Math.floor((100 * request.read_tokens) / request.prompt_tokens);
    const numTokens = request.prompt_tokens.toLocaleString("en");
    turn.note = `The model is reading the prompt: ${share}% of ${numTokens} tokens.`;
  } else if (running) {
    const others = running === 1 ? "another answer" : `${running} other answers`;
    turn.note = `Waiting for its turn. The server is busy with ${others}.`;
  }
  views.at(-1).update();
}

async function refresh() {
  const requestId = answering?.requestId;
  const result = await readState(requestId);
  if (result) showState(result);
  if (result?.status && requestId && requestId === answering?.requestId) showWait(result.status);
}

async function poll() {
  await refresh().finally(() => setTimeout(poll, POLL_MS));
}

function showButtons() {
  $("send").setAttribute("aria-disabled", state !== "ready" || Boolean(answering));
  $("log").setAttribute("aria-busy", answering?.chat === chat);
  if (!answering && document.activeElement === $("stop")) $("draft").focus();
  $("stop").hidden = !answering;
}

// The chats

function save(target = chat) {
  savedAt = performance.now();
  if (!storage.saveChat(target)) {
    showError("The browser's storage is full or blocked, so a reload would lose this chat.");
  }
}

/** Ends a chat's last turn. If nothing came of it, its message goes back to the draft. */
function closeTurn(target, note, { hasFailed }) {
  const turn = target.turns.at(-1);
  Object.assign(turn, { note, isOpen: false });
  if (hasFailed && !turn.answer && !turn.reasoning) {
    target.turns.pop();
    target.draft = [turn.prompt, target.draft].filter(Boolean).join("\n");
    target.firstSeen = turn.firstSeenBefore;
  }
}

/** Shows a chat. One that is being answered goes on meanwhile, and is saved as it grows. */
function openChat(next) {
  chat = next.id === answering?.chat.id ? answering.chat : next;
  if (chat !== answering?.chat && chat.turns.at(-1)?.isOpen) {
    closeTurn(chat, "The answer was not finished on this page.", { hasFailed: true });
  }
  storage.writeTabValue("chat", chat.id);
  views = [];
  $("log").replaceChildren();
  showChat();
  scrollToEnd();
}

/** Brings the log and the draft up to date with a chat that has changed only at its end. */
function showChat() {
  views.splice(chat.turns.length).forEach((view) => view.element.remove());
  const newViews = chat.turns.slice(views.length).map((turn) => new TurnView(turn));
  views.push(...newViews);
  $("log").append(...newViews.map((view) => view.element));
  views.forEach((view, index) => view.showAsFirstSeen(index > 0 && index === chat.firstSeen));
  (newViews.length ? newViews : views.slice(-1)).forEach((view) => view.update());
  if ($("draft").value !== chat.draft) $("draft").value = chat.draft;
  showButtons();
}

function listChats() {
  const items = storage.savedChats().map((saved) => {
    const item = copyOf("saved-chat");
    const open = item.querySelector(".open");
    open.textContent = (saved.turns[0]?.prompt ?? saved.draft).slice(0, 100);
    open.setAttribute("aria-current", saved.id === chat.id);
    open.addEventListener("click", () => {
      $("chats").hidePopover();
      openChat(storage.loadChat(saved.id) ?? saved);
    });
    item.querySelector(".delete").addEventListener("click", (event) => {
      if (event.detail <= 1) deleteChat(saved); // A second click would land on the next chat.
    });
    return item;
  });
  $("chat-list").replaceChildren(...items);
}

function deleteChat(saved) {
  if (saved.id === answering?.chat.id) {
    showError("That chat is being answered. Stop the answer first.", "busy");
    return;
  }
  deletedChats.push(saved);
  storage.deleteChat(saved);
  if (saved.id === chat.id) openChat(storage.newChat());
  $("deleted").hidden = false;
  listChats();
}

async function send() {
  const target = chat;
  const controller = new AbortController();
  answering = { requestId: newId(), controller, chat: target };
  target.turns.push({
    prompt: target.draft,
    reasoning: "",
    answer: "",
    note: "Waiting for the model…",
    isOpen: true,
    isPlain: !model.has_chat_template,
    firstSeenBefore: target.firstSeen,
  });
  target.draft = "";
  showError("");
  save();
  showChat();
  scrollToEnd();

  const onChange = () => {
    if (target === chat) showChat();
    if (performance.now() - savedAt > SAVE_MS) save(target);
  };
  try {
    const options = { requestId: answering.requestId, signal: controller.signal, onChange };
    closeTurn(target, await answerLastTurn(target, model, options), { hasFailed: false });
  } catch (error) {
    const isStopped = controller.signal.aborted;
    controller.abort(); // Otherwise the server would go on writing for nobody.
    closeTurn(target, isStopped ? "Stopped." : `Cut short. ${error.message}`, { hasFailed: true });
    if (!isStopped) showError(error.message, error.kind);
  }
  answering = null;
  clearError("busy");
  save(target);
  showChat();
}

// The controls

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const hasText = chat.draft.trim() !== "";
  // With no new text, a model without a chat template continues its own.
  const canGoOn = model && !model.has_chat_template && chat.turns.length > 0;
  if (state === "ready" && !answering) {
    if (hasText || canGoOn) send();
  } else if (hasText && answering) {
    showError("Not sent: the model is still answering. Wait for it, or press Stop.", "busy");
  } else if (hasText) {
    showError("Not sent: the server is not ready. Your message is kept.", "not ready");
  }
});

$("draft").addEventListener("keydown", (event) => {
  const isPhone = matchMedia("(pointer: coarse)").matches; // It has no Shift+Enter.
  if (event.key === "Enter" && !isPhone && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("form").requestSubmit();
  }
});

$("draft").addEventListener("input", () => {
  chat.draft = $("draft").value;
  save();
});

$("stop").addEventListener("click", () => answering?.controller.abort());
$("chats-button").addEventListener("click", listChats);

$("new").addEventListener("click", () => {
  showError("");
  openChat(storage.newChat());
  $("draft").focus();
});

$("undo").addEventListener("click", () => {
  openChat(deletedChats.pop());
  save();
  $("deleted").hidden = !deletedChats.length;
});

$("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey($("key").value);
  $("key").value = "";
  await refresh();
  if (state === "ready") $("draft").focus();
});

storage.onChangeElsewhere((id) => {
  if (id === answering?.chat.id) {
    // Two tabs are writing to one chat, so this one's becomes a copy, and neither loses anything.
    answering.chat.id = newId();
    storage.writeTabValue("chat", chat.id);
    save(answering.chat);
  } else if (id === chat.id) {
    openChat(storage.loadChat(id) ?? storage.newChat());
  }
});

addEventListener("beforeunload", (event) => {
  if (!answering) return;
  save(answering.chat);
  event.preventDefault(); // The browser asks before it ends an answer.
});

openChat(storage.loadChat(storage.readTabValue("chat")) ?? storage.newChat());
poll();
