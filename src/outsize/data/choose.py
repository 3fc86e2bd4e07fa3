"""Decides what kind of data a name stands for."""

from pathlib import Path

from outsize.data.files import Files
from outsize.data.source import Source
from outsize.data.synthetic import Synthetic
from outsize.errors import InputError
from outsize.reporter import Reporter


def open_source(name: str | Path | int, vocabulary_size: int, seq_len: int, seed: int, reporter: Reporter) -> Source:
    if isinstance(name, int):
        return Synthetic(name, vocabulary_size, seq_len, seed)
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"{name} does not exist.")
    return Files(path, seq_len, reporter)
