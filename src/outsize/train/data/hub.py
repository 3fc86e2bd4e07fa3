"""Streams a dataset from the Hugging Face hub, through the `datasets` package."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from outsize.backend.device.host import resident_bytes
from outsize.errors import InputError, OutsizeError, first_line
from outsize.train.data.documents import MAX_RECORD_BYTES, Document
from outsize.train.data.extras import import_extra
from outsize.train.data.shapes import DataRules
from outsize.train.data.source import Bundle, bundle_bytes, group_into_bundles
from outsize.train.data.turns import without_nulls
from outsize.utils.json_records import JsonRecord
from outsize.utils.units import MiB

_DATASET_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<config>[^:@]*))?"
    r"(?::(?P<split>[^:@]+))?"
    r"(?:@(?P<revision>.+))?"
)
_MIN_READER_BYTES = 64 * MiB


@dataclass(frozen=True, kw_only=True)
class DatasetId:
    """A name of the form `org/name:config:split@revision`, in which only `org/name` is required."""

    text: str
    repo: str
    config: str | None
    split: str | None
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "DatasetId | None":
        """Return the parts of `text`, or None if it does not have that form."""
        match = _DATASET_ID.fullmatch(text)
        if match is None:
            return None
        return cls(
            text=text,
            repo=match["repo"],
            config=match["config"] or None,
            split=match["split"],
            revision=match["revision"],
        )


class HubDatasetSource:
    """A `DataSource` whose parts are the shards of a hub dataset.

    Reading is downloading, so each shard is read from its start, and only once an epoch.
    """

    def __init__(self, dataset_id: DatasetId, rules: DataRules, seq_len: int) -> None:
        self._rules = rules
        self._name = dataset_id.text
        self._seq_len = seq_len
        builder, splits = _open_dataset(dataset_id)
        split = _choose_split(dataset_id, splits)
        self._file_urls = list(builder.config.data_files[split])
        self._dataset = _select_used_columns(splits[split], dataset_id.repo, rules)

        self.num_parts: int = self._dataset.num_shards
        self.num_bundles = self.num_parts + _stated_bytes(builder, split) // bundle_bytes(seq_len)
        reader_bytes = max(_MIN_READER_BYTES, self._measure_reader_bytes())
        self.held_bytes = MAX_RECORD_BYTES + 2 * reader_bytes  # Validation opens a second reader.

    def bundles(self, part: int) -> Iterator[Bundle]:
        """Yield the bundles of one shard."""
        return group_into_bundles(self._documents(part), self._seq_len)

    def identity(self) -> str:
        """Return the addresses of the dataset's files, which name a commit."""
        return " ".join(self._file_urls)

    def _measure_reader_bytes(self) -> int:
        """Read one row, and return how much the process grew.

        `datasets` sizes its buffers by the files, so they cannot be known beforehand. Reading also
        makes it do its late imports.
        """
        before_bytes = resident_bytes()
        documents = self._documents(0)  # The name keeps the reader open while it is measured.
        next(documents, None)
        return resident_bytes() - before_bytes

    def _documents(self, shard: int) -> Iterator[Document]:
        try:
            rows = self._dataset.shard(self.num_parts, shard)
            for number, fields in enumerate(rows, 1):
                location = partial(self._describe_row, shard, number)
                yield self._rules.to_document(JsonRecord(number, without_nulls(fields)), location)
        except Exception as error:
            raise OutsizeError(
                f"Cannot read shard {shard + 1} of {self._name}: {first_line(error)}"
            ) from None

    def _describe_row(self, shard: int, number: int) -> str:
        return f"row {number:,} of shard {shard + 1} of {self._name}"


def _open_dataset(dataset_id: DatasetId) -> tuple[Any, Mapping[str, Any]]:
    """Return the dataset's builder, and a streaming dataset for each of its splits."""
    not_local = f"{dataset_id.text} is not on this machine"
    datasets = import_extra(
        "datasets", extra="datasets", purpose=f"{not_local}. Reading it from the hub"
    )
    try:
        builder = datasets.load_dataset_builder(
            dataset_id.repo, dataset_id.config, revision=dataset_id.revision
        )
        return builder, builder.as_streaming_dataset()
    except Exception as error:
        raise InputError(
            f"{not_local}, and cannot be read from the hub: {first_line(error)}"
        ) from None


def _choose_split(dataset_id: DatasetId, splits: Mapping[str, Any]) -> str:
    """Return the split that the user named, or else the only one, or else `train`."""
    names = list(splits)
    default = names[0] if len(names) == 1 else "train"
    split = dataset_id.split or default
    if split not in names:
        example = f"{dataset_id.repo}:{dataset_id.config or ''}:{names[0]}"
        raise InputError(
            f"{dataset_id.repo} has no split named {split}, only {', '.join(names)}. "
            f"Name one, as in {example}."
        )
    return split


def _select_used_columns(dataset: Any, repo: str, rules: DataRules) -> Any:
    """Drop the columns that training does not read. Some datasets do not state their columns."""
    names = dataset.column_names
    if not names:
        return dataset
    rules.require_data_columns(names, repo)
    return dataset.select_columns([name for name in names if rules.is_used_column(name)])


def _stated_bytes(builder: Any, split: str) -> int:
    """Return the size of a split as the dataset's card states it, or 0 if it does not."""
    split_info = (builder.info.splits or {}).get(split)
    if not split_info:
        return 0
    return int(split_info.num_bytes or 0)
