"""The kernels of layers that carry a state from token to token: their interface, in plain PyTorch.

`RecurrentKernels` is the reference, and what runs wherever there is no faster kernel. States lie in
numbered slots of one tensor, and are updated in place as `StateSegments` says.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F

NO_SLOT = -1
"""The source of a sequence's first segment, which starts from a state of zeros."""

NORM_EPSILON = 1e-6
_BLOCK_TOKENS = 64
_PER_CHANNEL_BLOCK_TOKENS = 16  # Such a block takes a decay for each channel of each pair.


class Segment(NamedTuple):
    """Rows of one sequence that take the state in slot `source` and leave it in slot `target`."""

    start: int
    stop: int
    source: int
    target: int


@dataclass(frozen=True)
class StateSegments:
    """Cuts the rows of a chunk into segments, none of them empty, which are run in order.

    A source is left as it was unless it is also a target. So a state is kept, as a snapshot or to
    roll back to, by giving the next segment another target, and nothing is ever copied.
    """

    segments: Sequence[Segment]

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.segments)

    @cached_property
    def table(self) -> torch.Tensor:
        """The segments as [segments, 4], in int32 on the CPU."""
        return torch.tensor(self.segments, dtype=torch.int32)


@dataclass(frozen=True)
class LinearAttentionInputs:
    """The tokens of one call of linear attention. Head `h` uses key head `h // group size`.

    Each token takes a head's [key_dim, value_dim] state `S` through these steps:

        S = exp(log_decay) * S
        S = S + beta * outer(key, value - key @ S)    in the delta rule
        S = S + beta * outer(key, value)              otherwise, as in Mamba-2
        output = scale * query @ S
    """

    queries: torch.Tensor  # [tokens, key_heads, key_dim]
    keys: torch.Tensor  # [tokens, key_heads, key_dim]
    values: torch.Tensor  # [tokens, heads, value_dim]
    log_decay: torch.Tensor  # [tokens, heads, 1], or [tokens, heads, key_dim] to decay by channel
    beta: torch.Tensor  # [tokens, heads]
    is_delta_rule: bool
    normalizes: bool = False
    """Whether queries and keys are first given length 1."""
    scale: float = 1.0


class ScanInputs(NamedTuple):
    """The tokens of one call of Mamba's selective scan, all contiguous and in float32.

    Each token takes the [state_size, channels] state to `exp(step * a) * S + outer(b, step * x)`,
    and gives `c @ S`.
    """

    x: torch.Tensor  # [tokens, channels]
    step: torch.Tensor  # [tokens, channels]
    a: torch.Tensor  # [state_size, channels]
    b: torch.Tensor  # [tokens, state_size]
    c: torch.Tensor  # [tokens, state_size]


class RecurrentKernels:
    """Runs recurrent layers with PyTorch's own operations, on any device."""

    def causal_conv(
        self,
        x: torch.Tensor,  # [tokens, channels]
        weight: torch.Tensor,  # [channels, width]
        bias: torch.Tensor | None,
        states: torch.Tensor,  # [slots, width - 1, channels]: the inputs before a segment
        segments: StateSegments,
        *,
        silu: bool,
    ) -> torch.Tensor:
        """Convolve each channel over its latest inputs, and return [tokens, channels]."""
        out = x.new_empty(x.shape)
        taps = weight.T.float()
        for start, stop, source, target in segments:
            inputs = torch.cat([_read_state(states, source), x[start:stop]])
            states[target] = inputs[stop - start :]
            total = torch.zeros(out[start:stop].shape, device=x.device)
            for index, tap in enumerate(taps):
                total.addcmul_(inputs[index : index + stop - start], tap)
            if bias is not None:
                total += bias
            out[start:stop] = F.silu(total, inplace=True) if silu else total
        return out

    def linear_attention(
        self,
        inputs: LinearAttentionInputs,
        states: torch.Tensor,  # [slots, heads, key_dim, value_dim], float32
        segments: StateSegments,
    ) -> torch.Tensor:
        """Run the gated delta rule or Mamba-2's scan, and return [tokens, heads, value_dim]."""
        out = inputs.values.new_empty(inputs.values.shape)
        block_tokens = _block_tokens(inputs)
        for start, stop, source, target in segments:
            state = _read_state(states, source)
            for first in range(start, stop, block_tokens):
                rows = slice(first, min(stop, first + block_tokens))
                block_out, state = _attend_block(inputs, rows, state)
                out[rows] = block_out.transpose(0, 1)
            states[target] = state
        return out

    def selective_scan(
        self,
        inputs: ScanInputs,
        states: torch.Tensor,  # [slots, state_size, channels], float32
        segments: StateSegments,
    ) -> torch.Tensor:
        """Run Mamba's selective scan, and return [tokens, channels] in float32."""
        x, step, a, b, c = inputs
        out = torch.empty_like(x)
        for start, stop, source, target in segments:
            state = states[target].copy_(_read_state(states, source))
            for token in range(start, stop):
                state.mul_(torch.exp(step[token] * a)).addr_(b[token], step[token] * x[token])
                out[token] = c[token] @ state
        return out


