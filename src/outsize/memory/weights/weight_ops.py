"""Multiplies by a matrix, or looks up its rows, wherever its slabs live."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch

from outsize.backend.device.host import new_empty
from outsize.backend.kernels import library
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.slabs import SlabMatrix, join
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import read_error
from outsize.memory.weights.weight_store import WeightStore


class _Step(NamedTuple):
    slab: Extent
    outputs: slice
    inputs: slice
    ready: Any
    """What the kernel takes, or None if the slab has to come through the ring."""
    file_bytes: int = 0
    """What the kernel reads from the file itself."""
    on_cpu: bool = False
    """Beside a GPU."""


def _resident_step(slab: Extent, data: torch.Tensor, transposed: bool, kernels: Kernels) -> _Step:
    weight, (outputs, inputs) = slab.operand(data), slab.place[::-1] if transposed else slab.place
    return _Step(slab, outputs, inputs, kernels.prepare(weight.T if transposed else weight))


class WeightOps:
    """`cpu_kernels` serve what the plan leaves in RAM beside a GPU."""

    def __init__(
        self, weight_store: WeightStore, kernels: Kernels, cpu_kernels: Kernels | None = None
    ) -> None:
        self.weight_store, self._kernels, self._cpu_kernels = weight_store, kernels, cpu_kernels
        self._owners: dict[Extent, SlabMatrix] = {}
        self._steps: dict[tuple[SlabMatrix, bool, bool], list[_Step]] = {}
        self._tables: dict[SlabMatrix, torch.Tensor | None] = {}
        self._from_cache = False
        self.products = 0

    def begin_pass(self, num_tokens: int) -> None:
        """With few tokens and a warm page cache, the kernel's threads read for themselves, saving a trip to RAM."""
        self.weight_store.begin_pass(num_tokens)
        can_read = isinstance(self._kernels, CompiledKernels) and self._kernels.reads_files
        self._from_cache = (
            can_read and num_tokens <= library.FEW_TOKENS and self.weight_store.disk.is_warm
        )

    def expect(self, chosen: Sequence[SlabMatrix], among: Sequence[Extent]) -> None:
        """Says which of a block's experts this pass will need, in order, so that only they are read."""
        if not self._from_cache:
            self.weight_store.expect([slab for matrix in chosen for slab in matrix.slabs], among)

    def shed(self, num_bytes: int) -> int:
        self._steps.clear()
        self._tables.clear()
        return self.weight_store.shed(num_bytes)

    def linear(
        self, x: torch.Tensor, matrix: SlabMatrix, transposed: bool, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """`x @ matrix.T + bias`, or `x @ matrix + bias` if `transposed`, in the dtype of `x`."""
        self.products += 1
        *lead, num_inputs = x.shape
        num_outputs = matrix.shape[transposed]
        assert num_inputs == matrix.shape[not transposed]
        rows = x.contiguous().view(-1, num_inputs)
        num_rows = rows.shape[0]
        if not num_rows:
            return x.new_empty((*lead, num_outputs))
        in_place = self.weight_store.multiplies_in_ram or (
            self._from_cache and num_rows <= library.FEW_TOKENS
        )
        key = matrix, transposed, in_place
        steps = self._steps.get(key) or self._steps.setdefault(key, list(self._make_steps(*key)))
        if bias is not None:
            bias = bias.to(x.dtype).contiguous()
        if steps[-1].on_cpu:
            out = self._on_both(rows, steps, transposed, num_outputs, bias)
        elif len(steps) == 1:
            out = new_empty(x, num_rows, num_outputs)
            self._multiply(rows, steps[0], transposed, out, bias, False)
        elif all(step.inputs == slice(0, num_inputs) for step in steps):
            out = new_empty(x, num_rows, num_outputs)
            for step in steps:
                step_bias = None if bias is None else bias[step.outputs]
                self._multiply(
                    rows,
                    step,
                    transposed,
                    out[:, step.outputs],
                    step_bias,
                    False,
                    step is not steps[0],
                )
        else:  # each slab gives a part of every sum
            out = x.new_zeros((num_rows, num_outputs), dtype=torch.float32)
            for step in steps:
                self._multiply(
                    rows[:, step.inputs], step, transposed, out[:, step.outputs], None, True
                )
            out = (out if bias is None else out.add_(bias)).to(x.dtype)
        return out.view(*lead, num_outputs)

    def _on_both(
        self,
        x: torch.Tensor,
        steps: Sequence[_Step],
        transposed: bool,
        num_outputs: int,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """The GPU's steps come first, so that it works while the CPU does."""
        assert self._cpu_kernels
        rows, out = x.cpu(), x.new_zeros((len(x), num_outputs), dtype=torch.float32)
        sums = torch.zeros(out.shape)
        for step in steps:
            if step.on_cpu:
                self._cpu_kernels.matmul(
                    rows[:, step.inputs], step.ready, sums[:, step.outputs], None, True
                )
            else:
                self._multiply(
                    x[:, step.inputs], step, transposed, out[:, step.outputs], None, True
                )
        out += sums.to(out.device)
        return (out if bias is None else out.add_(bias)).to(x.dtype)

    def _multiply(
        self,
        x: torch.Tensor,
        step: _Step,
        transposed: bool,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
        same_x: bool = False,
    ) -> None:
        if step.ready is None:
            weight = step.slab.operand(data := self.weight_store.ring.acquire(step.slab))
            self._kernels.matmul(
                x, self._kernels.prepare(weight.T if transposed else weight), out, bias, add, same_x
            )
            if displaced := self.weight_store.promote(step.slab, data):
                self._forget(step.slab, displaced)
            self.weight_store.ring.release()
            return
        try:
            self._kernels.matmul(x, step.ready, out, bias, add, same_x)
        except OSError as error:
            raise read_error(step.slab.file, error) from None
        if step.file_bytes:
            self.weight_store.disk.count(step.file_bytes)

    def _forget(self, *moved: Extent) -> None:
        for slab, transposed, in_place in product(moved, (False, True), (False, True)):
            if owner := self._owners.get(slab):
                self._steps.pop((owner, transposed, in_place), None)

    def _make_steps(self, matrix: SlabMatrix, transposed: bool, in_place: bool) -> Iterator[_Step]:
        """`in_place`: whether streamed slabs are multiplied where they are, in the page cache or in a GPU's host."""
        if self.weight_store.adapts:
            self._owners |= dict.fromkeys(matrix.slabs, matrix)
        on_cpu = self.weight_store.in_ram if self.weight_store.multiplies_in_ram else {}
        in_file = (
            in_place
            and self._from_cache
            and not transposed
            and all(map(self._in_file, matrix.slabs))
        )
        for slab, data in self._runs(
            [slab for slab in matrix.slabs if slab not in on_cpu], in_file
        ):
            outputs, inputs = slab.place[::-1] if transposed else slab.place
            if data is not None:
                yield _resident_step(slab, data, transposed, self._kernels)
            elif in_file:
                yield _Step(slab, outputs, inputs, self._in_file(slab), slab.num_bytes)
            else:
                yield _Step(slab, outputs, inputs, None)
        for slab in filter(on_cpu.__contains__, matrix.slabs):
            assert self._cpu_kernels
            yield _resident_step(slab, on_cpu[slab], transposed, self._cpu_kernels)._replace(
                on_cpu=True
            )

    def _in_file(self, slab: Extent) -> Any:
        return CompiledKernels.prepare_in_file(self.weight_store.files[slab.file].descriptor, slab)

    def _runs(
        self, slabs: Sequence[Extent], join_streamed: bool
    ) -> list[tuple[Extent, torch.Tensor | None]]:
        """Each slab with its resident bytes, if it has any. Neighbours that one call can take are joined."""
        runs: list[tuple[Extent, torch.Tensor | None]] = []
        for slab in slabs:
            data = self.weight_store.resident.get(slab)
            if runs and (joined := join(runs[-1][0], slab)):
                before = runs[-1][1]
                if before is None and data is None and join_streamed:
                    runs[-1] = joined, None
                    continue
                if (
                    before is not None
                    and data is not None
                    and before.data_ptr() + len(before) == data.data_ptr()
                ):
                    runs[-1] = joined, before.as_strided((joined.num_bytes,), (1,))
                    continue
            runs.append((slab, data))
        return runs

    def lookup(self, ids: torch.Tensor, matrix: SlabMatrix, dtype: torch.dtype) -> torch.Tensor:
        """`matrix[ids]`. Of a slab on disk, only those rows are read."""
        numbers = ids.flatten().tolist()
        if numbers and not 0 <= min(numbers) <= max(numbers) < matrix.shape[0]:
            raise IndexError(f"row {max(numbers)} of a table with {matrix.shape[0]}")
        if (table := self._table(matrix)) is not None:
            return table[ids.flatten()].to(dtype).view(*ids.shape, matrix.shape[1])
        out = torch.empty((len(numbers), matrix.shape[1]), dtype=dtype, device=ids.device)
        for slab in matrix.slabs:
            (top, left), (height, width) = slab.origin, slab.shape
            if places := [
                place for place, number in enumerate(numbers) if top <= number < top + height
            ]:
                out[places, left : left + width] = self._rows(
                    slab, [numbers[p] - top for p in places]
                ).to(out)
        return out.view(*ids.shape, matrix.shape[1])

    def _table(self, matrix: SlabMatrix) -> torch.Tensor | None:
        """The matrix as one tensor, if it is resident and in one piece."""
        if matrix not in self._tables:
            (slab, data), *others = self._runs(matrix.slabs, False)
            is_plain = not others and not isinstance(slab, PackedExtent)
            self._tables[matrix] = slab.view(data) if is_plain and data is not None else None
        return self._tables[matrix]

    def _rows(self, slab: Extent, rows: list[int]) -> torch.Tensor:
        data = self.weight_store.resident.get(slab, self.weight_store.in_ram.get(slab))
        if isinstance(slab, PackedExtent):
            return self._packed_rows(slab, rows, data)
        if data is not None:
            return slab.view(data)[rows]
        file, first, places = (
            self.weight_store.files[slab.file],
            slab.select(0),
            dict.fromkeys(rows, 0),
        )
        offsets = [slab.offset + row * slab.strides[0] * slab.dtype.itemsize for row in places]
        for offset in offsets[1:]:
            file.will_read(offset, first.num_bytes)
        out = torch.empty((len(places), slab.shape[1]), dtype=slab.dtype)
        data = torch.empty(first.num_bytes, dtype=torch.uint8)
        values = first.view(data)
        for place, (row, offset) in enumerate(zip(places, offsets, strict=True)):
            file.read(offset, data)
            out[place], places[row] = values, place
        self.weight_store.disk.count(len(data) * len(places))
        return out[[places[row] for row in rows]]

    def _packed_rows(
        self, slab: PackedExtent, rows: list[int], data: torch.Tensor | None
    ) -> torch.Tensor:
        parts = {row: slab.narrow(0, row, 1) for row in rows}
        if data is not None:
            packed = slab.operand(data)
            values = {row: packed.expand(part) for row, part in parts.items()}
        else:
            values = {}
            for row, part in parts.items():
                self.weight_store.files.read(
                    part, data := torch.empty(part.num_bytes, dtype=torch.uint8)
                )
                values[row] = part.view(data)
            self.weight_store.disk.count(sum(part.num_bytes for part in parts.values()))
        return torch.cat([values[row] for row in rows])
