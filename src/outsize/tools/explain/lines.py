"""Takes off what terminals, launchers and loggers put around a program's words."""

import re
from typing import NamedTuple

_ESCAPE = re.compile(
    r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|#033|\u241b|\ufffd)\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\a\x1b\n]*"
)
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]"
)
_BLANK = re.compile(
    r"[\t\xa0\u2000-\u200a\u202f\u2500-\u257f\u2771]"
)  # with the boxes that rich draws
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")
_PREFIX = re.compile(
    r"""\ *(?:
        (?P<source>\[(?:rank|default)\ ?\d+\]:? | \[\d+,\d+\]<std\w+>: | \([^()]{0,60}pid=\d+[^)]{0,40}\)
            | (?:\d{1,4}|[a-z][\w.-]{0,30}\d|\d+(?:\.\d+){3}):(?=\ (?!\ *\d+x)) | [\w.-]{1,40}[-_]\d+\ +\|)
        | \[?(?:\d{2,4}[-/])?\d\d[-/]\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?(?:\ std(?:out|err)\ F)?
        | \[?\d\d:\d\d:\d\d(?:[.,]\d+)?\]? | \[\ *\d+\.\d+\] | \[?[\w.]{1,60}\.py:\d+\]
        | [A-Z][a-z]{2}\ +\d+\ \d\d:\d\d:\d\d\ \S+\ [\w.-]+(?:\[\d+\])?:
        | \[?(?:ERROR|INFO|DEBUG|CRITICAL)\]?(?=\ ) | [|>]
    )""",
    re.VERBOSE,
)
_TERMINAL_WIDTHS = range(40, 241)


class LogLine(NamedTuple):
    source: str
    """The rank or process that wrote it, where the log says."""
    text: str


def clean_lines(text: str) -> list[LogLine]:
    text = _ESCAPE.sub("", text).replace("\\n", "\n").replace('\\"', '"')  # a traceback inside JSON
    text = _BLANK.sub(" ", _UNPRINTABLE.sub("", text)).translate(_QUOTES)
    lines, source = [], ""
    for line in _unfolded(text.split("\n")):
        start, sources = 0, []
        while prefix := _PREFIX.match(line, start):
            start = prefix.end()
            sources.append(prefix["source"] or "")
        source = "".join(sources) or source  # the rest of a wrapped line has no prefix
        if words := line[start:].strip():
            lines.append(LogLine(source, words))
    return lines


def _unfolded(lines: list[str]) -> list[str]:
    """A terminal cuts lines in mid-word, which leaves many that are exactly as wide as it is."""
    width = max(map(len, lines))
    full = {line[width // 2 :] for line in lines if len(line) == width}
    nearly_full = {line for line in lines if width - 8 <= len(line) < width}
    if width not in _TERMINAL_WIDTHS or len(full) < max(2, len(nearly_full)):
        return lines
    return "".join(line if len(line) == width else f"{line}\n" for line in lines).split("\n")


def squeezed(text: str) -> str:
    """With no spaces, a message reads the same wherever it was wrapped."""
    return "".join(text.lower().split())


def phrase(pattern: str) -> re.Pattern[str]:
    """Matches squeezed text. The spaces in `pattern` are for the reader."""
    return re.compile(pattern.replace(" ", ""))
