"""What the APIs need to know about the model in order to read requests and format responses."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.serve.limits import ServerLimits


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """The model's name, tokenizer, defaults and limits. It gives no access to the engine."""

    name: str
    tokenizer: Tokenizer
    chat_renderer: ChatRenderer
    default_sampling: SamplingParams
    eos_ids: Collection[int]
    vocabulary_size: int
    limits: ServerLimits
    think: str | None
    """The level of reasoning for a chat that does not ask for one."""

    def token_text(self, token: int) -> str:
        """Return the text of one token, even if it is a special one."""
        if not self.tokenizer.exists:
            return self.tokenizer.decode([token])
        decode = partial(self.tokenizer.backend.decode, clean_up_tokenization_spaces=False)
        # It is decoded after a word, since some tokenizers drop the space that starts a text.
        text: str = decode([*self._word_ids, token])
        return text.removeprefix(decode(self._word_ids))

    @cached_property
    def _word_ids(self) -> list[int]:
        return list(self.tokenizer.backend.encode("a", add_special_tokens=False))

    def text_offsets(self, token_ids: Iterable[int], start: int = 0) -> list[int]:
        """Return where each token begins in their text, and last where that text ends."""
        detokenizer = Detokenizer(self.tokenizer.decode, ())
        offsets = [start]
        for token in token_ids:
            offsets.append(offsets[-1] + len(detokenizer.add(token)))
        return offsets

    def logprobs_by_text(self, logprobs: Sequence[tuple[int, float]]) -> dict[str, float]:
        """Map each token's text to its logprob. Of tokens with the same text, the first counts."""
        by_text: dict[str, float] = {}
        for token, logprob in logprobs:
            by_text.setdefault(self.token_text(token), logprob)
        return by_text
