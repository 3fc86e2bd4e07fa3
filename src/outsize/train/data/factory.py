"""Decides what kind of data a name stands for."""

import os
import re
from pathlib import Path

from outsize.errors import InputError
from outsize.train.data.files import FileSource
from outsize.train.data.hub import DATASET_ID, HubDatasetSource
from outsize.train.data.litdata_chunks import LitdataSource, is_chunk_index
from outsize.train.data.source import DataSource
from outsize.train.data.synthetic import SyntheticSource
from outsize.utils.reporter import Reporter

_FILE_NAME = re.compile(r".*\.(txt|md|json|jsonl|ndjson|parquet|gz|csv)", re.IGNORECASE)


def open_source(
    name: str | Path | int, vocabulary_size: int, seq_len: int, seed: int, reporter: Reporter
) -> DataSource:
    if isinstance(name, int):
        return SyntheticSource(name, vocabulary_size, seq_len, seed)
    if not str(name).strip():
        raise InputError("The data's name is empty. Give a file, a folder or a hub dataset's id.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's own raises for an unknown user
    try:
        if is_chunk_index(path) or is_chunk_index(path / "index.json"):
            return LitdataSource(path if path.is_dir() else path.parent, seq_len)
        if path.exists():
            return FileSource(path, seq_len, reporter)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    dataset_id = DATASET_ID.fullmatch(name if isinstance(name, str) else name.as_posix())
    if not dataset_id or _FILE_NAME.fullmatch(path.name):
        raise InputError(
            f"{name} does not exist, and is not a hub dataset's id such as roneneldan/TinyStories."
        )
    return HubDatasetSource(dataset_id, seq_len)
