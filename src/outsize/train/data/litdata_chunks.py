"""Reads the chunks of tokens that litdata writes, as LitGPT does for pretraining.

litdata's `index.json` describes each chunk file by its `filename`, its size in `chunk_bytes`, and
its number of tokens in `dim`.
"""

import json
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from outsize.errors import InputError, first_line
from outsize.train.data.documents import Tokens
from outsize.train.data.extras import import_extra
from outsize.train.data.fingerprint import fingerprint
from outsize.train.data.source import ROWS_PER_BUNDLE, Bundle
from outsize.utils.integers import ceil_div
from outsize.utils.units import MiB

INDEX_FILE = "index.json"

_INDEX_HEADER_BYTES = 64
_MAPPED_BYTES = 4 * MiB  # The OS maps whole huge pages around what is read.
_MAX_BYTES_PER_TOKEN = 8

_ChunkInfo = dict[str, Any]


def is_chunk_index(path: Path) -> bool:
    """Return whether `path` is the index of a folder of litdata's chunks."""
    if path.name != INDEX_FILE or not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(_INDEX_HEADER_BYTES)
    return b'"chunks"' in header or any(path.parent.glob("chunk-*.bin"))


class LitdataSource:
    """A `DataSource` of litdata's chunks, in which each part is one bundle of one chunk.

    A chunk's tokens are taken as they are, with nothing put between its documents.
    """

    def __init__(self, folder: Path, seq_len: int) -> None:
        self._folder = folder
        self._seq_len = seq_len
        litdata = import_extra("litdata", extra="litdata", purpose=f"Reading {folder}")
        self._loader_class = litdata.TokensLoader
        self._serializers = {
            "no_header_tensor": litdata.streaming.serializers.NoHeaderTensorSerializer(),
            "no_header_numpy": litdata.streaming.serializers.NoHeaderNumpySerializer(),
        }
        try:
            index = json.loads((folder / INDEX_FILE).read_bytes())
            self._config = index["config"]
            self._chunks: list[_ChunkInfo] = [
                chunk for chunk in index["chunks"] if chunk["dim"] != 0
            ]
            self._check_index()
            self._check_files()
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Cannot read the litdata chunks in {folder}: {first_line(error)}"
            ) from None

        bundle_tokens = ROWS_PER_BUNDLE * seq_len
        parts_per_chunk = (ceil_div(chunk["dim"], bundle_tokens) for chunk in self._chunks)
        self._first_parts = [0, *accumulate(parts_per_chunk)]
        self.num_parts = self._first_parts[-1]
        self.num_bundles = self.num_parts
        reader_bytes = _MAPPED_BYTES + _MAX_BYTES_PER_TOKEN * bundle_tokens
        self.held_bytes = 2 * reader_bytes  # Validation opens a second reader.

    def bundles(self, part: int) -> Iterator[Bundle]:
        """Yield the one bundle of a part."""
        index = bisect_right(self._first_parts, part) - 1
        first_row = (part - self._first_parts[index]) * ROWS_PER_BUNDLE
        yield self._read_bundle(self._chunks[index], first_row)

    def identity(self) -> str:
        """Return a fingerprint of the chunk files."""
        return fingerprint([self._folder / chunk["filename"] for chunk in self._chunks])

    def _check_index(self) -> None:
        if not self._chunks:
            raise InputError(f"{self._folder} is empty.")
        loader_name = self._config.get("item_loader", "TokensLoader")
        if loader_name != "TokensLoader" or not self._chunks[0]["dim"]:
            raise InputError(
                f"{self._folder} does not hold tokens. "
                "Write it with item_loader=litdata.TokensLoader()."
            )
        if self._config.get("compression") or self._config.get("encryption"):
            raise InputError(
                f"The chunks in {self._folder} are compressed or encrypted. "
                "Write them again without."
            )

    def _check_files(self) -> None:
        """Check that every chunk is all there, and that the first token can be read."""
        # litdata would wait for a missing chunk to be downloaded.
        for chunk in self._chunks:
            path = self._folder / chunk["filename"]
            if not path.is_file() or path.stat().st_size < chunk["chunk_bytes"]:
                raise InputError(
                    f"{path} is missing or cut short. "
                    f"{INDEX_FILE} gives it {chunk['chunk_bytes']:,} bytes."
                )
        # torch warns, only the first time, that litdata's mapping is read-only.
        with warnings.catch_warnings(action="ignore"):
            next(self._read_blocks(self._chunks[0], block_tokens=1, indices=range(1)))

    def _read_bundle(self, chunk: _ChunkInfo, first_row: int) -> Iterator[Tokens]:
        num_whole_rows = chunk["dim"] // self._seq_len
        stop_row = first_row + ROWS_PER_BUNDLE
        rows = range(first_row, min(stop_row, num_whole_rows))
        yield from self._read_blocks(chunk, block_tokens=self._seq_len, indices=rows)
        if num_whole_rows < stop_row:
            # litdata reads only whole blocks, so the chunk's last tokens are read one at a time.
            last_tokens = range(num_whole_rows * self._seq_len, chunk["dim"])
            yield from self._read_blocks(chunk, block_tokens=1, indices=last_tokens)

    def _read_blocks(
        self, chunk: _ChunkInfo, *, block_tokens: int, indices: range
    ) -> Iterator[Tokens]:
        """Yield some of the blocks of a chunk, which is divided into blocks of `block_tokens`.

        The loader is closed after them, since the pages that it maps count as the process's memory.
        """
        path = self._folder / chunk["filename"]
        loader = self._loader_class(block_size=block_tokens)
        # The loader is told of this chunk alone, which is therefore its chunk 0 and starts at 0.
        loader.setup(self._config, [chunk], self._serializers)
        try:
            for index in indices:
                block = loader.load_item_from_chunk(index, 0, str(path), 0, chunk["chunk_bytes"])
                tokens = np.asarray(block)
                is_integer = tokens.dtype.kind in "iu"
                if not is_integer or tokens.min() < 0:
                    raise InputError(
                        f"{path} has the value {tokens.min()}, which is not a token id."
                    )
                yield tokens
        finally:
            loader.close(0)
