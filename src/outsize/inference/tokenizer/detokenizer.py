"""Turns tokens into text as they come, never showing half a character or the start of a stop string."""

from collections.abc import Callable, Sequence


class Detokenizer:
    """`lead` is a few tokens that come before: some tokenizers drop the space of a text's first word."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], lead: Sequence[int] = ()
    ) -> None:
        self._decode, self._stops = decode, stops
        self._window, self._num_decoded = list(lead), len(lead)
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._window.append(token)
        fresh = self._undecoded()
        if not fresh or (fresh.endswith("\ufffd") and len(self._window) - self._num_decoded < 8):
            return ""
        self._window = self._window[self._num_decoded :]
        self._num_decoded = len(self._window)
        return self._release(fresh, final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._undecoded(), final=True)

    def _undecoded(self) -> str:
        return self._decode(self._window)[len(self._decode(self._window[: self._num_decoded])) :]

    def _release(self, fresh: str, final: bool) -> str:
        text = self._held + fresh
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        cut = len(text) if final else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
