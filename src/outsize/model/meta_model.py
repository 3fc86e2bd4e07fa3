"""Builds a model with no memory behind it."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import build_glob_alternation
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outsize.errors import InputError, first_line
from outsize.model.lora import Lora
from outsize.model.parallel.tensor_parallel import TensorParallel
from outsize.planner.inputs import ShardSpec


class ParamRef(NamedTuple):
    """Where a parameter or buffer sits, and the meta tensor that gives its shape and dtype."""

    module: nn.Module
    attribute: str
    meta: torch.Tensor

    @property
    def is_parameter(self) -> bool:
        return self.attribute in self.module._parameters

    @property
    def is_saved(self) -> bool:
        return self.attribute not in self.module._non_persistent_buffers_set

    def put(self, value: object) -> None:
        (self.module._parameters if self.is_parameter else self.module._buffers)[self.attribute] = (
            value  # type: ignore[assignment]
        )


class MetaModel:
    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        lora: Lora | None = None,
        shard_spec: ShardSpec | None = None,
    ) -> None:
        causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        factory: Any = AutoModelForCausalLM if causal else AutoModelForImageTextToText
        config = copy.deepcopy(config)
        config._attn_implementation = None  # a config may name a kernel to fetch from the hub
        config._experts_implementation = None
        try:
            with torch.device("meta"):
                self.model: PreTrainedModel = factory.from_config(
                    config, dtype=dtype, trust_remote_code=False
                ).eval()
        except Exception as error:  # a bad config can fail anywhere in a constructor
            raise InputError(
                f"transformers cannot build this {config.model_type} model: {first_line(error)}"
            ) from None
        if lora:
            lora.attach(self.model, dtype)
        self.slicing = (
            TensorParallel(self.model, shard_spec.rank, shard_spec.ranks)
            if shard_spec and shard_spec.is_slice
            else None
        )
        self.places = dict(self._find_places())
        self._full_precision = list(self.model._get_dtype_plan(dtype))
        self._full_precision_pattern = (
            build_glob_alternation(self._full_precision)[0] if self._full_precision else None
        )
        self.blocks = dict(_outermost_list_items(self.model, ""))
        """The repeated units, by name."""

    def _find_places(self) -> Iterator[tuple[str, ParamRef]]:
        for prefix, module in self.model.named_modules(remove_duplicate=False):
            for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield f"{prefix}.{attribute}".lstrip("."), ParamRef(module, attribute, tensor)

    def dtype_of(self, name: str) -> torch.dtype:
        """Some modules stay in float32 whatever the model's dtype."""
        meta, pattern = self.places[name].meta, self._full_precision_pattern
        return (
            torch.float32
            if pattern and meta.is_floating_point() and pattern.search(name)
            else meta.dtype
        )

    def bytes_of(self, name: str) -> int:
        return self.places[name].meta.numel() * self.dtype_of(name).itemsize

    def ties(self) -> dict[str, list[str]]:
        """For each name, all the names of the same tensor."""
        groups: dict[int, list[str]] = {}
        for name, place in self.places.items():
            groups.setdefault(id(place.meta), []).append(name)
        return {name: group for group in groups.values() for name in group}


def _outermost_list_items(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _outermost_list_items(child, f"{prefix}{name}.")
