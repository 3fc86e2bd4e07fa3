"""The files of one GGUF model, on this machine or on the hub."""

import copy
import re
import struct
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from outsize.checkpoint.gguf import config
from outsize.checkpoint.gguf.description import GgufDescription
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.generation import read_generation_config
from outsize.checkpoint.gguf.header import GgufHeader, GgufTensor, read_header
from outsize.checkpoint.gguf.merged_tensors import split_merged
from outsize.checkpoint.gguf.metadata import GgufMetadata
from outsize.checkpoint.gguf.tensors import index_mtp_tensors, index_tensors
from outsize.checkpoint.hub import HubSource
from outsize.checkpoint.source import CheckpointSource, open_weight_file
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError
from outsize.utils.reporter import Reporter


class GgufSource(CheckpointSource):
    """A GGUF model in a local folder.

    `files` are its parts in order, relative to `path`. The first has the config and the tokenizer.
    """

    def __init__(self, name: str, path: Path, files: Sequence[str], reporter: Reporter) -> None:
        super().__init__(name, path)
        self._reporter = reporter
        self._names_by_path = {str(path / file): file for file in files}

    @property
    def metadata(self) -> GgufMetadata:
        """The first part's metadata."""
        return self._first_header.metadata

    def stored_tensors(self) -> dict[str, GgufTensor]:
        """Return the tensors of all the parts as they are, whatever the architecture."""
        headers = map(self._read_part, range(len(self._names_by_path)))
        return {tensor.name: tensor for header in headers for tensor in header.tensors}

    def weight_files(self) -> list[str]:
        """Return the names of the model's parts."""
        return list(self._names_by_path.values())

    def config_fields(self) -> dict[str, Any]:
        """Return the config.json that the metadata stands for."""
        return config.wrapped(copy.deepcopy(self._config_fields), self._family)

    def generation_config(self) -> dict[str, Any]:
        """Return the file's own settings, under those of any generation_config.json beside it."""
        return read_generation_config(self.metadata) | super().generation_config()

    def index(self) -> dict[str, StoredTensor]:
        """Return every tensor, as transformers names and arranges it."""
        return index_tensors(self._description, self._family, self._config_fields)

    def check_tensors_used(self, model_names: Collection[str]) -> None:
        """Raise `InputError` for a tensor that the model would run without."""
        family = self._family
        mtp_tensors = index_mtp_tensors(self._description, family, self._config_fields)
        index = self.index()
        for name in sorted(index.keys() - model_names - mtp_tensors.keys()):
            if not (family.spare_tensors and re.search(family.spare_tensors, name)):
                raise InputError(
                    f"{self.name} has a tensor {self._stored_name(index[name])}, for which "
                    f"transformers' {family.model_type} has no place."
                )

    def _stored_name(self, stored: StoredTensor) -> str:
        """Return the name of the file's tensor in which `stored` starts."""
        first_read, _ = stored.extents[0].reads[0]
        return next(
            tensor.name
            for tensor in self._stored_description.tensors.values()
            if tensor.file == first_read.file
            and 0 <= first_read.offset - tensor.offset < tensor.num_bytes
        )

    @cached_property
    def _family(self) -> GgufFamily:
        return config.find_family(self._stored_description)

    @cached_property
    def _config_fields(self) -> dict[str, Any]:
        fields = config.config_fields(self._description, self._family)
        if unknown := config.check_unused_keys(self._description, self._family):
            self._reporter.warn(
                f"{self.name} has keys that outsize does not know, and ignores: {unknown}."
            )
        return fields

    @cached_property
    def _description(self) -> GgufDescription:
        """The model, with any merged tensors taken apart."""
        stored = self._stored_description
        return replace(stored, tensors=split_merged(stored.tensors, self._family.merged_tensors))

    @cached_property
    def _first_header(self) -> GgufHeader:
        return self._read_part(0)

    @cached_property
    def _stored_description(self) -> GgufDescription:
        """The metadata, with the tensors of all the parts."""
        config.check_architecture(self.metadata)
        tensors: dict[str, GgufTensor] = {}
        for number in range(len(self._names_by_path)):
            header = self._first_header if number == 0 else self._read_part(number)
            header.check_tensors()
            for tensor in header.tensors:
                if tensor.name in tensors:
                    raise InputError(f"{self.name} has {tensor.name} twice. Download it again.")
                tensors[tensor.name] = tensor
        stated_count = self.metadata.get("split.tensors.count", int, len(tensors))
        if stated_count != len(tensors):
            raise InputError(
                f"The parts of {self.name} have {len(tensors):,} tensors, and the first counts "
                f"{stated_count:,}. Are they from the same model?"
            )
        return GgufDescription(self.metadata, tensors, self._read_floats)

    def _read_part(self, number: int) -> GgufHeader:
        """Read the header of one part, counted from 0, and check that it is that part."""
        path, name = list(self._names_by_path.items())[number]
        with open_weight_file(path, lambda: self.open_file(name)) as (file, file_bytes):
            header = read_header(path, file, file_bytes)
        stated_number = header.metadata.get("split.no", int, 0)
        stated_count = header.metadata.get("split.count", int, 0) or 1
        if stated_number != number or stated_count != len(self._names_by_path):
            raise InputError(
                f"{path} is part {stated_number + 1} of {stated_count}, which its name does not "
                "say. Put all the parts in one folder, with names that end as in "
                f"-00001-of-{stated_count:05}.gguf."
            )
        return header

    def _read_floats(self, tensor: GgufTensor) -> list[float]:
        name = self._names_by_path[tensor.file]
        with open_weight_file(tensor.file, lambda: self.open_file(name)) as (file, _):
            file.seek(tensor.offset)
            data = file.read(tensor.num_bytes)
        return [value for (value,) in struct.iter_unpack("<f", data)]


class HubGgufSource(GgufSource):
    """A GGUF model on the hub. Until `download` is called, its headers are read by range."""

    def __init__(self, name: str, hub: HubSource, files: Sequence[str], reporter: Reporter) -> None:
        super().__init__(name, hub.path, files, reporter)
        self._hub = hub
        hub.choose_weight_files(files)

    def open_file(self, name: str) -> IO[bytes]:
        """Open a file in the cache or, if it is not there, on the hub."""
        return self._hub.open_file(name)

    def download_bytes(self) -> int:
        """Return how much of the model's parts is still to be downloaded."""
        return self._hub.download_bytes()

    def check_space(self) -> None:
        """Raise `BudgetError` if the cache's disk has no room for the download."""
        self._hub.check_space()

    def download(self) -> bool:
        """Download the parts that the cache lacks. Return whether there were any."""
        return self._hub.download()
