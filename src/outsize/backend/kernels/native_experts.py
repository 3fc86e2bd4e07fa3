"""Calls the native kernels for a mixture of experts: its router, and its experts' arithmetic.

The structures here mirror those in native/experts.cpp, where their fields are described.
"""

import ctypes
import math
from collections.abc import Iterable, Sequence
from ctypes import addressof, c_double, c_int64, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F

from outsize.backend.device.host import new_empty
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import DTYPE_CODES, QuantizedWeightArgs, WeightArgs

# Up to so many choices are multiplied in one go, even if there are fewer tokens.
_MIN_SCRATCH_ROWS = 32


class Nonlinearity(IntEnum):
    """The function of an expert's gate or, if it has none, of its up projection."""

    SWISH = 0
    GELU_TANH = 1
    SQUARED_RELU = 2


class GateLayout(IntEnum):
    """Where the gate's values are, among the outputs of an expert's first projection."""

    NO_GATE = 0
    GATE_THEN_UP = 1
    GATE_BESIDE_UP = 2


class Activation(NamedTuple):
    """Computes `nonlinearity(min(gate, limit)) * (clamp(up, -limit, limit) + up_shift)`."""

    nonlinearity: Nonlinearity
    gate_layout: GateLayout
    alpha: float = 1.0
    """Swish is `x * sigmoid(alpha * x)`."""
    limit: float = math.inf
    up_shift: float = 0.0

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        """Compute in torch what the experts' kernels do."""
        if self.gate_layout is GateLayout.NO_GATE:
            gate, up = x, torch.ones_like(x)
        elif self.gate_layout is GateLayout.GATE_THEN_UP:
            gate, up = x.chunk(2, dim=-1)
        else:
            gate, up = x[:, ::2], x[:, 1::2]
        gate = gate.clamp(max=self.limit)
        if self.nonlinearity is Nonlinearity.SWISH:
            gate = gate * torch.sigmoid(self.alpha * gate)
        elif self.nonlinearity is Nonlinearity.GELU_TANH:
            gate = F.gelu(gate, approximate="tanh")
        else:
            gate = gate.relu().square()
        return gate * (up.clamp(-self.limit, self.limit) + self.up_shift)


class ExpertPart(NamedTuple):
    """Some rows of one of an expert's two projections. They take all of its inputs."""

    weight: WeightArgs | QuantizedWeightArgs
    """Describes those rows of any one expert."""
    is_down: bool
    first_output: int
    first_address: int
    """Which of an expert's addresses has them. Their scales lie as far from it as in `weight`."""


class _PartArgs(ctypes.Structure):
    _fields_ = (
        ("weight", c_void_p),
        ("is_quantized", c_int64),
        ("is_down", c_int64),
        ("first_output", c_int64),
        ("first_address", c_int64),
    )


class _LayerArgs(ctypes.Structure):
    _fields_ = (
        ("parts", c_void_p),
        ("num_parts", c_int64),
        ("addresses", c_void_p),
        ("addresses_per_expert", c_int64),
        ("up_bias", c_void_p),
        ("down_bias", c_void_p),
        ("dtype", c_int64),
        ("experts", c_int64),
        ("hidden", c_int64),
        ("intermediate", c_int64),
        ("weighs_inputs", c_int64),
        ("nonlinearity", c_int64),
        ("gate_layout", c_int64),
        ("alpha", c_double),
        ("limit", c_double),
        ("up_shift", c_double),
    )


class RouterArgs(ctypes.Structure):
    """How a router turns logits into choices: `Router` in experts.cpp."""

    _fields_ = (
        ("bias", c_void_p),
        ("experts", c_int64),
        ("top_k", c_int64),
        ("uses_sigmoid", c_int64),
        ("groups", c_int64),
        ("top_groups", c_int64),
        ("normalizes", c_int64),
        ("scale", c_double),
    )


def scratch_rows(num_tokens: int, top_k: int) -> int:
    """Return how many choices are multiplied at a time. All of one expert's must fit."""
    return max(num_tokens, min(num_tokens * top_k, _MIN_SCRATCH_ROWS))


