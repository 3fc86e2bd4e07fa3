"""Everything that training keeps between a unit's visits, each part in the tier that the plan gave it."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import allocate_host
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.weight_files import WeightFiles
from outsize.planner.plan import Tier
from outsize.planner.training.plan import StateKind, TrainLayout, TrainShapes
from outsize.train.offload.frozen_weights import FrozenWeights
from outsize.train.offload.regions import DiskRegion, IOBuffers, MemoryRegion, Region, Task
from outsize.train.strategy import SECTIONS, AdamWStep, Read, StateEntry, sum_of_squares
from outsize.train.units import StatePiece, Unit, Units

WORKING_FILE = "working.bin"
_SECTION_KINDS = StateKind.MASTERS, StateKind.MOMENTS, StateKind.MOMENTS
_PASSING_KINDS = StateKind.GRADIENTS, StateKind.INPUTS


class _Wanted(NamedTuple):
    unit: Unit
    kind: StateKind
    home: Tier
    num_bytes: int


class TrainStateStore:
    """Master weights and moments on disk lie where a checkpoint has them, so that their file can become one.

    That file is in `working` if that is given, and is nameless otherwise. Different pieces may be used at once.
    """

    def __init__(
        self,
        units: Units,
        shapes: TrainShapes,
        layout: TrainLayout,
        files: WeightFiles,
        gpu: Accelerator | None,
        scratch: Path,
        working: Path | None,
    ) -> None:
        self._files, self._scratch, self._working = files, scratch, working
        self._frozen = frozen = FrozenWeights(units.stored(), units.piece_bytes)
        self._starts = dict(
            zip(units.all, accumulate((u.num_trained for u in units.all), initial=0), strict=False)
        )
        self.section_values = sum(unit.num_trained for unit in units.all)
        self._file: ScratchFile | None = None
        self._saved: list[ScratchFile] = []
        self.sections: dict[Unit, list[Region]] = {unit: [] for unit in units.all}
        self.regions: dict[tuple[Unit, StateKind], Region] = {}
        """The other kinds. Frozen weights on disk have none, since they are read in place."""
        wanted = [
            _Wanted(unit, kind, tiers[kind], num_bytes // max(1, _SECTION_KINDS.count(kind)))
            for unit, shape, tiers in zip(units.all, shapes.units, layout.tiers, strict=True)
            for kind in (*_SECTION_KINDS, *_PASSING_KINDS, StateKind.FROZEN)
            if (
                num_bytes := frozen.held_bytes(unit)
                if kind is StateKind.FROZEN
                else shape.bytes_of(kind, layout.pass_rows)
            )
        ]
        passing_bytes = sum(
            w.num_bytes for w in wanted if w.home is Tier.DISK and w.kind in _PASSING_KINDS
        )
        self._passing = ScratchFile(scratch, passing_bytes) if passing_bytes else None
        self._allocate(wanted, gpu)

    def _allocate(self, wanted: Sequence[_Wanted], gpu: Accelerator | None) -> None:
        sizes = {tier: [w.num_bytes for w in wanted if w.home is tier] for tier in Tier}
        arenas = {Tier.RAM: allocate_host(sum(sizes[Tier.RAM]))}
        if gpu:
            gpu.pin(arenas[Tier.RAM])
            arenas[Tier.VRAM] = gpu.allocate(sum(sizes[Tier.VRAM])).zero_()
        shares, offset = {tier: iter(arena.split(sizes[tier])) for tier, arena in arenas.items()}, 0
        for unit, kind, home, num_bytes in wanted:
            region: Region
            if home is not Tier.DISK:
                region = MemoryRegion(next(shares[home]), is_near=home is Tier.VRAM or not gpu)
            elif kind in _SECTION_KINDS:
                self._file = self._file or self._new_file()
                region = DiskRegion(
                    self._file, self._offset(unit, len(self.sections[unit])), num_bytes
                )
            elif self._passing and kind in _PASSING_KINDS:
                region, offset = DiskRegion(self._passing, offset, num_bytes), offset + num_bytes
            else:
                continue
            if kind in _SECTION_KINDS:
                self.sections[unit].append(region)
            else:
                self.regions[unit, kind] = region

    def _new_file(self) -> ScratchFile:
        num_bytes = SECTIONS * 4 * self.section_values
        return ScratchFile(
            self._working or self._scratch, num_bytes, name=WORKING_FILE if self._working else None
        )

    def _offset(self, unit: Unit, section: int) -> int:
        return 4 * (section * self.section_values + self._starts[unit])

    def fill(
        self, unit: Unit, piece: StatePiece, read: Read, sections: int, bench: IOBuffers
    ) -> None:
        """Moments that are not read start at zero."""
        data = bench.in_ram[: 4 * piece.length]
        for section, region in enumerate(self.sections[unit][:sections]):
            values = data.zero_().view(torch.float32)
            for member, first, place in piece.overlaps(unit.members):
                read(section, member.name, first, values[place])
            with bench.working():
                region.store(4 * piece.start, bench.spares[0][: len(data)].copy_(data), bench)

    def _frozen_home(self, unit: Unit) -> MemoryRegion | None:
        home = self.regions.get((unit, StateKind.FROZEN))
        return home if isinstance(home, MemoryRegion) else None

    def frozen_fills(self, unit: Unit) -> list[Task]:
        home = self._frozen_home(unit)
        return self._frozen.fills(unit, self._files, home) if home else []

    def frozen_loads(self, unit: Unit, loaded: torch.Tensor) -> list[Task]:
        return self._frozen.loads(unit, self._files, self._frozen_home(unit), loaded)

    def borrow(
        self,
        region: Region,
        piece: StatePiece,
        spare: int,
        bench: IOBuffers,
        *,
        changes: bool = False,
    ) -> AbstractContextManager[torch.Tensor]:
        return region.borrow(
            4 * piece.start, bench.spares[spare][: 4 * piece.length], bench, changes=changes
        )

    def load(
        self,
        unit: Unit,
        piece: StatePiece,
        update: AdamWStep | None,
        loaded: torch.Tensor | None,
        bench: IOBuffers,
    ) -> None:
        """Brings a piece up to date, and casts it into its place among the loaded weights."""
        regions = [*self.sections[unit], self.regions[unit, StateKind.GRADIENTS]][
            : None if update else 1
        ]
        with ExitStack() as stack:
            master, *others = (
                stack.enter_context(
                    self.borrow(region, piece, n, bench, changes=bool(update) and n < SECTIONS)
                ).view(torch.float32)
                for n, region in enumerate(regions)
            )
            if update:
                update.apply(master, others[0], others[1], others[2], piece.decays)
            if loaded is not None:
                loaded[piece.loaded_at :][: piece.length * piece.dtype.itemsize].view(
                    piece.dtype
                ).copy_(master)

    def put_gradient(
        self, unit: Unit, piece: StatePiece, gradients: torch.Tensor, adds: bool, bench: IOBuffers
    ) -> torch.Tensor:
        """Leaves zeros behind, and returns the sum of the squares of what the piece now has."""
        region, values = (
            self.regions[unit, StateKind.GRADIENTS],
            gradients[piece.start :][: piece.length],
        )
        if adds:
            with self.borrow(region, piece, 0, bench) as earlier:
                values += earlier.view(torch.float32)
        squares = sum_of_squares(values)
        region.store(4 * piece.start, values.view(torch.uint8), bench)
        values.zero_()
        return squares

    def entries(self) -> list[StateEntry]:
        return [
            StateEntry(member.name, member.first, member.length, start + member.state_at)
            for unit, start in self._starts.items()
            for member in unit.members
            if member.state_at is not None
        ]

    def begin_saving(self, path: Path) -> ScratchFile:
        """The file that will become `path`: the working one, if a rename can take it there."""
        if (
            self._file
            and self._working
            and self._working.stat().st_dev == path.parent.stat().st_dev
        ):
            return self._file
        return ScratchFile(path.parent, SECTIONS * 4 * self.section_values, name=path.name)

    def save(self, unit: Unit, piece: StatePiece, file: ScratchFile, bench: IOBuffers) -> None:
        for section, region in enumerate(self.sections[unit]):
            start, data = 4 * piece.start, bench.spares[0][: 4 * piece.length]
            if not isinstance(region, DiskRegion) or file is not self._file:
                with self.borrow(region, piece, 0, bench) as data:
                    bench.write(file, self._offset(unit, section) + start, data)
            elif not region.is_in(file, start):  # no update has brought it here
                region.fetch(start, data, bench)
                region.store(start, data, bench)

    def end_saving(self, file: ScratchFile, path: Path) -> None:
        """A working file that became a checkpoint is only read from then on."""
        file.flush()
        if file is not self._file:
            return file.close()
        assert file.location
        file.location.replace(path)
        self.forget_saved()
        self._file, self._saved = None, [file]

    def prepare_to_update(self) -> None:
        """After a rename the next generation needs a file. It is made only now, when the last checkpoint has gone."""
        if self._saved and not self._file:
            self._file = self._new_file()
            for region in (region for regions in self.sections.values() for region in regions):
                if isinstance(region, DiskRegion):
                    region.move_to(self._file)

    def forget_saved(self) -> None:
        while self._saved:
            self._saved.pop().close()

    def disk_bytes(self) -> int:
        return sum(file.disk_bytes() for file in (self._file, self._passing) if file)

    def close(self) -> None:
        self.forget_saved()
        for file in filter(None, (self._file, self._passing)):
            file.close()
            if file.location:
                with contextlib.suppress(OSError):
                    file.location.unlink()
