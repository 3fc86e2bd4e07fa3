"""The gated delta rule of linear attention (arXiv 2412.06464), for training on a CPU.

transformers works on all of a row's chunks at once, and keeps a dozen float32 tensors of the row's
size for the backward pass. Here one chunk at a time stays in the processor's cache. Only the state
before each chunk is kept, and the backward pass computes the chunk again.
"""

from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

from outsize.model import patches

_CHUNK_TOKENS = 64
_NORM_EPS = 1e-6
# A smaller decay counts as 0. It adds nothing to a float32 sum, and products with it would be
# denormal numbers, on which a CPU is many times slower.
_MIN_LOG_DECAY = -25.0


def use_our_delta_rule(model: nn.Module) -> None:
    """Have the model's layers of the gated delta rule train through this module's functions."""
    functions = {
        "torch_chunk_gated_delta_rule": chunked_delta_rule,
        "causal_conv1d_forward": _causal_convolution,
    }
    for module in model.modules():
        if type(module).__name__.endswith("GatedDeltaNet"):
            patches.replace_functions(module, functions)


def _causal_convolution(
    convolution: nn.Conv1d, x: torch.Tensor, *_: Any, activation: str | None = None, **__: Any
) -> torch.Tensor:
    """Stand in for transformers' `causal_conv1d_forward`, with no cache.

    `x` is [rows, channels, tokens], with its channels adjacent in memory. Only torch's 2-D kernels
    can keep them so.
    """
    image = x.float()[:, :, None].contiguous(memory_format=torch.channels_last)
    bias = None if convolution.bias is None else convolution.bias.float()
    dilation = convolution.dilation[0]
    output = torch.nn.functional.conv2d(
        image,
        convolution.weight.float()[:, :, None],
        bias,
        padding=(0, (convolution.kernel_size[0] - 1) * dilation),
        dilation=(1, dilation),
        groups=convolution.groups,
    )
    # Slicing the tokens while they come first spares the gradient a transposition.
    output = output.permute(0, 2, 3, 1)[:, 0, : x.shape[2]].to(x.dtype)
    if activation:
        output = ACT2FN[activation](output)
    return output.mT


def chunked_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Stand in for transformers' `torch_chunk_gated_delta_rule`, with no cache.

    Args:
        query: [rows, tokens, key_heads, key_dim].
        key: The same shape.
        value: [rows, tokens, heads, value_dim]. Neighbouring heads may share a key head.
        g: [rows, tokens, heads]. The logarithm of the state's decay at each token.
        beta: [rows, tokens, heads]. How strongly each token writes to the state.
        use_qk_l2norm_in_kernel: Whether to scale queries and keys to a length of 1.
    """
    apply: Any = _DeltaRule.apply
    return apply(use_qk_l2norm_in_kernel, query, key, value, g, beta), None


class _DeltaRule(torch.autograd.Function):
    """Carries the state forward through the chunks, and its gradient backward."""

    @staticmethod
    def forward(ctx: Any, normalizes: bool, *inputs: torch.Tensor) -> torch.Tensor:
        _query, key, value, *_ = inputs
        num_rows, num_tokens, num_heads, value_dim = value.shape
        state_shape = (num_rows, num_heads, key.shape[-1], value_dim)
        states = [value.new_zeros(state_shape, dtype=torch.float32)]
        output = torch.empty_like(value, memory_format=torch.contiguous_format)
        for tokens in _chunks(num_tokens):
            chunk = [tensor[:, tokens] for tensor in inputs]
            output[:, tokens], state = _run_chunk(states[-1], normalizes, *chunk)
            states.append(state)
        ctx.normalizes = normalizes
        ctx.num_inputs = len(inputs)
        ctx.save_for_backward(*inputs, *states[:-1])
        return output

    @staticmethod
    def backward(ctx: Any, *output_gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        [output_gradient] = output_gradients
        saved = ctx.saved_tensors
        inputs, states = saved[: ctx.num_inputs], saved[ctx.num_inputs :]
        input_gradients = [tensor.new_empty(tensor.shape) for tensor in inputs]
        state_gradient = torch.zeros_like(states[0])
        chunks = list(zip(_chunks(output_gradient.shape[1]), states, strict=True))
        for tokens, saved_state in reversed(chunks):
            state = saved_state.detach().requires_grad_()
            chunk = [tensor[:, tokens].detach().requires_grad_() for tensor in inputs]
            with torch.enable_grad():
                results = _run_chunk(state, ctx.normalizes, *chunk)
            result_gradients = (output_gradient[:, tokens].float(), state_gradient)
            state_gradient, *gradients = torch.autograd.grad(
                results, [state, *chunk], result_gradients
            )
            for total, gradient in zip(input_gradients, gradients, strict=True):
                total[:, tokens] = gradient
        return None, *input_gradients


def _chunks(num_tokens: int) -> list[slice]:
    return [slice(start, start + _CHUNK_TOKENS) for start in range(0, num_tokens, _CHUNK_TOKENS)]


def _run_chunk(
    state: torch.Tensor, normalizes: bool, *inputs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a chunk's output, and the state after it: [rows, heads, key_dim, value_dim]."""
    # Each becomes [rows, heads, tokens, ...].
    query, key, value, log_decay, beta = (
        tensor.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        for tensor in inputs
    )
    if normalizes:
        query, key = _normalize(query), _normalize(key)
    query = query * query.shape[-1] ** -0.5
    key_overlaps = key @ key.mT
    scores = query @ key.mT
    heads_per_key = value.shape[1] // key.shape[1]
    query, key, key_overlaps, scores = (
        tensor.repeat_interleave(heads_per_key, dim=1)
        for tensor in (query, key, key_overlaps, scores)
    )

    total_log_decay = log_decay.cumsum(-1)
    decay_from_start = _decay(total_log_decay)[..., None]
    # decay[i, j] is what is left at token i of what token j wrote, or 0 if j comes later.
    decay = _decay((total_log_decay[..., None] - total_log_decay[..., None, :]).tril()).tril()

    # Each token writes the error of the state's prediction, which depends on the earlier writes.
    # That is a triangular system. Decay only rescales its inverse, so it is applied afterwards.
    beta = beta[..., None]
    identity = torch.eye(key.shape[2], device=key.device)
    inverse = torch.linalg.solve_triangular(
        beta * key_overlaps, identity, upper=False, unitriangular=True
    )
    errors = torch.addcmul(value, decay_from_start, key @ state, value=-1)
    writes = (inverse * decay * beta.mT) @ errors

    output = torch.addcmul((scores * decay) @ writes, decay_from_start, query @ state)
    decay_to_end = decay[..., -1, :, None]
    next_state = torch.addcmul((key * decay_to_end).mT @ writes, state, decay_from_start[:, :, -1:])
    return output.transpose(1, 2), next_state


def _normalize(vectors: torch.Tensor) -> torch.Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + _NORM_EPS)


def _decay(log_decay: torch.Tensor) -> torch.Tensor:
    return log_decay.clamp(min=_MIN_LOG_DECAY).exp() * (log_decay > _MIN_LOG_DECAY)
