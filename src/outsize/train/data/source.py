"""The interface that every kind of training data has, and the units in which data is shuffled.

A source has *parts*, which can be read in any order. A part has *bundles*, which come one after
another. A bundle has documents, which are packed into rows without regard to any other bundle. So
an epoch has the same rows whatever the order of its parts.

Data that can be read only from its start, such as a gzip file, is mixed by *sweeps*. Each sweep is
a part that reads all of the data, and keeps only every nth bundle.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Protocol

from outsize.train.data.documents import Document, estimate_bytes
from outsize.utils.units import KiB

ROWS_PER_BUNDLE = 32
"""Roughly how many rows a bundle fills. Of a text's rows, only the bundle's last is padded."""

_MIN_BUNDLE_BYTES = 32 * KiB
_TYPICAL_BYTES_PER_TOKEN = 4
_BYTES_PER_SWEEP = 256 * KiB
_MAX_SWEEPS = 16

Bundle = Iterable[Document]


class DataSource(Protocol):
    """Training data that is divided into parts."""

    num_parts: int
    num_bundles: int
    """An estimate of the bundles in all the parts."""
    held_bytes: int
    """The most RAM that reading takes, with one reader for training and one for validation."""

    def bundles(self, part: int) -> Iterator[Bundle]:
        """Yield the bundles of one part. A bundle cannot be read after the next one is taken."""

    def identity(self) -> str:
        """Return a string that changes when the data does."""


def bundle_bytes(seq_len: int) -> int:
    """Return how much text goes into one bundle, for rows of `seq_len` tokens."""
    return max(_MIN_BUNDLE_BYTES, _TYPICAL_BYTES_PER_TOKEN * seq_len * ROWS_PER_BUNDLE)


def count_sweeps(num_bytes: int) -> int:
    """Return the number of sweeps for data of this size that can be read only from its start."""
    return min(_MAX_SWEEPS, 1 + num_bytes // _BYTES_PER_SWEEP)


def group_into_bundles(
    documents: Iterable[Document], seq_len: int, *, sweep: int = 0, num_sweeps: int = 1
) -> Iterator[Bundle]:
    """Group a stream of documents into bundles, and yield the bundles of one sweep."""
    full_bytes = bundle_bytes(seq_len)
    current_bundle = 0
    filled_bytes = 0

    def assign_bundle(document: Document) -> int:
        nonlocal current_bundle, filled_bytes
        if filled_bytes >= full_bytes:
            current_bundle += 1
            filled_bytes = 0
        filled_bytes += estimate_bytes(document)
        return current_bundle

    for index, bundle in groupby(documents, assign_bundle):
        if index % num_sweeps == sweep:
            yield bundle
