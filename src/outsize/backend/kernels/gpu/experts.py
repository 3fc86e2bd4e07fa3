"""Runs the chosen experts of a layer in three launches, without the host seeing the choices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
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
        self, x: torch.Tensor, top_k: int, first_expert: Callable[[], Sequence[GpuWeight]]
    ) -> bool:
        """Return whether `mix` can be used for these tokens.

        To find out, it may ask `first_expert` for the weights of expert 0 in VRAM.
        """
        variant = (self._up, self._down, x.dtype, top_k, len(x) <= MAX_MATVEC_TOKENS)
        return self._launcher.try_launch(
            f"experts {self._up.up.name}",
            variant,
            launch=lambda: None,
            trial=lambda: [self._try_expert(x[: MAX_MATVEC_TOKENS + 1], top_k, first_expert())],
        )

    def _try_expert(
        self, x: torch.Tensor, top_k: int, weights: Sequence[GpuWeight]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return an expert's outputs from `mix` and from PyTorch. Other choices find no expert."""
        addresses = torch.tensor([[each.data.data_ptr() for each in weights], [0] * len(weights)])
        choices = x.new_ones((len(x), top_k), dtype=torch.int64)
        choices[:, -1] = 0
        actual = self.mix(x, choices, x.new_ones(choices.shape), addresses.to(x.device))

        *ups, down = weights
        projected = torch.cat([_reference_product(x, weight) for weight in ups], 1)
        if self._biases:
            projected += self._biases[0][0]
        expected = _reference_product(self._activation.apply(projected.float()).to(x.dtype), down)
        if self._biases:
            expected += self._biases[1][0]
        return actual, expected

    def mix(
        self,
        x: torch.Tensor,
        choices: torch.Tensor,
        weights: torch.Tensor,
        addresses: torch.Tensor,
        later_addresses: Iterable[torch.Tensor] = (),
    ) -> torch.Tensor:
        """Return each token's weighted sum of the outputs of those experts that have addresses.

        `x` is [tokens, hidden]. The int64 `choices` and their `weights` are [tokens, top_k]. All
        must be contiguous. Each of `later_addresses` has more experts, and is asked for only once
        the work on the table before it has been queued.
        """
        x = aligned_rows(x)
        num_tokens, top_k = choices.shape
        activated = x.new_empty((choices.numel(), self.intermediate_size))
        if len(x) <= MAX_MATVEC_TOKENS and not later_addresses:
            outputs = x.new_empty((choices.numel(), self.hidden_size))
            routing = _Routing(choices)
        else:
            outputs = x.new_zeros((choices.numel(), self.hidden_size))
            routing = _group(choices, num_experts=len(addresses) - 1)
        for table in chain([addresses], later_addresses):
            self._project(x, self._up, self._up_operands, activated, table, routing)
            self._project(activated, self._down, self._down_operands, outputs, table, routing)

        out = torch.empty_like(x)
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
