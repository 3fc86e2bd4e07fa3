"""Qwen3.8-Flash-Next: Qwen3.5's layers with hyper-connections, an indexer and n-grams."""

from outsize.checkpoint.gguf.description import MAX_CONTEXT_TOKENS, Fields, GgufDescription
from outsize.checkpoint.gguf.families import qwen
from outsize.checkpoint.gguf.family import USUAL_MODEL_TENSORS, GgufFamily, TensorTable
from outsize.checkpoint.gguf.merged_tensors import MergedTensor
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedField,
    Keys,
    Setting,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Convolution,
    Joined,
    PlusOne,
    StoredInKey,
)

_NGRAM_TABLE = "per_layer_token_embd.weight"
_RATIOS_KEY = "attention.compress_ratios"


def _read_indexed_layers(gguf: GgufDescription, fields: Fields) -> Fields:
    kinds = fields["layer_types"]
    return {
        "layer_types": [kind.replace("full", "indexed") for kind in kinds],
        "indexer_compress_ratio": gguf.shared_count(
            _RATIOS_KEY, gguf.per_layer(_RATIOS_KEY, len(kinds))
        ),
    }


def _write_indexed_layers(fields: Fields) -> Keys:
    ratio = fields["indexer_compress_ratio"]
    return {
        _RATIOS_KEY: [0 if kind == "linear_attention" else ratio for kind in fields["layer_types"]]
    }


class _Ngrams(Setting):
    """The table of hashed n-grams, which one layer may have."""

    _COUNTS = (
        Count("ple.ngram_size", "ngram_size"),
        Count("ple.heads_per_ngram", "heads_per_ngram"),
        Count("ple.conv_kernel", "ple_conv_kernel_size"),
    )

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Return fields from which transformers derives a table of the file's size."""
        if not gguf.is_array("ple.layers"):
            return {"ple_layer_ids": []}
        layers = gguf.integers("ple.layers")
        table = gguf.tensors.get(_NGRAM_TABLE)
        if len(layers) != 1 or table is None:
            raise gguf.invalid("ple.layers")
        ngrams: Fields = {"ple_layer_ids": [layers[0] + 1]}  # transformers counts these from 1.
        for count in self._COUNTS:
            ngrams |= count.read(gguf, fields)
        num_heads = (ngrams["ngram_size"] - 1) * ngrams["heads_per_ngram"]
        if gguf.is_array("ple.head_vocab_sizes"):
            sizes = gguf.integers("ple.head_vocab_sizes", limit=MAX_CONTEXT_TOKENS)
            ngrams["ngram_vocab_size_base"] = min(sizes, default=1)
        return ngrams | {
            "ple_embed_dim": num_heads * gguf.count("embedding_length_per_layer_input"),
            "make_ngram_vocab_size_divisible_by": table.shape[0],
            "eos_token_id": gguf.get("ple.eos_token_id", int),  # An n-gram starts anew after it.
        }

    def write(self, fields: Fields) -> Keys:
        """Write all but the constants of the hash, which are among the model's tensors."""
        if not fields["ple_layer_ids"]:
            return {}
        eos = fields["eos_token_id"]
        num_heads = (fields["ngram_size"] - 1) * fields["heads_per_ngram"]
        keys = {
            "ple.layers": [layer - 1 for layer in fields["ple_layer_ids"]],
            "ple.eos_token_id": eos[0] if isinstance(eos, list) else eos,
            "embedding_length_per_layer_input": fields["ple_embed_dim"] // num_heads,
        }
        for count in self._COUNTS:
            keys |= count.write(fields)
        return keys


def _ngram_tensors(fields: Fields) -> TensorTable:
    """Return the tensors that transformers has in a layer, and a file has at its top level."""
    if not fields["ple_layer_ids"]:
        return {}
    module = f"model.layers.{fields['ple_layer_ids'][0] - 1}.ple.ple_embedding"
    return {
        f"{module}.ngram_embedding.weight": _NGRAM_TABLE,
        f"{module}.layer_multipliers": StoredInKey("ple.layer_multipliers"),
        f"{module}.ngram_heads_offsets": StoredInKey("ple.head_offsets"),
        f"{module}.ngram_heads_vocab_sizes": StoredInKey("ple.head_vocab_sizes"),
    }


def _hyper_connection(module: str, stem: str) -> TensorTable:
    return {
        f"{module}.hc_norm.weight": PlusOne(f"{stem}_norm.weight"),
        f"{module}.input_mix_weight_down.weight": f"{stem}_down.weight",
        f"{module}.input_mix_weight_up.weight": f"{stem}_up.weight",
        f"{module}.block_inject_weight.weight": f"{stem}_inject.weight",
    }


def _merged_hyper_connection(stem: str) -> MergedTensor:
    parts = (f"{stem}_down", f"{stem}_inject")
    return MergedTensor(
        f"{stem}_down_inject", parts, f"{stem}_up", lambda rows, rank: (rank, rows - rank)
    )


FAMILIES = (
    GgufFamily(
        architecture="qwen4exp",
        model_type="qwen4_exp_text",
        model_class="Qwen4ExpForCausalLM",
        settings=(
            *qwen.QWEN3_5_MOE.settings,
            Computed(_read_indexed_layers, _write_indexed_layers),
            Count("attention.indexer.head_count", "indexer_n_heads"),
            Count("attention.indexer.key_length", "indexer_head_dim"),
            Count("attention.indexer.top_k", "indexer_budget"),
            FixedField("indexer_kv_heads", 1),
            FixedField("output_gate_type", "sigmoid"),
            Count("hyper_connection.count", "hc_count"),
            Count("hyper_connection.low_rank", "hc_lowrank"),
            _Ngrams(),
        ),
        layer_tensors={
            **qwen.QWEN3_5_MOE.layer_tensors,
            **_hyper_connection("attn_hyper_connection", "hc_attn"),
            **_hyper_connection("mlp_hyper_connection", "hc_ffn"),
            "self_attn.indexer.index_qk_proj.weight": Joined(
                "indexer.q_proj.weight",
                "indexer.k_proj.weight",
                lambda fields: fields["indexer_head_dim"],
            ),
            "self_attn.indexer.q_layernorm.weight": PlusOne("indexer.q_norm.weight"),
            "self_attn.indexer.k_layernorm.weight": PlusOne("indexer.k_norm.weight"),
            "ple.key_proj.weight": "ple_key.weight",
            "ple.value_proj.weight": "ple_value.weight",
            "ple.norm_key.weight": PlusOne("ple_norm_key.weight"),
            "ple.norm_query.weight": PlusOne("ple_norm_query.weight"),
            "ple.norm_conv.weight": PlusOne("ple_norm_conv.weight"),
            "ple.conv1d.weight": Convolution("ple_conv1d.weight"),
        },
        model_tensors={
            **USUAL_MODEL_TENSORS,
            **_hyper_connection("model.hyper_connection_mixer", "output_hc"),
        },
        placed_tensors=_ngram_tensors,
        merged_tensors=(
            *qwen.QWEN3_5_MOE.merged_tensors,
            _merged_hyper_connection("hc_attn"),
            _merged_hyper_connection("hc_ffn"),
        ),
        harmless_keys=("ple.layer_multipliers", "ple.head_offsets", "ple.image_token_id"),
    ),
)
