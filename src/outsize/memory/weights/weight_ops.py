"""Multiplies by a matrix, or looks up its rows, wherever its slabs are stored.

Every matmul of inference comes through `WeightOps.linear`, as a few kernel calls. Each call takes
its slab from resident memory, from the prefetch ring, or straight from the page cache.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from outsize.backend.device.host import new_empty
from outsize.backend.kernels import library
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.gpu.weights import GpuWeight, describe_weight
from outsize.checkpoint.slabs import SlabMatrix
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import read_error
from outsize.memory.weights.row_lookup import RowLookup
from outsize.memory.weights.slab_runs import join_slabs
from outsize.memory.weights.weight_store import WeightStore


class _KernelCall(NamedTuple):
    """The part of a matmul that one slab, or one run of slabs, takes care of."""

    slab: Extent
    outputs: slice
    inputs: slice
    operand: Any
    """The weight as the kernel takes it, or None if the slab has to come through the ring."""
    file_bytes: int = 0
    """What the kernel reads from the file itself."""
    on_cpu: bool = False
    """Whether the CPU makes this call although there is a GPU."""


class WeightOps:
    """The matmuls and lookups of a model whose weights are in a `WeightStore`.

    `cpu_kernels` multiply by what the plan leaves in RAM beside a GPU.
    """

    def __init__(
        self, weight_store: WeightStore, kernels: Kernels, cpu_kernels: Kernels | None = None
    ) -> None:
        self.weight_store = weight_store
        self._kernels = kernels
        self.cpu_kernels = cpu_kernels
        self._row_lookup = RowLookup(weight_store)
        self._calls: dict[tuple[SlabMatrix, bool, bool], list[_KernelCall]] = {}
        """What `_plan_calls` gave, by its arguments."""
        self._gpu_weights: dict[SlabMatrix, GpuWeight | None] = {}
        self._reads_page_cache = False
        self.products = 0
        """The number of matmuls so far, which shows that the rank is getting somewhere."""

    def begin_pass(self, num_tokens: int) -> None:
        """Get ready for a forward step of so many tokens."""
        self.weight_store.begin_step(num_tokens)
        # With few tokens and a warm page cache, the kernel's threads read for themselves, which
        # saves the bytes a trip through RAM.
        self._reads_page_cache = (
            isinstance(self._kernels, CompiledKernels)
            and self._kernels.reads_files
            and num_tokens <= library.FEW_TOKENS
            and self.weight_store.disk.is_warm
        )

    def shed(self, num_bytes: int) -> int:
        """Give back about `num_bytes` of RAM by streaming more slabs. Return the bytes freed."""
        self._calls.clear()
        self._row_lookup.forget_tables()
        return self.weight_store.shed(num_bytes)

    def lookup(
        self,
        ids: torch.Tensor,
        matrix: SlabMatrix,
        dtype: torch.dtype,
        rows: list[int] | None = None,
    ) -> torch.Tensor:
        """Return `matrix[ids]` in `dtype`. `rows` are the same ids, if the caller has them."""
        if rows is None:
            rows = ids.flatten().tolist()
        num_rows, width = matrix.shape
        if rows and (min(rows) < 0 or max(rows) >= num_rows):
            raise IndexError(f"row {max(rows)} of a table with {num_rows}")
        if rows and isinstance(self._kernels, TritonKernels) and (table := self.gpu_weight(matrix)):
            out = ids.new_empty((len(rows), width), dtype=dtype)
            if self._kernels.products.expand(table, out, ids.flatten().contiguous()):
                return out.view(*ids.shape, width)
        permutation = matrix.permutation
        if permutation and permutation.dim == 0:
            ids = permutation.stored_indices(ids.device)[ids]
            rows = ids.flatten().tolist()
        values = self._row_lookup.lookup(ids, rows, matrix, dtype)
        return permutation.to_model_order(values) if permutation and permutation.dim else values

    def gpu_weight(self, matrix: SlabMatrix) -> GpuWeight | None:
        """Return a matrix as the Triton programs take it, if it lies in VRAM in one piece."""
        if matrix not in self._gpu_weights:
            runs = join_slabs(matrix.slabs, self.weight_store.resident, join_streamed=False)
            extent, data = runs[0]
            self._gpu_weights[matrix] = None
            if len(runs) == 1 and data is not None and not matrix.permutation:
                self._gpu_weights[matrix] = describe_weight(extent.operand(data))
        return self._gpu_weights[matrix]

    def linear(
        self, x: torch.Tensor, matrix: SlabMatrix, transposed: bool, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return `x @ matrix.T + bias`, or `x @ matrix + bias` if `transposed`, in `x`'s dtype."""
        permutation = matrix.permutation
        if permutation is None:
            return self._linear_as_stored(x, matrix, transposed, bias)
        inputs_dim = 0 if transposed else 1
        if permutation.dim == inputs_dim:
            return self._linear_as_stored(permutation.to_stored_order(x), matrix, transposed, bias)
        stored_bias = None if bias is None else permutation.to_stored_order(bias)
        out = self._linear_as_stored(x, matrix, transposed, stored_bias)
        return permutation.to_model_order(out)

    def _linear_as_stored(
        self, x: torch.Tensor, matrix: SlabMatrix, transposed: bool, bias: torch.Tensor | None
    ) -> torch.Tensor:
        num_outputs, num_inputs = matrix.shape[::-1] if transposed else matrix.shape
        assert num_inputs == x.shape[-1]
        in_place = self.weight_store.cpu_multiplies or (
            self._reads_page_cache and x.numel() <= library.FEW_TOKENS * num_inputs
        )
        key = (matrix, transposed, in_place)
        calls = self._calls.get(key)
        if calls is None:
            calls = self._calls[key] = list(self._plan_calls(*key))
        return self._linear(x, num_outputs, transposed, bias, calls)

    def linear_by_parts(
        self,
        x: torch.Tensor,
        num_outputs: int,
        transposed: bool,
        bias: torch.Tensor | None,
        parts: Sequence[tuple[Extent, torch.Tensor | None]],
        on_cpu: bool = False,
    ) -> torch.Tensor:
        """Multiply as `linear` does, by a matrix that has no fixed place, such as an expert's.

        Each part comes with its bytes, or with None if it is next in the prefetch ring. `on_cpu`
        says that the bytes are in the RAM beside a GPU.
        """
        kernels = self.cpu_kernels if on_cpu else self._kernels
        assert kernels
        calls = []
        for slab, data in parts:
            operand = None if data is None else _prepare_operand(kernels, slab, data, transposed)
            outputs, inputs = _outputs_and_inputs(slab, transposed)
            calls.append(_KernelCall(slab, outputs, inputs, operand, on_cpu=on_cpu))
        return self._linear(x, num_outputs, transposed, bias, calls)

    def _linear(
        self,
        x: torch.Tensor,
        num_outputs: int,
        transposed: bool,
        bias: torch.Tensor | None,
        calls: Sequence[_KernelCall],
    ) -> torch.Tensor:
        self.products += 1
        *batch_shape, num_inputs = x.shape
        rows = x.contiguous().view(-1, num_inputs)
        num_rows = rows.shape[0]
        if not num_rows:
            return x.new_empty((*batch_shape, num_outputs))
        if bias is not None:
            bias = bias.to(x.dtype).contiguous()

        if calls[-1].on_cpu:
            out = self._multiply_on_gpu_and_cpu(rows, calls, transposed, num_outputs)
            out = _finish_sums(out, bias, x.dtype)
        elif len(calls) == 1:
            out = new_empty(x, num_rows, num_outputs)
            self._multiply(calls[0], rows, transposed, out, bias)
        elif all(call.inputs == slice(0, num_inputs) for call in calls):
            # Each slab gives some of the outputs.
            out = new_empty(x, num_rows, num_outputs)
            for call in calls:
                self._multiply(
                    call,
                    rows,
                    transposed,
                    out=out[:, call.outputs],
                    bias=None if bias is None else bias[call.outputs],
                    same_x=call is not calls[0],
                )
        else:
            # Each slab gives a part of every sum.
            out = x.new_zeros((num_rows, num_outputs), dtype=torch.float32)
            for call in calls:
                self._add_partial_sums(call, rows, transposed, out)
            out = _finish_sums(out, bias, x.dtype)
        return out.view(*batch_shape, num_outputs)

    def _multiply(
        self,
        call: _KernelCall,
        x: torch.Tensor,
        transposed: bool,
        out: torch.Tensor,
        bias: torch.Tensor | None = None,
        add: bool = False,
        same_x: bool = False,
    ) -> None:
        """Make one kernel call. The last three arguments are those of `Kernels.matmul`."""
        store = self.weight_store
        if call.operand is None:
            data = store.ring.acquire(call.slab)
            operand = _prepare_operand(self._kernels, call.slab, data, transposed)
            self._kernels.matmul(x, operand, out, bias, add, same_x)
            store.ring.release()
            return
        try:
            self._kernels.matmul(x, call.operand, out, bias, add, same_x)
        except OSError as error:
            raise read_error(call.slab.file, error) from None
        if call.file_bytes:
            store.disk.add_bytes_read(call.file_bytes)

    def _add_partial_sums(
        self, call: _KernelCall, x: torch.Tensor, transposed: bool, sums: torch.Tensor
    ) -> None:
        self._multiply(call, x[:, call.inputs], transposed, sums[:, call.outputs], add=True)

    def _multiply_on_gpu_and_cpu(
        self, x: torch.Tensor, calls: Sequence[_KernelCall], transposed: bool, num_outputs: int
    ) -> torch.Tensor:
        """Return float32 sums. The GPU's calls come first, so that it works while the CPU does."""
        assert self.cpu_kernels
        cpu_x = x.cpu()
        sums = x.new_zeros((len(x), num_outputs), dtype=torch.float32)
        cpu_sums = torch.zeros(sums.shape)
        for call in calls:
            if call.on_cpu:
                inputs = cpu_x[:, call.inputs]
                outputs = cpu_sums[:, call.outputs]
                self.cpu_kernels.matmul(inputs, call.operand, outputs, None, True)  # adds, no bias
            else:
                self._add_partial_sums(call, x, transposed, sums)
        sums += cpu_sums.to(sums.device)
        return sums

    def _plan_calls(
        self, matrix: SlabMatrix, transposed: bool, in_place: bool
    ) -> Iterator[_KernelCall]:
        """Yield the kernel calls that make up a matmul, with any that the CPU takes over last.

        With `in_place`, slabs that are not resident are multiplied where they lie if they can be:
        in the page cache, or in the RAM beside a GPU.
        """
        store = self.weight_store
        cpu_slabs = store.in_ram if store.cpu_multiplies else {}
        reads_files = (
            in_place
            and self._reads_page_cache
            and not transposed
            and all(self._operand_in_file(slab) for slab in matrix.slabs)
        )

        main_slabs = [slab for slab in matrix.slabs if slab not in cpu_slabs]
        for slab, data in join_slabs(main_slabs, store.resident, join_streamed=reads_files):
            outputs, inputs = _outputs_and_inputs(slab, transposed)
            if data is not None:
                operand = _prepare_operand(self._kernels, slab, data, transposed)
                yield _KernelCall(slab, outputs, inputs, operand)
            elif reads_files:
                operand = self._operand_in_file(slab)
                yield _KernelCall(slab, outputs, inputs, operand, file_bytes=slab.num_bytes)
            else:
                yield _KernelCall(slab, outputs, inputs, operand=None)

        for slab in matrix.slabs:
            if slab in cpu_slabs:
                assert self.cpu_kernels
                outputs, inputs = _outputs_and_inputs(slab, transposed)
                operand = _prepare_operand(self.cpu_kernels, slab, cpu_slabs[slab], transposed)
                yield _KernelCall(slab, outputs, inputs, operand, on_cpu=True)

    def _operand_in_file(self, slab: Extent) -> Any:
        """Return an operand that the kernel reads from the file itself, or None if it cannot."""
        return CompiledKernels.prepare_in_file(self.weight_store.files[slab.file].descriptor, slab)


def _outputs_and_inputs(slab: Extent, transposed: bool) -> tuple[slice, slice]:
    """Return the outputs and the inputs of a matmul that this slab connects."""
    rows, columns = slab.place
    return (columns, rows) if transposed else (rows, columns)


def _prepare_operand(kernels: Kernels, slab: Extent, data: torch.Tensor, transposed: bool) -> Any:
    """Return a slab's bytes as `kernels.matmul` takes them, without copying."""
    weight = slab.operand(data)
    return kernels.prepare(weight.T if transposed else weight)


def _finish_sums(sums: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Add the bias to float32 sums, and round them to `dtype`."""
    if bias is not None:
        sums.add_(bias)
    return sums.to(dtype)
