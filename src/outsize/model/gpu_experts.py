"""Runs one layer's experts on a GPU, whose VRAM may hold only some of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.gpu.experts import MAX_MATVEC_TOKENS, TritonExperts
from outsize.backend.kernels.gpu.uploads import send_now
from outsize.backend.kernels.gpu.weights import GpuWeight, describe_weight
from outsize.backend.kernels.native_experts import GateLayout
from outsize.memory.experts.store import ExpertStore
from outsize.memory.weights.weight_ops import WeightOps
from outsize.model import experts
from outsize.model.loaded_experts import LoadedExperts


class GpuExperts(LoadedExperts):
    """Gives the experts to the Triton kernels, where those can compute them.

    If VRAM holds them all, the host never learns the router's choices. Otherwise it waits for them
    once. In a step of few tokens the CPU then multiplies by the missed experts in RAM, while the
    GPU multiplies by the others. In a larger step, the missed ones are copied to VRAM in lots.
    """

    def __init__(
        self,
        module: Any,
        layer: int,
        store: ExpertStore,
        weights: WeightOps,
        kernels: TritonKernels,
    ) -> None:
        super().__init__(module, layer, store, weights, kernels)
        self._triton = self._make_triton(kernels)
        self._on_cpu = None
        if isinstance(weights.cpu_kernels, CompiledKernels) and store.ram.has_slots:
            self._on_cpu = self._make_native(weights.cpu_kernels)
        self._whole_table: torch.Tensor | None = None
        self._verdicts: dict[bool, bool | None] = {}
        """Whether the kernels are right, for choices that are grouped by expert and for others."""

    def mix(self, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return each token's weighted sum of its experts' outputs, as `experts_forward` does."""
        x, choices, weights = x.contiguous(), choices.long().contiguous(), weights.contiguous()
        is_complete = self._store.nearest.is_complete
        uses_cpu = not is_complete and self._weights.weight_store.cpu_multiplies
        is_grouped = len(x) > MAX_MATVEC_TOKENS or not (is_complete or uses_cpu)
        triton = self._proven_triton(x, choices.shape[1], is_grouped)
        if triton is None or (uses_cpu and self._on_cpu is None):
            return super().mix(x, choices, weights)
        if is_complete:
            if self._whole_table is None:
                self._whole_table = self._table(range(self._stored.num_experts))
            return triton.mix(x, choices, weights, self._whole_table)
        if uses_cpu:
            return self._mix_with_cpu(triton, x, choices, weights)
        lots = self._fetch(choices.cpu())
        return triton.mix_in_lots(x, choices, weights, map(self._table, lots))

    def _mix_with_cpu(
        self, triton: TritonExperts, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        assert self._on_cpu
        cpu_choices, cpu_weights, cpu_x = _download_together(choices, weights.float(), x)
        lots = self._fetch(cpu_choices)
        hits = next(lots)
        out = triton.mix(x, choices, weights, self._table(hits))
        num_experts = self._stored.num_experts
        missed = cpu_choices.numpy()
        missed[np.isin(missed, hits)] = num_experts  # A choice past the last counts for nothing.
        if num_missed := len(np.unique(missed[missed < num_experts])):
            cpu_out = self._on_cpu.mix_in_lots(cpu_x, cpu_choices, cpu_weights, lots, num_missed)
            out += send_now(cpu_out, x.device)
        return out

    def _fetch(self, cpu_choices: torch.Tensor) -> Iterator[list[int]]:
        num_experts = self._stored.num_experts
        counts = np.bincount(cpu_choices.numpy().ravel(), minlength=num_experts)[:num_experts]
        return self._store.fetch(self._layer, counts, len(cpu_choices))

    def _table(self, held: Sequence[int]) -> torch.Tensor:
        """Upload a table that has the addresses of these experts, and of no others."""
        cache = self._store.nearest
        addresses = cache.addresses[self._layer]
        table = np.zeros((len(addresses) + 1, addresses.shape[1]), np.int64)
        table[held] = addresses[held]
        return send_now(torch.from_numpy(table), cache.memory.device)

    def _proven_triton(self, x: torch.Tensor, top_k: int, is_grouped: bool) -> TritonExperts | None:
        """Return the kernels, if they have been found right on one of this layer's experts."""
        if self._triton is None or x.dtype is not self._module.down_proj.dtype:
            return None
        cache = self._store.nearest
        if self._verdicts.get(is_grouped) is None:
            sample: list[GpuWeight] = []
            if held := cache.experts_with_slots(self._layer):
                data = [cache.data(self._layer, held[0], part) for part in self._parts()]
                sample = self._describe(held[0], data)
            self._verdicts[is_grouped] = self._triton.is_right(x, top_k, sample, is_grouped)
        return self._triton if self._verdicts[is_grouped] else None

    def _parts(self) -> range:
        return range(len(self._stored.part_bytes))

    def _describe(self, expert: int, data: Sequence[torch.Tensor]) -> list[GpuWeight]:
        """Describe each of an expert's parts, or none if the programs cannot take one."""
        weights = []
        for (_, extent), part_data in zip(self._stored.parts(expert), data, strict=True):
            operand = extent.operand(part_data)
            weight = describe_weight(operand.T if self._module.is_transposed else operand)
            if weight is None:
                return []
            weights.append(weight)
        return weights

    def _make_triton(self, kernels: TritonKernels) -> TritonExperts | None:
        """Describe the layer to the Triton kernels, or return None if they cannot compute it."""
        cache = self._store.nearest
        form = self._match_form()
        if form is None or not cache.has_slots or experts.weighs_inputs(self._module):
            return None
        data = [cache.memory for _ in self._parts()]
        last = self._stored.num_experts - 1
        samples = [self._describe(expert, data) for expert in (0, min(1, last), last)]
        if not samples[0] or len({tuple(each.format for each in row) for row in samples}) > 1:
            return None

        # The first projection is one weight, or a gate and then the rest. The second is one weight.
        *ups, down = samples[0]
        activation, biases = form
        intermediate_size = down.format.num_inputs
        if activation.gate_layout is GateLayout.NO_GATE:
            usable_rows = [[intermediate_size]]
        else:
            usable_rows = [[2 * intermediate_size]]
        if activation.gate_layout is GateLayout.GATE_THEN_UP:
            usable_rows.append([intermediate_size, intermediate_size])
        origins = [extent.origin for _, extent in self._stored.parts(0)[:-1]]
        is_usable = (
            [up.num_outputs for up in ups] in usable_rows
            and all(up.format.num_inputs == down.num_outputs for up in ups)
            and origins == sorted(origins)
        )
        return TritonExperts(kernels.launcher, ups, down, activation, biases) if is_usable else None


def _download_together(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Copy contiguous tensors to the CPU with one wait. The widest dtypes must come first."""
    joined = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in tensors]).cpu()
    pieces = joined.split([tensor.nbytes for tensor in tensors])
    return [
        piece.view(tensor.dtype).view(tensor.shape)
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]
