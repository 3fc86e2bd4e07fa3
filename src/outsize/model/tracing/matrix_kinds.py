"""Tells a model's matrices apart by how they are used, which decides how each may be quantized."""

import re
from collections import defaultdict
from collections.abc import Mapping

from outsize.checkpoint.quantizer.scheme import MatrixKind
from outsize.model.meta_model import MetaModel
from outsize.model.tracing.weight_usage import UseKind, WeightUsage

# Latent attention loads this matrix whole, but a quantized cache of version 1 holds it too.
_ABSORBED_SUFFIX = ".kv_b_proj.weight"


def is_kept_exact(name: str) -> bool:
    """Return whether a matrix is never quantized.

    Rounding a router would change which experts run, and an adapter is small.
    """
    return bool(re.search(r"\.(gate|\w*router|shared_expert_gate|lora_[AB])\.", name))


def classify_matrices(
    meta_model: MetaModel, usage: WeightUsage, orientations: Mapping[str, set[bool]]
) -> dict[str, MatrixKind]:
    """Return the kind of each matrix that may be quantized, in the order of a forward step.

    `orientations` says, for the blocks that the trace ran, whether each matrix was transposed.
    """
    by_pattern = defaultdict[str, set[bool]](set)
    for name, seen in orientations.items():
        by_pattern[_in_any_block(name)] |= seen
    block_prefixes = tuple(f"{block.name}." for block in usage.blocks)
    tables = {use.name for use in usage.uses if use.kind is UseKind.LOOKUP}

    kinds = {}
    streamed = set(usage.streamed_names)
    for name in dict.fromkeys(use.name for use in usage.uses):
        if name.endswith(_ABSORBED_SUFFIX):
            kinds[name] = MatrixKind("block", transposed=False)
        if name not in streamed:
            continue
        seen = by_pattern[_in_any_block(name)]
        if name in tables:  # A lookup takes whole rows, as a matmul that is not transposed does.
            seen = seen | {False}
        # Values are rounded in groups along the inputs, so those have to lie one way.
        if len(seen) != 1 or is_kept_exact(name):
            continue
        (transposed,) = seen
        if name in tables or not name.startswith(block_prefixes):
            kinds[name] = MatrixKind("outer", transposed)
        elif meta_model.places[name].meta.ndim == 3:
            kinds[name] = MatrixKind("experts", transposed)
        else:
            kinds[name] = MatrixKind("block", transposed)
    return kinds


def _in_any_block(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)
