"""Mistral Large 4: latent attention with an indexer, and RoPE frequencies that are learned."""

from collections.abc import Callable

from torch import Tensor

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common, deepseek
from outsize.checkpoint.gguf.family import USUAL_MODEL_TENSORS, GgufFamily, TensorTable
from outsize.checkpoint.gguf.rope import DIVISORS_TENSOR, Rope
from outsize.checkpoint.gguf.settings import (
    Computed,
    FixedKey,
    Keys,
    LayerKinds,
    Number,
    Setting,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Unchanged,
)

_SOURCES_KEY = "attention.kv_source_map"


class _FrequencyDivisors(Unchanged):
    """The logarithm of what multiplies each frequency, stored as what divides it."""

    def _restorer(self, fields: Fields) -> Callable[[Tensor], Tensor] | None:
        return lambda values: -values.log()

    def _as_stored(self, values: Tensor, fields: Fields) -> Tensor:
        return (-values).exp()


class _UnscaledYarn(Setting):
    """YaRN that leaves magnitudes alone, for which the converter states an `mscale` of 1."""

    _ROPE = Rope(mscale_unit=1, has_divisors=False)

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Replace that with the `attention_factor` that transformers takes."""
        rope = self._ROPE.read(gguf, fields)["rope_parameters"]
        if rope.pop("mscale_all_dim", None) == rope.pop("mscale", 0):
            rope["attention_factor"] = 1.0
        return {"rope_parameters": rope}

    def write(self, fields: Fields) -> Keys:
        """Do the reverse."""
        rope = fields["rope_parameters"]
        if rope.get("attention_factor") == 1:
            rope = rope | {"attention_factor": None, "mscale": 1.0, "mscale_all_dim": 1.0}
        return self._ROPE.write(fields | {"rope_parameters": rope})


def _read_kv_sources(gguf: GgufDescription, fields: Fields) -> Fields:
    return {"kv_source_layers": gguf.per_layer(_SOURCES_KEY, fields["num_hidden_layers"])}


def _softmax_scaling(module: str, stem: str) -> TensorTable:
    return {
        f"{module}.softmax_scaling.scale": f"{stem}.weight",
        f"{module}.softmax_scaling.bias": f"{stem}.bias",
    }


FAMILIES = (
    GgufFamily(
        architecture="mistral-large4",
        model_type="mistral_large4_text",
        wrapper_type="mistral_large4",
        model_class="MistralLarge4ForConditionalGeneration",
        settings=(
            *deepseek.MIXTURE,
            *deepseek.LATENT_HEADS,
            *deepseek.INDEXER,
            deepseek.INDEXER_TYPES,
            _UnscaledYarn(),
            LayerKinds("attention.rope_pattern", "no_rope_layers", 1, 0, default_period=4),
            Computed(_read_kv_sources, lambda fields: {_SOURCES_KEY: fields["kv_source_layers"]}),
            Number("final_logit_softcapping", "final_logit_softcapping", default=None),
            FixedKey("expert_gating_func", 1),
            FixedKey("expert_weights_norm", True),
            FixedKey("attention.layer_norm_epsilon", 1e-6),
        ),
        layer_tensors={
            **deepseek.LATENT_LAYER,
            **deepseek.INDEXER_TENSORS,
            **_softmax_scaling("self_attn", "attn_ssmax"),
            **_softmax_scaling("self_attn.indexer", "indexer.ssmax"),
            "self_attn.indexer.q_input_norm.weight": "indexer.q_norm.weight",
        },
        model_tensors={
            **USUAL_MODEL_TENSORS,
            "model.rotary_emb.alpha": _FrequencyDivisors(DIVISORS_TENSOR),
        },
        harmless_keys=(common.KV_HEADS_KEY,),
    ),
)