def linear_attention_workspace_bytes(inputs: LinearAttentionInputs) -> int:
    """Return a bound on the temporaries of `RecurrentKernels.linear_attention`."""
    num_tokens, num_heads, value_dim = inputs.values.shape
    key_dim = inputs.keys.shape[2]
    block_tokens = min(num_tokens, _block_tokens(inputs))
    state_floats = 3 * key_dim * value_dim
    token_floats = 5 * block_tokens * (key_dim + value_dim)
    pair_floats = 4 * block_tokens**2 * inputs.log_decay.shape[2]
    return num_heads * (state_floats + token_floats + pair_floats) * torch.float32.itemsize


def _block_tokens(inputs: LinearAttentionInputs) -> int:
    return _BLOCK_TOKENS if inputs.log_decay.shape[2] == 1 else _PER_CHANNEL_BLOCK_TOKENS


def _read_state(states: torch.Tensor, slot: int) -> torch.Tensor:
    return torch.zeros_like(states[0]) if slot == NO_SLOT else states[slot]


def _attend_block(
    inputs: LinearAttentionInputs, rows: slice, state: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Take some tokens through the state all at once. Return their outputs and the new state.

    Everything here has its heads first, and its tokens second.
    """
    group_size = inputs.values.shape[1] // inputs.keys.shape[1]

    def by_head(vectors: torch.Tensor) -> torch.Tensor:
        vectors = vectors[rows].float()
        if inputs.normalizes:
            vectors = vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + NORM_EPSILON)
        return vectors.repeat_interleave(group_size, 1).transpose(0, 1)

    queries = by_head(inputs.queries) * inputs.scale
    keys = by_head(inputs.keys)
    values = inputs.values[rows].float().transpose(0, 1)
    beta = inputs.beta[rows].float().T[..., None]
    log_decay = inputs.log_decay[rows].float().transpose(0, 1).cumsum(1)
    decay = log_decay.exp()
    # From each token to each later one. The other pairs are dropped, and must not overflow.
    pair_decay = (log_decay[:, :, None] - log_decay[:, None]).clamp_(max=0).exp_()

    def overlaps_with_keys(vectors: torch.Tensor) -> torch.Tensor:
        if pair_decay.shape[3] == 1:
            return (vectors @ keys.mT * pair_decay[..., 0]).tril_()
        return (pair_decay * vectors[:, :, None] * keys[:, None]).sum(-1).tril_()

    if inputs.is_delta_rule:
        # What a token writes depends on what the earlier ones wrote, which is a triangular system.
        unrecalled = beta * (values - (keys * decay) @ state)
        coupling = beta * overlaps_with_keys(keys)
        written = torch.linalg.solve_triangular(
            coupling, unrecalled, upper=False, unitriangular=True
        )
    else:
        written = beta * values
    out = (queries * decay) @ state + overlaps_with_keys(queries) @ written
    decayed_keys = keys * pair_decay[:, -1]
    return out, decay[:, -1, :, None] * state + decayed_keys.mT @ written
