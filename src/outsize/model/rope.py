"""Makes dynamic and long RoPE depend on each sequence's own length.

These kinds change their frequencies with the longest position in a call, and remember it. Left
alone, they would give a prompt's chunks different ones, and leak from one request into the next.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from outsize.model.ops import ops_of


def length_dependent_ropes(model: nn.Module) -> list[nn.Module]:
    """Return the model's rotary embeddings that are of one of these kinds."""
    ropes = []
    for module in model.modules():
        rope_type = str(module.__dict__.get("rope_type"))  # It may be a dictionary, by layer type.
        if "dynamic" in rope_type or "longrope" in rope_type:
            ropes.append(module)
    return ropes


def compute_per_sequence(rope: nn.Module) -> None:
    """Have a rotary embedding work out each span of a chunk apart from the others."""
    rope.forward = partial(_forward_per_span, rope, rope.forward)


def _forward_per_span(
    rope: nn.Module,
    forward: Callable[..., Any],
    x: torch.Tensor,
    position_ids: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    chunk = ops_of(rope).chunk
    results = []
    for span, start, stop in zip(chunk.spans, chunk.starts, chunk.starts[1:], strict=False):
        positions = position_ids[..., start:stop]
        # A short call makes it forget the last length, and an extra position tells it this one.
        forward(x, torch.zeros_like(positions[..., :1]), *args, **kwargs)
        last_position = torch.full_like(positions[..., :1], span.known_tokens - 1)
        results.append(forward(x, torch.cat([positions, last_position], dim=-1), *args, **kwargs))
    if isinstance(results[0], torch.Tensor):
        return _join_spans(results)
    return tuple(_join_spans(parts) for parts in zip(*results, strict=True))  # cosines and sines


def _join_spans(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join the spans' [1, tokens + 1, dim] results, without the extra position of each."""
    return torch.cat([part[:, :-1] for part in parts], dim=1)


def max_unscaled_tokens(rope: Any) -> int:
    """Return the longest sequence that such a RoPE treats as it does a short one."""
    settings = rope.config.rope_parameters
    by_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    limits = [rope.config.max_position_embeddings]
    limits += [each.get("original_max_position_embeddings") for each in (settings, *by_layer_type)]
    return int(min(limit for limit in limits if limit))


def recompute_threshold(model: Any) -> int | None:
    """Return the length past which the model's own generation computes its cache again, if any."""
    if "original_max_position" not in inspect.getsource(model.prepare_inputs_for_generation):
        return None
    threshold: int = model.config.original_max_position_embeddings
    return threshold
