"""What a saved model needs beside its weights, and which parameters its tensors hold."""

from collections.abc import Mapping
from typing import Any

import torch

from outsize.checkpoint.quant_formats.methods import SETTINGS_KEYS
from outsize.checkpoint.quantizer.scheme import plain_dtype
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.model.meta_model import MetaModel

SIDE_FILES = "generation_config.json", "*processor_config.json"


def meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def as_stored(index: Mapping[str, StoredTensor]) -> dict[str, torch.Tensor]:
    """Quantized ones in float32."""
    return {
        key: meta(stored.shape, plain_dtype(stored.extents[0]) or torch.float32)
        for key, stored in index.items()
    }


def labelled(tensors: Mapping[str, torch.Tensor]) -> dict[str, StoredTensor]:
    """An index with each key as its own `file`. Matching that to a model shows which keys a parameter is made of."""
    return {
        key: StoredTensor.of(Extent.dense(key, 0, tensor.dtype, tensor.shape))
        for key, tensor in tensors.items()
    }


def saved_config(
    fields: Mapping[str, Any], meta_model: MetaModel, dtype: torch.dtype | None
) -> dict[str, Any]:
    """It names no code of the checkpoint's own, and no quantization. With no `dtype`, it states what it did."""
    config = {
        name: value
        for name, value in fields.items()
        if name not in ("auto_map", "_name_or_path", *SETTINGS_KEYS)
    }
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = {
            name: value for name, value in text.items() if name not in SETTINGS_KEYS
        }
    config["architectures"] = config.get("architectures") or [type(meta_model.model).__name__]
    if dtype:
        word = str(dtype).removeprefix("torch.")
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part |= {name: word for name in ("dtype", "torch_dtype") if name in part}
        config["dtype"] = word
    return config
