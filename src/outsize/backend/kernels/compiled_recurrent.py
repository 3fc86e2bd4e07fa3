"""Calls the native kernels of recurrent layers on torch's tensors."""

import ctypes
from ctypes import addressof

import torch

from outsize.backend.device.host import new_empty
from outsize.backend.kernels import library
from outsize.backend.kernels.library import DTYPE_CODES
from outsize.backend.kernels.recurrent import (
    LinearAttentionInputs,
    RecurrentKernels,
    ScanInputs,
    StateSegments,
)


class CompiledRecurrentKernels(RecurrentKernels):
    """Runs recurrent layers in the native library, and leaves what it cannot take to PyTorch."""

    def __init__(self, native: ctypes.CDLL, workspace: library.WorkspaceArgs) -> None:
        self._library = native
        self._workspace = workspace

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
        if width > library.MAX_CONV_WIDTH:
            return super().causal_conv(x, weight, bias, states, segments, silu=silu)
        x = _with_contiguous_tokens(x)
        weight = weight.to(x.dtype).contiguous()
        bias = None if bias is None else bias.to(x.dtype)
        out = new_empty(x, *x.shape)
        args = library.ConvolutionArgs(
            segments=segments.table.data_ptr(),
            x=x.data_ptr(),
            weight=weight.data_ptr(),
            bias=None if bias is None else bias.data_ptr(),
            states=states.data_ptr(),
            out=out.data_ptr(),
            num_segments=len(segments.segments),
            dtype=DTYPE_CODES[x.dtype],
            channels=num_channels,
            width=width,
            x_stride=x.stride(0),
            silu=silu,
        )
        self._library.outsize_causal_conv(addressof(self._workspace), addressof(args))
        return out

    def linear_attention(
        self, inputs: LinearAttentionInputs, states: torch.Tensor, segments: StateSegments
    ) -> torch.Tensor:
        """Attend as `RecurrentKernels.linear_attention` says."""
        _, num_heads, key_dim, value_dim = states.shape
        if key_dim > library.MAX_STATE_KEY_DIM or value_dim > library.MAX_STATE_VALUE_DIM:
            return super().linear_attention(inputs, states, segments)
        values = _with_contiguous_tokens(inputs.values)
        queries = _with_contiguous_tokens(inputs.queries.to(values.dtype))
        keys = _with_contiguous_tokens(inputs.keys.to(values.dtype))
        log_decay = inputs.log_decay.float().contiguous()
        beta = inputs.beta.float().contiguous()
        out = new_empty(values, *values.shape)
        args = library.LinearAttentionArgs(
            segments=segments.table.data_ptr(),
            queries=queries.data_ptr(),
            keys=keys.data_ptr(),
            values=values.data_ptr(),
            log_decay=log_decay.data_ptr(),
            beta=beta.data_ptr(),
            states=states.data_ptr(),
            out=out.data_ptr(),
            num_segments=len(segments.segments),
            dtype=DTYPE_CODES[values.dtype],
            heads=num_heads,
            key_heads=keys.shape[1],
            key_dim=key_dim,
            value_dim=value_dim,
            decay_dim=log_decay.shape[2],
            query_stride=queries.stride(0),
            key_stride=keys.stride(0),
            value_stride=values.stride(0),
            is_delta_rule=inputs.is_delta_rule,
            normalizes=inputs.normalizes,
            scale=inputs.scale,
        )
        self._library.outsize_linear_attention(addressof(self._workspace), addressof(args))
        return out

    def selective_scan(
        self, inputs: ScanInputs, states: torch.Tensor, segments: StateSegments
    ) -> torch.Tensor:
        """Scan as `RecurrentKernels.selective_scan` says."""
        _, state_size, num_channels = states.shape
        out = new_empty(inputs.x, *inputs.x.shape)
        args = library.SelectiveScanArgs(
            segments=segments.table.data_ptr(),
            **{name: tensor.data_ptr() for name, tensor in inputs._asdict().items()},
            states=states.data_ptr(),
            out=out.data_ptr(),
            num_segments=len(segments.segments),
            channels=num_channels,
            state_size=state_size,
        )
        self._library.outsize_selective_scan(addressof(self._workspace), addressof(args))
        return out


def _with_contiguous_tokens(tensor: torch.Tensor) -> torch.Tensor:
    """Return a [tokens, ...] tensor in which each token's values lie together."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()