class NativeExperts:
    """Runs the chosen experts of one layer in one call, on weights as they are stored.

    Args:
        kernels: Whose threads and workspace to use.
        parts: The pieces that every expert consists of.
        addresses: [experts, addresses], int64. It is read at each call, so experts may move.
        activation: What lies between the two projections.
        dtype: That of the tokens and the biases.
        biases: The contiguous [experts, outputs] biases of the two projections, if there are any.
        weighs_inputs: Whether the routing weights scale the experts' inputs, not their outputs.
    """

    def __init__(
        self,
        kernels: CompiledKernels,
        parts: Sequence[ExpertPart],
        addresses: torch.Tensor,
        activation: Activation,
        dtype: torch.dtype,
        biases: tuple[torch.Tensor, torch.Tensor] | None = None,
        weighs_inputs: bool = False,
    ) -> None:
        self._run = kernels.bind("outsize_experts")
        part_args = (_PartArgs * len(parts))(*map(_part_args, parts))
        hidden_size = next(part.weight.inputs for part in parts if not part.is_down)
        intermediate_size = next(part.weight.inputs for part in parts if part.is_down)
        self._scratch_width = hidden_size + 3 * intermediate_size
        self._args = _LayerArgs(
            parts=addressof(part_args),
            num_parts=len(parts),
            addresses=addresses.data_ptr(),
            addresses_per_expert=addresses.shape[1],
            up_bias=biases[0].data_ptr() if biases else None,
            down_bias=biases[1].data_ptr() if biases else None,
            dtype=DTYPE_CODES[dtype],
            experts=len(addresses),
            hidden=hidden_size,
            intermediate=intermediate_size,
            weighs_inputs=weighs_inputs,
            **activation._asdict(),
        )
        self._owners = (kernels, parts, part_args, addresses, biases)  # Keeps the memory alive.

    def mix(self, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return each token's weighted sum of its experts' outputs. All must have addresses.

        `x` is [tokens, hidden]. The int64 `choices` and their `weights` are [tokens, top_k]. All
        must be contiguous. A choice past the last expert counts for nothing.
        """
        out = torch.empty_like(x)
        self.run(x, choices, weights, new_empty(x, choices.numel(), x.shape[1]), out=out)
        return out

    def mix_in_lots(
        self,
        x: torch.Tensor,
        choices: torch.Tensor,
        weights: torch.Tensor,
        lots: Iterable[Sequence[int]],
        num_chosen: int,
    ) -> torch.Tensor:
        """Do as `mix` does, for experts that have addresses only while their lot is the latest.

        The lots have `num_chosen` experts in all.
        """
        outputs = new_empty(x, choices.numel(), x.shape[1])
        out = torch.empty_like(x) if num_chosen else torch.zeros_like(x)
        for lot in lots:
            num_chosen -= len(lot)
            self.run(x, choices, weights, outputs, experts=lot, out=None if num_chosen else out)
        return out

    def run(
        self,
        x: torch.Tensor,
        choices: torch.Tensor,
        weights: torch.Tensor,
        outputs: torch.Tensor,
        experts: Sequence[int] | None = None,
        out: torch.Tensor | None = None,
    ) -> None:
        """Run only `experts`, and write their choices' rows of [tokens * top_k, hidden] `outputs`.

        If `out` is given, it then receives the weighted sums of all of `outputs`.
        """
        num_tokens, top_k = choices.shape
        is_ready = None
        if experts is not None:
            is_ready = (ctypes.c_bool * self._args.experts)()
            for expert in experts:
                is_ready[expert] = True
        num_rows = scratch_rows(num_tokens, top_k)
        scratch = new_empty(x, num_rows, self._scratch_width)
        self._run(
            addressof(self._args),
            x.data_ptr(),
            choices.data_ptr(),
            weights.data_ptr(),
            DTYPE_CODES[weights.dtype],
            num_tokens,
            top_k,
            is_ready,
            scratch.data_ptr(),
            num_rows,
            outputs.data_ptr(),
            None if out is None else out.data_ptr(),
        )


def is_native(weight: Any) -> TypeGuard[WeightArgs | QuantizedWeightArgs]:
    """Return whether what `CompiledKernels.prepare` gave can be an `ExpertPart`."""
    return type(weight) in (WeightArgs, QuantizedWeightArgs)


def _part_args(part: ExpertPart) -> _PartArgs:
    return _PartArgs(
        weight=addressof(part.weight),
        is_quantized=isinstance(part.weight, QuantizedWeightArgs),
        is_down=part.is_down,
        first_output=part.first_output,
        first_address=part.first_address,
    )


class NativeRouter:
    """Chooses experts from a router's logits.

    A float32 `bias` is added to the scores by which the experts are ranked.
    """

    def __init__(
        self, kernels: CompiledKernels, args: RouterArgs, bias: torch.Tensor | None
    ) -> None:
        self._route = kernels.bind("outsize_route")
        self._args = RouterArgs.from_buffer_copy(args)
        self._args.bias = None if bias is None else bias.data_ptr()
        self._owners = (kernels, bias)  # Keeps the memory alive.

    def route(self, logits: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Return weights of `dtype` and choices, for contiguous logits of [tokens, experts]."""
        num_tokens = logits.shape[0]
        choices = torch.empty(num_tokens, self._args.top_k, dtype=torch.int64)
        weights = torch.empty_like(choices, dtype=dtype)
        self._route(
            addressof(self._args),
            logits.data_ptr(),
            DTYPE_CODES[logits.dtype],
            num_tokens,
            choices.data_ptr(),
            weights.data_ptr(),
            DTYPE_CODES[dtype],
        )
        return weights, choices
