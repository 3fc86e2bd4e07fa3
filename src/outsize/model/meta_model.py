"""Builds a transformers model on the meta device, where its tensors take no memory."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import build_glob_alternation
from transformers.modeling_utils import local_torch_dtype

from outsize.errors import InputError, first_line
from outsize.model import patches
from outsize.model.lora import Lora
from outsize.model.model_classes import auto_class
from outsize.model.mtp import MtpHead
from outsize.model.parallel.tensor_parallel import TensorParallel
from outsize.planner.inputs import ShardSpec


class ParamRef(NamedTuple):
    """Where a parameter or buffer sits, and the meta tensor that gives its shape and dtype."""

    module: nn.Module
    attribute: str
    meta: torch.Tensor

    @property
    def is_parameter(self) -> bool:
        """Whether it is a parameter, and not a buffer."""
        return self.attribute in self.module._parameters

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint holds it. Some buffers are computed instead."""
        return self.attribute not in self.module._non_persistent_buffers_set

    def put(self, value: object) -> None:
        """Put `value` in the module, bypassing torch's check that it is a tensor."""
        slots: dict[str, Any] = self.module._buffers
        if self.is_parameter:
            slots = self.module._parameters
        slots[self.attribute] = value


class MetaModel:
    """A model with no memory behind it, with any adapter attached, cut down to any rank's slice."""

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        lora: Lora | None = None,
        shard_spec: ShardSpec | None = None,
    ) -> None:
        self.model = _build_on_meta_device(config, dtype)
        self.mtp_head: MtpHead | None = None
        if shard_spec and shard_spec.has_mtp_head:
            with torch.device("meta"), local_torch_dtype(dtype):
                self.mtp_head = self.model.mtp = MtpHead(self.model).eval()
        if lora:
            lora.attach(self.model, dtype)
        self.tensor_parallel: TensorParallel | None = None
        if shard_spec and shard_spec.is_slice:
            self.tensor_parallel = TensorParallel(self.model, shard_spec.rank, shard_spec.ranks)
        self.places = dict(_find_param_refs(self.model))
        """Every parameter and buffer, under each of its names."""
        self.blocks = dict(_find_blocks(self.model, prefix=""))
        """The repeated modules, such as decoder layers, by name."""
        float32_globs = list(self.model._get_dtype_plan(dtype))
        self._float32_pattern = build_glob_alternation(float32_globs)[0] if float32_globs else None

    def dtype_of(self, name: str) -> torch.dtype:
        """Return a tensor's dtype once loaded. Some stay in float32 whatever the model's is."""
        meta = self.places[name].meta
        pattern = self._float32_pattern
        if pattern and meta.is_floating_point() and pattern.search(name):
            return torch.float32
        return meta.dtype

    def bytes_of(self, name: str) -> int:
        """Return the bytes that a tensor takes when it is loaded whole."""
        return self.places[name].meta.numel() * self.dtype_of(name).itemsize

    def ties(self) -> dict[str, list[str]]:
        """Return, for each name, all the names of the same tensor, in the model's order."""
        names_by_tensor: dict[int, list[str]] = {}
        for name, ref in self.places.items():
            names_by_tensor.setdefault(id(ref.meta), []).append(name)
        return {name: names for names in names_by_tensor.values() for name in names}


def _build_on_meta_device(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    factory = auto_class(config.model_type)
    config = copy.deepcopy(config)
    patches.forget_implementations(config)
    try:
        with torch.device("meta"):
            model: PreTrainedModel = factory.from_config(
                config, dtype=dtype, trust_remote_code=False
            ).eval()
    except Exception as error:  # A bad config can fail anywhere in a constructor.
        raise InputError(
            f"transformers cannot build this {config.model_type} model: {first_line(error)}"
        ) from None
    patches.ignore_optional_packages(model)
    return model


def _find_param_refs(model: nn.Module) -> Iterator[tuple[str, ParamRef]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield f"{prefix}.{attribute}".lstrip("."), ParamRef(module, attribute, tensor)


def _find_blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the items of the outermost module lists, with their names."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _find_blocks(child, f"{prefix}{name}.")
