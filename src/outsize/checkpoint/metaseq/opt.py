"""metaseq's settings and tensors, as transformers' `opt` names them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from outsize.checkpoint.metaseq.parts import MetaseqPart
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError

EMBEDDING, POSITIONS = "decoder.embed_tokens.weight", "decoder.embed_positions.weight"
FIRST_FC1, _HEAD = "decoder.layers.0.fc1.weight", "decoder.output_projection.weight"
_UNUSED_POSITIONS = 2
_SIZES = {
    "decoder_layers": "num_hidden_layers",
    "decoder_embed_dim": "hidden_size",
    "decoder_ffn_embed_dim": "ffn_dim",
    "decoder_attention_heads": "num_attention_heads",
}
_AS_IN_OPT = {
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
_LAYER, _EITHER = r"decoder\.layers\.(?P<layer>\d+)\.", r"\.(weight|bias)"
_SPLIT_ALONG = {
    rf"{EMBEDDING}|{_HEAD}|{_LAYER}(fc1|self_attn\.(qkv|q|k|v)_proj){_EITHER}": 0,
    rf"{_LAYER}(fc2|self_attn\.out_proj)\.weight": 1,
    rf"{_LAYER}((fc2|self_attn\.out_proj)\.bias|(self_attn|final)_layer_norm{_EITHER})": None,
    rf"{POSITIONS}|decoder\.(version|layer_norm{_EITHER}|project_(in|out)_dim\.weight)": None,
}
"""Every tensor that OPT has. With None, each part has a copy."""
_RENAMED = {
    "decoder.layer_norm.": "decoder.final_layer_norm.",
    "_in_dim.": "_in.",
    "_out_dim.": "_out.",
}


def check_variant(part: MetaseqPart) -> None:
    for name in _SIZES:
        if type(size := part.settings.get(name)) is not int or size < 1:
            raise InputError(
                f"{part.path} does not state {name} in its cfg, which every metaseq checkpoint does."
            )
    for name, usual in _AS_IN_OPT.items():
        if (value := part.settings.get(name)) not in (usual, None):
            raise InputError(
                f"{part.path} sets {name} to {value}. outsize reads metaseq's OPT, which has {usual}."
            )
    for key in part.tensors:
        _split_along(part, key)
    for key in (EMBEDDING, POSITIONS, FIRST_FC1):
        if key not in part.tensors or len(shape := part.tensors[key].shape) != 2 or 0 in shape:
            raise InputError(f"{part.path} lacks the matrix {key}, which every OPT has.")


def _split_along(part: MetaseqPart, key: str) -> int | None:
    for pattern, dim in _SPLIT_ALONG.items():
        if match := re.fullmatch(pattern, key):
            if int(match.groupdict().get("layer") or 0) >= (
                count := part.settings["decoder_layers"]
            ):
                raise InputError(f"{part.path} holds {key}, and its cfg has only {count} layers.")
            return dim
    raise InputError(
        f"{part.path} holds {key}. outsize reads metaseq's OPT, which has no such tensor."
    )


def num_parts(part: MetaseqPart) -> int:
    whole, own = part.settings["decoder_ffn_embed_dim"], part.tensors[FIRST_FC1].shape[0]
    if whole % own or whole // own > part.settings["decoder_attention_heads"]:
        raise InputError(
            f"{part.path} has {own:,} rows of {FIRST_FC1}, which is no even share of its cfg's {whole:,}."
        )
    return int(whole // own)


def join(parts: Sequence[MetaseqPart]) -> dict[str, StoredTensor]:
    tensors, first = dict[str, StoredTensor](), parts[0]
    for key in first.tensors:
        if key == "decoder.version" or (key == _HEAD and _is_tied(first)):
            continue
        try:
            tensors |= dict(
                _joined(key, [part.tensors[key] for part in parts], _split_along(first, key))
            )
        except (ValueError, IndexError, ZeroDivisionError):
            raise InputError(
                f"{first.path} is damaged: {key} has shape {list(first.tensors[key].shape)}."
            ) from None
    return tensors


def _joined(
    key: str, pieces: Sequence[StoredTensor], dim: int | None
) -> Iterator[tuple[str, StoredTensor]]:
    name = "lm_head.weight" if key == _HEAD else f"model.{key}"
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    if (
        "qkv_proj" in name
    ):  # in spite of the name, each part has its keys, then its values, then its queries
        for letter, thirds in zip(
            "kvq", zip(*(piece.chunk(3) for piece in pieces), strict=True), strict=True
        ):
            yield name.replace("qkv", letter), StoredTensor.cat(thirds)
    else:
        yield name, pieces[0] if dim is None else StoredTensor.cat(pieces, dim)


def _is_tied(part: MetaseqPart) -> bool:
    return bool(part.settings.get("share_decoder_input_output_embed", _HEAD not in part.tensors))


def config_fields(part: MetaseqPart, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    settings, embedding = part.settings, tensors[f"model.{EMBEDDING}"]
    has_last_norm = "decoder.layer_norm.weight" in part.tensors
    return {
        "model_type": "opt",
        "architectures": ["OPTForCausalLM"],
        **{theirs: settings[ours] for ours, theirs in _SIZES.items()},
        **{
            name: settings[name]
            for name in ("dropout", "attention_dropout")
            if type(settings.get(name)) is float
        },
        "vocab_size": embedding.shape[0],
        "word_embed_proj_dim": embedding.shape[1],
        "max_position_embeddings": part.tensors[POSITIONS].shape[0] - _UNUSED_POSITIONS,
        "activation_function": "relu",
        "do_layer_norm_before": has_last_norm
        or bool(settings.get("decoder_normalize_before", True)),
        "tie_word_embeddings": _is_tied(part),
        "bos_token_id": 2,  # metaseq starts a text with the token that ends one
        "eos_token_id": 2,
        "pad_token_id": 1,
        "dtype": str(part.tensors[FIRST_FC1].extents[0].dtype).removeprefix("torch."),
    }
