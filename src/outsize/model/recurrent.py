"""Runs the layers that carry a state in packed mode: convolutions, delta rules and Mamba's scans.

Each of transformers' recurrent models calls these through functions of its own module, whose
signatures are the same everywhere. Ours take their place, and keep the states in slots.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN

from outsize.backend.kernels.recurrent import LinearAttentionInputs, ScanInputs, StateSegments
from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotShape
from outsize.model.attention.paged_cache import PagedCache, StateRef

_SILU_NAMES = ("silu", "swish")


def causal_conv(
    conv1d: nn.Conv1d,
    hidden_states: torch.Tensor,  # [1, channels, tokens]
    cache: PagedCache,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: Any,
) -> torch.Tensor:
    """Convolve each sequence's channels over time, and return [1, channels, tokens]."""
    ops = cache.ops
    x = hidden_states[0].T
    weight = conv1d.weight.squeeze(1)
    num_channels, width = weight.shape
    array = SlotArrayId(layer_idx, f"conv{state_idx}")
    window = SlotShape((width - 1, num_channels), x.dtype)
    is_silu = activation in _SILU_NAMES
    kernel = partial(ops.kernels.recurrent.causal_conv, silu=is_silu)
    out = ops.update_states(array, window, kernel, x, weight, conv1d.bias)
    if activation and not is_silu:
        out = ACT2FN[activation](out)
    return out.T[None]


def delta_rule(
    query: torch.Tensor,  # [1, tokens, key_heads, key_dim]
    key: torch.Tensor,
    value: torch.Tensor,  # [1, tokens, heads, value_dim]
    g: torch.Tensor,  # [1, tokens, heads], or with a last dimension for each channel of a key
    beta: torch.Tensor,  # [1, tokens, heads]
    initial_state: StateRef,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, StateRef]:
    """Run the gated delta rule, or Kimi's variant of it. The output is shaped like `value`."""
    log_decay = g[0] if g.ndim == 4 else g[0, :, :, None]
    out = _linear_attention(
        initial_state,
        (query[0], key[0], value[0], log_decay, beta[0]),
        is_delta_rule=True,
        normalizes=use_qk_l2norm_in_kernel,
        scale=query.shape[-1] ** -0.5,
    )
    return out[None], initial_state


def mamba2_scan(
    module: Any,
    hidden_states: torch.Tensor,  # [1, tokens, heads * head_dim]
    b: torch.Tensor,  # [1, tokens, groups * state_size]
    c: torch.Tensor,
    dt: torch.Tensor,  # [1, tokens, heads]
    cache: PagedCache,
    **_: Any,
) -> torch.Tensor:
    """Run Mamba-2's scan, which is linear attention with B for keys and C for queries."""
    x = hidden_states[0].unflatten(1, (module.num_heads, -1))
    step = F.softplus(dt[0].float() + module.dt_bias).clamp_(*module.time_step_limit)
    log_decay = -module.A_log.float().exp() * step
    queries = c[0].unflatten(1, (module.n_groups, -1))
    keys = b[0].unflatten(1, (module.n_groups, -1))
    state = cache.get_recurrent_state(module.layer_idx)
    out = _linear_attention(
        state, (queries, keys, x, log_decay[..., None], step), is_delta_rule=False
    )
    return out.addcmul_(x, module.D[:, None]).flatten(1)[None]


def _linear_attention(
    state: StateRef, tensors: tuple[torch.Tensor, ...], **settings: Any
) -> torch.Tensor:
    """Run linear attention on the `tensors` and `settings` of a `LinearAttentionInputs`."""
    kernels = state.ops.kernels.recurrent

    def attend(own_tensors: Any, states: torch.Tensor, segments: StateSegments) -> torch.Tensor:
        inputs = LinearAttentionInputs(*own_tensors, **settings)
        return kernels.linear_attention(inputs, states, segments)

    _, keys, values, *_ = tensors
    _, num_heads, value_dim = values.shape
    shape = SlotShape((num_heads, keys.shape[2], value_dim), torch.float32)
    return state.ops.update_states(state.array, shape, attend, tensors)


def mamba_scan(
    module: Any,
    hidden_states: torch.Tensor,  # [1, channels, tokens]
    time_step: torch.Tensor,  # [1, channels, tokens]
    b: torch.Tensor,  # [1, tokens, state_size]
    c: torch.Tensor,
    gate: torch.Tensor,  # [1, channels, tokens]
    cache: PagedCache,
    **_: Any,
) -> torch.Tensor:
    """Run Mamba's selective scan and its gate, and return [1, channels, tokens]."""
    step = time_step[0].T.float()
    if module.dt_proj.bias is not None:
        step = step + module.dt_proj.bias
    inputs = ScanInputs(
        x=hidden_states[0].T.float().contiguous(),
        step=F.softplus(step).contiguous(),
        a=-module.A_log.T.float().exp().contiguous(),
        b=b[0].float().contiguous(),
        c=c[0].float().contiguous(),
    )
    state = cache.get_recurrent_state(module.layer_idx)
    shape = SlotShape(tuple(inputs.a.shape), torch.float32)
    scan = cache.ops.kernels.recurrent.selective_scan
    out = cache.ops.update_states(state.array, shape, scan, inputs)
    out.addcmul_(inputs.x, module.D).mul_(F.silu(gate[0].T))
    return out.to(hidden_states.dtype).T[None]


def dilated_conv(
    hidden_states: torch.Tensor,  # [1, channels, tokens]
    weight: torch.Tensor,  # [channels, width]
    bias: torch.Tensor | None,
    activation: str,
    dilation: int,
    **_: Any,
) -> torch.Tensor:
    """Convolve one sequence tap by tap, since torch's `conv1d` is very slow in 16 bits."""
    num_tokens = hidden_states.shape[2]
    padded = F.pad(hidden_states, ((weight.shape[1] - 1) * dilation, 0))
    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    for index, tap in enumerate(weight.T.float()):
        total.addcmul_(padded.narrow(2, index * dilation, num_tokens), tap[:, None])
    if bias is not None:
        total += bias[:, None]
    out: torch.Tensor = ACT2FN[activation](total)
    return out.to(hidden_states.dtype)
