// Whatever comes from the server is shown as text, never as HTML.

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const COMPLETION_TOKENS = 256;
const NEAR_END_PIXELS = 40;
const SIZE_UNITS = [
  { name: "TiB", bytes: 1024 ** 4, digits: 2 },
  { name: "GiB", bytes: 1024 ** 3, digits: 2 },
  { name: "MiB", bytes: 1024 ** 2, digits: 0 },
  { name: "KiB", bytes: 1024, digits: 0 },
];

const $ = (id) => document.getElementById(id);
const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);

let isReady = false;
let isChat = true; // false for a model without a chat template, which continues the text so far
let messages = [];
let answering = null; // the AbortController of the request in flight

/** Writes only a change, or each poll would repeat to a screen reader and end a selection. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function request(path, options) {
  // fetch refuses a URL with credentials, which a relative one inherits from http://user:key@host/.
  const url = new URL(path, location.origin + location.pathname);
  return fetch(url, { cache: "no-store", ...options });
}

// The load

function formatSize(bytes) {
  const unit = SIZE_UNITS.find((unit) => bytes >= unit.bytes);
  if (!unit) return `${bytes} B`;
  return `${(bytes / unit.bytes).toFixed(unit.digits)} ${unit.name}`;
}

function percent(used, limit) {
  return (100 * used) / (limit || 1);
}

function showBars(parent, bars) {
  if (parent.children.length !== bars.length) {
    parent.replaceChildren(...bars.map(() => copyOf("bar")));
  }
  bars.forEach(([name, used, limit, caption], i) => {
    const bar = parent.children[i];
    bar.setAttribute("aria-label", name);
    bar.setAttribute("aria-valuenow", Math.min(used, limit));
    bar.setAttribute("aria-valuemax", limit);
    bar.setAttribute("aria-valuetext", caption);
    bar.classList.toggle("over", used > limit);
    bar.querySelector(".fill").style.width = `${Math.min(100, percent(used, limit))}%`;
    setText(bar.querySelector(".name"), name);
    setText(bar.querySelector(".caption"), caption);
  });
}

function showStatus(status) {
  const { tiers, kv, running, batch, waiting, queue, tokens_per_second: speed } = status;
  isChat = status.has_chat_template;
  document.title = `${status.model} · outsize`;
  setText($("model"), status.model);
  setText($("speed"), speed.toFixed(speed < 100 ? 1 : 0));
  const tierBars = tiers.map(({ name, used_bytes: used, budget_bytes: budget }) => (
    [name, used, budget, `${formatSize(used)} of ${formatSize(budget)}`]
  ));
  const kvBar = ["KV cache", kv.used, kv.total, `${Math.round(percent(kv.used, kv.total))}%`];
  showBars($("memory"), [...tierBars, kvBar]);
  showBars($("requests"), [
    ["Running", running, batch, `${running} of ${batch}`],
    ["Waiting", waiting, queue, `${waiting} of ${queue}`],
  ]);
  const advice = isChat
    ? "Ask anything."
    : "This model has no chat template, so it continues your text.";
  const contextTokens = status.context_tokens.toLocaleString("en");
  showState("ready", "Ready", `${advice} The context holds ${contextTokens} tokens.`);
}

function showHealth({ status, phase, progress }) {
  if (status === "draining") {
    showState("draining", "Shutting down", "The server takes no new requests.");
    return;
  }
  if (status === "failed") {
    showState("gone", "Server has failed", "Its terminal or log says why.");
    return;
  }
  const isKnown = typeof progress === "number";
  const label = (phase || "Loading") + (isKnown ? ` ${Math.floor(100 * progress)}%` : "");
  showState("loading", label, "The model is not ready yet.");
  if (isKnown) $("progress").value = progress;
  else $("progress").removeAttribute("value");
}

function showState(state, label, hint) {
  isReady = state === "ready";
  document.body.dataset.state = state;
  setText($("state"), label);
  setText($("hint"), hint);
  $("load").hidden = !isReady;
  $("progress").hidden = state !== "loading";
  $("send").disabled = !isReady;
}

async function poll() {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const health = await (await request("health", { signal })).json();
    if (health.status === "ready") {
      const response = await request("status", { signal });
      if (response.status === 401) {
        showState("gone", "Wrong key: reload", "Reload the page to enter the key.");
        return; // Polling on would ask for the key every second.
      }
      if (!response.ok) throw new Error(response.statusText);
      showStatus(await response.json());
    } else {
      showHealth(health);
    }
  } catch {
    showState("gone", "Server is gone", "The server does not answer. This page keeps trying.");
  }
  setTimeout(poll, POLL_MS);
}

// The chat

async function errorFrom(response) {
  const body = await response.json().catch(() => null);
  if (body?.error?.message) return new Error(body.error.message);
  if (response.status === 429) return new Error("The queue is full. Try again soon.");
  return new Error(`HTTP error ${response.status}.`);
}

/** Returns the route and the body that ask for the answer to `prompt`. */
function completionRequest(prompt) {
  const conversation = [...messages, { role: "user", content: prompt }];
  if (isChat) return { path: "v1/chat/completions", body: { messages: conversation } };
  const text = conversation.map((message) => message.content).join("");
  return { path: "v1/completions", body: { prompt: text, max_tokens: COMPLETION_TOKENS } };
}

