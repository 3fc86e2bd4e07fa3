"""Everything that training keeps between the loads of a unit, in the tiers that the plan chose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import allocate_host
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.weight_files import WeightFiles
from outsize.planner.plan import Tier
from outsize.planner.training.plan import StateKind, TrainLayout, TrainShapes
from outsize.train.offload.expert_loader import ExpertKey
from outsize.train.offload.frozen_weights import FrozenWeights
from outsize.train.offload.regions import DiskRegion, IOBuffers, IOTask, MemoryRegion, Region
from outsize.train.offload.state_file import StateFile
from outsize.train.state_format import ReadState, StateEntry, state_file_bytes, state_offset
from outsize.train.strategy import AdamWStep, sum_of_squares
from outsize.train.unit_layout import StatePiece, Unit
from outsize.train.units import Units

# The kind of each section of a state file.
_SECTION_KINDS = (StateKind.MASTERS, StateKind.MOMENTS, StateKind.MOMENTS)
# These last only for a step, and are never saved.
_TRANSIENT_KINDS = (StateKind.GRADIENTS, StateKind.INPUTS)


class _RegionSpec(NamedTuple):
    """A region that is to be allocated."""

    unit: Unit
    kind: StateKind
    tier: Tier
    num_bytes: int


class TrainStateStore:
    """Holds each unit's master weights, moments, gradients, saved inputs and frozen weights.

    `scratch_folder` and `working_folder` are as for `StateFile`. Methods that take `buffers` run on
    worker threads, and may run at the same time for different pieces.
    """

    def __init__(
        self,
        units: Units,
        shapes: TrainShapes,
        layout: TrainLayout,
        *,
        files: WeightFiles,
        gpu: Accelerator | None,
        scratch_folder: Path,
        working_folder: Path | None,
    ) -> None:
        self._model_files = files
        self._frozen_weights = FrozenWeights(units.stored(), units.piece_bytes)
        self._unit_positions: dict[Unit, int] = {}  # In each section of the state file.
        self.section_values = 0
        for unit in units.all:
            self._unit_positions[unit] = self.section_values
            self.section_values += unit.state_values
        self.state_file = StateFile(
            state_file_bytes(self.section_values), scratch_folder, working_folder
        )
        self._sections: dict[Unit, list[Region]] = {unit: [] for unit in units.all}
        self.regions: dict[tuple[Unit, StateKind], Region] = {}
        """The gradients, saved inputs and frozen weights, for each unit that has any."""

        specs = list(self._list_regions(units, shapes, layout))
        transient_bytes = sum(
            spec.num_bytes
            for spec in specs
            if spec.tier is Tier.DISK and spec.kind in _TRANSIENT_KINDS
        )
        self._transient_file: ScratchFile | None = None
        if transient_bytes:
            self._transient_file = ScratchFile(scratch_folder, transient_bytes)
        self._allocate(specs, gpu)

    def _list_regions(
        self, units: Units, shapes: TrainShapes, layout: TrainLayout
    ) -> Iterator[_RegionSpec]:
        """Yield the regions that the layout needs, with each unit's sections in order."""
        for unit, shape, tiers in zip(units.all, shapes.units, layout.tiers, strict=True):
            for kind in (*_SECTION_KINDS, *_TRANSIENT_KINDS):
                num_bytes = shape.bytes_of(kind, layout.pass_rows)
                if kind is StateKind.MOMENTS:  # The plan counts both moments together.
                    num_bytes //= 2
                if num_bytes:
                    yield _RegionSpec(unit, kind, tiers[kind], num_bytes)
            frozen_bytes = self._frozen_weights.resident_bytes(unit)
            # Frozen weights on disk need no region, since they are read from the model's files.
            if frozen_bytes and tiers[StateKind.FROZEN] is not Tier.DISK:
                yield _RegionSpec(unit, StateKind.FROZEN, tiers[StateKind.FROZEN], frozen_bytes)

    def _allocate(self, specs: Sequence[_RegionSpec], gpu: Accelerator | None) -> None:
        memory = _allocate_memory(specs, gpu)
        device_tier = Tier.VRAM if gpu else Tier.RAM
        transient_offset = 0
        for unit, kind, tier, num_bytes in specs:
            region: Region
            if tier is not Tier.DISK:
                region = MemoryRegion(next(memory[tier]), is_on_device=tier is device_tier)
            elif kind in _SECTION_KINDS:
                file_offset = self._file_offset(unit, section=len(self._sections[unit]))
                region = DiskRegion(self.state_file.open(), file_offset, num_bytes)
            else:
                assert self._transient_file
                region = DiskRegion(self._transient_file, transient_offset, num_bytes)
                transient_offset += num_bytes
            if kind in _SECTION_KINDS:
                self._sections[unit].append(region)
            else:
                self.regions[unit, kind] = region

    def _file_offset(self, unit: Unit, section: int) -> int:
        """Return where a unit starts in one section of the state file, in bytes."""
        return state_offset(section, self.section_values, self._unit_positions[unit])

    def initialize_piece(
        self, unit: Unit, piece: StatePiece, read: ReadState, num_sections: int, buffers: IOBuffers
    ) -> None:
        """Fill a piece's first `num_sections` sections from `read`. The others start at zero."""
        data = buffers.in_ram[: piece.state_bytes]
        for section, region in enumerate(self._sections[unit][:num_sections]):
            values = data.zero_().view(torch.float32)
            for name, first_value, in_piece in unit.tensors_in(piece):
                read(section, name, first_value, values[in_piece])
            with buffers.side_stream():
                on_device = buffers.on_device[0][: len(data)].copy_(data)
                region.store(piece.state_offset, on_device, buffers)

    def _frozen_region(self, unit: Unit) -> MemoryRegion | None:
        region = self.regions.get((unit, StateKind.FROZEN))
        return region if isinstance(region, MemoryRegion) else None

    def frozen_fill_tasks(self, unit: Unit) -> list[IOTask]:
        """Return the tasks that bring a unit's frozen weights to their tier at the start."""
        region = self._frozen_region(unit)
        if region is None:
            return []
        return self._frozen_weights.fill_tasks(unit, self._model_files, region)

    def frozen_load_tasks(self, unit: Unit, weights: torch.Tensor) -> list[IOTask]:
        """Return the tasks that put a unit's frozen weights into the buffer `weights`."""
        region = self._frozen_region(unit)
        return self._frozen_weights.load_tasks(unit, self._model_files, region, weights)

    def expert_load_tasks(self, unit: Unit, weights: torch.Tensor) -> dict[ExpertKey, list[IOTask]]:
        """Return the tasks for each frozen expert, which `frozen_load_tasks` leaves out."""
        region = self._frozen_region(unit)
        return self._frozen_weights.expert_tasks(unit, self._model_files, region, weights)

    def load_piece(
        self,
        unit: Unit,
        piece: StatePiece,
        update: AdamWStep | None,
        weights: torch.Tensor | None,
        buffers: IOBuffers,
    ) -> None:
        """Apply any `update` to a piece, and cast it into the buffer `weights` if one is given."""
        region = self._sections[unit][0]
        with _borrow(region, piece, buffers, write_back=update is not None) as master:
            if update is not None:
                self._update_piece(unit, piece, update, master, buffers)
            if weights is not None:
                piece.weight_in(weights).copy_(master)

    def _update_piece(
        self,
        unit: Unit,
        piece: StatePiece,
        update: AdamWStep,
        master: torch.Tensor,
        buffers: IOBuffers,
    ) -> None:
        """Update a piece's moments, and its borrowed `master` weights, which may be in slot 0."""
        _, first_region, second_region = self._sections[unit]
        gradient_region = self.regions[unit, StateKind.GRADIENTS]
        with (
            _borrow(first_region, piece, buffers, slot=1, write_back=True) as first_moment,
            _borrow(second_region, piece, buffers, slot=2, write_back=True) as second_moment,
            _borrow(gradient_region, piece, buffers, slot=3) as gradient,
        ):
            update.apply(master, first_moment, second_moment, gradient, decays=piece.decays)

    def store_gradient(
        self,
        unit: Unit,
        piece: StatePiece,
        gradients: torch.Tensor,
        accumulate: bool,
        buffers: IOBuffers,
    ) -> torch.Tensor:
        """Move a piece's gradient out of a unit buffer's `gradients`, and leave zeros there.

        With `accumulate`, it is added to the stored gradient. Return the result's sum of squares.
        """
        region = self.regions[unit, StateKind.GRADIENTS]
        values = gradients[piece.position : piece.position + piece.num_values]
        if accumulate:
            with _borrow(region, piece, buffers) as earlier:
                values += earlier
        squares = sum_of_squares(values)
        region.store(piece.state_offset, values.view(torch.uint8), buffers)
        values.zero_()
        return squares

    def read_masters(self, unit: Unit, piece: StatePiece, buffers: IOBuffers) -> torch.Tensor:
        """Return a piece's master weights in RAM. They last until `buffers` is next used."""
        with _borrow(self._sections[unit][0], piece, buffers) as master:
            return buffers.in_ram[: piece.state_bytes].view(torch.float32).copy_(master)

    def entries(self) -> list[StateEntry]:
        """Return the index of the state file."""
        entries = []
        for unit, unit_position in self._unit_positions.items():
            for member in unit.members:
                if member.state_position is None:
                    continue
                entry = StateEntry(
                    name=member.name,
                    first=member.first_value,
                    length=member.num_values,
                    position=unit_position + member.state_position,
                )
                entries.append(entry)
        return entries

    def save_piece(
        self, unit: Unit, piece: StatePiece, file: ScratchFile, buffers: IOBuffers
    ) -> None:
        """Make sure that the file from `StateFile.begin_saving` has every section of a piece."""
        offset = piece.state_offset
        staging = buffers.on_device[0][: piece.state_bytes]
        for section, region in enumerate(self._sections[unit]):
            if isinstance(region, DiskRegion) and self.state_file.is_current(file):
                if not region.is_stored_in(file, offset):  # No update has brought it here.
                    region.fetch(offset, staging, buffers)
                    region.store(offset, staging, buffers)
            else:
                with region.borrow(offset, staging, buffers, write_back=False) as data:
                    buffers.write(file, self._file_offset(unit, section) + offset, data)

    def prepare_to_update(self) -> None:
        """Open a new state file if the last one has become a checkpoint.

        It is made this late so that the checkpoint before that one is gone, and its space is free.
        """
        if not self.state_file.needs_successor:
            return
        file = self.state_file.open()
        for regions in self._sections.values():
            for region in regions:
                if isinstance(region, DiskRegion):
                    region.move_to(file)

    def disk_bytes(self) -> int:
        """Return the disk space that the state takes, without any checkpoint."""
        transient_bytes = self._transient_file.disk_bytes() if self._transient_file else 0
        return self.state_file.disk_bytes() + transient_bytes

    def close(self) -> None:
        """Remove the scratch files."""
        self.state_file.close()
        if self._transient_file:
            self._transient_file.close()


