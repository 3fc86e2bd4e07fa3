"""Finds the files of one metaseq checkpoint."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from outsize.checkpoint.metaseq import opt
from outsize.checkpoint.metaseq.parts import MetaseqPart, check_alike, check_values
from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError
from outsize.utils.reporter import Reporter

_NAME = re.compile(
    r"(?!\.)(?P<stem>.+?)(-model_part-(?P<part>\d{1,4}))?(-shard(?P<shard>\d+))?\.pt"
)
_OF_ONE_MODEL = "restored.pt", "consolidated.pt", "reshard.pt", "reshard-model_part-*.pt"
"""What metaseq's scripts leave side by side, in order of preference."""


def _groups(names: Collection[str]) -> dict[str, list[re.Match[str]]]:
    """The files of each checkpoint in order, under their name with a * for each number."""
    groups = defaultdict(list)
    matches = [match for name in sorted(names) if (match := _NAME.fullmatch(name))]
    for match in sorted(
        matches, key=lambda match: (int(match["shard"] or 0), int(match["part"] or 0))
    ):
        pattern = (
            match["stem"] + "-model_part-*" * bool(match["part"]) + "-shard*" * bool(match["shard"])
        )
        groups[f"{pattern}.pt"].append(match)
    return groups


def holds_metaseq(names: Collection[str]) -> bool:
    """Weights in transformers' formats come first, and beside a config.json only metaseq's own file names count."""
    if any(name.endswith((".safetensors", ".bin")) for name in names):
        return False
    return any(
        "config.json" not in names or key in _OF_ONE_MODEL or "*" in key for key in _groups(names)
    )


class MetaseqSource(CheckpointSource):
    """`only` names the checkpoint's file, one of its parts, or what they share, as `reshard.pt`."""

    def __init__(self, name: str, path: Path, reporter: Reporter, only: str | None = None) -> None:
        super().__init__(name, path, only)
        self._reporter = reporter

    def config_fields(self) -> dict[str, Any]:
        return dict(self._model[0])

    def index(self) -> dict[str, StoredTensor]:
        return dict(self._model[1])

    def weight_files(self) -> list[str]:
        return [match[0] for match in self._files]

    @cached_property
    def _files(self) -> list[re.Match[str]]:
        groups = _groups(self.names())
        if self._only:
            exact = {
                key: files
                for key, files in groups.items()
                if any(file[0] == self._only for file in files)
            }
            groups = exact or {
                key: files
                for key, files in groups.items()
                if f"{files[0]['stem']}.pt" == self._only
            }
        if not groups:
            raise InputError(f"{self.name} does not exist, and neither do parts of it.")
        keys = sorted(key for key in groups if not key.endswith("-shard*.pt")) or sorted(groups)
        if len(keys) > 1:
            if not set(keys) <= set(_OF_ONE_MODEL):
                raise InputError(
                    f"{self.name} holds both {keys[0]} and {keys[1]}. Give the path of the file to use."
                )
            keys.sort(key=_OF_ONE_MODEL.index)
            self._reporter.warn(f"Reading {keys[0]}. To read {keys[1]} instead, give its path.")
        return groups[keys[0]]

    @cached_property
    def _model(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        first = MetaseqPart.read(self.path / self._files[0][0])
        opt.check_variant(first)
        parts = [first]
        for match in self._files[1:]:
            parts.append(MetaseqPart.read(self.path / match[0]))
            check_alike(first, parts[-1])
        self._check_numbers(opt.num_parts(first))
        check_values(parts, opt.POSITIONS, [opt.FIRST_FC1, opt.EMBEDDING])
        tensors = opt.join(parts)
        return opt.config_fields(first, tensors), tensors

    def _check_numbers(self, count: int) -> None:
        """`count` comes from the shapes: resharding leaves the config's model_parallel_size as it was."""
        found: dict[int, str] = {}
        for match in self._files:
            number = int(match["part"] or 0)
            if found.setdefault(number, match[0]) != match[0]:
                raise InputError(
                    f"{found[number]} and {match[0]} in {self.path} are both part {number}. Remove one."
                )
        first = self._files[0]
        if count > 1 and not first["part"]:
            raise InputError(
                f"{self.path / first[0]} is one of {count} parts. "
                f"Put them in one folder, named from {first['stem']}-model_part-0.pt on."
            )
        if missing := [number for number in range(count) if number not in found]:
            name = first[0].replace(f"-model_part-{first['part']}", f"-model_part-{missing[0]}")
            others = f" and {len(missing) - 1} more" * (len(missing) > 1)
            raise InputError(
                f"{self.path} lacks {name}{others}, of the model's {count} parts. Put them all there."
            )
        if len(found) > count:
            raise InputError(
                f"{self.path} has {found[max(found)]}, and the model's last part is {count - 1}. Remove it."
            )
