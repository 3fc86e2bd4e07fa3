"""The kernels in plain PyTorch, for a GPU without Triton or a CPU without the native library.

They work a block at a time, so that their temporaries stay within `workspace_bytes`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.recurrent import RecurrentKernels
from outsize.checkpoint.quant_layout import PackedTensor
from outsize.utils.units import MiB

_CPU_BLOCK_ELEMENTS = 1 << 19
_GPU_BLOCK_ELEMENTS = 1 << 23
_MAX_LIVE_BLOCKS = 6
_BLAS_WORKSPACE_BYTES = 8 * MiB

_QUERY_BLOCK_TOKENS = 128
_GPU_QUERY_BLOCK_TOKENS = 512
_MIN_BLOCK_KEYS = 16
_NO_SCORE = -1e30  # It is finite, so that subtracting it from itself gives no NaN.


def workspace_bytes(on_gpu: bool) -> int:
    """Return a bound on the temporaries of one call."""
    block_elements = _GPU_BLOCK_ELEMENTS if on_gpu else _CPU_BLOCK_ELEMENTS
    return _MAX_LIVE_BLOCKS * block_elements * torch.float32.itemsize + _BLAS_WORKSPACE_BYTES


def _block_elements(tensor: torch.Tensor) -> int:
    """Return the size of a block on this tensor's device."""
    return _CPU_BLOCK_ELEMENTS if tensor.is_cpu else _GPU_BLOCK_ELEMENTS


