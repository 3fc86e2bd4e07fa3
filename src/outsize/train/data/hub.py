"""Streams a dataset from the hub, through `datasets`."""

import re
from collections.abc import Iterator
from functools import partial

from outsize.backend.device.host import resident_bytes
from outsize.errors import InputError, OutsizeError, first_line
from outsize.train.data.extras import import_extra
from outsize.train.data.source import (
    COLUMNS,
    RECORD_BYTES,
    Bundle,
    Document,
    bundle_bytes,
    bundled,
    document_of,
)
from outsize.utils.json_records import JsonRecord, key_of
from outsize.utils.units import MiB

DATASET_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:@]*))?(?::([^:@]+))?(?:@(.+))?")
"""org/name:config:split@revision"""
_FEWEST_READER_BYTES = 64 * MiB


class HubDatasetSource:
    """Each shard is read once an epoch and from its start, since reading is downloading."""

    def __init__(self, name: re.Match[str], seq_len: int) -> None:
        self._name, self._seq_len = name[0], seq_len
        repo, config, split, revision = name.groups()
        datasets = import_extra(
            "datasets", "datasets", f"{name[0]} is not on this machine. Reading it from the hub"
        )
        try:
            builder = datasets.load_dataset_builder(repo, config or None, revision=revision)
            splits = builder.as_streaming_dataset()
        except Exception as error:
            message = f"{name[0]} is not on this machine, and cannot be read from the hub: {first_line(error)}"
            raise InputError(message) from None
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            example = f"{repo}:{config or ''}:{next(iter(splits))}"
            raise InputError(
                f"{repo} has no split named {split}, only {', '.join(splits)}. Name one, as in {example}."
            )
        self._dataset, self._files = splits[split], list(builder.config.data_files[split])
        if names := self._dataset.column_names:
            if not {"text", "messages"} & set(map(key_of, names)):
                raise InputError(
                    f"{repo} has no column named text or messages. It has: {', '.join(names)[:200]}."
                )
            self._dataset = self._dataset.select_columns(
                [each for each in names if key_of(each) in COLUMNS]
            )
        described = (builder.info.splits or {}).get(split)
        self.num_parts: int = self._dataset.num_shards
        self.num_bundles = self.num_parts + int(
            (described and described.num_bytes) or 0
        ) // bundle_bytes(seq_len)
        # `datasets` sizes its buffers by the files, so a reader is measured. That also does its late imports.
        before, documents = resident_bytes(), self._documents(0)
        next(documents, None)
        self.held_bytes = RECORD_BYTES + 2 * max(_FEWEST_READER_BYTES, resident_bytes() - before)

    def bundles(self, part: int) -> Iterator[Bundle]:
        return bundled(self._documents(part), self._seq_len)

    def identity(self) -> str:
        """The files' addresses name a commit."""
        return " ".join(self._files)

    def _documents(self, shard: int) -> Iterator[Document]:
        try:
            for number, fields in enumerate(self._dataset.shard(self.num_parts, shard), 1):
                place = partial("row {:,} of shard {} of {}".format, number, shard + 1, self._name)
                yield document_of(JsonRecord(number, fields), place)
        except Exception as error:
            raise OutsizeError(
                f"Cannot read shard {shard + 1} of {self._name}: {first_line(error)}"
            ) from None
