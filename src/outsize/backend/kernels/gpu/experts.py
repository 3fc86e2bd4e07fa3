"""Runs the chosen experts of a layer in three launches, without the host seeing the choices."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from outsize.backend.kernels.gpu.launcher import Launcher
from outsize.backend.kernels.gpu.matmul import (
    ActivationConstants,
    Operands,
    Projection,
    aligned_rows,
    matmul_tile,
    matvec_tile,
)
from outsize.backend.kernels.gpu.weights import GpuWeight
from outsize.backend.kernels.native_experts import Activation, GateLayout
from outsize.backend.kernels.portable import PortableKernels
from outsize.utils.integers import ceil_div

MAX_MATVEC_TOKENS = 8
"""Few choices of so few tokens share an expert, so they are not sorted."""

_TYPICAL_ROWS_PER_EXPERT = 32
_SUM_TILE = 512


class _Routing(NamedTuple):
    """The router's choices, as the programs take them."""

    choices: torch.Tensor
    """The chosen experts or, with `starts`, the indices of the choices when sorted by expert."""
    starts: torch.Tensor | None = None
    """Where each expert's choices begin, and then where the last one's end."""


class TritonExperts:
    """The experts of one layer, which all have the same formats.

    They are found through `addresses`, a table of [experts + 1, weights] in VRAM. An expert's row
    holds where each of its weights is, or zeros if it is to be left out. The last row is always
    zeros, and stands for the experts of other ranks.

    Args:
        launcher: What launches the programs.
        up: Any one expert's first projection, as one weight or as a gate and then the rest.
        down: Its second projection.
        activation: What lies between the two.
        biases: The contiguous [experts, outputs] biases of the two projections, if there are any.
    """

    def __init__(
        self,
        launcher: Launcher,
        up: Sequence[GpuWeight],
        down: GpuWeight,
        activation: Activation,
        biases: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> None:
        self._launcher = launcher
        self._activation = activation
        self._biases = biases
        self.hidden_size = down.num_outputs
        self.intermediate_size = down.format.num_inputs
        up_bias, down_bias = biases or (None, None)
        self._up, self._up_operands = self._describe_up(up, activation, up_bias)
        self._down = Projection(
            down.format,
            bias_expert_stride=self.hidden_size,
            addresses_per_expert=len(up) + 1,
            up_column=len(up),
        )
        self._down_operands = Operands(up_codebook=down.codebook, up_bias=down_bias)

    def _describe_up(
        self, weights: Sequence[GpuWeight], activation: Activation, bias: torch.Tensor | None
    ) -> tuple[Projection, Operands]:
        gate, up = weights[0], weights[-1]
        projection = Projection(
            up.format,
            activation=ActivationConstants.of(activation),
            bias_expert_stride=sum(weight.num_outputs for weight in weights),
            addresses_per_expert=len(weights) + 1,
            up_column=len(weights) - 1,
        )
        if activation.gate_layout is GateLayout.NO_GATE:
            return projection, Operands(up_codebook=up.codebook, up_bias=bias)

        is_beside = activation.gate_layout is GateLayout.GATE_BESIDE_UP
        step, first_up = (2, 1) if is_beside else (1, self.intermediate_size)
        first_row = up.format.first_output + (first_up if up is gate else 0)
        projection = replace(
            projection,
            up=replace(up.format, first_output=first_row, output_step=step),
            gate=replace(gate.format, output_step=step),
            bias_stride=step,
        )
        up_bias = None if bias is None else bias[:, first_up:]
        return projection, Operands(None, None, up.codebook, gate.codebook, up_bias, bias)

    def is_right(
        self, x: torch.Tensor, top_k: int, sample: Sequence[GpuWeight], is_grouped: bool
    ) -> bool | None:
        """Return whether the kernels can be used, trying them on the expert `sample` if need be.

        `is_grouped` asks about `mix_in_lots`, which `mix` also uses for more than a few tokens.
        With an empty sample, return None unless a layer of the same formats has been tried.
        """
        kernel = f"experts {self._up.up.name}"
        variant = (self._up, self._down, x.dtype, top_k, is_grouped)
        if not sample and not self._launcher.has_judged(kernel, variant):
            return None

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            return [self._try_expert(x[: MAX_MATVEC_TOKENS + 1], top_k, sample, is_grouped)]

        return self._launcher.try_launch(kernel, variant, lambda: None, trial)

    def _try_expert(
        self, x: torch.Tensor, top_k: int, weights: Sequence[GpuWeight], is_grouped: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the outputs of the kernels and of PyTorch, for `weights` as the only expert."""
        addresses = torch.tensor([[each.data.data_ptr() for each in weights], [0] * len(weights)])
        table = addresses.to(x.device)
        choices = x.new_ones((len(x), top_k), dtype=torch.int64)
        choices[:, -1] = 0
        routed = (x, choices, x.new_ones(choices.shape))
        actual = self.mix_in_lots(*routed, [table]) if is_grouped else self.mix(*routed, table)

        *ups, down = weights
        projected = torch.cat([_reference_product(x, weight) for weight in ups], 1)
        if self._biases:
            projected += self._biases[0][0]
        expected = _reference_product(self._activation.apply(projected.float()).to(x.dtype), down)
        if self._biases:
            expected += self._biases[1][0]
        return actual, expected

    def mix(
        self, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor, addresses: torch.Tensor
    ) -> torch.Tensor:
        """Return each token's weighted sum of the outputs of those experts that have addresses.

        `x` is [tokens, hidden]. The int64 `choices` and their `weights` are [tokens, top_k]. All
        must be contiguous.
        """
        if len(x) > MAX_MATVEC_TOKENS:
            return self.mix_in_lots(x, choices, weights, [addresses])
        outputs = x.new_empty((choices.numel(), self.hidden_size))
        self._run_lot(aligned_rows(x), outputs, addresses, _Routing(choices))
        return self._sum_choices(outputs, weights)

    def mix_in_lots(
        self,
        x: torch.Tensor,
        choices: torch.Tensor,
        weights: torch.Tensor,
        lots: Iterable[torch.Tensor],
    ) -> torch.Tensor:
        """Do as `mix` does, with several tables. One's work is queued before the next is due."""
        outputs = x.new_zeros((choices.numel(), self.hidden_size))
        routing = None
        for addresses in lots:
            routing = routing or _group(choices, num_experts=len(addresses) - 1)
            self._run_lot(x, outputs, addresses, routing)
        return self._sum_choices(outputs, weights)

    def _run_lot(
        self, x: torch.Tensor, outputs: torch.Tensor, addresses: torch.Tensor, routing: _Routing
    ) -> None:
        activated = x.new_empty((len(outputs), self.intermediate_size))
        self._project(x, self._up, self._up_operands, activated, addresses, routing)
        self._project(activated, self._down, self._down_operands, outputs, addresses, routing)

    def _sum_choices(self, outputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        num_tokens, top_k = weights.shape
        out = outputs.new_empty((num_tokens, self.hidden_size))
        self._launcher.launch(
            "routing.sum_choices",
            (num_tokens, ceil_div(self.hidden_size, _SUM_TILE)),
            outputs,
            weights,
            out,
            TOP_K=top_k,
            HIDDEN=self.hidden_size,
            TILE=_SUM_TILE,
        )
        return out

    def _project(
        self,
        x: torch.Tensor,
        projection: Projection,
        operands: Operands,
        out: torch.Tensor,
        addresses: torch.Tensor,
        routing: _Routing,
    ) -> None:
        num_rows, num_outputs = out.shape
        grid: tuple[int, ...]
        if routing.starts is None:
            program = "matmul.matvec"
            lists = [routing.choices]
            tile = matvec_tile(projection.up)
            grid = (num_rows * ceil_div(num_outputs, tile["TILE_OUTPUTS"]),)
        else:
            program = "matmul.matmul"
            lists = [routing.choices, routing.starts]
            tile = matmul_tile(self._launcher, _TYPICAL_ROWS_PER_EXPERT, x.dtype)
            grid = (ceil_div(num_outputs, tile["TILE_OUTPUTS"]), len(addresses) - 1)
        self._launcher.launch(
            program,
            grid,
            x,
            *operands,
            out,
            addresses,
            *lists,
            x.stride(0),
            out.stride(0),
            num_rows,
            num_outputs,
            PROJECTION=projection,
            CHOICES_PER_ROW=num_rows // len(x),
            ADD=False,
            IS_RAGGED=num_outputs % tile["TILE_OUTPUTS"] > 0,
            **tile,
        )


def _reference_product(x: torch.Tensor, weight: GpuWeight) -> torch.Tensor:
    out = x.new_empty((len(x), weight.num_outputs))
    PortableKernels().matmul(x, weight.source, out, None, False)
    return out


def _group(choices: torch.Tensor, num_experts: int) -> _Routing:
    sorted_choices, order = choices.flatten().sort(stable=True)
    experts = torch.arange(num_experts + 1, device=choices.device)
    return _Routing(order, torch.searchsorted(sorted_choices, experts, out_int32=True))
