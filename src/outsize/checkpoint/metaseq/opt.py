"""Translates metaseq's settings and tensors to those of transformers' `opt`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from outsize.checkpoint.metaseq.parts import SIZE_SETTINGS, MetaseqPart
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError

EMBEDDING = "decoder.embed_tokens.weight"
POSITIONS = "decoder.embed_positions.weight"
FIRST_FC1 = "decoder.layers.0.fc1.weight"
_HEAD = "decoder.output_projection.weight"

_UNUSED_POSITIONS = 2
"""The table of positions starts with this many rows that no token uses."""

_OPT_SETTINGS = {
    "activation_fn": "relu",
    "decoder_learned_pos": True,
    "no_scale_embedding": True,
    "alibi": False,
    "scale_attn": False,
    "scale_fc": False,
    "scale_heads": False,
    "disable_bias": False,
    "disable_affine_ln": False,
}
"""metaseq can train variants with other values, which transformers' `opt` cannot run."""

_LAYER = r"decoder\.layers\.(?P<layer>\d+)\."
_WEIGHT_OR_BIAS = r"\.(weight|bias)"
_SPLIT_DIMS = {
    EMBEDDING: 0,
    _HEAD: 0,
    rf"{_LAYER}(fc1|self_attn\.(qkv|q|k|v)_proj){_WEIGHT_OR_BIAS}": 0,
    rf"{_LAYER}(fc2|self_attn\.out_proj)\.weight": 1,
    rf"{_LAYER}(fc2|self_attn\.out_proj)\.bias": None,
    rf"{_LAYER}(self_attn|final)_layer_norm{_WEIGHT_OR_BIAS}": None,
    POSITIONS: None,
    r"decoder\.version": None,
    rf"decoder\.layer_norm{_WEIGHT_OR_BIAS}": None,
    r"decoder\.project_(in|out)_dim\.weight": None,
}
"""A pattern for every tensor of OPT, and the dimension that it is split along, if it is split."""

_RENAMES = {
    "decoder.layer_norm.": "decoder.final_layer_norm.",
    "_in_dim.": "_in.",
    "_out_dim.": "_out.",
}

_FUSED_PROJECTIONS = ("k_proj", "v_proj", "q_proj")
"""In spite of its name, each part's `qkv_proj` has them in this order."""


def check_is_opt(part: MetaseqPart) -> None:
    """Raise `InputError` unless a part has the settings and tensors of OPT."""
    for name in SIZE_SETTINGS:
        size = part.settings.get(name)
        if type(size) is not int or size < 1:
            raise InputError(
                f"{part.path} does not state {name} in its cfg, "
                "which every metaseq checkpoint does."
            )
    for name, expected in _OPT_SETTINGS.items():
        value = part.settings.get(name)
        if value not in (expected, None):
            raise InputError(
                f"{part.path} sets {name} to {value}. "
                f"outsize reads metaseq's OPT, which has {expected}."
            )
    for key in part.tensors:
        _split_dim(part, key)  # It raises for a tensor that OPT lacks.
    for key in (EMBEDDING, POSITIONS, FIRST_FC1):
        tensor = part.tensors.get(key)
        if tensor is None or len(tensor.shape) != 2 or 0 in tensor.shape:
            raise InputError(f"{part.path} lacks the matrix {key}, which every OPT has.")


def _split_dim(part: MetaseqPart, key: str) -> int | None:
    """Return the dimension along which the parts share a tensor, or None if each has a copy."""
    num_layers = part.settings["decoder_layers"]
    for pattern, dim in _SPLIT_DIMS.items():
        match = re.fullmatch(pattern, key)
        if not match:
            continue
        layer = match.groupdict().get("layer")
        if layer and int(layer) >= num_layers:
            raise InputError(f"{part.path} holds {key}, and its cfg has only {num_layers} layers.")
        return dim
    raise InputError(
        f"{part.path} holds {key}. outsize reads metaseq's OPT, which has no such tensor."
    )


