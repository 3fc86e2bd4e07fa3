"""`/v1/completions`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from outsize.inference.generation_request import TokenLogprobs
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.serve.choice import Choice
from outsize.serve.limits import MAX_LOGPROBS
from outsize.serve.parsed_request import (
    PROMPT_TOKEN_BYTES,
    Json,
    ServedModel,
    blaming,
    require_few_choices,
    require_room,
)
from outsize.serve.protocols.fields import checked, read_prompts
from outsize.serve.protocols.openai import (
    CommonFields,
    Completion,
    new_tokens_for,
    read_wishes,
    refuse_unsupported,
    reseeded,
)

_TYPICAL_NEW_TOKENS = 16  # OpenAI's default


class _Fields(CommonFields):
    prompt: Any
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None


@dataclass
class _Told:
    """How much of a choice has been sent."""

    has_begun: bool = False
    pieces: int = 0
    scores: int = 0
    offset: int = 0


class TextCompletion(Completion):
    id_prefix, object_names = "cmpl", ("text_completion", "text_completion")

    def __init__(self, given: Json, served: ServedModel) -> None:
        given = {
            name: value for name, value in given.items() if name != "logprobs" or value is not False
        }
        refuse_unsupported(
            given,
            "tools",
            *["response_format"] * (given.get("response_format") != {"type": "text"}),
        )
        super().__init__(fields := checked(_Fields, given), served)
        prompts = read_prompts(fields.prompt, served.vocabulary_size)
        require_few_choices(len(prompts), fields.n, "n")
        self._choice_params = read_wishes(fields, served).with_extras(
            top_logprobs=fields.logprobs, scores_prompt=fields.echo
        )
        self._prompts: list[tuple[list[int], int]] = []
        self._told = defaultdict[int, _Told](_Told)
        self.question_bytes = self.answer_bytes = 0
        for prompt in prompts:
            with blaming("prompt"):
                token_ids = served.tokenizer.encode(
                    prompt, raw=True, max_num_tokens=served.limits.context_tokens - 1
                )
            new_tokens = new_tokens_for(
                len(token_ids), fields.max_tokens, _TYPICAL_NEW_TOKENS, "max_tokens", served
            )
            self._prompts.append((token_ids, new_tokens))
            self.question_bytes += len(token_ids) * PROMPT_TOKEN_BYTES
            self.answer_bytes += fields.n * self._choice_params.max_bytes(
                len(token_ids), new_tokens
            )
            require_room(self, served.limits)

    def make_choices(self) -> list[Choice]:
        served, stops = self._served, self._choice_params.sampling.stop_strings
        return [
            Choice(
                ids,
                count,
                reseeded(self._choice_params, n),
                served.eos_ids,
                Detokenizer(served.tokenizer.decode, stops, ids[-4:]),
            )
            for ids, count in self._prompts
            for n in range(self._n)
        ]

    def whole_choice(self, index: int, choice: Choice) -> Json:
        return {"logprobs": None} | next(self.news_of(index, choice, True))

    def news_of(self, index: int, choice: Choice, has_ended: bool) -> Iterator[Json]:
        told, pieces = self._told[index], choice.pieces[self._told[index].pieces :]
        if not (pieces or has_ended):
            return
        echoes = self._choice_params.extras.scores_prompt and not told.has_begun
        prompt = (
            self._served.tokenizer.decode(choice.token_ids[: choice.prompt_tokens])
            if told.pieces == 0
            else ""
        )
        item: Json = {"text": prompt * echoes + "".join(pieces)}
        if self._choice_params.extras.top_logprobs is not None:
            told.offset = told.offset if told.has_begun or echoes else len(prompt)
            scores = choice.scores[told.scores :]
            item["logprobs"] = self._logprobs(scores, choice.token_ids[:echoes], told)
            told.scores += len(scores)
        told.has_begun, told.pieces = True, told.pieces + len(pieces)
        yield item | {"finish_reason": choice.finish_reason if has_ended else None}

    def _logprobs(self, scores: list[TokenLogprobs], unscored: list[int], told: _Told) -> Json:
        served, token_ids = self._served, unscored + [score.token for score in scores]
        spell, nothing = served.spell, [None] * len(unscored)
        *offsets, told.offset = served.offsets([*token_ids, 0], told.offset)
        return {
            "tokens": list(map(spell, token_ids)),
            "token_logprobs": [*nothing, *(score.logprob for score in scores)],
            "top_logprobs": [
                *nothing,
                *(served.by_text([*score.best, score[:2]]) for score in scores),
            ],
            "text_offset": offsets,
        }
