"""Turns prompts into requests, and lengths into workloads, with a model's own defaults."""

from dataclasses import replace

from outsize.errors import InputError
from outsize.inference.chat.chat_prompt import ChatPrompt
from outsize.inference.chat.settings import NO_CHAT_SETTINGS, ChatSettings
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.sampling_params import NO_EXTRAS, ExtraSamplingParams, SamplingParams
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.inference.tokenizer.tokenizer import Messages, Prompt
from outsize.options import require_positive

DEFAULT_NEW_TOKENS = 512
_DEFAULT_PROMPT_TOKENS = 64
_LEAD_TOKENS = 4  # of a prompt, that are decoded with its continuation to get the spacing right


def make_request(
    setup: Setup,
    prompt: Prompt,
    params: SamplingParams,
    *,
    raw: bool = False,
    chat: ChatSettings = NO_CHAT_SETTINGS,
    context_tokens: int | None = None,
    verbatim: bool = False,
) -> GenerationRequest:
    """Tokenize a prompt, and return a request whose answer ends at the context if not before.

    `chat` has any system message, tools and schema. The caller's plan must hold the request's
    `grammar_bytes` while it runs. With `verbatim`, messages reach the template unread and the
    answer is not parsed, as in a batch that version 0.1 began.
    """
    tokenizer = setup.tokenizer
    context_tokens = context_tokens or setup.context_limit
    chat = replace(chat, think=chat.think or params.thinking_level)
    messages = as_messages(setup, prompt, raw=raw)
    chat_prompt: ChatPrompt | None = None
    if messages and not verbatim:
        chat_prompt = setup.chat.turn(messages, chat, context_tokens - 1)
        prompt_ids = chat_prompt.token_ids
    else:
        _require_no_template_settings(chat)
        prompt_ids = tokenizer.encode(
            prompt, raw=raw, max_num_tokens=context_tokens - 1, think=chat.may_think
        )
        if chat.schema is not None:
            chat_prompt = setup.chat.continuation(prompt_ids, chat.schema, context_tokens - 1)

    lead_ids = [] if messages else prompt_ids[-_LEAD_TOKENS:]
    decode = chat_prompt.decode if chat_prompt else tokenizer.decode
    grammar_bytes = chat_prompt.grammar_bytes if chat_prompt else 0
    extras = NO_EXTRAS
    if chat_prompt and grammar_bytes:
        extras = ExtraSamplingParams(make_constraint=chat_prompt.grammar)
    room_tokens = context_tokens - len(prompt_ids)
    request = GenerationRequest(
        prompt_ids,
        max_new_tokens=min(params.max_new_tokens or DEFAULT_NEW_TOKENS, room_tokens),
        params=params,
        eos_ids=setup.text.eos_ids,
        detokenizer=Detokenizer(decode, params.stop_strings, lead_ids),
        extras=extras,
        parser=chat_prompt.reader() if chat_prompt else None,
    )
    request.grammar_bytes = grammar_bytes
    return request


def as_messages(setup: Setup, prompt: Prompt, *, raw: bool) -> Messages | None:
    """Return the conversation that a prompt stands for, or None if it skips the chat template."""
    if isinstance(prompt, str):
        uses_template = prompt and not raw and setup.tokenizer.has_chat_template
        return [{"role": "user", "content": prompt}] if uses_template else None
    if not isinstance(prompt, list | tuple) or all(type(item) is int for item in prompt):
        return None
    return prompt


def _require_no_template_settings(chat: ChatSettings) -> None:
    for name in ("system", "tools", "template_options"):
        if getattr(chat, name):
            raise InputError(
                f"{name} needs a chat template, and this prompt does not go through one. "
                "Give text or messages without --raw, and --chat-template if the model has none."
            )


def workload_for(
    setup: Setup, prompt_tokens: int | None, new_tokens: int | None, rows: int | None = None
) -> Workload:
    """Return the workload of `rows` prompts and answers of these lengths. None is the default."""
    require_positive("prompt_tokens", prompt_tokens)
    require_positive("max_new_tokens", new_tokens)
    require_positive("batch", rows)
    limit = setup.context_limit
    if prompt_tokens and prompt_tokens >= limit:
        raise InputError(
            f"--prompt-tokens is {prompt_tokens:,}, and the context is {limit:,} with the answer."
        )
    prompt_tokens = prompt_tokens or min(_DEFAULT_PROMPT_TOKENS, max(1, limit - 1))
    new_tokens = new_tokens or setup.text.sampling.max_new_tokens or DEFAULT_NEW_TOKENS
    new_tokens = max(1, min(new_tokens, limit - prompt_tokens))
    return Workload(
        context_tokens=setup.options.context or prompt_tokens + new_tokens,
        longest_prompt=prompt_tokens,
        typical_prompt=prompt_tokens,
        typical_answer=new_tokens,
        rows=rows or 1,
    )
