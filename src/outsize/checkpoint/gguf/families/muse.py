"""Muse Glimmer and Muse Spark."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily, TensorTable
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedField,
    FixedKey,
    Number,
    Setting,
)
from outsize.checkpoint.gguf.tensor_rules import (
    PlusOne,
    Unchanged,
)
from outsize.checkpoint.gguf.tensor_scope import TensorScope
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError

_MIN_RESIDUAL_VARIANCE = 1e-3


class _QueryScale(Setting):
    """What multiplies the normalized queries, which a file has as every weight of their norms."""

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Take the first, and check that the norms hold nothing else."""
        head_dim = fields["head_dim"]
        scale = gguf.positive_values("blk.0.attn_q_norm.weight", head_dim)[0]
        for name, expected in self.write_tensors(fields | {"qk_scale_factor": scale}).items():
            if gguf.positive_values(name, head_dim) != expected:
                raise InputError(
                    f"{gguf.metadata.path} has learned weights in {name}, and Muse has none."
                )
        return {"qk_scale_factor": scale}

    def write_tensors(self, fields: Fields) -> dict[str, list[float]]:
        """Write each layer's two norms."""
        return {
            f"blk.{layer}.attn_{part}_norm.weight": [float(scale)] * fields["head_dim"]
            for layer in range(fields["num_hidden_layers"])
            for part, scale in (("q", fields["qk_scale_factor"]), ("k", 1))
        }


class _ScaledRouter(Unchanged):
    """A router's weight, stored times what its logits are multiplied by."""

    def _restorer(self, fields: Fields) -> Callable[[Tensor], Tensor] | None:
        multiplier = fields["output_multiplier"]
        return lambda values: values / multiplier

    def _as_stored(self, values: Tensor, fields: Fields) -> Tensor:
        return values * float(fields["output_multiplier"])


@dataclass(frozen=True)
class _ResidualGate(Unchanged):
    """A gate, stored as the weights that it gives to a block's output and to the residual."""

    residual_name: str

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Recover the gate from the first. The second follows from it."""
        scope.take(self.residual_name)
        return super().read(scope)

    def _restorer(self, fields: Fields) -> Callable[[Tensor], Tensor] | None:
        temperature = fields["residual_gate_temperature"]
        return lambda values: torch.logit(values) * temperature

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Compute both weights."""
        share = torch.sigmoid(values / fields["residual_gate_temperature"])
        residual = (1 - share * share).clamp(min=_MIN_RESIDUAL_VARIANCE).sqrt()
        return {self.name: share, self.residual_name: residual}


def _read_rope_layers(gguf: GgufDescription, fields: Fields) -> Fields:
    """Return each layer's RoPE base. Only those with a window have one."""
    theta = fields["rope_parameters"]["rope_theta"]
    thetas = [theta if kind == "sliding_attention" else 0 for kind in fields["layer_types"]]
    return {"layer_rope_theta": thetas}


_SETTINGS = (
    *common.DENSE,
    common.WINDOW,
    common.window_layers(default_period=4),
    Computed(_read_rope_layers),
    FixedKey("rope.freq_base_swa", lambda fields: float(fields["rope_parameters"]["rope_theta"])),
    _QueryScale(),
    Number("logit_scale", "output_multiplier"),
    Number("final_logit_softcapping", "final_logit_softcapping", default=30),
)
_LAYER: TensorTable = {
    **common.INTERLEAVED_ATTENTION,
    **common.plus_one(common.POST_ATTENTION_NORMS),
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "pre_feedforward_layernorm.weight": PlusOne("ffn_norm.weight"),
    "post_feedforward_layernorm.weight": PlusOne("post_ffw_norm.weight"),
}

FAMILIES = (
    GgufFamily(
        architecture="muse-glimmer",
        model_type="muse_glimmer_text",
        wrapper_type="muse_glimmer",
        model_class="MuseGlimmerForConditionalGeneration",
        settings=_SETTINGS,
        layer_tensors={**_LAYER, **common.mlp()},
    ),
    GgufFamily(
        architecture="muse-spark",
        model_type="muse_spark_text",
        wrapper_type="muse_spark",
        sized_parts=("audio_config",),
        model_class="MuseSparkForConditionalGeneration",
        settings=(
            *_SETTINGS,
            common.experts("num_local_experts"),
            common.EXPERT_SIZE,
            common.SIGMOID_ROUTER,
            Count("moe_latent_size", "moe_hidden_size"),
            Number("expert_weights_scale", "routed_scaling_factor"),
            Number("post_norm_epsilon", "post_norm_eps"),
            FixedKey("expert_weights_norm", True),
            FixedField("residual_gate_temperature", 0.3),
        ),
        layer_tensors={
            **_LAYER,
            **common.routed_experts(),
            "mlp.gate.weight": _ScaledRouter("ffn_gate_inp.weight"),
            "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
            "mlp.pre_expert_proj.weight": "ffn_latent_down.weight",
            "mlp.pre_expert_norm.weight": PlusOne("ffn_pre_exp_norm.weight"),
            "mlp.experts.post_expert_norm.weight": PlusOne("ffn_post_exp_norm.weight"),
            "mlp.post_expert_proj.weight": "ffn_latent_up.weight",
            "post_attention_residual_gate.gate": _ResidualGate(
                "attn_resid_beta.weight", "attn_resid_alpha.weight"
            ),
            "post_feedforward_residual_gate.gate": _ResidualGate(
                "ffn_resid_beta.weight", "ffn_resid_alpha.weight"
            ),
        },
    ),
)
