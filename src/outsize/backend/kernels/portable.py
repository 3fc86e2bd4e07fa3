"""The kernels in plain PyTorch, for a GPU without Triton, and for a CPU install without the native library."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.checkpoint.quant_layout import PackedTensor
from outsize.utils.units import MiB

_CPU_BLOCK, _GPU_BLOCK = 1 << 19, 1 << 23  # elements in the largest temporary
_BLOCK_QUERIES = 128


def workspace_bytes(on_gpu: bool) -> int:
    """A bound on the temporaries of one call: six blocks in fp32, and the BLAS library's own."""
    return 6 * 4 * (_GPU_BLOCK if on_gpu else _CPU_BLOCK) + 8 * MiB


def _block(tensor: torch.Tensor) -> int:
    return _CPU_BLOCK if tensor.is_cpu else _GPU_BLOCK


@dataclass(frozen=True)
class _Queries:
    """A few neighbouring tokens of one span."""

    tokens: slice
    first_keys: torch.Tensor
    last_keys: torch.Tensor
    keys: range  # all that any of them sees
    pages: torch.Tensor
    page_shift: int

    def slots(self, keys: range) -> slice | torch.Tensor:
        """A slice where the pages follow one another, which costs no copy."""
        shift = self.page_shift
        pages = self.pages[keys.start >> shift : ((keys.stop - 1) >> shift) + 1].tolist()
        if pages == list(range(pages[0], pages[0] + len(pages))):
            start = (pages[0] << shift) + keys.start % (1 << shift)
            return slice(start, start + len(keys))
        numbers = torch.arange(keys.start, keys.stop)
        return (self.pages[numbers >> shift].long() << shift) + numbers % (1 << shift)

    def distances(self, keys: range, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """How far each key lies behind each query, and whether it is seen: both [tokens, keys]."""
        numbers = torch.arange(keys.start, keys.stop, dtype=torch.int32, device=device)
        behind = self.last_keys.to(device)[:, None] - numbers
        return behind, (behind >= 0) & (numbers >= self.first_keys.to(device)[:, None])


def _split(metadata: AttentionMetadata, size: int) -> Iterator[_Queries]:
    starts = metadata.span_starts.tolist()
    for pages, start, stop in zip(metadata.pages, starts, starts[1:], strict=False):
        for first in range(start, stop, size):
            tokens = slice(first, min(first + size, stop))
            lows, highs = metadata.first_keys[tokens], metadata.last_keys[tokens]
            keys = range(int(lows.min()), int(highs.max()) + 1)
            yield _Queries(tokens, lows, highs, keys, pages, metadata.page_shift)


class PortableKernels:
    """Implements `Kernels`, in blocks small enough for `workspace_bytes`."""

    def prepare(self, weight: torch.Tensor | PackedTensor) -> torch.Tensor | PackedTensor:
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
        # Most CPUs multiply many 16-bit rows several times faster after widening, and then need no oneDNN cache.
        dtype = torch.float32 if x.is_cpu and (len(x) > 1 or weight.dtype != x.dtype) else x.dtype
        # cuBLAS writes rows that lie apart as readily as ones that touch.
        is_direct = (
            not add
            and weight.dtype == x.dtype == out.dtype == dtype
            and (not x.is_cpu or out.is_contiguous())
        )
        if is_direct and isinstance(weight, torch.Tensor):
            if bias is None:
                torch.mm(x, weight.T, out=out)
            else:
                torch.addmm(bias, x, weight.T, out=out)
            return
        block = _block(x)
        num_tokens = max(1, (1 if isinstance(weight, PackedTensor) else 2) * block // x.shape[1])
        as_stored = weight.dtype == dtype
        num_outputs = max(1, block // max(min(num_tokens, len(x)), 1 if as_stored else x.shape[1]))
        for row in range(0, len(x), num_tokens):
            rows = x[row : row + num_tokens].to(dtype)
            for column in range(0, len(weight), num_outputs):
                columns = slice(column, column + num_outputs)
                product = F.linear(
                    rows,
                    weight[columns].to(dtype),
                    None if bias is None else bias[columns].to(dtype),
                )
                target = out[row : row + num_tokens, columns]
                target.add_(product) if add else target.copy_(product)

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None = None,
    ) -> torch.Tensor:
        heads, num_tokens, key_dim = queries.shape
        out = queries.new_empty((num_tokens, heads, values.shape[2]))
        plain = log_sums is None and not score_params.softcap and score_params.slopes is None
        # Outside these limits PyTorch falls back on building every score at once.
        fusable = (
            plain
            and key_dim == values.shape[2]
            and key_dim % 8 == 0
            and queries.dtype == keys.dtype
        )
        fusable = fusable and (not queries.is_cpu or queries.dtype == torch.float32)
        for part in _split(metadata, _BLOCK_QUERIES if queries.is_cpu else 4 * _BLOCK_QUERIES):
            # The heads that share keys count as more queries: [kv_heads, group * tokens, key_dim]
            grouped = queries[:, part.tokens].reshape(len(keys), -1, key_dim)
            slots = part.slots(part.keys)
            if (
                fusable
                and isinstance(slots, slice)
                and grouped.shape[1] * len(part.keys) <= 2 * _block(queries)
            ):
                result = _attend_fused(
                    grouped, keys[:, slots], values[:, slots], part, score_params.scale
                )
            else:
                result, sums = _attend_in_blocks(grouped, keys, values, part, score_params)
                if log_sums is not None:
                    log_sums[part.tokens] = sums.view(heads, -1).T
            out[part.tokens] = result.reshape(heads, -1, values.shape[2]).transpose(0, 1)
        return out


def _attend_fused(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, part: _Queries, scale: float
) -> torch.Tensor:
    mask, num_tokens = None, len(part.last_keys)
    if num_tokens > 1:
        mask = part.distances(part.keys, queries.device)[1].repeat(
            queries.shape[1] // num_tokens, 1
        )
    return F.scaled_dot_product_attention(
        queries[None], keys[None], values[None], attn_mask=mask, scale=scale
    )[0]


def _attend_in_blocks(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    part: _Queries,
    score_params: ScoreParams,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A running softmax in fp32. Returns the output and the log-sum-exp."""
    kv_heads, num_queries, _ = queries.shape
    best = queries.new_full((kv_heads, num_queries, 1), -1e30, dtype=torch.float32)
    weight_sum, total = (
        torch.zeros_like(best),
        best.new_zeros((kv_heads, num_queries, values.shape[2])),
    )
    for block, scores in _scores_in_blocks(queries, keys, part, score_params):
        earlier, best = best, torch.maximum(best, scores.amax(-1, keepdim=True))
        weights, keep = scores.sub_(best).exp_(), (earlier - best).exp_()
        weight_sum = weight_sum * keep + weights.sum(-1, keepdim=True)
        total.mul_(keep).baddbmm_(weights, values[:, part.slots(block)].float())
    return total / weight_sum, best + weight_sum.log()


def _scores_in_blocks(
    queries: torch.Tensor, keys: torch.Tensor, part: _Queries, score_params: ScoreParams
) -> Iterator[tuple[range, torch.Tensor]]:
    """Some keys, and their masked [kv_heads, queries, keys] scores in fp32."""
    kv_heads, num_queries, key_dim = queries.shape
    queries = queries.float() * score_params.scale
    step = max(16, _block(queries) // (kv_heads * max(num_queries, key_dim)))
    for start in range(0, len(part.keys), step):
        block = part.keys[start : start + step]
        behind, seen = part.distances(block, queries.device)
        scores = queries @ keys[:, part.slots(block)].float().mT
        if score_params.softcap:
            scores.div_(score_params.softcap).tanh_().mul_(score_params.softcap)
        by_head = scores.view(-1, *seen.shape)
        if score_params.slopes is not None:
            by_head.addcmul_(score_params.slopes[:, None, None], behind.float(), value=-1)
        by_head.masked_fill_(~seen, -torch.inf)
        yield block, scores


def add_key_weights(
    queries: torch.Tensor,
    keys: torch.Tensor,
    metadata: AttentionMetadata,
    score_params: ScoreParams,
    log_sums: torch.Tensor,
    totals: torch.Tensor,
    total_pages: torch.Tensor,
) -> None:
    """Adds the attention that each key receives to `totals`, which is [kv_heads, slots] with its own page table."""
    places = _split(replace(metadata, pages=total_pages), _BLOCK_QUERIES)
    for part, place in zip(_split(metadata, _BLOCK_QUERIES), places, strict=True):
        grouped = queries[:, part.tokens].reshape(len(keys), -1, queries.shape[2])
        sums = log_sums[part.tokens].T.reshape(len(keys), -1, 1)
        for block, scores in _scores_in_blocks(grouped, keys, part, score_params):
            totals[:, place.slots(block)] += scores.sub_(sums).exp_().sum(1)
