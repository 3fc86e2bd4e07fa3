"""Runs one layer's experts on the weights that an `ExpertStore` holds or fetches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import FEW_TOKENS
from outsize.backend.kernels.native_experts import Activation, ExpertPart, NativeExperts, is_native
from outsize.memory.experts.store import ExpertStore
from outsize.memory.weights.weight_ops import WeightOps
from outsize.model import expert_lora, experts, op_matching
from outsize.model.fused_ops import FusedRouter
from outsize.model.ops import WeightProxy


class LoadedExperts:
    """Stands in for the forward of one module of experts.

    The native kernel takes all the experts that are ready in one call. What it cannot compute, such
    as an adapter, goes through the module's own projections one expert at a time. Either way, a
    token's outputs are added up in the router's order, so the sum does not depend on the cache.
    """

    def __init__(
        self, module: Any, layer: int, store: ExpertStore, weights: WeightOps, kernels: Kernels
    ) -> None:
        self._module = module
        self._layer = layer
        self._stored = store.layers[layer]
        self._store = store
        self._weights = weights
        self._native = self._make_native(kernels) if isinstance(kernels, CompiledKernels) else None
        self.next_router: FusedRouter | None = None
        """The router of the next layer, if it can be asked without reading anything."""

    @property
    def is_one_call(self) -> bool:
        """Whether `mix` only calls the native kernel, and so can be recorded."""
        return self._native is not None and self._store.nearest.is_complete

    def mix(self, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return each token's weighted sum of its experts' outputs, as `experts_forward` does."""
        native = self._native if x.dtype is self._module.down_proj.dtype else None
        x, choices, weights = x.contiguous(), choices.long().contiguous(), weights.contiguous()
        if native and self._store.nearest.is_complete:
            return native.mix(x, choices, weights)

        num_tokens, top_k = choices.shape
        num_experts = self._stored.num_experts
        flat_choices = choices.cpu().numpy().ravel()
        # The slice leaves out the one extra expert that stands for those of other ranks.
        counts = np.bincount(flat_choices, minlength=num_experts)[:num_experts]
        guess = None
        if self.next_router and num_tokens <= FEW_TOKENS:
            guess = partial(self.next_router.likely_experts, x)
        lots = self._store.fetch(self._layer, counts, num_tokens, guess)
        if native:
            return native.mix_in_lots(x, choices, weights, lots, int(np.count_nonzero(counts)))

        outputs = x.new_zeros((num_tokens * top_k, x.shape[1]))
        for lot in lots:
            for expert in lot:
                rows = torch.from_numpy(np.flatnonzero(flat_choices == expert)).to(x.device)
                own_weights = weights.flatten()[rows, None]
                own_outputs = experts.run_expert(
                    self._module, expert, x[rows // top_k], own_weights
                )
                outputs[rows] = own_outputs.to(x.dtype)
        return self._sum_outputs(outputs.view(num_tokens, top_k, -1), weights)

    def _sum_outputs(self, outputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(outputs[:, 0], dtype=torch.float32)
        if experts.weighs_inputs(self._module):
            weights = torch.ones_like(weights)
        for rank in range(outputs.shape[1]):
            total.addcmul_(outputs[:, rank].float(), weights[:, rank, None])
        return total.to(outputs.dtype)

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Multiply by one matrix of an expert that `mix` has just fetched."""
        multiply: Callable[..., torch.Tensor] = partial(
            self._weights.linear_by_parts, x, weight.shape[0], weight.transposed, bias
        )
        held = self._store.operands(self._layer, weight.expert)
        if held is None:
            slabs = self._stored.slabs(weight.expert)
            return multiply([(slab, None) for stack, slab in slabs if stack == weight.name])
        all_data, on_cpu = held
        parts = zip(self._stored.parts(weight.expert), all_data, strict=True)
        own_parts = [(extent, data) for (stack, extent), data in parts if stack == weight.name]
        return multiply(own_parts, on_cpu=on_cpu)

    def _make_native(self, kernels: CompiledKernels) -> NativeExperts | None:
        """Describe the layer to the native kernel, or return None if it cannot compute it."""
        form = self._match_form()
        parts = self._native_parts(kernels) if form else None
        if form is None or parts is None:
            return None
        activation, biases = form
        module = self._module
        dtype = module.down_proj.dtype
        addresses = torch.from_numpy(self._store.ram.addresses[self._layer])
        return NativeExperts(
            kernels, parts, addresses, activation, dtype, biases, experts.weighs_inputs(module)
        )

    def _match_form(self) -> tuple[Activation, tuple[torch.Tensor, torch.Tensor] | None] | None:
        """Return the activation and any biases, if each expert is only two projections."""
        module = self._module
        if len(self._stored.stacks) != 2 or not self._stored.is_uniform or self._store.uses_ring:
            return None
        if module.has_post_expert_norm or expert_lora.has_factors(module):
            return None
        activation = op_matching.match_activation(module)
        if activation is None:
            return None
        if not module.has_bias:
            return activation, None
        dtype = module.down_proj.dtype
        biases = (getattr(module, f"{experts.up_name(module)}_bias"), module.down_proj_bias)
        if not all(isinstance(bias, torch.Tensor) and bias.dtype is dtype for bias in biases):
            return None
        return activation, biases

    def _native_parts(self, kernels: CompiledKernels) -> list[ExpertPart] | None:
        """Describe the first expert's parts as if they lay at the start of the cache."""
        is_transposed = self._module.is_transposed
        parts = []
        for index, (stack, extent) in enumerate(self._stored.parts(0)):
            operand = extent.operand(self._store.ram.memory)
            weight = kernels.prepare(operand.T if is_transposed else operand)
            first_input, first_output = extent.origin if is_transposed else extent.origin[::-1]
            num_inputs = self._stored.stacks[stack].shape[1 if is_transposed else 2]
            if not is_native(weight) or first_input or weight.inputs != num_inputs:
                return None
            is_down = stack == self._module.down_proj.name
            parts.append(ExpertPart(weight, is_down, first_output, index))
        return parts
