// Asks for the answer to a chat's last turn, after as many earlier turns as the context holds.

import { streamEvents } from "./server.js";

const COMPLETION_TOKENS = 256;
const MAX_ROOM_TOKENS = 512; // An answer gets this much room, or a quarter of a small context.
const CHARACTERS_PER_TOKEN = 4; // This is for text that the server has not counted.

const seenTurns = (chat) => chat.turns.slice(chat.firstSeen);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const roomTokens = (model) => Math.min(MAX_ROOM_TOKENS, Math.ceil(model.context_tokens / 4));

function tokensOf(turn) {
  return turn.tokens ?? (turn.prompt.length + turn.answer.length) / CHARACTERS_PER_TOKEN;
}

/**
 * Forgets old turns if the answer would lack room. It goes down to half the context, since the
 * server has to read the whole prompt again each time that its start changes.
 */
function makeRoom(chat, model) {
  const numTokens = () => sum(seenTurns(chat).map(tokensOf));
  if (numTokens() + roomTokens(model) <= model.context_tokens) return;
  while (seenTurns(chat).length > 1 && numTokens() > model.context_tokens / 2) chat.firstSeen += 1;
}

function completionRequest(chat, model) {
  const messages = seenTurns(chat).flatMap((turn) => [
    { role: "user", content: turn.prompt },
    { role: "assistant", content: turn.answer },
  ]).slice(0, -1);
  if (model.has_chat_template) return ["v1/chat/completions", { messages }];
  const prompt = messages.map((message) => message.content).join("");
  return ["v1/completions", { prompt, max_tokens: Math.min(COMPLETION_TOKENS, roomTokens(model)) }];
}

/** Notes what the last turn adds to later prompts, which leave its reasoning out. */
function countTokens(chat, usage) {
  const turn = chat.turns.at(-1);
  const earlierTokens = sum(seenTurns(chat).slice(0, -1).map(tokensOf));
  const answerShare = turn.answer.length / (turn.answer.length + turn.reasoning.length || 1);
  turn.tokens = Math.max(0, usage.prompt_tokens - earlierTokens) + usage.completion_tokens * answerShare;
}

async function readAnswer(chat, model, { requestId, signal, onChange }) {
  const turn = chat.turns.at(-1);
  const [path, body] = completionRequest(chat, model);
  let isCut = false;
  let fillsContext = false;
  for await (const { choices, usage } of streamEvents(path, body, requestId, signal)) {
    for (const { delta, text, finish_reason: reason } of choices ?? []) {
      turn.answer += delta?.content ?? text ?? "";
      turn.reasoning += delta?.reasoning_content ?? "";
      isCut ||= reason === "length";
    }
    if (usage) {
      countTokens(chat, usage);
      fillsContext = usage.total_tokens >= model.context_tokens - 1;
    }
    if (turn.answer || turn.reasoning) turn.note = turn.answer ? "" : "Thinking…";
    onChange();
  }
  if (isCut && fillsContext) return "The answer stops here because the model's context is full.";
  if (isCut) return "The answer reached the length limit.";
  return turn.answer ? "" : "The answer is empty.";
}

/**
 * Fills in the last turn, calling `options.onChange` as it grows, and returns a note on how it
 * ended. `model` is the body of `/status`.
 */
export async function answerLastTurn(chat, model, options) {
  makeRoom(chat, model);
  while (true) {
    options.onChange();
    try {
      return await readAnswer(chat, model, options);
    } catch (error) {
      if (error.kind !== "too long" || seenTurns(chat).length === 1) throw error;
      chat.firstSeen += 1;
    }
  }
}
