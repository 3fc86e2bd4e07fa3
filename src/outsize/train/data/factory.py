"""Decides what kind of data a name stands for, and opens it."""

import os
import re
from pathlib import Path

from outsize.errors import InputError
from outsize.train.data.files import FileSource
from outsize.train.data.hub import DatasetId, HubDatasetSource
from outsize.train.data.litdata_chunks import INDEX_FILE, LitdataSource, is_chunk_index
from outsize.train.data.shapes import DataRules
from outsize.train.data.source import DataSource
from outsize.train.data.synthetic import SyntheticSource
from outsize.utils.reporter import Reporter

# A missing `data/train.jsonl` has the shape of a dataset's id, but is surely a mistyped path.
_DATA_FILE_NAME = re.compile(r".*\.(txt|md|json|jsonl|ndjson|parquet|gz|csv|tsv)", re.IGNORECASE)


def open_source(
    name: str | Path | int,
    rules: DataRules,
    *,
    vocabulary_size: int,
    seq_len: int,
    seed: int,
    reporter: Reporter,
) -> DataSource:
    """Open a local path if it exists, or else a hub dataset. An integer asks for synthetic rows."""
    if isinstance(name, int):
        num_tokens = 2 * seq_len if rules.takes_pairs else seq_len
        return SyntheticSource(name, vocabulary_size=vocabulary_size, seq_len=num_tokens, seed=seed)
    if not str(name).strip():
        raise InputError("The data's name is empty. Give a file, a folder or a hub dataset's id.")

    # Path.expanduser raises for an unknown user.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    try:
        if is_chunk_index(path) or is_chunk_index(path / INDEX_FILE):
            if rules.takes_pairs or rules.fields:
                raise InputError(f"{name} holds only tokens, so no fields and no pairs for DPO.")
            return LitdataSource(path if path.is_dir() else path.parent, seq_len)
        if path.exists():
            return FileSource(path, rules, seq_len, reporter)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None

    dataset_id = DatasetId.parse(name if isinstance(name, str) else name.as_posix())
    if dataset_id is None or _DATA_FILE_NAME.fullmatch(path.name):
        raise InputError(
            f"{name} does not exist, and is not a hub dataset's id such as roneneldan/TinyStories."
        )
    return HubDatasetSource(dataset_id, rules, seq_len)
