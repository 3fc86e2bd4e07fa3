"""A GGUF's metadata as the fields of a config.json. What the file leaves unsaid is as llama.cpp assumes it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from outsize.checkpoint.gguf.header import GgufArray, GgufMetadata, GgufTensor
from outsize.checkpoint.gguf.vocabulary import special_id, stop_ids
from outsize.errors import InputError

Fields = dict[str, Any]

_MAX_LAYERS = 2000
_MAX_CONTEXT = 1 << 31
_LLAMA_3_ROPE = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}


@dataclass(frozen=True)
class GgufDescription:
    """What a config is made from. Keys are those after the architecture's name."""

    metadata: GgufMetadata
    entries: Mapping[str, GgufTensor]
    read_floats: Callable[[GgufTensor], list[float]]

    @property
    def architecture(self) -> str:
        name: str = self.metadata.get("general.architecture", str)
        return name

    def key(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def get(self, key: str, kind: type, *default: Any) -> Any:
        return self.metadata.get(self.key(key), kind, *default)

    def count(self, key: str, *default: Any, **limit: int) -> int:
        return self.metadata.count(self.key(key), *default, **limit)

    def positive(self, key: str, *default: float) -> float:
        if not 0 < (value := self.get(key, float, *default)) < math.inf:
            raise self.metadata.invalid(self.key(key))
        return float(f"{value:.7g}")  # as it was written before it became a float32

    def rope_factors(self, name: str, count: int) -> list[float]:
        entry = self.entries[name]
        factors = (
            self.read_floats(entry)
            if entry.shape == (count,) and entry.format.name == "F32"
            else [0.0]
        )
        if not all(0 < factor < math.inf for factor in factors):
            raise InputError(
                f"{entry.file} is damaged: {name} is not {count} positive numbers. Download it again."
            )
        return factors


def check_architecture(metadata: GgufMetadata) -> None:
    if (kind := metadata.get("general.type", str, "model")) != "model":
        raise InputError(
            f"{metadata.path} is a GGUF of the type {kind[:40]!r}, not a whole language model."
        )
    if (name := metadata.get("general.architecture", str)) not in _ARCHITECTURES:
        raise InputError(
            f"{metadata.path} has the architecture {name[:40]!r}. From GGUF, outsize reads "
            f"{', '.join(_ARCHITECTURES)}. Use the model's safetensors instead."
        )


def config_fields(file: GgufDescription) -> Fields:
    if not file.get("attention.causal", bool, True):
        raise InputError(
            f"{file.metadata.path} is not a causal language model, so outsize cannot generate with it."
        )
    fields = _shared(file)
    return fields | _ARCHITECTURES[file.architecture](file, fields)


def _shared(file: GgufDescription) -> Fields:
    if not (embedding := file.entries.get("token_embd.weight")):
        raise InputError(
            f"{file.metadata.path} lacks the tensor token_embd.weight, so it is not a whole model."
        )
    width, num_heads = file.count("embedding_length"), file.count("attention.head_count")
    formats = {entry.format.name for entry in file.entries.values()}
    stops = stop_ids(file.metadata)
    return {
        "dtype": "float32"
        if formats == {"F32"}
        else "float16"
        if formats <= {"F32", "F16"}
        else "bfloat16",
        "vocab_size": embedding.shape[0],
        "hidden_size": width,
        "intermediate_size": file.count("feed_forward_length"),
        "num_hidden_layers": file.count("block_count", most=_MAX_LAYERS),
        "num_attention_heads": num_heads,
        "num_key_value_heads": file.count("attention.head_count_kv", num_heads),
        "head_dim": file.count("attention.key_length", width // num_heads),
        "max_position_embeddings": file.count("context_length", most=_MAX_CONTEXT),
        "rms_norm_eps": file.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file),
        "tie_word_embeddings": "output.weight" not in file.entries,
        "bos_token_id": special_id(file.metadata, "bos"),
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": None,
    }


def _rope(file: GgufDescription) -> Fields:
    rope: Fields = {"rope_type": "default", "rope_theta": file.positive("rope.freq_base", 10_000)}
    kind = file.get("rope.scaling.type", str, "linear")
    key = (
        "rope.scaling.factor" if file.get("rope.scaling.factor", float, 0) else "rope.scale_linear"
    )
    factor = file.positive(key) if file.get(key, float, 0) else 1
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise file.metadata.invalid(file.key("rope.scaling.type"))
    if kind in ("none", "longrope") or factor == 1:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = _trained_context(file)
        rope["truncate"] = file.get(
            "rope.scaling.yarn_truncate", bool, file.architecture != "gpt-oss"
        )
        stated = [key for key in _YARN_KEYS if file.get(f"rope.scaling.{key}", float, 0)]
        rope |= {_YARN_KEYS[key]: file.positive(f"rope.scaling.{key}") for key in stated}
    return rope


def _trained_context(file: GgufDescription) -> int:
    return file.count(
        "rope.scaling.original_context_length", file.get("context_length", int), most=_MAX_CONTEXT
    )


def _llama_3_rope(theta: float, factors: list[float], context: int) -> Fields:
    """The file has only what each frequency is divided by. Unless Llama 3's rule gives that, it is used as it is."""
    low, high, trained = _LLAMA_3_ROPE.values()
    turns = [trained / (2 * math.pi * theta ** (at / len(factors))) for at in range(len(factors))]
    shares = [min(1, max(0, (each - low) / (high - low))) for each in turns]
    expected = [1 / ((1 - share) / max(factors) + share) for share in shares]
    if context > trained and all(
        math.isclose(*pair, rel_tol=1e-4) for pair in zip(factors, expected, strict=True)
    ):
        return {"rope_type": "llama3", "factor": max(factors), **_LLAMA_3_ROPE}
    return {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }


def _named(model_type: str, prefix: str) -> Fields:
    return {"model_type": model_type, "architectures": [f"{prefix}ForCausalLM"]}


def _experts(file: GgufDescription) -> Fields:
    count = file.count("expert_count")
    return {
        "num_local_experts": count,
        "num_experts_per_tok": file.count("expert_used_count", most=count),
    }


def _layer_types(file: GgufDescription, shared: Fields, period: int) -> list[str]:
    """The last layer of each period sees the whole sequence."""
    key, count = file.key("attention.sliding_window_pattern"), shared["num_hidden_layers"]
    if isinstance(file.metadata.values.get(key), GgufArray):
        slides = list(file.metadata.array(key, length=count))
    else:
        period = file.metadata.count(key, period)
        slides = [(layer + 1) % period for layer in range(count)]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _llama(file: GgufDescription, shared: Fields) -> Fields:
    rope, head_size = shared["rope_parameters"], shared["head_dim"]
    if file.count("rope.dimension_count", head_size) != head_size:
        raise file.metadata.invalid(file.key("rope.dimension_count"))
    if "rope_freqs.weight" in file.entries:
        if rope["rope_type"] == "yarn":  # transformers cannot do both
            raise file.metadata.invalid(file.key("rope.scaling.type"))
        factors = [
            each * rope.get("factor", 1)
            for each in file.rope_factors("rope_freqs.weight", head_size // 2)
        ]
        rope = rope | _llama_3_rope(rope["rope_theta"], factors, shared["max_position_embeddings"])
    if file.get("expert_count", int, 0):
        return (
            _named("mixtral", "Mixtral")
            | _experts(file)
            | {"rope_parameters": rope, "sliding_window": None}
        )
    return _named("llama", "Llama") | {
        "rope_parameters": rope,
        "attention_bias": "blk.0.attn_q.bias" in file.entries,
        "mlp_bias": "blk.0.ffn_up.bias" in file.entries,
    }


def _qwen2(file: GgufDescription, shared: Fields) -> Fields:
    return _named("qwen2", "Qwen2")


def _qwen3(file: GgufDescription, shared: Fields) -> Fields:
    return _named("qwen3", "Qwen3") | {"attention_bias": "blk.0.attn_q.bias" in file.entries}


def _qwen3_moe(file: GgufDescription, shared: Fields) -> Fields:
    own = {
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }
    return _qwen3(file, shared) | _named("qwen3_moe", "Qwen3Moe") | _experts(file) | own


def _query_scalar(shared: Fields, layers_of_27b: int) -> int:
    """No file states it, and only Gemma's 27B models differ."""
    is_27b = shared["num_hidden_layers"] == layers_of_27b
    return int(
        shared["hidden_size"] // shared["num_attention_heads"] if is_27b else shared["head_dim"]
    )


def _gemma2(file: GgufDescription, shared: Fields) -> Fields:
    return _named("gemma2", "Gemma2") | {
        "query_pre_attn_scalar": _query_scalar(shared, 46),
        "sliding_window": file.count("attention.sliding_window", 4096),
        "layer_types": _layer_types(file, shared, 2),
        "attn_logit_softcapping": file.positive("attn_logit_softcapping", 50),
        "final_logit_softcapping": file.positive("final_logit_softcapping", 30),
    }


def _gemma3(file: GgufDescription, shared: Fields) -> Fields:
    slides = file.get("attention.sliding_window", int, 0)
    local = {"rope_type": "default", "rope_theta": file.positive("rope.freq_base_swa", 10_000)}
    return _named("gemma3_text", "Gemma3") | {
        "query_pre_attn_scalar": _query_scalar(shared, 62),
        "sliding_window": file.count("attention.sliding_window")
        if slides
        else shared["max_position_embeddings"],
        "layer_types": _layer_types(file, shared, 6 if slides else 1),
        "rope_parameters": {
            "full_attention": shared["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0) or None,
    }


def _gpt_oss(file: GgufDescription, shared: Fields) -> Fields:
    own = {
        "intermediate_size": file.count("expert_feed_forward_length"),
        "sliding_window": file.count("attention.sliding_window"),
        "layer_types": _layer_types(file, shared, 2),
    }
    return _named("gpt_oss", "GptOss") | _experts(file) | own


def _phi3(file: GgufDescription, shared: Fields) -> Fields:
    rotated, trained = (
        file.count("rope.dimension_count", shared["head_dim"]),
        _trained_context(file),
    )
    rope = shared["rope_parameters"] | {"partial_rotary_factor": rotated / shared["head_dim"]}
    if {"rope_factors_long.weight", "rope_factors_short.weight"} <= file.entries.keys():
        rope |= {
            "rope_type": "longrope",
            "attention_factor": file.positive("rope.scaling.attn_factor", 1),
        }
        rope |= {
            "factor": shared["max_position_embeddings"] / trained,
            "original_max_position_embeddings": trained,
        }
        for reach in ("long", "short"):
            rope[f"{reach}_factor"] = file.rope_factors(
                f"rope_factors_{reach}.weight", rotated // 2
            )
    return _named("phi3", "Phi3") | {
        "rope_parameters": rope,
        "original_max_position_embeddings": trained,
        "sliding_window": max(0, file.get("attention.sliding_window", int, 0)) or None,
    }


_ARCHITECTURES = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "phi3": _phi3,
}
