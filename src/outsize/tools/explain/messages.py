"""Finds the message that an engine, a launcher or the kernel wrote when memory ran out.

The messages themselves are in messages.toml.
"""

import re
import tomllib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from outsize.tools.explain.lines import LogLine, any_of, phrase, squeeze
from outsize.tools.explain.verdict import WEAK, Cause, Evidence


class MessageKind(StrEnum):
    """A family of messages that are read in the same way."""

    GPU_ALLOCATOR = auto()
    """PyTorch or XLA could not allocate on a GPU, and gives its figures."""
    CPU_ALLOCATOR = auto()
    """An allocation in RAM was refused."""
    GGML = auto()
    """llama.cpp could not allocate a buffer."""
    SHORT_POOL = auto()
    """A server's KV pool cannot hold one sequence of the whole context."""
    NO_POOL = auto()
    """A server has nothing left for a KV pool."""
    BUSY_GPU = auto()
    """A server found less free memory than it expected as it started."""
    REFUSED_LOAD = auto()
    """An engine expected a model not to fit, and did not load it."""
    METAL_BUFFER = auto()
    """One tensor was larger than Metal allows."""
    FULL_DEVICE = auto()
    """Metal ran out of memory as it computed."""
    STATED = auto()
    """The message shows its cause by itself."""
    OOM_KILLER = auto()
    """The kernel or a scheduler says that it killed the process for lack of RAM."""
    GPU_DRIVER = auto()
    """A GPU had no memory left, and the message gives no figures."""
    WARM_UP = auto()
    """TGI failed in its warm-up."""
    BUS_ERROR = auto()
    """The process died of SIGBUS."""
    KILLED = auto()
    """The process died of SIGKILL, and the message does not say why."""
    UNPLACED = auto()
    """Some program speaks of a lack of memory, in words that are not known."""


_DATA = tomllib.loads(Path(__file__).with_name("messages.toml").read_text(encoding="utf-8"))
HINTS = tuple(_DATA["hints"])
OTHER_ERROR = phrase(any_of(*(any_of(*entry["patterns"]) for entry in _DATA["other_errors"])))
_ENTRIES_BY_VAGUENESS = [
    [entry for entry in _DATA["messages"] if entry.get("vagueness", 0) == vagueness]
    for vagueness in range(4)
]

# A shell's "Killed" is told from prose by its case and spacing, so it is not matched squeezed.
_SHELL_KILLED = re.compile(r"Killed(?:: 9)?$|(?:^|\d )Killed(?: {2,}| python| \S{0,200}/)")

# Lines that speak of memory without the job having died: recoveries, source code and advice.
_NOT_A_FAILURE = re.compile(
    any_of(
        r"retrying",
        r"trying again",
        r"(skipping|reducing) (this |the )?batch",
        r"falling back",
        r"pinned memory",
        r"if you (run|are running|get|see|encounter)",
        r"^(except|if|#) ",
        r"(avoid|prevent|cause|lead to|encounter|run into) (an? )?(CUDA|HIP) out of",
    ),
    re.IGNORECASE,
)

# llama.cpp goes on after these, which stand on the line before its message, or soon after it.
PINNED_WARNING = re.compile(r"failed to allocate.{0,30} pinned memory", re.IGNORECASE)
_RECOVERY = re.compile(r"retrying without pipeline parallelism")
_RECOVERY_LINES = 5

# A line may be as long as the log, so a message's text is limited, before its match and in all.
_LEAD_CHARACTERS = 300
_MESSAGE_CHARACTERS = 1500
_MESSAGE_LINES = 60


@dataclass(frozen=True)
class LogMessage:
    """A message that reports a failure."""

    kind: MessageKind
    vagueness: int
    """0 for the messages that say most, and more for those that may only echo another."""
    line_index: int
    text: str
    """The squeezed message from the start of its line, with what the same rank wrote next."""
    evidence: tuple[Evidence, ...]
    """What a message of the kind `STATED` shows."""


def find_message(lines: Sequence[LogLine], ignored_tail_characters: int = 0) -> LogMessage | None:
    """Return the first of the clearest messages in `lines`, or None if there is none.

    The last `ignored_tail_characters` of the squeezed text are not searched.
    """
    squeezed_lines = _squeeze_lines(lines)
    text = "".join(squeezed_lines)
    line_starts = list(accumulate(map(len, squeezed_lines), initial=0))
    stop = len(text) - ignored_tail_characters

    for vagueness, entries in enumerate(_ENTRIES_BY_VAGUENESS):
        matches = []
        for entry in entries:
            pattern = phrase(any_of(*entry["patterns"]))
            matches += [(match.start(), entry) for match in pattern.finditer(text, 0, stop)]
            if entry["kind"] == MessageKind.KILLED:
                for index, line in enumerate(lines):
                    if _SHELL_KILLED.search(line.text):
                        matches.append((line_starts[index], entry))

        for position, entry in sorted(matches, key=lambda match: match[0]):
            index = bisect_right(line_starts, position) - 1
            if _is_failure(lines, index):
                message_text = _message_text(lines, index, position - line_starts[index])
                kind = MessageKind(entry["kind"])
                return LogMessage(kind, vagueness, index, message_text, _stated_evidence(entry))
    return None


def _is_failure(lines: Sequence[LogLine], index: int) -> bool:
    """Return whether a line that speaks of memory reports the end of the job."""
    text = lines[index].text[-_MESSAGE_CHARACTERS:]
    if _NOT_A_FAILURE.search(text):
        return False
    previous = lines[index - 1].text[-_MESSAGE_CHARACTERS:] if index else ""
    if PINNED_WARNING.search(previous) and "vk::" in text:
        return False
    return not any(_RECOVERY.search(line.text) for line in lines[index : index + _RECOVERY_LINES])


def _stated_evidence(entry: dict[str, Any]) -> tuple[Evidence, ...]:
    if "cause" not in entry:
        return ()
    evidence = Evidence(Cause(entry["cause"]), entry["weight"], entry["text"])
    if "also" not in entry:
        return (evidence,)
    return evidence, Evidence(Cause(entry["also"]), WEAK, entry["text"])


def _squeeze_lines(lines: Sequence[LogLine]) -> list[str]:
    """Squeeze each line. A bar keeps a number at its end from running into the next line's."""
    texts = [squeeze(line.text) for line in lines]
    squeezed_lines = []
    for text, next_text in pairwise([*texts, "."]):
        joins_numbers = (text[-1:] + next_text[:1]).isdigit()
        squeezed_lines.append(f"{text}|" if joins_numbers else text)
    return squeezed_lines


def _message_text(lines: Sequence[LogLine], index: int, offset: int) -> str:
    """Return the squeezed text of the message that matched `offset` characters into a line."""
    source = lines[index].source
    following = lines[index : index + _MESSAGE_LINES]
    text = "".join(squeeze(line.text) for line in following if line.source == source)
    start = max(0, offset - _LEAD_CHARACTERS)
    return text[start : start + _MESSAGE_CHARACTERS]
