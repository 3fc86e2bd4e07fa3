"""H2O (arXiv 2306.14048): each head keeps its latest keys, and the earlier ones that have received most attention."""

import torch

from outsize.memory.kv import KVCache
from outsize.memory.stores import PlainStore
from outsize.model.chunk import Span
from outsize.planner.kv import PAGE_TOKENS

BYTES_PER_KEY = 48  # of temporaries, for each head


def keep_heavy_hitters(cache: KVCache, layer: int, span: Span, rows: torch.Tensor, new_scores: torch.Tensor) -> None:
    """Puts those of a span's keys that stay into free slots, or the slots of those that go.

    Keys hold their positions already, through RoPE or the embeddings, so their order in the slots does not matter.
    """
    store, (scores, positions), history = cache.stores[layer], cache.tallies[layer], span.history
    assert history.kept_tokens and not isinstance(store, PlainStore)
    stop, device = span.positions.stop, scores.device
    before, after = history.num_slots(None, span.start), history.num_slots(None, stop)
    numbers = torch.arange(after, device=device)
    slots = (
        torch.tensor(history.pages[None], device=device)[numbers // PAGE_TOKENS] * PAGE_TOKENS + numbers % PAGE_TOKENS
    )
    new_positions = torch.arange(span.start, stop, dtype=torch.int32, device=device).expand_as(new_scores)
    if after == stop:  # there is room for all
        store.write(slots[before:].tolist(), rows)
        scores[:, slots[before:]], positions[:, slots[before:]] = new_scores, new_positions
        return
    num_recent = history.kept_tokens - history.kept_tokens // 2
    is_recent = torch.cat([positions[:, slots[:before]], new_positions], 1) >= stop - num_recent
    merits = torch.cat([scores[:, slots[:before]], new_scores], 1).masked_fill_(is_recent, torch.inf)
    stays = torch.zeros_like(is_recent).scatter_(1, merits.topk(after, sorted=False).indices, True)
    is_taken = torch.cat([stays[:, :before], stays.new_zeros((len(stays), after - before))], 1)
    heads, holes = (~is_taken).nonzero().T  # each head has as many holes as new keys that stay
    tokens = stays[:, before:].nonzero()[:, 1]
    store.write_cells(slots[holes], heads, store.shape.cells(rows)[tokens, heads])
    scores[heads, slots[holes]], positions[heads, slots[holes]] = (
        new_scores[heads, tokens],
        new_positions[heads, tokens],
    )
