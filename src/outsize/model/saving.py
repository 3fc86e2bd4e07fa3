"""What saving a model needs beside its weights: a config, and descriptions of the tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from outsize.checkpoint.quantizer.scheme import plain_dtype
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.model.config import without_quantization
from outsize.model.meta_model import MetaModel

SIDE_FILES = ("generation_config.json", "*processor_config.json")
"""Patterns of the files that are copied along with a model."""


def meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor that has a shape and a dtype, but no memory."""
    return torch.empty(shape, dtype=dtype, device="meta")


def as_stored(index: Mapping[str, StoredTensor]) -> dict[str, torch.Tensor]:
    """Return a meta tensor for each stored one, in its own dtype, or float32 if it is quantized."""
    return {
        key: meta(stored.shape, plain_dtype(stored.extents[0]) or torch.float32)
        for key, stored in index.items()
    }


def labelled(tensors: Mapping[str, torch.Tensor]) -> dict[str, StoredTensor]:
    """Return an index in which each tensor's `file` is its own key.

    Matching that index to a model shows which keys each parameter is made of.
    """
    return {
        key: StoredTensor.of(Extent.dense(key, 0, tensor.dtype, tensor.shape))
        for key, tensor in tensors.items()
    }


def saved_config(
    fields: Mapping[str, Any], meta_model: MetaModel, dtype: torch.dtype | None
) -> dict[str, Any]:
    """Return the config.json to save, which names no custom code and no quantization.

    With no `dtype`, it goes on stating the one that `fields` did.
    """
    config = without_quantization(fields)
    config.pop("auto_map", None)
    config.pop("_name_or_path", None)
    config["architectures"] = config.get("architectures") or [type(meta_model.model).__name__]
    if dtype:
        dtype_name = str(dtype).removeprefix("torch.")
        sub_configs = [value for value in config.values() if isinstance(value, dict)]
        for part in (config, *sub_configs):
            part |= {key: dtype_name for key in ("dtype", "torch_dtype") if key in part}
        config["dtype"] = dtype_name
    return config
