"""Says which of a model's Markdown can be rendered within a fixed amount of RAM."""

from outsize.utils.units import MiB

MARKDOWN_BYTES = 16 * MiB
"""The RAM of the Markdown libraries with every lexer, and of rendering one text."""

# Each lexer keeps its compiled patterns, so only these are loaded. Other code is not coloured.
_LANGUAGES = {
    *("python", "py", "javascript", "js", "typescript", "ts", "bash", "sh", "shell"),
    *("c", "cpp", "c++", "rust", "rs", "go", "java"),
    *("json", "yaml", "toml", "sql", "css", "html", "diff"),
}
_MAX_HIGHLIGHTED_CHARACTERS = 16_000
_MARKUP_CHARACTERS = "\n*_`[<>&\\~-+."
_MAX_MARKS = 8000  # A mark makes up to three of the parser's tokens, of about 250 bytes each.


def can_parse(text: str) -> bool:
    """Return whether a text has few enough marks. A table counts with its short rows filled up."""
    num_marks = sum(map(text.count, _MARKUP_CHARACTERS))
    for block in text.split("\n\n"):
        lines = block.splitlines()
        num_marks += len(lines) * max((line.count("|") for line in lines), default=0)
    return num_marks <= _MAX_MARKS


def can_highlight(code: str, language: str) -> bool:
    """Return whether a block of code is to be coloured."""
    return language.lower() in _LANGUAGES and len(code) <= _MAX_HIGHLIGHTED_CHARACTERS
