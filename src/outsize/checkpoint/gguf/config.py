"""Translates a GGUF's metadata to the fields of a config.json.

The fields that every family has are here, and each family's own are in `families.py`. What a file
leaves unsaid is as llama.cpp assumes it.
"""

from outsize.checkpoint.gguf.description import MAX_CONTEXT_TOKENS, Fields, GgufDescription
from outsize.checkpoint.gguf.families import FAMILIES, GgufFamily
from outsize.checkpoint.gguf.metadata import GgufMetadata
from outsize.checkpoint.gguf.rope import rope_parameters
from outsize.checkpoint.gguf.vocabulary import special_id, stop_ids
from outsize.checkpoint.source import MAX_LAYERS
from outsize.errors import InputError


def check_architecture(metadata: GgufMetadata) -> None:
    """Raise `InputError` unless the file is a whole model, of a family that outsize reads."""
    file_type = metadata.get("general.type", str, "model")
    if file_type != "model":
        raise InputError(
            f"{metadata.path} is a GGUF of the type {file_type[:40]!r}, not a whole language model."
        )
    architecture = metadata.get("general.architecture", str)
    if architecture not in FAMILIES:
        raise InputError(
            f"{metadata.path} has the architecture {architecture[:40]!r}. From GGUF, outsize reads "
            f"{', '.join(FAMILIES)}. Use the model's safetensors instead."
        )


def config_fields(gguf: GgufDescription) -> Fields:
    """Return the config of a model that has passed `check_architecture`."""
    if not gguf.get("attention.causal", bool, True):
        raise InputError(
            f"{gguf.metadata.path} is not a causal language model, "
            "so outsize cannot generate with it."
        )
    family = FAMILIES[gguf.architecture]
    common = _common_fields(gguf, family)
    return common | family.config_fields(gguf, common)


def _common_fields(gguf: GgufDescription, family: GgufFamily) -> Fields:
    embedding = gguf.tensors.get("token_embd.weight")
    if embedding is None:
        raise InputError(
            f"{gguf.metadata.path} lacks the tensor token_embd.weight, so it is not a whole model."
        )
    hidden_size = gguf.count("embedding_length")
    num_heads = gguf.count("attention.head_count")
    eos_token_id = _eos_token_id(gguf.metadata)
    return {
        "dtype": _dtype_name(gguf),
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": gguf.count("feed_forward_length"),
        "num_hidden_layers": gguf.count("block_count", limit=MAX_LAYERS),
        "num_attention_heads": num_heads,
        "num_key_value_heads": gguf.count("attention.head_count_kv", num_heads),
        "head_dim": gguf.count("attention.key_length", hidden_size // num_heads),
        "max_position_embeddings": gguf.count("context_length", limit=MAX_CONTEXT_TOKENS),
        "rms_norm_eps": gguf.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(gguf, truncates_yarn=family.truncates_yarn),
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "bos_token_id": special_id(gguf.metadata, "bos"),
        "eos_token_id": eos_token_id,
        "pad_token_id": None,
    }


def _dtype_name(gguf: GgufDescription) -> str:
    """Return the dtype that the tensors are stored in, or bfloat16 for a quantized model."""
    formats = {tensor.format.name for tensor in gguf.tensors.values()}
    if formats == {"F32"}:
        return "float32"
    if formats <= {"F32", "F16"}:
        return "float16"
    return "bfloat16"


def _eos_token_id(metadata: GgufMetadata) -> int | list[int] | None:
    token_ids = stop_ids(metadata)
    if len(token_ids) == 1:
        return token_ids[0]
    return token_ids or None
