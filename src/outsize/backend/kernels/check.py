"""A quick comparison of kernels with plain PyTorch, for machines that no test has run on."""

from collections.abc import Callable
from functools import partial

import torch

from outsize.backend.kernels.base import AttentionMetadata, Kernels, ScoreParams

_TOLERANCE = 0.02  # As a share of the largest expected value.
_NUM_INPUTS = 600
_NUM_OUTPUTS = 130
_NUM_HEADS = 2
_HEAD_DIM = 64
_PAGE_SHIFT = 7
_NUM_KEYS = 1 << _PAGE_SHIFT  # They fill one page.

_RandomTensor = Callable[..., torch.Tensor]


def check_kernels(kernels: Kernels, device: torch.device) -> dict[str, bool]:
    """Return whether "matmul" and "attention" are right in each dtype, for one token and many."""
    generator = torch.Generator().manual_seed(0)

    def random_tensor(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    results = {"matmul": True, "attention": True}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        randn = partial(random_tensor, dtype)
        for num_tokens in (1, 50):
            results["matmul"] &= _check_matmul(kernels, randn, num_tokens)
            results["attention"] &= _check_attention(kernels, randn, num_tokens)
    return results


def _check_matmul(kernels: Kernels, randn: _RandomTensor, num_tokens: int) -> bool:
    x = randn(num_tokens, _NUM_INPUTS)
    weight = randn(_NUM_OUTPUTS, _NUM_INPUTS)
    out = randn(num_tokens, _NUM_OUTPUTS)
    kernels.matmul(x, kernels.prepare(weight), out, bias=None, add=False)
    return _is_close(out, x.float() @ weight.float().T)


def _check_attention(kernels: Kernels, randn: _RandomTensor, num_tokens: int) -> bool:
    """Check causal attention for the last `num_tokens` of one sequence."""
    queries = randn(_NUM_HEADS, num_tokens, _HEAD_DIM)
    keys = randn(_NUM_HEADS, _NUM_KEYS, _HEAD_DIM)
    values = randn(_NUM_HEADS, _NUM_KEYS, _HEAD_DIM)
    positions = torch.arange(_NUM_KEYS - num_tokens, _NUM_KEYS, dtype=torch.int32)
    metadata = AttentionMetadata(
        first_keys=torch.zeros_like(positions),
        last_keys=positions,
        span_starts=torch.tensor([0, num_tokens], dtype=torch.int32),
        pages=torch.tensor([[0]], dtype=torch.int32),
        page_shift=_PAGE_SHIFT,
    )
    scale = _HEAD_DIM**-0.5
    out = kernels.attend(queries, keys, values, metadata, ScoreParams(scale))

    scores = queries.float() @ keys.float().mT * scale
    is_in_future = torch.arange(_NUM_KEYS) > positions[:, None]
    scores.masked_fill_(is_in_future.to(scores.device), -torch.inf)
    expected = scores.softmax(-1) @ values.float()
    return _is_close(out, expected.transpose(0, 1))


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    max_error = (actual.float() - expected).abs().max()
    return bool(max_error <= _TOLERANCE * expected.abs().max())
