"""Gives a GGUF's tensors transformers' names, and undoes what llama.cpp's converter did to them."""

import re
from collections.abc import Mapping
from math import prod

from outsize.checkpoint.ggml_blocks import BlockLayout
from outsize.checkpoint.gguf.header import GgufTensor
from outsize.checkpoint.stored_tensor import Extent, Shape, StoredTensor
from outsize.errors import InputError

_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<stem>\w+)(?P<suffix>\.weight|\.bias|)")
_IN_THE_CONFIG = "rope_freqs", "rope_factors_long", "rope_factors_short"
_OUTSIDE_BLOCKS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_A_BLOCK = {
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
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_up_proj",
    "ffn_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT_OSS = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
}
_OF_AN_ARCHITECTURE = {
    "llama": _EXPERTS,
    "qwen3": _HEAD_NORMS,
    "qwen3moe": _HEAD_NORMS | _EXPERTS,
    "gemma2": _GEMMA,
    "gemma3": _GEMMA | _HEAD_NORMS,
    "gpt-oss": _EXPERTS | _GPT_OSS,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}
_BARE_PARAMETERS = "mlp.experts.", "self_attn.sinks"


def index_tensors(
    architecture: str, entries: Mapping[str, GgufTensor], head_size: int
) -> dict[str, StoredTensor]:
    in_a_block, index = _IN_A_BLOCK | _OF_AN_ARCHITECTURE.get(architecture, {}), {}
    for entry in entries.values():
        match = _NAME.fullmatch(entry.name)
        if match and match["stem"] in _IN_THE_CONFIG:
            continue
        if not match or not (
            name := (in_a_block if match["layer"] else _OUTSIDE_BLOCKS).get(match["stem"])
        ):
            raise InputError(
                f"{entry.file} has a tensor {entry.name}, for which {architecture} has no place."
            )
        stem, suffix = match["stem"], match["suffix"]
        if stem == "ffn_up_exps":  # it is taken with its gate
            continue
        name += "_bias" * (suffix == ".bias") if name.startswith(_BARE_PARAMETERS) else suffix
        if stem.endswith("_exps"):
            stored = _experts(entry, entries, is_gpt_oss=architecture == "gpt-oss")
        elif architecture == "llama" and stem in ("attn_q", "attn_k"):
            stored = _unpermuted(entry, head_size)
        elif architecture.startswith("gemma") and stem.endswith("norm"):
            stored = _rearranged(entry.shape, entry, shift=-1)
        else:
            stored = _as_stored(entry)
        index[f"model.layers.{match['layer']}.{name}" if match["layer"] else name] = stored
    return index


def _misshapen(entry: GgufTensor) -> InputError:
    return InputError(
        f"{entry.file} has {entry.name} as {entry.format.name} of shape {list(entry.shape)}, "
        "which does not fit the rest of the model."
    )


def _as_stored(entry: GgufTensor) -> StoredTensor:
    if dtype := entry.format.dtype:
        return StoredTensor.of(Extent.dense(entry.file, entry.offset, dtype, entry.shape))
    return _rearranged(entry.shape, entry)


def _rearranged(
    shape: Shape, *entries: GgufTensor, head_rows: int = 0, shift: float = 0
) -> StoredTensor:
    places, matrix = (
        [(entry.file, entry.offset) for entry in entries],
        (prod(shape[:-1]), shape[-1]),
    )
    return BlockLayout(entries[0].format, matrix, *places, head_rows=head_rows, shift=shift).tensor(
        shape
    )


def _rearranged_bias(shape: Shape, *entries: GgufTensor, head_rows: int = 0) -> StoredTensor:
    """Only rows can be rearranged, so each value is read as a row of its own."""
    if not entries[0].format.dtype:
        raise _misshapen(entries[0])
    (column,) = _rearranged((*shape, 1), *entries, head_rows=head_rows).transpose(0, -1).extents
    return StoredTensor.of(column.select(0)).transpose(0, -1)


def _unpermuted(entry: GgufTensor, head_size: int) -> StoredTensor:
    if len(entry.shape) > 2 or entry.shape[0] % head_size or head_size % 2:
        raise _misshapen(entry)
    rearrange = _rearranged if len(entry.shape) == 2 else _rearranged_bias
    return rearrange(entry.shape, entry, head_rows=head_size)


def _experts(
    entry: GgufTensor, entries: Mapping[str, GgufTensor], *, is_gpt_oss: bool
) -> StoredTensor:
    """transformers has each expert's gate and then its up, except in gpt-oss: there they alternate, transposed."""
    is_bias = entry.name.endswith(".bias")
    if len(entry.shape) != (2 if is_bias else 3):
        raise _misshapen(entry)
    if "gate" not in entry.name:
        stored = _as_stored(entry)
    elif not (up := entries.get(name := entry.name.replace("gate", "up"))):
        raise InputError(f"{entry.file} has {entry.name}, and the model lacks {name}.")
    elif up.shape != entry.shape or (is_gpt_oss and up.kind != entry.kind):
        raise _misshapen(up)
    elif is_gpt_oss:
        num_experts, num_rows, *columns = entry.shape
        stored = (_rearranged_bias if is_bias else _rearranged)(
            (num_experts, 2 * num_rows, *columns), entry, up
        )
    else:
        stored = StoredTensor.cat([_as_stored(entry), _as_stored(up)], 1)
    return stored.transpose(1, 2) if is_gpt_oss and not is_bias else stored
