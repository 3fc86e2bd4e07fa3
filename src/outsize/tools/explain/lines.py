"""Strips what terminals, launchers and loggers put around a program's own output.

It also defines "squeezed" text, which the rest of the package matches messages in: lower case and
with no whitespace, so that a message reads the same wherever it was wrapped.
"""

import re
from typing import NamedTuple

# A terminal's escape sequences, in each way that logs spell the escape character.
_ESCAPE_SEQUENCE = re.compile(
    r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|#033|\u241b|\ufffd)\[[0-9;?]{0,30}[A-Za-z]"
    r"|\x1b\][^\a\x1b\n]*"
)
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]"
)
# Other kinds of space, and the boxes that rich draws around a traceback.
_BLANK = re.compile(r"[\t\xa0\u2000-\u200a\u202f\u2500-\u257f\u2771]")
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")

# One prefix of a line. Those in the group `source` tell which rank or process wrote it.
_PREFIX = re.compile(
    r"""\ *(?:
        (?P<source>
            \[(?:rank|default)\ ?\d+\]:?                # torchrun: [rank3]:
            | \[\d+,\d+\]<std\w+>:                      # mpirun: [1,3]<stderr>:
            | \([^()]{0,60}pid=\d+[^)]{0,40}\)          # Ray and vLLM: (Worker pid=3073)
            | (?:\d{1,4}|[a-z][\w.-]{0,30}\d|\d+(?:\.\d+){3}):(?=\ (?!\ *\d+x))  # srun and pdsh
            | [\w.-]{1,40}[-_]\d+\ +\|                  # docker compose: api-1 |
        )
        | \[?(?:\d{2,4}[-/])?\d\d[-/]\d\d[T\ ]          # a date and a time,
            \d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?
            (?:\ std(?:out|err)\ F)?                    # and what Kubernetes adds to them
        | \[?\d\d:\d\d:\d\d(?:[.,]\d+)?\]?              # a time alone
        | \d+\.\d\d\.\d{3}\.\d{3}\ [DIWE](?=\ )          # llama.cpp: 1.06.520.077 E
        | \[\ *\d+\.\d+\]                               # dmesg: [8412.77]
        | \[?[\w.]{1,60}\.py:\d+\]                      # a logger's file: [core.py:1108]
        | [A-Z][a-z]{2}\ +\d+\ \d\d:\d\d:\d\d\ \S+\ [\w.-]+(?:\[\d+\])?:  # syslog
        | \[?(?:ERROR|INFO|DEBUG|CRITICAL)\]?(?=\ )     # a logger's level
        | [|>]                                          # a quotation or an exception group
    )""",
    re.VERBOSE,
)

_TERMINAL_WIDTHS = range(40, 241)

# Text that was wrapped between words has many lines within this much of its longest.
_WORD_WRAP_CHARACTERS = 8


class LogLine(NamedTuple):
    """A line of a log, without its prefixes."""

    source: str
    """The prefix that names the rank or process that wrote it, or "" if the log does not say."""
    text: str


def clean_lines(text: str) -> list[LogLine]:
    """Split a piece of a log into its lines that are not blank, as their program wrote them."""
    lines = []
    source = ""
    for line in _join_folded_lines(_plain_text(text).split("\n")):
        start = 0
        sources = []
        while prefix := _PREFIX.match(line, start):
            start = prefix.end()
            sources.append(prefix["source"] or "")
        # The rest of a wrapped line has no prefix, and so keeps the source of the line before.
        source = "".join(sources) or source
        content = line[start:].strip()
        if content:
            lines.append(LogLine(source, content))
    return lines


def squeeze(text: str) -> str:
    """Return `text` in lower case and with no whitespace."""
    return "".join(text.lower().split())


def phrase(pattern: str) -> re.Pattern[str]:
    """Compile a pattern for squeezed text. The spaces in `pattern` are only for the reader."""
    return re.compile(pattern.replace(" ", ""))


def any_of(*patterns: str) -> str:
    """Return a pattern that matches whatever one of `patterns` does."""
    return "|".join(patterns)


def _plain_text(text: str) -> str:
    """Remove escape sequences and unprintable characters, and undo JSON's escapes."""
    text = _ESCAPE_SEQUENCE.sub("", text)
    text = text.replace("\\n", "\n").replace('\\"', '"')  # A traceback can be inside JSON.
    text = _UNPRINTABLE.sub("", text)
    return _BLANK.sub(" ", text).translate(_ASCII_PUNCTUATION)


def _join_folded_lines(lines: list[str]) -> list[str]:
    """Rejoin lines that a terminal cut in mid-word, which leaves many exactly as wide as it is."""
    width = max(map(len, lines))
    if width not in _TERMINAL_WIDTHS:
        return lines
    # Lines that differ only in their prefixes are one message, repeated.
    full = {line[width // 2 :] for line in lines if len(line) == width}
    nearly_full = {line for line in lines if width - _WORD_WRAP_CHARACTERS <= len(line) < width}
    if len(full) < max(2, len(nearly_full)):
        return lines
    joined = "".join(line if len(line) == width else f"{line}\n" for line in lines)
    return joined.split("\n")
