"""The files of one GGUF model, on this machine or on the hub."""

import copy
import struct
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from outsize.checkpoint.gguf import config
from outsize.checkpoint.gguf.header import GgufHeader, GgufMetadata, GgufTensor, read_header
from outsize.checkpoint.gguf.tensors import index_tensors
from outsize.checkpoint.hub import HubSource
from outsize.checkpoint.source import CheckpointSource, reading
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError


class GgufSource(CheckpointSource):
    """`files` are the parts in order, from `path`. The first has the config and the tokenizer."""

    def __init__(self, name: str, path: Path, files: Sequence[str]) -> None:
        super().__init__(name, path)
        self._files = {str(path / file): file for file in files}

    def weight_files(self) -> list[str]:
        return list(self._files.values())

    @property
    def metadata(self) -> GgufMetadata:
        return self._first.metadata

    def config_fields(self) -> dict[str, Any]:
        return copy.deepcopy(self._fields)

    def index(self) -> dict[str, StoredTensor]:
        head_size = self._fields["head_dim"]
        return index_tensors(self._description.architecture, self._description.entries, head_size)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        config.check_architecture(self.metadata)
        return config.config_fields(self._description)

    @cached_property
    def _first(self) -> GgufHeader:
        return self._read_part(0)

    def _read_part(self, number: int) -> GgufHeader:
        path, name = list(self._files.items())[number]
        with reading(path, lambda: self._open(name)) as (file, file_bytes):
            header = read_header(path, file, file_bytes)
        stated = (
            header.metadata.get("split.no", int, 0),
            header.metadata.get("split.count", int, 0) or 1,
        )
        if stated != (number, len(self._files)):
            raise InputError(
                f"{path} is part {stated[0] + 1} of {stated[1]}, which its name does not say. Put all the parts in one "
                f"folder, with names that end as in -00001-of-{stated[1]:05}.gguf."
            )
        return header

    @cached_property
    def _description(self) -> config.GgufDescription:
        entries: dict[str, GgufTensor] = {}
        for number in range(len(self._files)):
            header = self._read_part(number) if number else self._first
            header.check_entries()
            for entry in header.entries:
                if entries.setdefault(entry.name, entry) is not entry:
                    raise InputError(f"{self.name} has {entry.name} twice. Download it again.")
        if (stated := self.metadata.get("split.tensors.count", int, len(entries))) != len(entries):
            raise InputError(
                f"The parts of {self.name} have {len(entries):,} tensors, and the first counts {stated:,}. "
                "Are they from the same model?"
            )
        return config.GgufDescription(self.metadata, entries, self._read_floats)

    def _read_floats(self, entry: GgufTensor) -> list[float]:
        with reading(entry.file, lambda: self._open(self._files[entry.file])) as (file, _):
            file.seek(entry.offset)
            return [value for (value,) in struct.iter_unpack("<f", file.read(entry.num_bytes))]


class HubGgufSource(GgufSource):
    """Until `download`, the headers are read by range."""

    def __init__(self, name: str, hub: HubSource, files: Sequence[str]) -> None:
        super().__init__(name, hub.path, files)
        self._hub = hub
        hub.keep_to(files)

    def _open(self, name: str) -> IO[bytes]:
        return self._hub._open(name)

    def download_bytes(self) -> int:
        return self._hub.download_bytes()

    def check_space(self) -> None:
        self._hub.check_space()

    def download(self) -> bool:
        return self._hub.download()
