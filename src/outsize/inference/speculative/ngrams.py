"""Proposes draft tokens by n-gram matching, also known as prompt lookup.

If a text's last tokens occurred earlier in it, it may go on as it did there.
"""

import sys
from collections.abc import Sequence

from outsize.inference.speculative.draft_tree import NGRAM_SOURCE, DraftNode

_MAX_SEARCHED_TOKENS = 8192
# The confidence in the token that follows a match of 1, 2, ... tokens.
_CONFIDENCES = (0.15, 0.35, 0.5, 0.65, 0.75, 0.8, 0.85, 0.9)
_MAX_MATCH_TOKENS = len(_CONFIDENCES)


def add_ngrams(root: DraftNode, token_ids: Sequence[int], max_depth: int) -> None:
    """Add below `root` a chain of the `max_depth` tokens that followed the longest match."""
    recent_ids = token_ids[-_MAX_SEARCHED_TOKENS:]
    num_matched, match_stop = _find_longest_match(recent_ids)
    if num_matched == 0:
        return
    # A continuation that runs into the end of the text repeats itself from there.
    period = len(recent_ids) - match_stop
    node = root
    for offset in range(max_depth):
        token = recent_ids[match_stop + offset % period]
        match_length = min(num_matched + offset, _MAX_MATCH_TOKENS)
        node = node.add_child(token, NGRAM_SOURCE, _CONFIDENCES[match_length - 1])


def _find_longest_match(token_ids: Sequence[int]) -> tuple[int, int]:
    """Find the latest earlier occurrence of the longest suffix. Return its length and its stop."""
    # Python searches strings fast, so each token becomes a character.
    text = "".join([chr(token % sys.maxunicode) for token in token_ids])
    num_matched = 0
    match_stop = 0
    for length in range(1, _MAX_MATCH_TOKENS + 1):
        start = text.rfind(text[-length:], 0, -1)
        if start < 0:
            break
        num_matched = length
        match_stop = start + length
    return num_matched, match_stop