/** Yields the choices of the streamed answer to `prompt`. Throws if the stream is cut short. */
async function* choices(prompt, signal) {
  const { path, body } = completionRequest(prompt);
  const lost = () => { throw new Error("The connection to the server was lost."); };
  const response = await request(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  }).catch(lost);
  if (!response.ok) throw await errorFrom(response);

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield* event.choices ?? [];
    }
  }
}

/** Makes a change to the log, and follows its end unless the reader has scrolled away. */
function following(change) {
  const scroller = $("scroller");
  const pixelsBelow = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  const wasAtEnd = pixelsBelow < NEAR_END_PIXELS;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setAnswering(controller) {
  const hadFocus = [$("send"), $("stop")].includes(document.activeElement);
  answering = controller;
  $("log").setAttribute("aria-busy", Boolean(controller));
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  if (hadFocus) $("draft").focus();
}

async function send(prompt) {
  const controller = new AbortController();
  const turn = copyOf("turn");
  const answer = turn.querySelector(".answer");
  const reasoning = turn.querySelector(".reasoning");
  const note = turn.querySelector(".note");
  turn.querySelector(".prompt").textContent = prompt;
  turn.setAttribute("aria-busy", true);
  $("draft").value = "";
  $("error").textContent = "";
  $("log").append(turn);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  setAnswering(controller);

  let failure = null;
  let ending = "";
  try {
    for await (const choice of choices(prompt, controller.signal)) {
      const { delta, text, finish_reason: reason } = choice;
      following(() => {
        answer.append(delta?.content ?? text ?? "");
        reasoning.append(delta?.reasoning_content ?? "");
        if (delta?.reasoning_content) reasoning.parentElement.hidden = false;
      });
      if (reason === "length") ending = "The answer reached the length limit.";
    }
    if (!ending && !answer.textContent) ending = "The answer is empty.";
  } catch (error) {
    failure = controller.signal.aborted ? "" : error.message;
    ending = controller.signal.aborted ? "Stopped." : "Cut short by an error.";
    controller.abort(); // or the server would go on writing for nobody
  }
  setAnswering(null);
  if (!turn.isConnected) return; // New chat

  turn.removeAttribute("aria-busy");
  following(() => {
    $("error").textContent = failure;
    note.textContent = ending;
  });
  if (failure !== null && !answer.textContent && !reasoning.textContent) {
    turn.remove();
    $("draft").value = [prompt, $("draft").value].filter(Boolean).join("\n");
  } else {
    messages.push({ role: "user", content: prompt });
    messages.push({ role: "assistant", content: answer.textContent });
  }
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const hasText = $("draft").value.trim() !== "";
  const canGoOn = !isChat && messages.length > 0; // With no new text, the model continues its own.
  if (isReady && !answering && (hasText || canGoOn)) send($("draft").value);
});

$("draft").addEventListener("keydown", (event) => {
  const isPhone = matchMedia("(pointer: coarse)").matches; // which has no Shift+Enter
  if (event.key === "Enter" && !isPhone && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("form").requestSubmit();
  }
});

$("stop").addEventListener("click", () => answering?.abort());

$("new").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  $("log").replaceChildren();
  $("error").textContent = "";
  $("draft").focus();
});

poll();
