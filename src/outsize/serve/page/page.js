// Whatever comes from the server is shown as text, never as HTML.

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const COMPLETION_TOKENS = 256;

const $ = (id) => document.getElementById(id);
const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);

let isReady = false;
let isChat = true; // false for a model without a chat template, which continues the text so far
let messages = [];
let answering = null; // the AbortController of the request in flight

/** Writes only a change, or a screen reader would repeat it and a selection would be lost at each poll. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function request(path, options) {
  // fetch refuses a URL with credentials, which a relative one inherits from http://user:key@host/.
  return fetch(new URL(path, location.origin + location.pathname), { cache: "no-store", ...options });
}

// The load

function formatSize(bytes) {
  for (const [unit, power, digits] of [["TiB", 4, 2], ["GiB", 3, 2], ["MiB", 2, 0], ["KiB", 1, 0]]) {
    if (bytes >= 1024 ** power) return `${(bytes / 1024 ** power).toFixed(digits)} ${unit}`;
  }
  return `${bytes} B`;
}

function showBars(parent, bars) {
  if (parent.children.length !== bars.length) parent.replaceChildren(...bars.map(() => copyOf("bar")));
  bars.forEach(([name, used, limit, caption], i) => {
    const bar = parent.children[i];
    const aria = { label: name, valuenow: Math.min(used, limit), valuemax: limit, valuetext: caption };
    for (const [key, value] of Object.entries(aria)) bar.setAttribute(`aria-${key}`, value);
    bar.classList.toggle("over", used > limit);
    bar.querySelector(".fill").style.width = `${Math.min(100, (100 * used) / (limit || 1))}%`;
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
  showBars($("memory"), [
    ...tiers.map(({ name, used_bytes: used, budget_bytes: budget }) => (
      [name, used, budget, `${formatSize(used)} of ${formatSize(budget)}`]
    )),
    ["KV cache", kv.used, kv.total, `${Math.round((100 * kv.used) / (kv.total || 1))}%`],
  ]);
  showBars($("requests"), [
    ["Running", running, batch, `${running} of ${batch}`],
    ["Waiting", waiting, queue, `${waiting} of ${queue}`],
  ]);
  const advice = isChat ? "Ask anything." : "This model has no chat template, so it continues your text.";
  showState("ready", "Ready", `${advice} The context holds ${status.context_tokens.toLocaleString("en")} tokens.`);
}

function showHealth({ status, phase, progress }) {
  if (status === "draining") return showState("draining", "Shutting down", "The server takes no new requests.");
  if (status === "failed") return showState("gone", "Server has failed", "Its terminal or log says why.");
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
      // Polling on would ask for the key every second.
      if (response.status === 401) return showState("gone", "Wrong key: reload", "Reload the page to enter the key.");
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

async function refusal(response) {
  const body = await response.json().catch(() => null);
  const fallback = response.status === 429 ? "The queue is full. Try again soon." : `HTTP error ${response.status}.`;
  return new Error(body?.error?.message || fallback);
}

/** Yields the choices of the streamed answer to `prompt`. Throws unless the stream reaches its end. */
async function* choices(prompt, signal) {
  const all = [...messages, { role: "user", content: prompt }];
  const [path, body] = isChat
    ? ["v1/chat/completions", { messages: all }]
    : ["v1/completions", { prompt: all.map((message) => message.content).join(""), max_tokens: COMPLETION_TOKENS }];
  const lost = () => { throw new Error("The connection to the server was lost."); };
  const response = await request(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  }).catch(lost);
  if (!response.ok) throw await refusal(response);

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
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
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
  const [answer, reasoning, note] = [".answer", ".reasoning", ".note"].map((name) => turn.querySelector(name));
  turn.querySelector(".prompt").textContent = prompt;
  turn.setAttribute("aria-busy", true);
  $("draft").value = $("error").textContent = "";
  $("log").append(turn);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  setAnswering(controller);

  let failure = null;
  let ending = "";
  try {
    for await (const { delta, text, finish_reason: reason } of choices(prompt, controller.signal)) {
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
    messages.push({ role: "user", content: prompt }, { role: "assistant", content: answer.textContent });
  }
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const hasText = $("draft").value.trim() || (!isChat && messages.length); // nothing new means: go on
  if (isReady && !answering && hasText) send($("draft").value);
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
