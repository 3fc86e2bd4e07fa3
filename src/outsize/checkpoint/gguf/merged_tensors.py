"""Splits the tensors that llama.cpp's converter may make by putting several one after another.

The parts are runs of whole rows, so each can be described as a tensor of its own.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from outsize.checkpoint.gguf.header import GgufTensor

_LAYER_TENSOR = re.compile(r"(?P<layer>blk\.\d+\.)(?P<stem>\w+)(?P<suffix>\.weight|\.bias)")


@dataclass(frozen=True)
class MergedTensor:
    """A tensor of a layer that holds the rows of `parts`. Names here have no suffix."""

    name: str
    parts: Sequence[str]
    output_projection: str
    """The tensor that takes the parts' result. A layer without it is of another kind."""
    part_rows: Callable[[int, int], Sequence[int]]
    """Gives each part's rows, from the rows of all and the inputs of `output_projection`."""


def merged_qkv(queries_per_output: int = 1) -> MergedTensor:
    """Describe merged queries, keys and values. Gated attention has two queries an output."""

    def part_rows(num_rows: int, num_outputs: int) -> Sequence[int]:
        query_rows = queries_per_output * num_outputs
        key_rows = (num_rows - query_rows) // 2
        return query_rows, key_rows, key_rows

    return MergedTensor("attn_qkv", ("attn_q", "attn_k", "attn_v"), "attn_output", part_rows)


MERGED_QKV = merged_qkv()


def split_merged(
    tensors: Mapping[str, GgufTensor], merged_tensors: Sequence[MergedTensor]
) -> dict[str, GgufTensor]:
    """Return `tensors` with each merged one replaced by its parts."""
    by_name = {merged.name: merged for merged in merged_tensors}
    result = dict(tensors)
    for tensor in tensors.values():
        match = _LAYER_TENSOR.fullmatch(tensor.name)
        if not match or match["stem"] not in by_name:
            continue
        merged = by_name[match["stem"]]
        projection = tensors.get(f"{match['layer']}{merged.output_projection}.weight")
        if projection is None:
            continue
        names = [match["layer"] + part + match["suffix"] for part in merged.parts]
        sizes = merged.part_rows(tensor.shape[0], projection.shape[-1])
        if min(sizes) < 1 or sum(sizes) != tensor.shape[0] or not result.keys().isdisjoint(names):
            raise tensor.misshapen()
        del result[tensor.name]
        offset = tensor.offset
        for name, num_rows in zip(names, sizes, strict=True):
            shape = (num_rows, *tensor.shape[1:])
            result[name] = replace(tensor, name=name, offset=offset, shape=shape)
            offset += tensor.format.stored_bytes(prod(shape))
    return result
