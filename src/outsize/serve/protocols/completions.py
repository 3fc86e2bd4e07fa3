"""OpenAI's `/v1/completions`, which continues text or token ids."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from outsize.inference.generation_request import TokenLogprobs
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.serve.choice import Choice, TokenizedPrompt
from outsize.serve.http_error import HttpError
from outsize.serve.limits import MAX_LOGPROBS, PROMPT_TOKEN_BYTES
from outsize.serve.parsed_request import Json
from outsize.serve.protocols.fields import blame_field, read_prompts, require_few_choices, validate
from outsize.serve.protocols.openai import OpenAICompletion
from outsize.serve.protocols.openai_fields import (
    CommonFields,
    read_choice_params,
    refuse_unsupported,
)
from outsize.serve.served_model import ServedModel

_DEFAULT_NEW_TOKENS = 16  # as at OpenAI
_LEAD_TOKENS = 4  # of a prompt, that are decoded with its continuation to get the spacing right


class _TextFields(CommonFields):
    """The body of a request."""

    prompt: Any
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None


@dataclass
class _Cursor:
    """How much of a choice has been sent."""

    has_begun: bool = False
    num_pieces: int = 0
    num_scores: int = 0
    text_offset: int = 0
    """Where the next token begins, in the prompt's text followed by the answer's."""


class TextCompletion(OpenAICompletion):
    """A request for `n` continuations of each of its prompts."""

    id_prefix = "cmpl"
    response_object = "text_completion"
    event_object = "text_completion"

    def __init__(self, body: Json, served: ServedModel) -> None:
        fields = _read_fields(body)
        super().__init__(fields, served)
        prompts = read_prompts(fields.prompt, served.vocabulary_size)
        require_few_choices(len(prompts), fields.n, "n")
        params = read_choice_params(fields, served)
        self._params = params.with_extras(top_logprobs=fields.logprobs, scores_prompt=fields.echo)
        self._cursors = defaultdict[int, _Cursor](_Cursor)
        self._prompts: list[TokenizedPrompt] = []
        for prompt in prompts:
            tokenized = self._tokenize(prompt, fields.max_tokens)
            self._prompts.append(tokenized)
            self.request_bytes += len(tokenized.token_ids) * PROMPT_TOKEN_BYTES
            self.response_bytes += fields.n * self._params.max_bytes(tokenized)
            self.require_fits(served.limits)  # before the next prompt takes more

    def _tokenize(self, prompt: str | list[int], max_tokens: int | None) -> TokenizedPrompt:
        tokenizer = self._served.tokenizer
        context_tokens = self._served.limits.context_tokens
        with blame_field("prompt"):
            token_ids = tokenizer.encode(prompt, raw=True, max_num_tokens=context_tokens - 1)
        room_tokens = context_tokens - len(token_ids)
        if max_tokens is None:
            return TokenizedPrompt(token_ids, min(_DEFAULT_NEW_TOKENS, room_tokens))
        if max_tokens > room_tokens:  # Unlike a chat's, it is not cut. Programs rely on this error.
            message = (
                f"max_tokens: {max_tokens:,} after a prompt of {len(token_ids):,} tokens "
                f"is more than the context of {context_tokens:,}. "
                "Lower it, or raise the server's --context if the model allows."
            )
            raise HttpError(400, message, "max_tokens", is_too_long=True)
        return TokenizedPrompt(token_ids, max_tokens)

    def make_choices(self) -> list[Choice]:
        """Return `n` choices for each prompt."""
        served = self._served
        stop_strings = self._params.sampling.stop_strings
        choices = []
        for prompt in self._prompts:
            lead_ids = prompt.token_ids[-_LEAD_TOKENS:]
            for number in range(self._choices_per_prompt):
                params = self._params.reseeded(number)
                detokenizer = Detokenizer(served.tokenizer.decode, stop_strings, lead_ids)
                choices.append(Choice(prompt, params, served.eos_ids, detokenizer))
        return choices

    def format_choice(self, index: int, choice: Choice) -> Json:
        """Return a choice's text, logprobs and finish reason."""
        [update] = self.format_updates(index, choice, has_ended=True)
        return {"logprobs": None} | update

    def format_updates(self, index: int, choice: Choice, has_ended: bool) -> list[Json]:
        """Return one update with a choice's new text, or none if there is nothing to say."""
        cursor = self._cursors[index]
        new_pieces = choice.pieces[cursor.num_pieces :]
        if not new_pieces and not has_ended:
            return []
        cursor.num_pieces += len(new_pieces)
        text = "".join(new_pieces)

        unscored_ids = []
        if not cursor.has_begun:
            cursor.has_begun = True
            prompt_text = self._served.tokenizer.decode(choice.token_ids[: choice.prompt_tokens])
            if self._params.extras.scores_prompt:  # The request asked for `echo`.
                text = prompt_text + text
                unscored_ids = choice.token_ids[:1]  # Nothing comes before it to predict it.
            else:
                cursor.text_offset = len(prompt_text)

        update: Json = {"text": text}
        if self._params.extras.top_logprobs is not None:
            update["logprobs"] = self._format_new_logprobs(choice, unscored_ids, cursor)
        update["finish_reason"] = choice.finish_reason if has_ended else None
        return [update]

    def _format_new_logprobs(
        self, choice: Choice, unscored_ids: list[int], cursor: _Cursor
    ) -> Json:
        """Format `unscored_ids` and then the scores after `cursor`, and move it past them."""
        scores = choice.scores[cursor.num_scores :]
        cursor.num_scores += len(scores)
        token_ids = unscored_ids + [score.token for score in scores]
        offsets = self._served.text_offsets(token_ids, cursor.text_offset)
        cursor.text_offset = offsets.pop()
        nulls = [None] * len(unscored_ids)
        return {
            "tokens": [self._served.token_text(token) for token in token_ids],
            "token_logprobs": nulls + [score.logprob for score in scores],
            "top_logprobs": nulls + [self._top_logprobs(score) for score in scores],
            "text_offset": offsets,
        }

    def _top_logprobs(self, score: TokenLogprobs) -> dict[str, float]:
        """Return the likeliest tokens and, as OpenAI does, the chosen one as well."""
        return self._served.logprobs_by_text([*score.best, (score.token, score.logprob)])


def _read_fields(body: Json) -> _TextFields:
    """Validate a body. It may have fields of the chat route if they ask for nothing."""
    if body.get("logprobs") is False:
        body = {name: value for name, value in body.items() if name != "logprobs"}
    chat_only_fields = ["tools"]
    if body.get("response_format") != {"type": "text"}:
        chat_only_fields.append("response_format")
    refuse_unsupported(body, also=chat_only_fields)
    return validate(_TextFields, body)
