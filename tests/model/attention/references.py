"""Plain implementations of H2O and of an int8 cache, to run inside transformers' own forward."""

from functools import cache

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from outsize.planner.kv import EVICTION_STEP

CONTEXT = 320


@cache
def _load_with_reference_attention(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="reference").eval()


@torch.no_grad()
def logits_of(model, recorder):
    """Return a transformers model's logits after each token that `recorder` ran."""
    return model(torch.tensor([recorder.token_ids[:-1]]), use_cache=False).logits[0]


def logits_with_attention(folder, attention, recorder):
    """Return the same for the model in `folder`, with `attention` in the place of its own."""
    AttentionInterface.register("reference", attention)
    return logits_of(_load_with_reference_attention(folder), recorder)


def _attend(query, key, value, is_visible, scaling):
    """Return attention's output, and the weight that each key received.

    The first three are [heads, tokens, dim], and `is_visible` is [kv_heads, queries, keys].
    """
    group_size = len(query) // len(key)
    key = key.repeat_interleave(group_size, 0)
    value = value.repeat_interleave(group_size, 0)
    is_visible = is_visible.repeat_interleave(group_size, 0)
    weights = (query @ key.mT * scaling).masked_fill(~is_visible, -torch.inf).softmax(-1)
    received = weights.sum(1).unflatten(0, (-1, group_size)).sum(1)
    return (weights @ value).transpose(0, 1), received


def plain_h2o(prompt_tokens, kept_tokens):
    """Return an attention function that evicts after each step of the prompt, and each token."""
    num_heavy_hitters = kept_tokens // 2
    num_recent = kept_tokens - num_heavy_hitters

    def attention(module, query, key, value, mask, scaling, **_):
        _, num_kv_heads, length, _ = key.shape
        stops = [
            *range(EVICTION_STEP, prompt_tokens, EVICTION_STEP),
            *range(prompt_tokens, length + 1),
        ]
        is_kept = torch.ones(num_kv_heads, length, dtype=torch.bool)
        scores = torch.zeros(num_kv_heads, length)
        outputs = []
        for start, stop in zip([0, *stops], stops, strict=False):
            is_causal = torch.arange(length) <= torch.arange(start, stop)[:, None]
            is_visible = is_causal & is_kept[:, None]
            queries = query[0, :, start:stop]
            output, received = _attend(queries, key[0], value[0], is_visible, scaling)
            outputs.append(output)
            scores += received
            for head in range(num_kv_heads):
                head_keeps = is_kept[head].tolist()
                older = [position for position in range(stop - num_recent) if head_keeps[position]]
                older.sort(key=scores[head].tolist().__getitem__, reverse=True)
                is_kept[head, older[num_heavy_hitters:]] = False
        return torch.cat(outputs)[None], None

    return attention


def plain_int8(module, query, key, value, mask, scaling, **_):
    """Attend over keys and values that have been rounded to int8."""
    _, num_kv_heads, length, _ = key.shape
    is_causal = torch.ones(num_kv_heads, length, length, dtype=torch.bool).tril()
    output, _ = _attend(query[0], _rounded(key[0]), _rounded(value[0]), is_causal, scaling)
    return output[None], None


def _rounded(vectors):
    scale = vectors.abs().amax(-1, keepdim=True) / 127
    return (vectors / scale).round() * scale
