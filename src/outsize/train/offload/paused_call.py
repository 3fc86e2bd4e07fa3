"""Pauses a model's forward at a block or an embedding, and hands the call to the layerwise pass."""

from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from outsize.model.ops import UnsupportedModel
from outsize.utils.greenlets import pause


class PausedCall(NamedTuple):
    """A call that one micro-batch's forward is waiting for."""

    name: str
    """The name of the block, or of the embedding's weight."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors in a nest of tuples, lists and dicts, in order."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def pause_at_lookup(name: str, ids: torch.Tensor) -> torch.Tensor:
    """Pause until the rows of the embedding `name` have been looked up, and return them."""
    rows: torch.Tensor = pause(PausedCall(name, (ids,), {}))
    return rows


def pause_at_block(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a block's forward: pause until `call_block` has run it, and return its output.

    Some blocks leave attention keys for later blocks in a shared dict. The call gets a copy of that
    dict, so that its entries become inputs and outputs like any others.
    """
    shared_dicts = {
        keyword: value for keyword, value in kwargs.items() if isinstance(value, MutableMapping)
    }
    for keyword, shared in shared_dicts.items():
        kwargs[keyword] = dict(shared)
    _require_plain_arguments(args, kwargs)
    output, changes = pause(PausedCall(name, args, kwargs))
    for keyword, shared in shared_dicts.items():
        shared.update(changes[keyword])
    return output


def _require_plain_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse any argument that a block could change, since the backward pass calls it again."""
    for leaf in tree_leaves((args, kwargs)):
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise UnsupportedModel(
                f"Its blocks take a {type(leaf).__name__}, "
                "so they may not be safe to compute twice."
            )


def call_block(
    forward: Callable[..., Any], call: PausedCall
) -> tuple[Any, dict[str, dict[Any, Any]]]:
    """Run a block's real `forward`. Return its output, and the entries that it set in each dict."""
    dicts_before = {
        keyword: dict(value) for keyword, value in call.kwargs.items() if isinstance(value, dict)
    }
    output = forward(*call.args, **call.kwargs)
    changes = {}
    for keyword, before in dicts_before.items():
        after = call.kwargs[keyword]
        changes[keyword] = {
            key: value for key, value in after.items() if value is not before.get(key)
        }
    return output, changes
