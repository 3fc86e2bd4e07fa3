"""DeepSeek V4's attention: a sliding window of keys, and one compressed key for each older group.

transformers joins both kinds into one tensor under one mask. Here the window lies in KV pages and
the compressed keys in an index, so each is attended to by itself, and the two are merged.
"""

from functools import partial
from typing import Any

import torch

from outsize.backend.kernels.base import ScoreParams
from outsize.model import patches
from outsize.model.attention.interface import apply_sinks
from outsize.model.attention.paged_cache import PagedCache
from outsize.model.attention.sparse import (
    NOT_SELECTED,
    KeyPart,
    SelectedKeys,
    SparseAttention,
    merge_softmax,
)
from outsize.model.by_sequence import PieceCache, count_score_heads, run_by_sequence


def take_over(module: Any) -> None:
    """Replace the forward of one `DeepseekV4Attention`."""
    module.forward = partial(_forward, module)
    if module.compressor:
        # It then returns its indexer's choices as they are, and not as a mask.
        patches.replace_functions(module.compressor, {"build_selection_mask": _keep_indices})


def _keep_indices(indices: torch.Tensor, num_keys: int) -> torch.Tensor:
    return indices


def _forward(
    module: Any,
    hidden_states: torch.Tensor,  # [1, tokens, hidden]
    position_embeddings: dict[str, tuple[torch.Tensor, torch.Tensor]],
    position_ids: torch.Tensor,
    attention_mask: dict[str, Any],
    cache: PagedCache,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    ops = cache.ops
    rotate = patches.function_beside(module, "apply_rotary_pos_emb")
    cos, sin = position_embeddings[module.rope_layer_type]
    low_rank_queries = module.q_a_norm(module.q_a_proj(hidden_states))
    unrotated = module.q_b_proj(low_rank_queries).unflatten(2, (-1, module.head_dim))
    queries = rotate(module.q_b_norm(unrotated), cos, sin, unsqueeze_dim=2)
    # All heads share one vector for each token, which is both its key and its value.
    new_keys = rotate(module.kv_norm(module.kv_proj(hidden_states))[:, None], cos, sin)[0]
    keys, values = ops.store_latent(module.layer_idx, new_keys.to(queries.dtype), module.head_dim)

    score_params = ScoreParams(module.scaling)
    log_sums = queries.new_empty(queries.shape[1:3], dtype=torch.float32)  # [tokens, heads]
    window = attention_mask["sliding_attention"]
    out = ops.attend(queries[0].transpose(0, 1), keys, values, window, score_params, log_sums)
    if module.compressor:
        arguments = {
            "queries": queries,
            "hidden_states": hidden_states,
            "q_residual": low_rank_queries,
            "position_ids": position_ids,
        }
        attend = partial(_attend_to_groups, module.compressor, score_params)
        score_heads = count_score_heads(module.compressor.indexer)
        group_out, group_log_sums = run_by_sequence(ops, attend, arguments, score_heads)
        merge_softmax(out, log_sums, group_out.view(out.shape), group_log_sums)
    apply_sinks(out, log_sums, module.sinks)

    # The values were rotated as keys, so the output is rotated back.
    rotated_back = rotate(out[None], cos, -sin, unsqueeze_dim=2)
    grouped = rotated_back.reshape(len(out), module.o_a_proj.n_groups, -1)
    group_weights = module.o_a_proj.weight.unflatten(0, (grouped.shape[1], -1))
    projected = grouped.new_empty((*grouped.shape[:2], group_weights.shape[1]))
    ops.matmul_heads(grouped, group_weights, projected)
    return module.o_b_proj(projected.flatten(1)[None]), None


def _attend_to_groups(
    compressor: Any, score_params: ScoreParams, cache: PieceCache, arguments: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compress one piece, and attend to its sequence's groups. Return the output and log-sums."""
    queries = arguments.pop("queries")[0].transpose(0, 1)
    token_counts = cache.token_counts(queries.device)
    groups, selection = compressor(**arguments, attention_mask=token_counts, cache=cache)
    keys = groups[0].to(queries.dtype).contiguous()  # [1, groups, dim]
    num_groups = keys.shape[1]
    if selection.dtype is torch.bool:  # With no indexer, it is a mask of the complete groups.
        numbers = torch.arange(num_groups, device=keys.device)
        selection = torch.where(selection, numbers, NOT_SELECTED)

    attention = SparseAttention(queries, SelectedKeys(selection), score_params, keys.shape[2])
    part = KeyPart(keys, keys, rows=range(queries.shape[1]), positions=range(num_groups))
    attention.add(part, cache.ops.kernels)
    return attention.out.flatten(1), attention.log_sums