@dataclass(frozen=True)
class _QueryBlock:
    """A few neighbouring tokens of one span, with their part of an `AttentionMetadata`."""

    tokens: slice
    first_keys: torch.Tensor  # [tokens]
    last_keys: torch.Tensor  # [tokens]
    key_range: range
    """Covers every key that any of the tokens sees."""
    pages: torch.Tensor  # [pages]
    page_shift: int

    def slots(self, key_range: range) -> slice | torch.Tensor:
        """Return the keys' slots. Consecutive pages give a slice, which indexes without a copy."""
        page_size = 1 << self.page_shift
        first_index = key_range.start // page_size
        last_index = (key_range.stop - 1) // page_size
        pages = self.pages[first_index : last_index + 1].tolist()
        if pages == list(range(pages[0], pages[0] + len(pages))):
            first_slot = pages[0] * page_size + key_range.start % page_size
            return slice(first_slot, first_slot + len(key_range))
        positions = torch.arange(key_range.start, key_range.stop)
        page_starts = self.pages[positions >> self.page_shift].long() << self.page_shift
        return page_starts + positions % page_size

    def distances_and_mask(
        self, key_range: range, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return how far each key lies behind each query, and if it is visible: [tokens, keys]."""
        positions = torch.arange(key_range.start, key_range.stop, dtype=torch.int32, device=device)
        distances = self.last_keys.to(device)[:, None] - positions
        is_visible = (distances >= 0) & (positions >= self.first_keys.to(device)[:, None])
        return distances, is_visible


def _query_blocks(metadata: AttentionMetadata, max_tokens: int) -> Iterator[_QueryBlock]:
    """Cut every span into blocks of at most `max_tokens`."""
    starts = metadata.span_starts.tolist()
    for pages, span_start, span_stop in zip(metadata.pages, starts, starts[1:], strict=False):
        for start in range(span_start, span_stop, max_tokens):
            tokens = slice(start, min(start + max_tokens, span_stop))
            first_keys = metadata.first_keys[tokens]
            last_keys = metadata.last_keys[tokens]
            yield _QueryBlock(
                tokens=tokens,
                first_keys=first_keys,
                last_keys=last_keys,
                key_range=range(int(first_keys.min()), int(last_keys.max()) + 1),
                pages=pages,
                page_shift=metadata.page_shift,
            )


class PortableKernels:
    """Implements `Kernels` with PyTorch's own operations, on any device."""

    recurrent = RecurrentKernels()

    def prepare(self, weight: torch.Tensor | PackedTensor) -> torch.Tensor | PackedTensor:
        """Return the weight as it is."""
        return weight

    def matmul(
        self,
        x: torch.Tensor,
        weight: torch.Tensor | PackedTensor,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
        same_x: bool = False,
    ) -> None:
        """Multiply as `Kernels.matmul` says."""
        # Most CPUs multiply many 16-bit rows several times faster in float32, and oneDNN then
        # needs no cache.
        should_widen = x.is_cpu and (len(x) > 1 or weight.dtype != x.dtype)
        dtype = torch.float32 if should_widen else x.dtype
        needs_no_cast = weight.dtype == x.dtype == out.dtype == dtype
        # cuBLAS writes rows that lie apart as readily as ones that touch.
        can_write_out = not add and (not x.is_cpu or out.is_contiguous())
        if not (needs_no_cast and can_write_out and isinstance(weight, torch.Tensor)):
            _matmul_in_blocks(x, weight, out, bias, add=add, dtype=dtype)
        elif bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)

    def matmul_heads(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Multiply as `Kernels.matmul_heads` says."""
        out.copy_(torch.bmm(x.transpose(0, 1), weights.mT).transpose(0, 1))

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Compute paged attention as `Kernels.attend` says."""
        num_heads, num_tokens, key_dim = queries.shape
        num_kv_heads, _, value_dim = values.shape
        out = queries.new_empty((num_tokens, num_heads, value_dim))
        can_fuse = log_sums is None and _has_fused_kernel(queries, keys, values, score_params)
        max_mask_elements = 2 * _block_elements(queries)
        max_tokens = _QUERY_BLOCK_TOKENS if queries.is_cpu else _GPU_QUERY_BLOCK_TOKENS
        for block in _query_blocks(metadata, max_tokens):
            # Heads that share keys count as more queries: [kv_heads, group * tokens, key_dim].
            grouped = queries[:, block.tokens].reshape(num_kv_heads, -1, key_dim)
            slots = block.slots(block.key_range)
            mask_elements = grouped.shape[1] * len(block.key_range)
            if can_fuse and isinstance(slots, slice) and mask_elements <= max_mask_elements:
                result = _attend_fused(
                    grouped, keys[:, slots], values[:, slots], block, score_params.scale
                )
            else:
                result, block_log_sums = _attend_online(grouped, keys, values, block, score_params)
                if log_sums is not None:
                    log_sums[block.tokens] = block_log_sums.view(num_heads, -1).T
            out[block.tokens] = result.reshape(num_heads, -1, value_dim).transpose(0, 1)
        return out


def _matmul_in_blocks(
    x: torch.Tensor,
    weight: torch.Tensor | PackedTensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    add: bool,
    dtype: torch.dtype,
) -> None:
    """Multiply some tokens by some of the weight's rows at a time, after casting both."""
    block_elements = _block_elements(x)
    num_inputs = x.shape[1]
    # Dequantizing takes temporaries of its own, which leave less room for the tokens.
    x_elements = block_elements if isinstance(weight, PackedTensor) else 2 * block_elements
    tokens_per_block = max(1, x_elements // num_inputs)
    # Each output takes a column of the result and, unless it is used as stored, a row of weights.
    elements_per_output = max(1, min(tokens_per_block, len(x)))
    if weight.dtype != dtype:
        elements_per_output = max(elements_per_output, num_inputs)
    outputs_per_block = max(1, block_elements // elements_per_output)

    for first_token in range(0, len(x), tokens_per_block):
        tokens = slice(first_token, first_token + tokens_per_block)
        x_block = x[tokens].to(dtype)
        for first_output in range(0, len(weight), outputs_per_block):
            outputs = slice(first_output, first_output + outputs_per_block)
            bias_block = None if bias is None else bias[outputs].to(dtype)
            result = F.linear(x_block, weight[outputs].to(dtype), bias_block)
            if add:
                out[tokens, outputs].add_(result)
            else:
                out[tokens, outputs].copy_(result)


def _has_fused_kernel(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, score_params: ScoreParams
) -> bool:
    """Return whether PyTorch's own attention can do this without building every score at once."""
    if score_params.softcap or score_params.slopes is not None:
        return False
    if queries.is_cpu and queries.dtype != torch.float32:
        return False
    key_dim = queries.shape[2]
    return key_dim == values.shape[2] and key_dim % 8 == 0 and queries.dtype == keys.dtype


def _attend_fused(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    block: _QueryBlock,
    scale: float,
) -> torch.Tensor:
    """Attend with PyTorch's own kernel. `keys` and `values` are those of `block.key_range`."""
    num_tokens = len(block.last_keys)
    mask = None  # A single token sees the whole range.
    if num_tokens > 1:
        group_size = queries.shape[1] // num_tokens
        # The distances get no name, so that they are freed before attention runs.
        mask = block.distances_and_mask(block.key_range, queries.device)[1]
        mask = mask.repeat(group_size, 1)
    batched = F.scaled_dot_product_attention(
        queries[None], keys[None], values[None], attn_mask=mask, scale=scale
    )
    return batched[0]


def _attend_online(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    block: _QueryBlock,
    score_params: ScoreParams,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend with an online softmax in float32. Return the output and the log-sum-exp."""
    num_kv_heads, num_queries, _ = queries.shape
    max_score = queries.new_full((num_kv_heads, num_queries, 1), _NO_SCORE, dtype=torch.float32)
    weight_sum = torch.zeros_like(max_score)
    value_sum = max_score.new_zeros((num_kv_heads, num_queries, values.shape[2]))
    for key_range, scores in _scores_in_blocks(queries, keys, block, score_params):
        previous_max = max_score
        max_score = torch.maximum(previous_max, scores.amax(-1, keepdim=True))
        weights = scores.sub_(max_score).exp_()
        rescale = (previous_max - max_score).exp_()
        weight_sum = weight_sum * rescale + weights.sum(-1, keepdim=True)
        value_sum.mul_(rescale)
        value_sum.baddbmm_(weights, values[:, block.slots(key_range)].float())
    return value_sum / weight_sum, max_score + weight_sum.log()


def _scores_in_blocks(
    queries: torch.Tensor, keys: torch.Tensor, block: _QueryBlock, score_params: ScoreParams
) -> Iterator[tuple[range, torch.Tensor]]:
    """Yield ranges of keys, each with its masked float32 scores of [kv_heads, queries, keys]."""
    num_kv_heads, num_queries, key_dim = queries.shape
    queries = queries.float() * score_params.scale
    elements_per_key = num_kv_heads * max(num_queries, key_dim)
    keys_per_block = max(_MIN_BLOCK_KEYS, _block_elements(queries) // elements_per_key)
    for start in range(0, len(block.key_range), keys_per_block):
        key_range = block.key_range[start : start + keys_per_block]
        distances, is_visible = block.distances_and_mask(key_range, queries.device)
        scores = queries @ keys[:, block.slots(key_range)].float().mT
        if score_params.softcap:
            scores.div_(score_params.softcap).tanh_().mul_(score_params.softcap)
        by_head = scores.view(-1, *is_visible.shape)  # [heads, tokens, keys]
        if score_params.slopes is not None:
            by_head.addcmul_(score_params.slopes[:, None, None], distances.float(), value=-1)
        by_head.masked_fill_(~is_visible, -torch.inf)
        yield key_range, scores


def add_key_weights(
    queries: torch.Tensor,
    keys: torch.Tensor,
    metadata: AttentionMetadata,
    score_params: ScoreParams,
    log_sums: torch.Tensor,
    totals: torch.Tensor,
    total_pages: torch.Tensor,
) -> None:
    """Add up the attention weights that each key receives, which eviction ranks the keys by.

    `log_sums` comes from `attend`. The sums are added to `totals`, which is [kv_heads, slots] and
    has its own page table, `total_pages`.
    """
    num_kv_heads = len(keys)
    key_blocks = _query_blocks(metadata, _QUERY_BLOCK_TOKENS)
    total_blocks = _query_blocks(replace(metadata, pages=total_pages), _QUERY_BLOCK_TOKENS)
    for block, total_block in zip(key_blocks, total_blocks, strict=True):
        grouped = queries[:, block.tokens].reshape(num_kv_heads, -1, queries.shape[2])
        block_log_sums = log_sums[block.tokens].T.reshape(num_kv_heads, -1, 1)
        for key_range, scores in _scores_in_blocks(grouped, keys, block, score_params):
            totals[:, total_block.slots(key_range)] += scores.sub_(block_log_sums).exp_().sum(1)
