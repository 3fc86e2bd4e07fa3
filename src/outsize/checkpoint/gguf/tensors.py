"""Gives a GGUF's tensors transformers' names, and undoes what llama.cpp's converter did to them."""

import re
from collections.abc import Mapping, Sequence
from math import prod

from outsize.checkpoint.ggml_blocks import BlockLayout
from outsize.checkpoint.gguf.description import GgufDescription
from outsize.checkpoint.gguf.families import FAMILIES, GgufFamily
from outsize.checkpoint.gguf.header import GgufTensor
from outsize.checkpoint.stored_tensor import Extent, Shape, StoredTensor
from outsize.errors import InputError

_GGUF_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<stem>\w+)(?P<suffix>\.weight|\.bias|)")

_CONFIG_TENSORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")
"""transformers has these in the config, and not among the weights."""

_TOP_LEVEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
"""Llama's names. Each family may add to them, or replace some."""

_BARE_PARAMETERS = ("mlp.experts.", "self_attn.sinks")
"""These are not in modules of their own. So a weight has no suffix, and a bias has `_bias`."""


def index_tensors(gguf: GgufDescription, head_dim: int) -> dict[str, StoredTensor]:
    """Return the model's tensors as transformers names and arranges them."""
    family = FAMILIES[gguf.architecture]
    index = {}
    for tensor in gguf.tensors.values():
        match = _GGUF_NAME.fullmatch(tensor.name)
        if match and match["stem"] in _CONFIG_TENSORS:
            continue
        name = _transformers_name(match, family) if match else None
        if match is None or name is None:
            raise InputError(
                f"{tensor.file} has a tensor {tensor.name}, "
                f"for which {gguf.architecture} has no place."
            )
        stem = match["stem"]
        if stem == "ffn_up_exps":  # It is taken together with its gate.
            continue
        if stem.endswith("_exps"):
            index[name] = _experts(tensor, gguf.tensors, family)
        elif family.interleaves_heads and stem in ("attn_q", "attn_k"):
            index[name] = _deinterleaved_heads(tensor, head_dim)
        elif family.adds_one_to_norms and stem.endswith("norm"):
            index[name] = _decoded([tensor], tensor.shape, shift=-1)
        else:
            index[name] = _as_stored(tensor)
    return index


def _transformers_name(match: re.Match[str], family: GgufFamily) -> str | None:
    """Translate a match of `_GGUF_NAME`, or return None if the family has no such tensor."""
    stem = match["stem"]
    suffix = match["suffix"]
    if not match["layer"]:
        name = _TOP_LEVEL_NAMES.get(stem)
        return name + suffix if name else None
    name = family.tensor_names.get(stem) or _LAYER_NAMES.get(stem)
    if not name:
        return None
    if name.startswith(_BARE_PARAMETERS):
        suffix = "_bias" if suffix == ".bias" else ""
    return f"model.layers.{match['layer']}.{name}{suffix}"


def _misshapen(tensor: GgufTensor) -> InputError:
    return InputError(
        f"{tensor.file} has {tensor.name} as {tensor.format.name} of shape {list(tensor.shape)}, "
        "which does not fit the rest of the model."
    )


def _as_stored(tensor: GgufTensor) -> StoredTensor:
    dtype = tensor.format.dtype
    if dtype is None:
        return _decoded([tensor], tensor.shape)
    return StoredTensor.of(Extent.dense(tensor.file, tensor.offset, dtype, tensor.shape))


def _decoded(
    tensors: Sequence[GgufTensor], shape: Shape, *, head_rows: int = 0, shift: float = 0
) -> StoredTensor:
    """Return a tensor that `BlockLayout` decodes, with rows from each of `tensors` in turn."""
    locations = [(tensor.file, tensor.offset) for tensor in tensors]
    matrix_shape = (prod(shape[:-1]), shape[-1])
    block_format = tensors[0].format
    layout = BlockLayout(block_format, matrix_shape, *locations, head_rows=head_rows, shift=shift)
    return layout.tensor(shape)


def _decoded_bias(
    tensors: Sequence[GgufTensor], shape: Shape, *, head_rows: int = 0
) -> StoredTensor:
    """Do the same for biases. Only rows can be rearranged, so each value is read as a row."""
    if tensors[0].format.dtype is None:
        raise _misshapen(tensors[0])
    as_column = _decoded(tensors, (*shape, 1), head_rows=head_rows)
    # Only a first dimension can be dropped, so the one of size 1 goes there, and the rest go back.
    (extent,) = as_column.transpose(0, -1).extents
    return StoredTensor.of(extent.select(0)).transpose(0, -1)


def _deinterleaved_heads(tensor: GgufTensor, head_dim: int) -> StoredTensor:
    """Return a query or key projection with each head's two halves one after the other."""
    if len(tensor.shape) > 2 or tensor.shape[0] % head_dim or head_dim % 2:
        raise _misshapen(tensor)
    if len(tensor.shape) == 2:
        return _decoded([tensor], tensor.shape, head_rows=head_dim)
    return _decoded_bias([tensor], tensor.shape, head_rows=head_dim)


def _experts(
    tensor: GgufTensor, all_tensors: Mapping[str, GgufTensor], family: GgufFamily
) -> StoredTensor:
    """Return the weights or biases of a layer's experts: their down, or their gate and up."""
    is_bias = tensor.name.endswith(".bias")
    num_dims = 2 if is_bias else 3  # [experts, outputs] or [experts, outputs, inputs]
    if len(tensor.shape) != num_dims:
        raise _misshapen(tensor)
    if "gate" in tensor.name:
        stored = _fused_gate_and_up(tensor, all_tensors, family)
    else:
        stored = _as_stored(tensor)
    if family.has_gpt_oss_experts and not is_bias:
        return stored.transpose(1, 2)
    return stored


def _fused_gate_and_up(
    gate: GgufTensor, all_tensors: Mapping[str, GgufTensor], family: GgufFamily
) -> StoredTensor:
    """Join the two as transformers does: each expert's gate and then its up, or alternating."""
    up_name = gate.name.replace("gate", "up")
    up = all_tensors.get(up_name)
    if up is None:
        raise InputError(f"{gate.file} has {gate.name}, and the model lacks {up_name}.")
    if up.shape != gate.shape:
        raise _misshapen(up)
    if not family.has_gpt_oss_experts:
        return StoredTensor.cat([_as_stored(gate), _as_stored(up)], dim=1)
    if up.ggml_type != gate.ggml_type:
        raise _misshapen(up)
    num_experts, num_outputs = gate.shape[:2]
    shape = (num_experts, 2 * num_outputs, *gate.shape[2:])
    if gate.name.endswith(".bias"):
        return _decoded_bias([gate, up], shape)
    return _decoded([gate, up], shape)
