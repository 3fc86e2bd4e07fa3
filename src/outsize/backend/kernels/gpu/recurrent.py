"""Launches the layers that carry a state, once for all of a chunk's sequences."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain

import torch

from outsize.backend.kernels.gpu.launcher import Launcher, padded_size
from outsize.backend.kernels.gpu.uploads import Uploads, send_now
from outsize.backend.kernels.recurrent import (
    NO_SLOT,
    NORM_EPSILON,
    LinearAttentionInputs,
    RecurrentKernels,
    ScanInputs,
    Segment,
    StateSegments,
)
from outsize.utils.integers import ceil_div

_TILE_CHANNELS = 64
_MIN_TILE_TOKENS = 8
_TILE_VALUES = 16
_STATE_VALUES_PER_WARP = 1024
_TRIAL_TOKENS = 16


def _pack_table(segments: StateSegments) -> torch.Tensor:
    return torch.tensor([len(segments.segments), *chain(*segments)], dtype=torch.int32)


def _warps_for(num_state_values: int) -> int:
    return min(8, max(1, num_state_values // _STATE_VALUES_PER_WARP))


class TritonRecurrent(RecurrentKernels):
    """Does each of `RecurrentKernels`' operations in one launch. Each slot must be contiguous."""

    def __init__(self, launcher: Launcher, uploads: Uploads) -> None:
        self._launcher = launcher
        self._uploads = uploads

    def _advance(
        self,
        kernel: str,
        variant: Hashable,
        launch: Callable[[torch.Tensor, torch.Tensor], None],
        reference: Callable[[torch.Tensor, StateSegments], torch.Tensor],
        states: torch.Tensor,
        segments: StateSegments,
        out: torch.Tensor,
    ) -> torch.Tensor:
        """Return `out` as `launch(states, table)` fills it, or else what `reference` gives."""

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            # The first rows go through a spare state twice, so that it is read as well as written.
            rows = min(len(out), _TRIAL_TOKENS)
            twice = StateSegments([Segment(0, rows, NO_SLOT, 0), Segment(0, rows, 0, 0)])
            actual, expected = states.new_zeros((2, 1, *states.shape[1:]))
            launch(actual, send_now(_pack_table(twice), states.device))
            return [(out[:rows], reference(expected, twice)[:rows]), (actual, expected)]

        def launch_on_segments() -> None:
            launch(states, self._uploads.get(segments, _pack_table, device=states.device))

        variant = (variant, states.shape[1:], states.dtype, out.dtype)
        if self._launcher.try_launch(kernel, variant, launch_on_segments, trial):
            return out
        return reference(states, segments)

    def causal_conv(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        states: torch.Tensor,
        segments: StateSegments,
        *,
        silu: bool,
    ) -> torch.Tensor:
        """Convolve as `RecurrentKernels.causal_conv` says."""
        num_channels, width = weight.shape
        x = x if x.stride(1) == 1 else x.contiguous()
        out = x.new_empty(x.shape)

        def launch(states: torch.Tensor, table: torch.Tensor) -> None:
            self._launcher.launch(
                "recurrent.causal_conv",
                (ceil_div(num_channels, _TILE_CHANNELS),),
                x,
                weight.contiguous(),
                bias,
                states,
                out,
                table,
                x.stride(0),
                states.stride(0),
                CHANNELS=num_channels,
                WIDTH=width,
                SILU=silu,
                TILE_TOKENS=max(_MIN_TILE_TOKENS, padded_size(width)),
                TILE_CHANNELS=_TILE_CHANNELS,
                num_stages=1,
            )

        reference = partial(super().causal_conv, x, weight, bias, silu=silu)
        variant = (weight.dtype, bias is None, silu)
        return self._advance("convolution", variant, launch, reference, states, segments, out)

    def linear_attention(
        self, inputs: LinearAttentionInputs, states: torch.Tensor, segments: StateSegments
    ) -> torch.Tensor:
        """Run the delta rule or Mamba-2's scan, as `RecurrentKernels.linear_attention` says."""
        _, num_heads, key_dim, value_dim = states.shape
        log_decay = inputs.log_decay.expand(-1, -1, key_dim)
        tensors = (inputs.queries, inputs.keys, inputs.values, log_decay, inputs.beta)
        out = inputs.values.new_empty(inputs.values.shape)

        def launch(states: torch.Tensor, table: torch.Tensor) -> None:
            self._launcher.launch(
                "recurrent.linear_attention",
                (num_heads, ceil_div(value_dim, _TILE_VALUES)),
                *tensors,
                states,
                out,
                table,
                *(tensor.stride() for tensor in tensors),
                states.stride(0),
                float(inputs.scale),
                GROUP_SIZE=num_heads // inputs.keys.shape[1],
                KEY_DIM=key_dim,
                PADDED_KEY_DIM=padded_size(key_dim),
                VALUE_DIM=value_dim,
                TILE_VALUES=_TILE_VALUES,
                IS_DELTA_RULE=inputs.is_delta_rule,
                NORM_EPSILON=NORM_EPSILON if inputs.normalizes else None,
                num_warps=_warps_for(padded_size(key_dim) * _TILE_VALUES),
                num_stages=1,
            )

        reference = partial(super().linear_attention, inputs)
        kernel = "delta rule" if inputs.is_delta_rule else "Mamba-2"
        variant = (inputs.normalizes, *((each.dtype, each.shape[1:]) for each in tensors))
        return self._advance(kernel, variant, launch, reference, states, segments, out)

    def selective_scan(
        self, inputs: ScanInputs, states: torch.Tensor, segments: StateSegments
    ) -> torch.Tensor:
        """Run Mamba's scan, as `RecurrentKernels.selective_scan` says."""
        state_size, num_channels = inputs.a.shape
        out = torch.empty_like(inputs.x)

        def launch(states: torch.Tensor, table: torch.Tensor) -> None:
            self._launcher.launch(
                "recurrent.selective_scan",
                (ceil_div(num_channels, _TILE_CHANNELS),),
                *inputs,
                states,
                out,
                table,
                states.stride(0),
                CHANNELS=num_channels,
                STATE_SIZE=state_size,
                PADDED_STATE_SIZE=padded_size(state_size),
                TILE_CHANNELS=_TILE_CHANNELS,
                num_warps=_warps_for(padded_size(state_size) * _TILE_CHANNELS),
                num_stages=1,
            )

        reference = partial(super().selective_scan, inputs)
        return self._advance("Mamba", None, launch, reference, states, segments, out)
