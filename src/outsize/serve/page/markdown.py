"""Turns a model's Markdown into HTML that is safe to put in the page."""

import nh3
import pygments
from markdown_it import MarkdownIt
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from outsize.utils.markdown_limits import can_highlight, can_parse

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
    if not can_parse(text):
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


def _highlight(code: str, language: str, _attributes: str) -> str:
    """Return a block of code as HTML, or nothing, which has the parser escape it instead."""
    if not can_highlight(code, language):
        return ""
    lexer = get_lexer_by_name(language, stripnl=False)
    return str(pygments.highlight(code, lexer, HtmlFormatter(nowrap=True)))
