"""Dynamic and long RoPE change with the longest position in a call, and remember it.

Left alone, they would give a prompt's chunks different frequencies, and leak from one request into the next.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from outsize.model.ops import seams_of


def length_dependent_ropes(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if any(kind in str(module.__dict__.get("rope_type")) for kind in ("dynamic", "longrope"))
    ]


def compute_per_sequence(rope: nn.Module) -> None:
    rope.forward = partial(_forward, rope, rope.forward)


def _forward(
    rope: nn.Module,
    forward: Callable[..., Any],
    x: torch.Tensor,
    position_ids: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    chunk, results = seams_of(rope).chunk, []
    for span, start, stop in zip(chunk.spans, chunk.starts, chunk.starts[1:], strict=False):
        positions = position_ids[..., start:stop]
        forward(
            x, torch.zeros_like(positions[..., :1]), *args, **kwargs
        )  # a short call makes it forget
        longest = torch.full_like(positions[..., :1], span.known_tokens - 1)
        results.append(forward(x, torch.cat([positions, longest], dim=-1), *args, **kwargs))
    if isinstance(results[0], torch.Tensor):
        return torch.cat([result[:, :-1] for result in results], dim=1)
    return tuple(
        torch.cat([part[:, :-1] for part in parts], dim=1) for parts in zip(*results, strict=True)
    )


def plain_length(module: Any) -> int:
    """The longest sequence that such a RoPE treats as it does a short one."""
    settings = module.config.rope_parameters
    kinds = [settings, *(each for each in settings.values() if isinstance(each, dict))]
    stated = [kind.get("original_max_position_embeddings") for kind in kinds]
    return int(min(filter(None, [module.config.max_position_embeddings, *stated])))
