"""The rules for tokenizing a long text in passages, so that memory does not grow with the text."""

from collections.abc import Collection, Iterator

from outsize.utils.text_files import cut_between_words

PASSAGE_CHARACTERS = 2048
"""The most of a long text that is tokenized at once."""
DUMMY_PREFIX = "a"
"""A word that is put before a passage from the middle of a text, and whose tokens are dropped.

Some tokenizers mark the start of a text, and would otherwise mark the start of each passage.
"""


def cut_outside_markers(text: str, markers: Collection[str]) -> Iterator[str]:
    """Yield `text` in passages, without cutting any of the markers, such as `<|im_end|>`.

    A passage ends before a space if it can. Text with no spaces is cut anywhere, and such a cut is
    moved back to the start of a marker that it would split.
    """
    start = 0
    planned_stop = 0
    for passage in cut_between_words([text], PASSAGE_CHARACTERS):
        planned_stop += len(passage)
        stop = planned_stop
        if not text.startswith(" ", planned_stop):
            for marker in markers:
                reach = len(marker) - 1
                search_start = max(start, planned_stop - reach)
                marker_start = text.find(marker, search_start, planned_stop + reach)
                if marker_start >= 0:
                    stop = min(stop, marker_start)
        yield text[start:stop]
        start = stop
