"""Tells a model's matrices apart by what a pass does with them, which decides how each may be quantized."""

import re
from collections import defaultdict
from typing import Any

import torch

from outsize.checkpoint.quantizer.scheme import MatrixKind
from outsize.model.meta_model import MetaModel
from outsize.model.ops import WeightProxy
from outsize.model.tracing.tracer import Tracer
from outsize.model.tracing.weight_usage import WeightUsage


def is_kept_exact(name: str) -> bool:
    """A router's rounding would change which experts run, and an adapter is small."""
    return bool(re.search(r"\.(gate|\w*router|shared_expert_gate|lora_[AB])\.", name))


def _in_any_block(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


class MatrixKindTracer(Tracer):
    """Also notes along which dimension each matrix takes its inputs."""

    def __init__(self, *args: Any) -> None:
        self._transposed = defaultdict[str, set[bool]](set)
        super().__init__(*args)

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        self._transposed[_in_any_block(weight.name)].add(weight.transposed)
        return super().linear(x, weight, bias)

    def kinds(self, meta_model: MetaModel, usage: WeightUsage) -> dict[str, MatrixKind]:
        """Of the matrices that may be quantized, in the order of a pass."""
        blocks, kinds = tuple(f"{name}." for name, _ in usage.blocks), {}
        tables = {use.name for use in usage.uses if use.kind == "lookup"}
        for name in dict.fromkeys(use.name for use in usage.uses if use.kind != "whole"):
            ways = self._transposed[_in_any_block(name)] | ({False} if name in tables else set())
            if len(ways) != 1 or is_kept_exact(name):
                continue
            if name in tables or not name.startswith(blocks):
                kinds[name] = MatrixKind("outer", *ways)
            else:
                kinds[name] = MatrixKind(
                    "experts" if meta_model.places[name].meta.ndim == 3 else "block", *ways
                )
        return kinds
