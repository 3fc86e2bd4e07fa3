"""Training checkpoints, which are complete or absent, and can be read on any number of ranks.

A checkpoint is a folder with a manifest, and for each rank a flat file of state and an index of
that file. docs/architecture.md describes the format.

The JSON is checked by hand. Nothing else in training imports pydantic, which would take 7 MiB of
the budget.
"""

import dataclasses
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from outsize.checkpoint.atomic_io import sync_folder, write_json, writing
from outsize.checkpoint.source import read_json
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.train.ranks import TrainRanks
from outsize.train.state_format import StateEntry, state_file_bytes, state_offset
from outsize.train.strategy import TrainStrategy
from outsize.utils.units import MiB

VERSION = 1
_MANIFEST_FILE = "checkpoint.json"
_MANIFEST_TYPES = {"ranks": int, "settings": dict, "progress": dict, "split": list}
_MAX_JSON_BYTES = 32 * MiB
_PARTIAL_FOLDER = "partial"
_FOLDER_NAME = re.compile(r"(\d+)-step-\d+")  # The first number counts the checkpoints.


def require_version(path: Path, fields: Mapping[str, Any]) -> None:
    """Raise `InputError` unless the JSON that was read from `path` is in this version's format."""
    version = fields.get("version")
    if version != VERSION:
        raise InputError(
            f"{path} is of version {version}, and this outsize reads {VERSION}. Upgrade it."
        )


@dataclass
class Progress:
    """How far training has got. Checkpoints store these fields by name."""

    step: int = 0
    updates: int = 0
    """The number of steps that were not skipped, which AdamW's bias correction needs."""
    skipped_in_a_row: int = 0
    loss_scale: float = 2.0**16
    """What the loss is multiplied by, in float16 only."""
    scaled_at: int = 0
    """The step at which `loss_scale` last changed."""


class _Shard(NamedTuple):
    """The part of a tensor that one rank saved, and the file that holds it."""

    entry: StateEntry
    file: str
    section_values: int


class Checkpoint:
    """A complete checkpoint on disk. `fields` is its manifest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fields = read_json(path / _MANIFEST_FILE, _MAX_JSON_BYTES)
        require_version(path / _MANIFEST_FILE, self.fields)
        for name, expected_type in _MANIFEST_TYPES.items():
            if not isinstance(self.fields.get(name), expected_type):
                raise self._damage_error(f"its {_MANIFEST_FILE} has no {name}")
        self.progress = self._parse_progress(self.fields["progress"])
        self._shards: dict[str, list[_Shard]] = defaultdict(list)
        self._files = WeightFiles()

    def _damage_error(self, cause: str) -> InputError:
        return InputError(
            f"The checkpoint {self.path} is damaged: {cause}. "
            "Restore it, or train into another folder."
        )

    def _parse_progress(self, saved: Mapping[str, Any]) -> Progress:
        names = [field.name for field in dataclasses.fields(Progress)]
        for name in names:
            if name not in saved:
                raise self._damage_error(f"its {_MANIFEST_FILE} has no {name}")
        return Progress(**{name: saved[name] for name in names})

    @contextmanager
    def opened(self, trained: Mapping[str, torch.Size]) -> Iterator[None]:
        """Open the ranks' files for `read`, after checking that they hold all `trained` tensors."""
        paths = [self.path / f"rank-{rank}.bin" for rank in range(self.fields["ranks"])]
        for path in paths:
            self._add_shards(path)
        for name, shape in trained.items():
            if not _covers_exactly(self._shards[name], shape.numel()):
                raise self._damage_error(f"it does not have all of {name}")
        with WeightFiles(map(str, paths)) as files:
            self._files = files
            yield
        self._shards.clear()

    def _add_shards(self, path: Path) -> None:
        """Read the index of one rank's state file, and check the file against it."""
        index = _parse_index(read_json(path.with_suffix(".json"), _MAX_JSON_BYTES))
        if index is None:
            raise self._damage_error(f"{path.stem}.json is not an index of {path.name}")
        entries, section_values = index
        expected_bytes = state_file_bytes(section_values)
        if not path.is_file() or path.stat().st_size != expected_bytes:
            raise self._damage_error(
                f"{path.name} is missing, or not {expected_bytes:,} bytes long"
            )
        for entry in entries:
            self._shards[entry.name].append(_Shard(entry, str(path), section_values))

    def read(self, section: int, name: str, first: int, target: torch.Tensor) -> None:
        """Fill the flat `target` from one section of a tensor's state, starting at value `first`.

        The values may come from the files of several ranks. Call this inside `opened`.
        """
        for entry, file, section_values in self._shards[name]:
            start = max(first, entry.first)
            stop = min(first + len(target), entry.first + entry.length)
            if start >= stop:
                continue
            offset = state_offset(section, section_values, entry.position + start - entry.first)
            extent = Extent.dense(file, offset, torch.float32, [stop - start])
            self._files.read(extent, target[start - first : stop - first].view(torch.uint8))


