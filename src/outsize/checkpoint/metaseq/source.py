"""Finds the files of one metaseq checkpoint in a folder, and opens them as one model."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from outsize.checkpoint.metaseq import opt
from outsize.checkpoint.metaseq.parts import MetaseqPart, check_headers_match, check_values_match
from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError
from outsize.utils.reporter import Reporter

_FILE_NAME = re.compile(
    r"(?!\.)(?P<stem>.+?)(-model_part-(?P<part>\d{1,4}))?(-shard(?P<shard>\d+))?\.pt"
)
_SCRIPT_OUTPUTS = ("restored.pt", "consolidated.pt", "reshard.pt", "reshard-model_part-*.pt")
"""The copies of one model that metaseq's scripts leave side by side, in order of preference."""


@dataclass(frozen=True)
class _FileName:
    """A name of the form STEM[-model_part-PART][-shardSHARD].pt. The numbers are as written."""

    name: str
    stem: str
    part: str | None
    shard: str | None

    @property
    def part_number(self) -> int:
        return int(self.part or 0)

    @property
    def shard_number(self) -> int:
        return int(self.shard or 0)

    @property
    def pattern(self) -> str:
        """The name with a * for each number, which all the files of one checkpoint share."""
        part = "-model_part-*" if self.part else ""
        shard = "-shard*" if self.shard else ""
        return f"{self.stem}{part}{shard}.pt"


@dataclass(frozen=True)
class _JoinedModel:
    """A checkpoint as transformers would have it."""

    config_fields: dict[str, Any]
    tensors: dict[str, StoredTensor]


def _find_checkpoints(names: Collection[str]) -> dict[str, list[_FileName]]:
    """Return the files of each checkpoint in order, under their pattern."""
    files = []
    for name in names:
        match = _FILE_NAME.fullmatch(name)
        if match:
            files.append(_FileName(name, match["stem"], match["part"], match["shard"]))
    files.sort(key=lambda file: (file.shard_number, file.part_number, file.name))
    checkpoints = defaultdict(list)
    for file in files:
        checkpoints[file.pattern].append(file)
    return checkpoints


def holds_metaseq(names: Collection[str]) -> bool:
    """Return whether a folder with these files is to be read as a metaseq checkpoint.

    Weights in transformers' formats are preferred. Beside a config.json, only files that are named
    as metaseq names them count.
    """
    if any(name.endswith((".safetensors", ".bin")) for name in names):
        return False
    patterns = _find_checkpoints(names)
    if "config.json" not in names:
        return bool(patterns)
    return any(pattern in _SCRIPT_OUTPUTS or "*" in pattern for pattern in patterns)


class MetaseqSource(CheckpointSource):
    """A metaseq checkpoint in a local folder.

    `only` chooses among several. It is the name of a checkpoint's file, of one of its parts, or of
    what its parts share, as in `reshard.pt`.
    """

    def __init__(self, name: str, path: Path, reporter: Reporter, only: str | None = None) -> None:
        super().__init__(name, path, only)
        self._reporter = reporter

    def config_fields(self) -> dict[str, Any]:
        """Return the config.json that the checkpoint's settings stand for."""
        return dict(self._model.config_fields)

    def index(self) -> dict[str, StoredTensor]:
        """Return every tensor, joined from the parts and named as in transformers."""
        return dict(self._model.tensors)

    def weight_files(self) -> list[str]:
        """Return the names of the checkpoint's parts, in order."""
        return [file.name for file in self._files]

    @cached_property
    def _files(self) -> list[_FileName]:
        """The files of the one checkpoint that is meant."""
        checkpoints = self._candidates()
        if not checkpoints:
            raise InputError(f"{self.name} does not exist, and neither do parts of it.")
        # FSDP's shards cannot be read. They are chosen only if nothing else is there, to say so.
        consolidated = [pattern for pattern in checkpoints if not pattern.endswith("-shard*.pt")]
        patterns = sorted(consolidated or checkpoints)
        if len(patterns) > 1:
            if not all(pattern in _SCRIPT_OUTPUTS for pattern in patterns):
                raise InputError(
                    f"{self.name} holds both {patterns[0]} and {patterns[1]}. "
                    "Give the path of the file to use."
                )
            patterns.sort(key=_SCRIPT_OUTPUTS.index)
            self._reporter.warn(
                f"Reading {patterns[0]}. To read {patterns[1]} instead, give its path."
            )
        return checkpoints[patterns[0]]

    def _candidates(self) -> dict[str, list[_FileName]]:
        """Return the folder's checkpoints, or just those that `only` names."""
        checkpoints = _find_checkpoints(self.names())
        if not self._only:
            return checkpoints
        named_by_file = {}
        named_by_stem = {}
        for pattern, files in checkpoints.items():
            if any(file.name == self._only for file in files):
                named_by_file[pattern] = files
            if f"{files[0].stem}.pt" == self._only:
                named_by_stem[pattern] = files
        return named_by_file or named_by_stem

    @cached_property
    def _model(self) -> _JoinedModel:
        first = MetaseqPart.read(self.path / self._files[0].name)
        opt.check_is_opt(first)
        parts = [first]
        for file in self._files[1:]:
            part = MetaseqPart.read(self.path / file.name)
            check_headers_match(first, part)
            parts.append(part)
        self._check_part_numbers(opt.count_parts(first))
        check_values_match(parts, opt.POSITIONS, [opt.FIRST_FC1, opt.EMBEDDING])
        tensors = opt.join_parts(parts)
        return _JoinedModel(opt.config_fields(first, tensors), tensors)

    def _check_part_numbers(self, num_parts: int) -> None:
        """Raise `InputError` unless there is exactly one file for each of the model's parts."""
        names: dict[int, str] = {}
        for file in self._files:
            number = file.part_number
            if number in names:
                raise InputError(
                    f"{names[number]} and {file.name} in {self.path} are both part {number}. "
                    "Remove one."
                )
            names[number] = file.name

        first = self._files[0]
        if num_parts > 1 and not first.part:
            raise InputError(
                f"{self.path / first.name} is one of {num_parts} parts. "
                f"Put them in one folder, named from {first.stem}-model_part-0.pt on."
            )
        missing = [number for number in range(num_parts) if number not in names]
        if missing:
            name = first.name.replace(f"-model_part-{first.part}", f"-model_part-{missing[0]}")
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(
                f"{self.path} lacks {name}{others}, of the model's {num_parts} parts. "
                "Put them all there."
            )
        if len(names) > num_parts:
            raise InputError(
                f"{self.path} has {names[max(names)]}, "
                f"and the model's last part is {num_parts - 1}. Remove it."
            )
