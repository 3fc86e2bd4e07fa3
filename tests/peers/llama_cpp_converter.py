"""Runs llama.cpp's own converter on the tiny model of each GGUF family.

    python -m tests.peers.llama_cpp_converter [NAME ...]

It compares the logits that outsize gives for each file with the original's, and records what the
converter wrote in tests/support/gguf_recordings.json, against which the ordinary tests run. It
needs llama.cpp's sources, which it downloads as the benchmarks do, and builds nothing.
"""

import contextlib
import io
import json
import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from benchmarks import peers

peers.install_packages()
SOURCE = peers.llama_cpp_sources()
# The converter needs its own gguf.
sys.path[:0] = [str(path) for path in (SOURCE / "gguf-py", SOURCE, peers.PACKAGES)]

import conversion  # noqa: E402
import gguf  # noqa: E402

from tests.compatibility.results import quieten  # noqa: E402
from tests.support import gguf_models, parity, tiny  # noqa: E402

# The converter reads config.json as the models' makers publish it, and transformers saves some
# fields in other words.
PUBLISHED_FIELDS = {
    "command a": {"rotary_pct": 1.0},
    "deepseek v4": {
        "compress_ratios": [0, 4, 12, 4],
        "num_hash_layers": 1,
        "qk_rope_head_dim": 8,
        "rope_parameters": None,
        "rope_scaling": gguf_models.MODELS["deepseek v4"][1]["rope_parameters"],
    },
    "glm 5.3 flash": {
        "linear_attn_config": {
            "num_heads": 4,
            "head_dim": 16,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
        },
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
    },
    "mistral large 4": {
        "dim": 64,
        "n_layers": 4,
        "n_heads": 4,
        "hidden_dim": 96,
        "nope": "rope,nope",
        "softmax_tanh_gating": 30.0,
        "rope_theta": 1e4,
        "rope_parameters": None,
        "moe": {},
        "yarn": {
            "factor": 2048.0,
            "beta": 32.0,
            "alpha": 1.0,
            "original_max_position_embeddings": 16,
            "apply_scale": False,
        },
        "dsa": {
            "n_heads": 32,
            "head_dim": 16,
            "topk": 14,
            "sharing": "full,shared",
            "match_nope": True,
            "ssmax_scaling": True,
        },
    },
    "qwen3.8 flash next": {"layer_types": ["linear_attention", "full_attention"] * 2, "seed": None},
    "granite hybrid": {"layer_types": ["mamba", "attention"] * 2},
    "granite hybrid dense": {"layer_types": ["mamba", "attention"] * 2},
    "minimax m3": {
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 96,
        "moe_layer_freq": [0, 1, 1, 1],
        "sparse_attention_config": {
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 16,
            "sparse_topk_blocks": 3,
            "sparse_block_size": 4,
            "sparse_local_block": 1,
            "sparse_attention_freq": [0, 1, 1, 1],
        },
    },
    "nemotron h": {
        "hybrid_override_pattern": "M-*-",
        "num_hidden_layers": 4,
        **dict.fromkeys(
            (
                "num_experts_per_tok",
                "n_routed_experts",
                "n_group",
                "topk_group",
                "layers_block_type",
            )
        ),
    },
    "phi moe": {"architectures": ["PhiMoEForCausalLM"], "original_max_position_embeddings": 128},
}
"""Changes to each model's text config. None removes a field."""


def pack_experts(path):
    """Store DeepSeek V4's experts in FP4, two values a byte, as its checkpoints have them."""
    tensors = {}
    for key, tensor in load_file(path).items():  # transformers restores only some of the names.
        published_key = key.removeprefix("model.").replace("embed_tokens", "embed")
        published_key = published_key.replace("hc_head.hc_", "hc_head_").replace("lm_head", "head")
        tensors[published_key.replace("attn.norm", "attn.kv_norm")] = tensor
    for key in [key for key in tensors if ".experts." in key]:
        blocks = gguf.quantize(tensors[key].numpy(), gguf.GGMLQuantizationType.MXFP4)
        blocks = torch.tensor(blocks).unflatten(1, (-1, 17))
        codes = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1).flatten(1)
        tensors[key] = codes[:, ::2] | codes[:, 1::2] << 4
        tensors[key.replace(".weight", ".scale")] = blocks[..., 0].contiguous()
    save_file(tensors, path)


def convert(name, model, folder, merges=False):
    """Save one of `MODELS`, and return the path of its GGUF, which has no tokenizer.

    With `merges`, the converter joins the tensors that it has options to join.
    """
    model.save_pretrained(folder)
    changes = PUBLISHED_FIELDS.get(name, {})
    fields = tiny.read_json(folder / "config.json")
    text_fields = fields.get("text_config", fields)
    text_fields |= changes
    for key in [key for key, value in changes.items() if value is None]:
        del text_fields[key]
    (folder / "config.json").write_text(json.dumps(fields))
    if name == "deepseek v4":
        pack_experts(folder / "model.safetensors")
    if name == "mistral large 4":  # Its converter reads Mistral's own layout, with no wrapper.
        (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
        (folder / "params.json").write_text(json.dumps(text_fields))
        fields = text_fields | {"architectures": fields["architectures"]}
    # Gemma's converter counts the tokens, to cut the embedding's padding off.
    vocabulary = {str(token_id): token_id for token_id in range(text_fields["vocab_size"])}
    tokenizer = {"model": {"vocab": vocabulary}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    converter = conversion.get_model_class(fields["architectures"][0])
    converter.set_vocab = lambda self: None
    converter.no_mtp = True
    path = folder / "model.gguf"
    with (
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.dict(gguf.TensorNameMap.block_mappings_cfg),  # Some architectures change it.
        mock.patch("conversion.base._mistral_common_installed", True),  # It is for the tokenizer.
    ):
        # Left to itself, it would have transformers fill in the fields that were removed.
        hparams = fields if None in changes.values() else None
        float32 = gguf.LlamaFileType.ALL_F32
        job = converter(folder, float32, path, eager=True, fuse_qkv=merges, hparams=hparams)
        known_tensors = gguf.MODEL_TENSORS[job.model_arch]
        job.fuse_gate_up_exps = merges and gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in known_tensors
        if not merges:  # It has no option for these.
            job._SHARED_INPUT_MERGES = ()
        job.write()
    (folder / "tokenizer.json").unlink()
    return path


def logits_error(model, path):
    """Return how far outsize's logits for a GGUF are from the original's."""
    expected = parity.reference(model, parity.PROMPTS[1])[1]
    with parity.start(parity.prepare(path), parity.CHUNKED) as engine:
        logits = parity.run(engine, parity.Recorder(parity.PROMPTS[1])).logits
    return float((logits - expected).abs().max())


def main(names):
    logging.disable(logging.WARNING)
    quieten()
    recordings = gguf_models.recordings()
    num_failed = 0
    for name in names:
        model = gguf_models.model_of(name)
        with tempfile.TemporaryDirectory() as scratch:
            path = convert(name, model, Path(scratch) / "plain")
            recordings[name] = gguf_models.summarize(path)
            merged_path = convert(name, model, Path(scratch) / "merged", merges=True)
            error = max(logits_error(model, path), logits_error(model, merged_path))
        num_failed += not error <= parity.TOLERANCE
        verdict = "ok    " if error <= parity.TOLERANCE else "FAILED"
        print(f"{verdict} {name}: logits within {error:.1e} of the original's", flush=True)
        gguf_models.save_recordings(recordings)
    return 1 if num_failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or gguf_models.MODELS))
