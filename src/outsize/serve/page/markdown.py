"""Turns a model's Markdown into HTML that is safe to put in the page."""

import nh3
import pygments
from markdown_it import MarkdownIt
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name

# Each lexer keeps its compiled patterns, so only these are loaded. Other code is not coloured.
_LANGUAGES = {
    *("python", "py", "javascript", "js", "typescript", "ts", "bash", "sh", "shell"),
    *("c", "cpp", "c++", "rust", "rs", "go", "java"),
    *("json", "yaml", "toml", "sql", "css", "html", "diff"),
}
_MAX_HIGHLIGHTED_CHARACTERS = 16_000
_MARKUP_CHARACTERS = "\n*_`[<>&\\~-+."
_MAX_MARKS = 8000  # A mark makes up to three of the parser's tokens, of about 250 bytes each.
_TAGS = {
    *("p", "br", "hr", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "ul", "ol", "li"),
    *("em", "strong", "s", "a", "code", "pre", "span"),
    *("table", "thead", "tbody", "tr", "th", "td"),
}
_ATTRIBUTES = {"a": {"href"}, "ol": {"start"}, "span": {"class"}, "th": {"align"}, "td": {"align"}}


def render_markdown(text: str) -> str | None:
    """Return sanitized HTML, or None if parsing would take more memory than the plan has for it.

    HTML in the text stays text. An image becomes a link, so that no answer can load anything.
    """
    if _count_marks(text) > _MAX_MARKS:
        return None
    parser = MarkdownIt("js-default", {"breaks": True, "highlight": _highlight}).disable("image")
    tokens = parser.parse(text)
    for token in tokens:
        # A cell's alignment comes as an inline style, which the page's policy forbids.
        if style := token.attrs.pop("style", None):
            token.attrs["align"] = str(style).removeprefix("text-align:")
    return nh3.clean(
        parser.renderer.render(tokens, parser.options, {}),
        tags=_TAGS,
        attributes=_ATTRIBUTES,
        url_schemes={"http", "https", "mailto"},
        set_tag_attribute_values={"a": {"target": "_blank"}},
    )


def _count_marks(text: str) -> int:
    """Count what may be markup. A table counts by its cells, since short rows are filled up."""
    num_marks = sum(map(text.count, _MARKUP_CHARACTERS))
    for block in text.split("\n\n"):
        lines = block.splitlines()
        num_marks += len(lines) * max((line.count("|") for line in lines), default=0)
    return num_marks


def _highlight(code: str, language: str, _attributes: str) -> str:
    """Return a block of code as HTML, or nothing, which has the parser escape it instead."""
    if language.lower() not in _LANGUAGES or len(code) > _MAX_HIGHLIGHTED_CHARACTERS:
        return ""
    lexer = get_lexer_by_name(language, stripnl=False)
    return str(pygments.highlight(code, lexer, HtmlFormatter(nowrap=True)))
