import pyte
import pytest

from outsize.cli.chat.markdown_view import MarkdownView
from outsize.cli.terminal import Terminal
from outsize.inference.chat.deltas import Content

CODE = [f"    line_{number} = **kwargs" for number in range(20)]
ANSWER = "\n".join(
    [
        "A **List<String>** and \x1b[2Ja [link](http://a.b).\nRoses are red\n",
        "1. one\n\n2. two\n",
        "```python",
        *CODE,
        "```\n",
        "| a | b |\n|-|-|\n| " + "x" * 70 + " | y |\n",
        "[1]: source",
    ]
)


@pytest.fixture
def draw(capsys, monkeypatch):
    """Returns the lines of a small screen, with those that have scrolled off it."""
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "60", "LINES": "8"}.items():
        monkeypatch.setenv(name, value)

    def call(pieces):
        view = MarkdownView(Terminal())
        for piece in pieces:
            view.add(Content(piece))
            if view._live:
                view._may_draw_at = 0
                view._live.refresh()
        view.close()
        screen = pyte.HistoryScreen(60, 8, history=1000)
        pyte.Stream(screen).feed(capsys.readouterr().out.replace("\n", "\r\n"))
        scrolled = ["".join(line[x].data for x in range(60)) for line in screen.history.top]
        return "\n".join(line.rstrip() for line in scrolled + screen.display).rstrip().split("\n")

    return call


def test_an_answer_is_rendered_once_and_whole_however_it_arrives(draw):
    lines = draw(ANSWER[start : start + 7] for start in range(0, len(ANSWER), 7))
    assert lines[:7] == [
        "A List<String> and [2Ja link (http://a.b).",
        "Roses are red",
        "",
        " 1 one",
        " 2 two",
        "",
        CODE[0],
    ]
    assert lines[6:26] == CODE
    assert "".join(lines).count("x") == 70 and lines[-1] == "[1]: source"


def test_a_huge_block_goes_on_as_plain_text(draw):
    assert "".join(draw(["*a*", "b" * 17_000, "*c*"])) == "*a*" + "b" * 17_000 + "*c*"
