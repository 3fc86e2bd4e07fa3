"""Turns prompts into requests, and lengths into workloads, with a model's own defaults."""

from outsize.errors import InputError
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.inference.tokenizer.tokenizer import Prompt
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
    context_tokens: int | None = None,
) -> GenerationRequest:
    """Tokenize a prompt, and return a request whose answer ends at the context if not before."""
    tokenizer = setup.tokenizer
    context_tokens = context_tokens or setup.context_limit
    prompt_ids = tokenizer.encode(
        prompt, raw=raw, max_num_tokens=context_tokens - 1, think=not params.no_think
    )
    is_plain_text = isinstance(prompt, str) and (raw or not tokenizer.has_chat_template)
    is_continued = is_plain_text or isinstance(prompt[0], int)
    lead_ids = prompt_ids[-_LEAD_TOKENS:] if is_continued else []
    detokenizer = Detokenizer(tokenizer.decode, params.stop_strings, lead_ids)
    room_tokens = context_tokens - len(prompt_ids)
    max_new_tokens = min(params.max_new_tokens or DEFAULT_NEW_TOKENS, room_tokens)
    return GenerationRequest(prompt_ids, max_new_tokens, params, setup.text.eos_ids, detokenizer)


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