def _allocate_memory(
    specs: Sequence[_RegionSpec], gpu: Accelerator | None
) -> dict[Tier, Iterator[torch.Tensor]]:
    """Make one zeroed allocation in RAM and one in VRAM. Return each tier's regions in order."""
    ram_sizes = [spec.num_bytes for spec in specs if spec.tier is Tier.RAM]
    ram = allocate_host(sum(ram_sizes))
    memory = {Tier.RAM: iter(ram.split(ram_sizes))}
    if gpu:
        gpu.pin(ram)
        vram_sizes = [spec.num_bytes for spec in specs if spec.tier is Tier.VRAM]
        vram = gpu.allocate(sum(vram_sizes)).zero_()
        memory[Tier.VRAM] = iter(vram.split(vram_sizes))
    return memory


@contextmanager
def _borrow(
    region: Region,
    piece: StatePiece,
    buffers: IOBuffers,
    *,
    slot: int = 0,
    write_back: bool = False,
) -> Iterator[torch.Tensor]:
    """Yield a piece's float32 values on the device, in place or in the worker's buffer `slot`."""
    staging = buffers.on_device[slot][: piece.state_bytes]
    with region.borrow(piece.state_offset, staging, buffers, write_back=write_back) as data:
        yield data.view(torch.float32)