def _parse_index(index: Mapping[str, Any]) -> tuple[list[StateEntry], int] | None:
    """Return an index's entries and the length of a section, or None if it is malformed."""
    try:
        entries = [StateEntry(*entry) for entry in index["entries"]]
        section_values = int(index["section_values"])
        for entry in entries:
            end = entry.position + entry.length
            if not (0 <= entry.position <= end <= section_values and entry.first >= 0):
                return None
    except (KeyError, TypeError, ValueError):
        return None
    return entries, section_values


def _covers_exactly(shards: list[_Shard], num_values: int) -> bool:
    """Return whether the shards make up a tensor of `num_values`, with no gap and no overlap."""
    num_covered = 0
    for first, length in sorted((shard.entry.first, shard.entry.length) for shard in shards):
        if first != num_covered:
            return False
        num_covered += length
    return num_covered == num_values


class Checkpoints:
    """A folder that keeps the latest checkpoint. Every rank must see the same folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _list_complete(self) -> dict[int, Path]:
        """Return the folders of the complete checkpoints by their numbers, the oldest first."""
        if not self.folder.is_dir():
            return {}
        numbered = []
        for path in self.folder.iterdir():
            if match := _FOLDER_NAME.fullmatch(path.name):
                numbered.append((int(match[1]), path))
        return dict(sorted(numbered))

    def latest(self) -> Checkpoint | None:
        """Return the newest complete checkpoint, if there is one."""
        paths = list(self._list_complete().values())
        return Checkpoint(paths[-1]) if paths else None

    def remove_stale(self) -> None:
        """Remove any partial checkpoint, and all complete ones but the latest."""
        partial = self.folder / _PARTIAL_FOLDER
        shutil.rmtree(partial, ignore_errors=True)
        paths = list(self._list_complete().values())
        for path in paths[:-1]:
            # It loses its name first, so that a crash cannot leave half of a checkpoint.
            path.replace(partial)
            shutil.rmtree(partial, ignore_errors=True)

    def write(
        self, strategy: TrainStrategy, step: int, fields: Mapping[str, Any], ranks: TrainRanks
    ) -> None:
        """Save the strategy's state as the latest checkpoint, with `fields` in its manifest.

        Every rank must make this call.
        """
        rank = ranks.place.rank
        partial = self.folder / _PARTIAL_FOLDER
        with writing(self.folder):
            try:
                if rank == 0:
                    self.remove_stale()
                    partial.mkdir(parents=True)
                ranks.barrier()
                entries, section_values = strategy.write_state(partial / f"rank-{rank}.bin")
                index = {"section_values": section_values, "entries": entries}
                write_json(partial / f"rank-{rank}.json", index, None)
                ranks.barrier()
                if rank == 0:
                    manifest = {"version": VERSION, "ranks": ranks.place.world_size, **fields}
                    self._publish(partial, manifest, step)
            finally:
                if rank == 0:
                    self.remove_stale()
        ranks.barrier()

    def _publish(self, partial: Path, manifest: Mapping[str, Any], step: int) -> None:
        """Add the manifest to the ranks' files, and make them a checkpoint with one rename."""
        write_json(partial / _MANIFEST_FILE, manifest)
        sync_folder(partial)
        number = max(self._list_complete(), default=0) + 1
        partial.replace(self.folder / f"{number:04}-step-{step}")
        sync_folder(self.folder)
