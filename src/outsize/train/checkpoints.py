"""Checkpoints: complete or absent, and readable on any number of ranks. docs/training.md describes the format."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from outsize.checkpoint.atomic_io import sync_folder, write_json, writing
from outsize.checkpoint.source import read_json
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.train.ranks import TrainRanks
from outsize.train.strategy import SECTIONS, StateEntry, TrainStrategy
from outsize.utils.units import MiB

VERSION = 1
_MANIFEST, _PARTIAL = "checkpoint.json", "partial"
_NAME = re.compile(r"(\d+)-step-\d+")


def require_version(path: Path, fields: Mapping[str, Any]) -> None:
    if fields.get("version") != VERSION:
        raise InputError(
            f"{path} is of version {fields.get('version')}, and this outsize reads {VERSION}. Upgrade it."
        )


@dataclass
class Progress:
    step: int = 0
    updates: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = 2.0**16
    scaled_at: int = 0


class Checkpoint:
    """One that is complete. `read` works inside `opened`."""

    def __init__(self, path: Path) -> None:
        self.path, self.fields = path, read_json(path / _MANIFEST, 32 * MiB)
        require_version(path / _MANIFEST, self.fields)
        kinds = {"ranks": int, "settings": dict, "progress": dict, "split": list}
        if lacking := [
            name for name, kind in kinds.items() if not isinstance(self.fields.get(name), kind)
        ]:
            raise self._damaged(f"its {_MANIFEST} has no {lacking[0]}")
        try:
            self.progress = Progress(
                *(self.fields["progress"][field.name] for field in fields(Progress))
            )
        except KeyError as error:
            raise self._damaged(f"its {_MANIFEST} has no {error.args[0]}") from None
        self._runs: dict[str, list[tuple[StateEntry, str, int]]] = defaultdict(list)
        self._files = WeightFiles()

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"The checkpoint {self.path} is damaged: {cause}. Restore it, or train into another folder."
        )

    @contextmanager
    def opened(self, trained: Mapping[str, torch.Size]) -> Iterator[None]:
        paths = [self.path / f"rank-{rank}.bin" for rank in range(self.fields["ranks"])]
        for path in paths:
            self._index(path)
        for name, shape in trained.items():
            spans = sorted(
                (entry.first, entry.first + entry.length) for entry, _, _ in self._runs[name]
            )
            if [0, *(stop for _, stop in spans)] != [*(first for first, _ in spans), shape.numel()]:
                raise self._damaged(f"it does not have all of {name}")
        with WeightFiles(map(str, paths)) as self._files:
            yield
        self._runs.clear()

    def _index(self, path: Path) -> None:
        index = read_json(path.with_suffix(".json"), 32 * MiB)
        try:
            entries, section_values = (
                [StateEntry(*entry) for entry in index["entries"]],
                int(index["section_values"]),
            )
            is_inside = all(
                0 <= e.position <= e.position + e.length <= section_values and e.first >= 0
                for e in entries
            )
        except (KeyError, TypeError, ValueError):
            is_inside = False
        if not is_inside:
            raise self._damaged(f"{path.stem}.json is not an index of {path.name}")
        if not path.is_file() or path.stat().st_size != SECTIONS * 4 * section_values:
            raise self._damaged(
                f"{path.name} is missing, or not {SECTIONS * 4 * section_values:,} bytes long"
            )
        for entry in entries:
            self._runs[entry.name].append((entry, str(path), section_values))

    def read(self, section: int, name: str, first: int, target: torch.Tensor) -> None:
        for entry, file, section_values in self._runs[name]:
            start, stop = (
                max(first, entry.first),
                min(first + len(target), entry.first + entry.length),
            )
            if start < stop:
                offset = 4 * (section * section_values + entry.position + start - entry.first)
                extent = Extent.dense(file, offset, torch.float32, [stop - start])
                self._files.read(extent, target[start - first : stop - first].view(torch.uint8))


class Checkpoints:
    """A folder that keeps the latest one. Every rank must see it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _complete(self) -> dict[int, Path]:
        paths = self.folder.iterdir() if self.folder.is_dir() else ()
        return dict(
            sorted((int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name)))
        )

    def latest(self) -> Checkpoint | None:
        return next((Checkpoint(path) for path in reversed(self._complete().values())), None)

    def tidy(self) -> None:
        """Removes all but the latest. An older one loses its name first, so that none is ever half there."""
        shutil.rmtree(self.folder / _PARTIAL, ignore_errors=True)
        for path in list(self._complete().values())[:-1]:
            shutil.rmtree(path.replace(self.folder / _PARTIAL), ignore_errors=True)

    def write(
        self, strategy: TrainStrategy, step: int, fields: Mapping[str, Any], ranks: TrainRanks
    ) -> None:
        rank, count, partial = ranks.place.rank, ranks.place.world_size, self.folder / _PARTIAL
        with writing(self.folder):
            try:
                if rank == 0:
                    self.tidy()
                    partial.mkdir(parents=True)
                ranks.barrier()
                entries, section_values = strategy.write_state(partial / f"rank-{rank}.bin")
                write_json(
                    partial / f"rank-{rank}.json",
                    {"section_values": section_values, "entries": entries},
                    None,
                )
                ranks.barrier()
                if rank == 0:
                    write_json(partial / _MANIFEST, {"version": VERSION, "ranks": count, **fields})
                    sync_folder(partial)
                    partial.replace(
                        self.folder / f"{max(self._complete(), default=0) + 1:04}-step-{step}"
                    )
                    sync_folder(self.folder)
            finally:
                if rank == 0:
                    self.tidy()
        ranks.barrier()
