"""Draws an answer as Markdown while it is being written."""

import sys
import time
from collections.abc import Iterator
from itertools import dropwhile
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement, TableElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from outsize.cli.answer_output import PlainView, printable
from outsize.cli.terminal import Terminal
from outsize.utils.markdown_limits import can_highlight, can_parse

_MAX_BLOCK_CHARACTERS = 16_000  # From a longer block on, the answer is printed plain.
_MAX_DRAWING_SHARE = 0.05  # of the time, since the model needs the processor


class MarkdownView(PlainView):
    """Prints each block for good once the next has begun, and redraws only the last one."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__(terminal)
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False)
        # Whatever rich would leave out is not taken for markup: HTML, images and link definitions.
        self._parser = MarkdownIt("js-default").disable(["image", "reference"])
        self._live: Live | None = None
        self._is_plain = False
        self._unfinished = ""
        self._drawn_text = ""
        self._drawn_lines: list[list[Segment]] = []
        self._may_draw_at = 0.0

    def close(self) -> None:
        """Print the last block for good."""
        if self._live is None:
            super().close()
            return
        self._live.stop()
        self._print(self._unfinished)

    def _add_content(self, text: str) -> None:
        if self._is_plain:
            super()._add_content(text)
            return
        unfinished = self._unfinished + printable(text)
        if len(unfinished) > _MAX_BLOCK_CHARACTERS or not can_parse(unfinished):
            self._go_on_plain(unfinished)
            return
        self._unfinished = unfinished
        if self._live is None:
            self._live = Live(
                console=self._console,
                get_renderable=self._draw_unfinished,
                refresh_per_second=15,
                transient=True,
            )
            self._live.start(refresh=True)
        if "\n" in text:
            self._print_finished_blocks()

    def _go_on_plain(self, text: str) -> None:
        if self._live:
            self._live.stop()
        self._live = None
        self._is_plain = True
        super()._add_content(text)

    def _print_finished_blocks(self) -> None:
        lines = self._unfinished.split("\n")
        tokens = self._parser.parse("\n".join(lines[:-1]))  # Half a line could mislead.
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        if len(starts) > 1 and self._live:
            self._unfinished = "\n".join(lines[starts[-1] :])
            self._may_draw_at = 0.0
            self._live.refresh()
            self._print("\n".join(lines[: starts[-1]]))
            self._console.print()

    def _print(self, text: str) -> None:
        self._console.print(SegmentLines(self._render(text), new_lines=True))

    def _draw_unfinished(self) -> RenderableType:
        """Return as much of the last block's end as the screen holds. `Live` calls it often."""
        text = self._unfinished
        started_at = time.monotonic()
        if text != self._drawn_text and started_at >= self._may_draw_at:
            self._drawn_lines = self._render(text)
            self._drawn_text = text
            self._may_draw_at = started_at + (time.monotonic() - started_at) / _MAX_DRAWING_SHARE
        num_lines = max(1, self._console.height - 2)
        return SegmentLines(self._drawn_lines[-num_lines:], new_lines=True)

    def _render(self, text: str) -> list[list[Segment]]:
        markdown = _AnswerMarkdown("", hyperlinks=False)  # A link's address is then in plain view.
        markdown.parsed = self._parser.parse(text)
        for token in markdown.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # A model means its line breaks, as in a poem.
                    child.type = "hardbreak"
        lines = self._console.render_lines(markdown, pad=False)
        return list(dropwhile(lambda line: not Segment.get_line_length(line), lines))


class _PlainCodeBlock(CodeBlock):
    """Has no margin or background, so that code can be copied from the screen."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        code = self.text.plain.rstrip()
        language = self.lexer_name if can_highlight(code, self.lexer_name) else "text"
        text = Syntax(code, language, theme="ansi_dark").highlight(code)
        text.rstrip()
        text.justify = "default"
        yield text


class _WrappedTable(TableElement):
    """Wraps a cell that is too wide, where rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _AnswerMarkdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _PlainCodeBlock,
        "code_block": _PlainCodeBlock,
        "table_open": _WrappedTable,
    }
