"""Reads the chunks of tokens that litdata writes, as LitGPT does for pretraining."""

import json
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from outsize.errors import InputError, first_line
from outsize.train.data.extras import import_extra
from outsize.train.data.fingerprint import fingerprint
from outsize.train.data.source import ROWS_PER_BUNDLE, Bundle, Tokens
from outsize.utils.units import MiB

_MAPPED_BYTES = 4 * MiB  # the OS maps whole huge pages around what is read


def is_chunk_index(path: Path) -> bool:
    if path.name != "index.json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"chunks"' in file.read(64) or any(path.parent.glob("chunk-*.bin"))


class LitdataSource:
    """A chunk's tokens are taken as they are, with nothing put between documents."""

    def __init__(self, folder: Path, seq_len: int) -> None:
        self._folder, self._seq_len = folder, seq_len
        litdata = import_extra("litdata", "litdata", f"Reading {folder}")
        self._loader_class, serializers = litdata.TokensLoader, litdata.streaming.serializers
        self._serializers = {
            "no_header_tensor": serializers.NoHeaderTensorSerializer(),
            "no_header_numpy": serializers.NoHeaderNumpySerializer(),
        }
        try:
            index = json.loads((folder / "index.json").read_bytes())
            self._config, self._chunks = (
                index["config"],
                [chunk for chunk in index["chunks"] if chunk["dim"] != 0],
            )
            self._check()
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Cannot read the litdata chunks in {folder}: {first_line(error)}"
            ) from None
        self._starts = [
            0,
            *accumulate(-(-chunk["dim"] // (ROWS_PER_BUNDLE * seq_len)) for chunk in self._chunks),
        ]
        self.num_parts = self.num_bundles = self._starts[-1]
        self.held_bytes = 2 * (_MAPPED_BYTES + 8 * ROWS_PER_BUNDLE * seq_len)

    def bundles(self, part: int) -> Iterator[Bundle]:
        at = bisect_right(self._starts, part) - 1
        yield self._rows(self._chunks[at], (part - self._starts[at]) * ROWS_PER_BUNDLE)

    def identity(self) -> str:
        return fingerprint([self._folder / chunk["filename"] for chunk in self._chunks])

    def _check(self) -> None:
        if not self._chunks:
            raise InputError(f"{self._folder} is empty.")
        if (
            self._config.get("item_loader", "TokensLoader") != "TokensLoader"
            or not self._chunks[0]["dim"]
        ):
            raise InputError(
                f"{self._folder} does not hold tokens. Write it with item_loader=litdata.TokensLoader()."
            )
        if self._config.get("compression") or self._config.get("encryption"):
            raise InputError(
                f"The chunks in {self._folder} are compressed or encrypted. Write them again without."
            )
        for chunk in self._chunks:  # litdata would wait for them to be downloaded
            path = self._folder / chunk["filename"]
            if not path.is_file() or path.stat().st_size < chunk["chunk_bytes"]:
                raise InputError(
                    f"{path} is missing or cut short. index.json gives it {chunk['chunk_bytes']:,} bytes."
                )
        with warnings.catch_warnings(
            action="ignore"
        ):  # torch says, once, that litdata's mapping is read-only
            next(self._blocks(self._chunks[0], 1, range(1)))

    def _rows(self, chunk: dict[str, Any], first: int) -> Iterator[Tokens]:
        num_whole = chunk["dim"] // self._seq_len
        yield from self._blocks(
            chunk, self._seq_len, range(num_whole)[first : first + ROWS_PER_BUNDLE]
        )
        if num_whole < first + ROWS_PER_BUNDLE:  # litdata's blocks leave out a chunk's last tokens
            yield from self._blocks(chunk, 1, range(num_whole * self._seq_len, chunk["dim"]))

    def _blocks(self, chunk: dict[str, Any], length: int, numbers: range) -> Iterator[Tokens]:
        """Their loader is closed after them, since the pages that it has mapped count as this process's memory."""
        path, loader = self._folder / chunk["filename"], self._loader_class(block_size=length)
        loader.setup(self._config, [chunk], self._serializers)
        try:
            for number in numbers:
                tokens = np.asarray(
                    loader.load_item_from_chunk(number, 0, str(path), 0, chunk["chunk_bytes"])
                )
                if tokens.dtype.kind not in "iu" or tokens.min() < 0:
                    raise InputError(
                        f"{path} has the value {tokens.min()}, which is not a token id."
                    )
                yield tokens
        finally:
            loader.close(0)
