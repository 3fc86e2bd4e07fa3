"""A request that has been understood: what it will cost, its choices, and how to word them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from outsize.errors import FieldError, InputError
from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.serve.choice import Choice
from outsize.serve.limits import MAX_CHOICES, ServerLimits
from outsize.utils.units import format_size

Json = dict[str, Any]
PROMPT_TOKEN_BYTES = 40  # in a list


@dataclass(frozen=True)
class ServedModel:
    """The model, as the APIs see it."""

    name: str
    tokenizer: Tokenizer
    chat: ChatRenderer
    sampling: SamplingParams
    eos_ids: Collection[int]
    vocabulary_size: int
    limits: ServerLimits

    def offsets(self, token_ids: Iterable[int], start: int = 0) -> list[int]:
        """Where in their text each token begins."""
        text, offsets = Detokenizer(self.tokenizer.decode, ()), []
        for token in token_ids:
            offsets.append(start)
            start += len(text.add(token))
        return offsets

    def spell(self, token: int) -> str:
        """After a word, since some tokenizers drop the space that starts a text. Special tokens are kept."""
        if not self.tokenizer.exists:
            return self.tokenizer.decode([token])
        decode = partial(self.tokenizer.backend.decode, clean_up_tokenization_spaces=False)
        return str(decode([*self._word, token]).removeprefix(decode(self._word)))

    @cached_property
    def _word(self) -> list[int]:
        return list(self.tokenizer.backend.encode("a", add_special_tokens=False))

    def by_text(self, logprobs: Sequence[tuple[int, float]]) -> dict[str, float]:
        """Of tokens that are spelled alike, the first counts."""
        found: dict[str, float] = {}
        for token, logprob in logprobs:
            found.setdefault(self.spell(token), logprob)
        return found


class ParsedRequest(ABC):
    is_streamed = False
    question_bytes: int
    """What it holds by itself."""
    answer_bytes: int
    """What its choices and its response will."""

    @abstractmethod
    def make_choices(self) -> list[Choice]: ...

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> Json:
        """The response, once they have all ended."""

    def news(self, choices: Sequence[Choice]) -> Iterator[Json]:
        """The events of a stream that are new since the last call."""
        raise NotImplementedError


def require_room(order: ParsedRequest, limits: ServerLimits) -> None:
    """One that could never be admitted is refused, rather than left to wait."""
    if order.question_bytes > limits.questions_bytes:
        raise FieldError(
            "prompt", "the prompts are too many tokens for one request. Send fewer at a time."
        )
    if order.answer_bytes > limits.answers_bytes:
        sizes = f"{format_size(order.answer_bytes)}, and the budget leaves {format_size(limits.answers_bytes)}"
        raise FieldError(
            "max_tokens",
            f"the answers could take {sizes}. Lower it, n, logprobs or the prompts' number.",
        )


def require_few_choices(prompts: int, each: int, field: str) -> None:
    if prompts * each > MAX_CHOICES:
        raise FieldError(
            field,
            f"{each} for each of {prompts} prompts is more than the limit of {MAX_CHOICES} in all.",
        )


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except FieldError:
        raise
    except InputError as error:
        raise FieldError(field, str(error)) from None