def count_parts(part: MetaseqPart) -> int:
    """Return how many parts the model has, from the share of a matrix that this one holds.

    The config's `model_parallel_size` cannot be trusted, since resharding leaves it as it was.
    """
    total_rows = part.settings["decoder_ffn_embed_dim"]
    own_rows = part.tensors[FIRST_FC1].shape[0]
    num_parts, spare_rows = divmod(total_rows, own_rows)
    if spare_rows or num_parts > part.settings["decoder_attention_heads"]:
        raise InputError(
            f"{part.path} has {own_rows:,} rows of {FIRST_FC1}, "
            f"which is no even share of its cfg's {total_rows:,}."
        )
    return int(num_parts)


def join_parts(parts: Sequence[MetaseqPart]) -> dict[str, StoredTensor]:
    """Return the whole model's tensors, under transformers' names."""
    first = parts[0]
    tensors: dict[str, StoredTensor] = {}
    for key, tensor in first.tensors.items():
        if key == "decoder.version" or (key == _HEAD and _has_tied_head(first)):
            continue
        pieces = [part.tensors[key] for part in parts]
        dim = _split_dim(first, key)
        try:
            tensors |= _join_pieces(_transformers_name(key), pieces, dim)
        except (ValueError, IndexError, ZeroDivisionError):
            raise InputError(
                f"{first.path} is damaged: {key} has shape {list(tensor.shape)}."
            ) from None
    return tensors


def _transformers_name(key: str) -> str:
    if key == _HEAD:
        return "lm_head.weight"
    name = f"model.{key}"
    for old, new in _RENAMES.items():
        name = name.replace(old, new)
    return name


def _join_pieces(
    name: str, pieces: Sequence[StoredTensor], dim: int | None
) -> dict[str, StoredTensor]:
    """Return the tensor that one piece from each part makes, or the three that a fused one does."""
    if "qkv_proj" in name:
        thirds_by_piece = [piece.chunk(3) for piece in pieces]
        tensors = {}
        for index, projection in enumerate(_FUSED_PROJECTIONS):
            joined = StoredTensor.cat([thirds[index] for thirds in thirds_by_piece])
            tensors[name.replace("qkv_proj", projection)] = joined
        return tensors
    if dim is None:
        return {name: pieces[0]}
    return {name: StoredTensor.cat(pieces, dim)}


def _has_tied_head(part: MetaseqPart) -> bool:
    lacks_head = _HEAD not in part.tensors
    return bool(part.settings.get("share_decoder_input_output_embed", lacks_head))


def config_fields(part: MetaseqPart, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """Return the model's config.json, given any of its parts and the result of `join_parts`."""
    settings = part.settings
    fields: dict[str, Any] = {"model_type": "opt", "architectures": ["OPTForCausalLM"]}
    for metaseq_name, transformers_name in SIZE_SETTINGS.items():
        fields[transformers_name] = settings[metaseq_name]
    for name in ("dropout", "attention_dropout"):
        if type(settings.get(name)) is float:
            fields[name] = settings[name]

    vocab_size, embedding_dim = tensors[f"model.{EMBEDDING}"].shape
    has_final_norm = "decoder.layer_norm.weight" in part.tensors
    normalizes_before = has_final_norm or bool(settings.get("decoder_normalize_before", True))
    dtype = part.tensors[FIRST_FC1].extents[0].dtype
    return fields | {
        "vocab_size": vocab_size,
        "word_embed_proj_dim": embedding_dim,
        "max_position_embeddings": part.tensors[POSITIONS].shape[0] - _UNUSED_POSITIONS,
        "activation_function": "relu",
        "do_layer_norm_before": normalizes_before,
        "tie_word_embeddings": _has_tied_head(part),
        "bos_token_id": 2,  # metaseq starts a text with the token that ends one.
        "eos_token_id": 2,
        "pad_token_id": 1,
        "dtype": str(dtype).removeprefix("torch."),
    }
