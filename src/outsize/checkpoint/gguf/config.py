"""Translates between a GGUF's metadata and the fields of a config.json, by a family's settings."""

import re

from outsize.checkpoint.gguf.description import MAX_CONTEXT_TOKENS, Fields, GgufDescription
from outsize.checkpoint.gguf.families import FAMILIES, architectures
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.metadata import GgufArray, GgufMetadata
from outsize.checkpoint.gguf.settings import Computed, Count, Keys
from outsize.checkpoint.gguf.vocabulary import config_stop_ids, special_id
from outsize.checkpoint.source import MAX_LAYERS
from outsize.errors import InputError

_HARMLESS_KEYS = re.compile(
    # Sizes that the tensors' shapes show anyway.
    r"vocab_size|(expert_(shared_)?)?feed_forward_length|expert_shared_count"
    # The details of a scaling that is not in use, and a period beside a flag for each layer.
    r"|rope\.scaling\.(finetuned|original_context_length|yarn_.*)|full_attention_interval"
    # The epsilon of the kind of norm that the model does not have.
    r"|attention\.layer_norm_(rms_)?epsilon"
    # The parts of a model that take images or sound.
    r"|(vision|audio|mm)\..*|(image|video|vision)_\w*token_id|deepstack_mapping|n_deepstack_layers"
)
_OFF_AT_ONE = re.compile(r"\w+_scale|expert_group_(used_)?count")
_COMPUTING_KEYS = re.compile(
    r"attention|attn|rope|expert|moe|ssm|scale|softcapping|clamp|norm|layer|block|embedding"
    r"|activation|pooling|residual|logit"
)
"""Finds the keys that describe what a model computes."""
_ROTATED_WEIGHTS_PREFIX = "prism.hadamard."


def _read_layers(gguf: GgufDescription, fields: Fields) -> Fields:
    num_blocks = gguf.count("block_count", limit=MAX_LAYERS)
    num_mtp_blocks = gguf.get("nextn_predict_layers", int, 0)
    if not 0 <= num_mtp_blocks < num_blocks:
        raise gguf.invalid("nextn_predict_layers")
    return {"num_hidden_layers": num_blocks - num_mtp_blocks}


COMMON_SETTINGS = (
    Computed(_read_layers, lambda fields: {"block_count": fields["num_hidden_layers"]}),
    Count("embedding_length", "hidden_size"),
    Count("attention.head_count", "num_attention_heads"),
    Count("context_length", "max_position_embeddings", limit=MAX_CONTEXT_TOKENS),
)
"""The settings that every family has."""


def check_architecture(metadata: GgufMetadata) -> None:
    """Raise `InputError` unless the file is a whole model, of a family that outsize reads."""
    file_type = metadata.get("general.type", str, "model")
    if file_type != "model":
        raise InputError(
            f"{metadata.path} is a GGUF of the type {file_type[:40]!r}, not a whole language model."
        )
    architecture = metadata.get("general.architecture", str)
    if architecture not in architectures():
        raise InputError(
            f"{metadata.path} has the architecture {architecture[:40]!r}. From GGUF, outsize reads "
            f"{', '.join(architectures())}. Use the model's safetensors instead."
        )


def find_family(gguf: GgufDescription) -> GgufFamily:
    """Return the family of a model that has passed `check_architecture`."""
    return next(
        family
        for family in FAMILIES
        if family.architecture == gguf.architecture
        and (family.applies is None or family.applies(gguf))
    )


def config_fields(gguf: GgufDescription, family: GgufFamily) -> Fields:
    """Return the config that the file stands for.

    Stored results and checkpoints hold a digest of it, so a family's fields must never change.
    """
    if not gguf.get("attention.causal", bool, True):
        raise InputError(
            f"{gguf.metadata.path} is not a causal language model, "
            "so outsize cannot generate with it."
        )
    embedding = gguf.tensors.get("token_embd.weight")
    if embedding is None:
        raise InputError(
            f"{gguf.metadata.path} lacks the tensor token_embd.weight, so it is not a whole model."
        )
    fields: Fields = {
        "model_type": family.model_type,
        "architectures": [family.model_class],
        "dtype": _dtype_name(gguf),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "bos_token_id": special_id(gguf.metadata, "bos"),
        "eos_token_id": _eos_token_id(gguf.metadata),
        "pad_token_id": None,
    }
    for setting in (*COMMON_SETTINGS, *family.settings):
        fields |= setting.read(gguf, fields)
    if family.mtp:
        # Some files count blocks whose tensors they leave out.
        blocks = range(fields["num_hidden_layers"], gguf.get("block_count", int))
        projections = [f"blk.{block}.nextn.eh_proj.weight" for block in blocks]
        fields[family.mtp.count_field] = sum(name in gguf.tensors for name in projections)
    return fields


def wrapped(fields: Fields, family: GgufFamily) -> Fields:
    """Return a text model's fields as those of the type that transformers can generate with."""
    if family.wrapper_type is None:
        return fields
    shared = {name: fields[name] for name in ("architectures", "dtype", "tie_word_embeddings")}
    parts = {name: {"out_hidden_size": fields["hidden_size"]} for name in family.sized_parts}
    return shared | parts | {"model_type": family.wrapper_type, "text_config": fields}


def model_keys(fields: Fields, family: GgufFamily) -> Keys:
    """Return the metadata that stands for a config, under its full keys."""
    keys: Keys = {"vocab_size": fields["vocab_size"]}
    for setting in (*COMMON_SETTINGS, *family.settings):
        keys |= setting.write(fields)
    stated = {key: value for key, value in keys.items() if value is not None}
    return {f"{family.architecture}.{key}": value for key, value in stated.items()}


def check_unused_keys(gguf: GgufDescription, family: GgufFamily) -> list[str]:
    """Raise `InputError` for a key that changes the output, and that `config_fields` did not read.

    Return the model's other keys that it did not read, whose meaning is not known.
    """
    path = gguf.metadata.path
    unknown = []
    for full_key, value in gguf.metadata.values.items():
        if full_key.startswith(_ROTATED_WEIGHTS_PREFIX):
            raise InputError(
                f"{path} has {full_key!r}: its weights are rotated, and outsize does not undo "
                "that. Use another file of this model."
            )
        key = full_key.removeprefix(gguf.full_key(""))
        if key == full_key or full_key in gguf.used:
            continue
        if _is_off(key, value) or key in family.harmless_keys or _HARMLESS_KEYS.fullmatch(key):
            continue
        if _COMPUTING_KEYS.search(key):
            raise InputError(
                f"{path} has {full_key!r}, which may change the model's output, and which outsize "
                "does not apply. Use the model's safetensors instead."
            )
        unknown.append(full_key)
    return unknown


def _is_off(key: str, value: object) -> bool:
    """Return whether a key has the value with which it changes nothing."""
    if isinstance(value, GgufArray):
        return not any(value)
    return not value or (value == 1 and bool(_OFF_AT_ONE.fullmatch(key)))


def _dtype_name(gguf: GgufDescription) -> str:
    """Return the dtype that the tensors are stored in, or bfloat16 for a quantized model."""
    formats = {tensor.format.name for tensor in gguf.tensors.values()} - {"I32"}
    if formats == {"F32"}:
        return "float32"
    if formats <= {"F32", "F16"}:
        return "float16"
    return "bfloat16"


def _eos_token_id(metadata: GgufMetadata) -> int | list[int] | None:
    token_ids = config_stop_ids(metadata)
    if len(token_ids) == 1:
        return token_ids[0]
    return token_ids or None
