"""Runs a module that can take only one sequence at a time inside a packed chunk.

Indexers and n-gram layers are such modules. They are run as transformers wrote them, on one piece
of a sequence after another, each with a view of our cache that looks like the sequence's own.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from outsize.backend.kernels.recurrent import NO_SLOT
from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotShape
from outsize.model.attention.sparse import NOT_SELECTED
from outsize.model.chunk import Piece
from outsize.model.ops import ModelOps, ops_of

_HEAD_COUNT_ATTRIBUTES = ("n_heads", "num_heads", "index_n_heads")


@dataclass(frozen=True)
class PieceCache:
    """Answers as transformers' cache of one sequence would, on reaching a piece of it."""

    ops: ModelOps
    piece: Piece

    def token_counts(self, device: torch.device) -> torch.Tensor:
        """Return transformers' compression mask: the tokens before each position, and in all."""
        return torch.arange(self.piece.positions.stop + 1, device=device)[None]

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> torch.Tensor | None:
        """Return what is kept of the tokens whose group is not complete yet."""
        return self._read_state(SlotArrayId(layer_idx, f"{name} tail"))

    def update_compressed_states(
        self,
        states: torch.Tensor,  # [1, groups, dim], of which the last may not be complete
        layer_idx: int,
        *_: Any,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        **__: Any,
    ) -> torch.Tensor:
        """Add the piece's groups to an index, and return all the sequence's complete groups."""
        if tail is not None:
            self._write_state(SlotArrayId(layer_idx, f"{name} tail"), tail)
        positions = self.piece.positions
        new_groups = range(positions.start // group_size, positions.stop // group_size)
        all_groups = self.ops.extend_index(
            SlotArrayId(layer_idx, name),
            SlotShape((states.shape[2],), states.dtype, group_size),
            self.piece.seq_cache,
            new_groups,
            states[0, : len(new_groups)],
        )
        # The model needs a group to score, and masks any that is not complete.
        return all_groups[None] if new_groups.stop else states

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        """Return the [1, ..., width] inputs before the piece, or None at a sequence's start."""
        return self._read_state(SlotArrayId(layer_idx, f"conv{state_idx}"))

    def update_conv_state(
        self, inputs: torch.Tensor, layer_idx: int, state_idx: int, conv_kernel_size: int
    ) -> torch.Tensor:
        """Keep the latest [1, ..., tokens] inputs, and return them after the earlier ones."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            earlier = inputs.new_zeros((*inputs.shape[:-1], conv_kernel_size))
        joined = torch.cat([earlier, inputs], dim=-1)
        self._write_state(
            SlotArrayId(layer_idx, f"conv{state_idx}"), joined[..., -conv_kernel_size:]
        )
        return joined

    def _read_state(self, array: SlotArrayId) -> torch.Tensor | None:
        source = self.piece.state_source
        return None if source == NO_SLOT else self.ops.read_state(array, source)

    def _write_state(self, array: SlotArrayId, state: torch.Tensor) -> None:
        self.ops.write_state(array, self.piece.state_target, state)


def split_by_sequence(module: nn.Module) -> None:
    """Have a module that takes a `cache` run piece by piece from now on."""
    forward = module.forward
    module.forward = partial(_call_by_sequence, module, forward, inspect.signature(forward))


def _call_by_sequence(
    module: nn.Module,
    forward: Callable[..., Any],
    signature: inspect.Signature,
    *args: Any,
    **kwargs: Any,
) -> Any:
    arguments = dict(zip(signature.parameters, args, strict=False)) | kwargs
    del arguments["cache"]
    takes_mask = arguments.pop("attention_mask", None) is not None
    device = arguments["hidden_states"].device

    def run_piece(cache: PieceCache, own_arguments: dict[str, Any]) -> Any:
        if takes_mask:
            own_arguments["attention_mask"] = cache.token_counts(device)
        return forward(**own_arguments, cache=cache)

    return run_by_sequence(ops_of(module), run_piece, arguments, count_score_heads(module))


def count_score_heads(module: nn.Module | None) -> int:
    """Return how many heads of a module score every earlier token. Only an indexer has any."""
    return max(getattr(module, name, 0) for name in _HEAD_COUNT_ATTRIBUTES)


def run_by_sequence(
    ops: ModelOps,
    run_piece: Callable[[PieceCache, dict[str, Any]], Any],
    arguments: dict[str, Any],
    score_heads: int,
) -> Any:
    """Call `run_piece` for each piece of the running chunk, and join what it returns.

    Every tensor among `arguments` is [1, tokens, ...], and each piece gets its own rows of them.
    Every tensor that is returned is [..., tokens, width].
    """
    joined: dict[int, torch.Tensor] = {}
    for piece in ops.pieces(score_heads):
        own_arguments = tree_map_only(torch.Tensor, partial(_take_rows, piece.rows), arguments)
        outputs, structure = tree_flatten(run_piece(PieceCache(ops, piece), own_arguments))
        for index, output in enumerate(outputs):
            if index not in joined:
                shape = (*output.shape[:-2], ops.chunk.num_tokens, output.shape[-1])
                joined[index] = output.new_full(shape, NOT_SELECTED)
            joined[index] = _with_rows(joined[index], piece.rows, output)
    return tree_unflatten(list(joined.values()), structure)


def _take_rows(rows: slice, tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:, rows]


def _with_rows(joined: torch.Tensor, rows: slice, output: torch.Tensor) -> torch.Tensor:
    """Put a piece's output in its rows. A longer sequence may select more keys than the others."""
    width = output.shape[-1]
    if width > joined.shape[-1]:
        joined = F.pad(joined, (0, width - joined.shape[-1]), value=NOT_SELECTED)
    joined[..., rows, :width] = output
    return joined
