"""Describes the GGUF that stands for a config, and writes its header."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from outsize.checkpoint.ggml_blocks import BlockFormat
from outsize.checkpoint.gguf.description import Fields
from outsize.checkpoint.gguf.families import FAMILIES
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.header import GgufHeader, read_header
from outsize.checkpoint.gguf.metadata import GgufArray
from outsize.checkpoint.gguf.settings import Keys
from outsize.checkpoint.stored_tensor import Shape
from outsize.errors import InputError

INTEGER_TENSORS = ("tid2eid.weight",)
"""The endings of the names of tensors that hold indices."""
_FLOAT32_TENSORS = re.compile(
    r"norm|gate_inp|conv1d|\.conv\.|indexer\.(q_|k_)?proj|hc_.*fn|_ape|tid2eid"
)
"""Small matrices that llama.cpp needs in float32, or that lose too much when they are rounded."""


class TensorEntry(NamedTuple):
    """What a header says of a tensor."""

    shape: Shape
    format: BlockFormat


def all_fields(config: Any) -> Fields:
    """Return the fields of one of transformers' text configs, under every name that each has."""
    fields: Fields = config.to_dict() | {"num_hidden_layers": config.num_hidden_layers}
    for alias, name in config.attribute_map.items():
        if name in fields or alias in fields:
            fields[alias] = fields[name] = fields.get(name, fields.get(alias))
    if fields.get("head_dim") is None and "num_attention_heads" in fields:
        fields["head_dim"] = fields["hidden_size"] // fields["num_attention_heads"]
    return fields


def family_of_config(model_name: str, fields: Fields) -> GgufFamily:
    """Return the family as which a model is written, or raise `InputError` if there is none."""
    for family in FAMILIES:
        has_type = fields["model_type"] in (family.model_type, *family.similar_types)
        if has_type and (family.suits is None or family.suits(fields)):
            return family
    model_types = sorted({family.model_type for family in FAMILIES})
    raise InputError(
        f"{model_name} is of type {fields['model_type']}. As GGUF, outsize writes "
        f"{', '.join(model_types)}. For another, write safetensors, and use llama.cpp's converter."
    )


def setting_tensors(fields: Fields, family: GgufFamily) -> dict[str, list[float]]:
    """Return the tensors that stand for parts of the config."""
    tensors: dict[str, list[float]] = {}
    for setting in family.settings:
        tensors |= setting.write_tensors(fields)
    return tensors


def may_be_rounded(name: str, shape: Shape) -> bool:
    """Return whether a GGUF's tensor may be stored in fewer bits than float32's."""
    return len(shape) > 1 and name.endswith(".weight") and not _FLOAT32_TENSORS.search(name)


def write_header(
    path: Path, architecture: str, keys: Keys, tensors: Mapping[str, TensorEntry]
) -> GgufHeader:
    """Write a file that has no tensors' values yet. The result says where each one's go."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        _add_key(writer, key, value)
    for name, (shape, block_format) in tensors.items():
        num_bytes = block_format.stored_bytes(int(np.prod(shape)))
        raw_dtype: Any = block_format.type_id
        writer.add_tensor_info(name, shape, np.dtype(np.float32), num_bytes, raw_dtype)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("rb") as file:
        return read_header(str(path), file, path.stat().st_size)


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """Add a value in the type that llama.cpp expects for it."""
    types = gguf.GGUFValueType
    if isinstance(value, GgufArray):
        if len(value):
            writer.add_key_value(key, list(value), types.ARRAY, types(value.item_type))
    elif isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), types.ARRAY, types[value.dtype.name.upper()])
    elif type(value) is int:
        writer.add_key_value(key, value, types.UINT32 if value >= 0 else types.INT32)
    elif value != []:  # The format has no way to write an empty list's type.
        writer.add_key_value(key, value, types.get_type(value))
