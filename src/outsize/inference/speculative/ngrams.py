"""Guesses that a text goes on as it did the last time that it ended this way."""

import sys
from collections.abc import Sequence

from outsize.inference.speculative.draft_tree import DraftNode

_SEARCHED_TOKENS = 8192
_CLAIMS = 0.15, 0.35, 0.5, 0.65, 0.75, 0.8, 0.85, 0.9  # by the length of the match


def add_ngrams(root: DraftNode, token_ids: Sequence[int], max_depth: int) -> None:
    recent = token_ids[-_SEARCHED_TOKENS:]
    text = "".join([chr(token % sys.maxunicode) for token in recent])  # which Python searches fast
    length = after = 0
    while length < len(_CLAIMS) and (at := text.rfind(text[-length - 1 :], 0, -1)) >= 0:
        length, after = length + 1, at + length + 1
    for step in range(max_depth if length else 0):
        token = recent[
            after + step % (len(recent) - after)
        ]  # a match that runs into its own copy repeats
        root = root.add(token, "n-grams", _CLAIMS[min(length + step, len(_CLAIMS)) - 1])
