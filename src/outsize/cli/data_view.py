"""Prints training data: the counts of its records, and the examples of `train --preview`."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from outsize.cli.terminal import make_console
from outsize.train.data.survey import Survey
from outsize.train.data.tally import Tally
from outsize.train.preview import Preview, ShownExample, TextPiece

_MAX_LISTED_FILES = 10
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_counts(console: Console, survey: Survey) -> None:
    """Print how many records of each file are kept, cut and skipped."""
    lines = [_describe_counts(tally) for tally in survey.files[:_MAX_LISTED_FILES]]
    if len(survey.files) > _MAX_LISTED_FILES:
        lines.append(f"and {len(survey.files) - _MAX_LISTED_FILES:,} more files")
    if len(survey.files) > 1:
        lines.append(_describe_counts(survey.total))
    if not survey.is_complete:
        lines.append("Only the start was checked in full, so more may be cut or skipped.")
    console.print(Text("Data   " + "\n       ".join(map(_printable, lines))), soft_wrap=True)


def show_preview(preview: Preview, *, as_json: bool) -> None:
    """Print the examples and the counts. Then raise if training would refuse the data."""
    if as_json:
        preview.survey.require_usable()  # Standard output holds a result or nothing.
        print(json.dumps(_preview_fields(preview)))
        return
    console = make_console(stderr=False)
    for number, example in enumerate(preview.examples, 1):
        title = f"Example {number}"
        note = ", longer than a row" if example.is_cut else ""
        if example.rejected_pieces:
            _show_pieces(console, f"{title}, chosen{note}", example.pieces)
            _show_pieces(console, f"{title}, rejected{note}", example.rejected_pieces)
        else:
            _show_pieces(console, title + note, example.pieces)
    if preview.examples:
        console.print("The model learns what is ⟦in these brackets⟧.")
    show_counts(console, preview.survey)
    preview.survey.require_usable()


def _show_pieces(console: Console, title: str, pieces: Sequence[TextPiece]) -> None:
    num_tokens = sum(piece.num_tokens for piece in pieces)
    num_learned = sum(piece.num_tokens for piece in pieces if piece.is_learned)
    console.print(f"{title}: {num_learned:,} of {num_tokens:,} tokens learned", style="bold")
    text = Text()
    for piece in pieces:
        if piece.is_learned:
            text.append(f"⟦{_printable(piece.text)}⟧", style="green")
        else:
            text.append(_printable(piece.text), style="dim")
    console.print(text, soft_wrap=True)
    console.print()


def _printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _describe_counts(tally: Tally) -> str:
    return (
        f"{tally.name}: {tally.num_kept:,} kept, {tally.num_cut:,} of them cut, "
        f"{tally.num_skipped:,} skipped"
    )


def _preview_fields(preview: Preview) -> dict[str, Any]:
    survey = preview.survey
    return {
        "examples": [_example_fields(example) for example in preview.examples],
        **_count_fields(survey.total),
        "files": [{"name": tally.name, **_count_fields(tally)} for tally in survey.files],
        "complete": survey.is_complete,
    }


def _count_fields(tally: Tally) -> dict[str, int]:
    return {"kept": tally.num_kept, "cut": tally.num_cut, "skipped": tally.num_skipped}


def _example_fields(example: ShownExample) -> dict[str, Any]:
    fields = _text_fields(example.pieces)
    if example.rejected_pieces:
        fields["rejected"] = _text_fields(example.rejected_pieces)
    return fields


def _text_fields(pieces: Sequence[TextPiece]) -> dict[str, Any]:
    return {
        "text": "".join(piece.text for piece in pieces),
        "learned": [piece.text for piece in pieces if piece.is_learned],
        "tokens": sum(piece.num_tokens for piece in pieces),
    }
