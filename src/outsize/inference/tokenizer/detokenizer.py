"""Turns generated tokens into text one at a time, and watches for stop strings."""

from collections.abc import Callable, Sequence

_REPLACEMENT_CHARACTER = "\ufffd"  # The bytes of an incomplete character decode to this.
_MAX_TOKENS_PER_CHARACTER = 8  # After so many, the bytes are taken to be invalid and are shown.


class Detokenizer:
    """Streams one answer's text, and never shows half a character or the start of a stop string.

    A token's text can depend on the tokens before it. So each token is decoded in a window after
    the ones that were last decoded. `context_ids` starts that window with the last few tokens of a
    text that the answer continues, since some tokenizers drop the space before a text's first word.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop_strings: Sequence[str],
        context_ids: Sequence[int] = (),
    ) -> None:
        self._decode = decode
        self._stop_strings = stop_strings
        self._window = list(context_ids)
        self._num_context_tokens = len(context_ids)
        self._held_text = ""
        self.stop_string: str | None = None
        """The stop string that the text has reached."""

    @property
    def stopped(self) -> bool:
        """Whether the text has reached a stop string."""
        return self.stop_string is not None

    def add(self, token: int) -> str:
        """Take the next token, and return the text that becomes certain with it."""
        self._window.append(token)
        new_text = self._decode_new_tokens()
        if not new_text or self._ends_inside_character(new_text):
            return ""
        # The new tokens are the context of the next ones.
        self._window = self._window[self._num_context_tokens :]
        self._num_context_tokens = len(self._window)
        return self._release(new_text, is_final=False)

    def finish(self) -> str:
        """Return the text that was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        return self._release(self._decode_new_tokens(), is_final=True)

    def _decode_new_tokens(self) -> str:
        context = self._decode(self._window[: self._num_context_tokens])
        return self._decode(self._window)[len(context) :]

    def _ends_inside_character(self, new_text: str) -> bool:
        """Return whether further tokens may still complete the text's last character."""
        num_new_tokens = len(self._window) - self._num_context_tokens
        may_wait = num_new_tokens < _MAX_TOKENS_PER_CHARACTER
        return may_wait and new_text.endswith(_REPLACEMENT_CHARACTER)

    def _release(self, new_text: str, *, is_final: bool) -> str:
        """Return the text before any stop string, holding back a tail that may become one."""
        text = self._held_text + new_text
        if reached := [stop for stop in self._stop_strings if stop in text]:
            self.stop_string = min(reached, key=text.index)
            return text[: text.index(self.stop_string)]
        num_released = len(text) if is_final else self._partial_stop_start(text)
        self._held_text = text[num_released:]
        return text[:num_released]

    def _partial_stop_start(self, text: str) -> int:
        """Return where the tail of `text` starts to spell a stop string, or else its length."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return start
        return len(text)
