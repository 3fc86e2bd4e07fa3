"""The census's check, on the most used types and on configs that differ from its own."""

import contextlib
from unittest import mock

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import outsize
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.errors import InputError
from outsize.model.compatibility import ExecutionMode, census
from outsize.model.tracing.memory_tracker import MemoryTracker
from outsize.planner.plan import Tier
from tests.compatibility.generation import ROOT, as_markdown, check_route
from tests.support import parity, tiny

NAMED = [
    "opt",
    "mpt",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma2",
    "gemma3",
    "gemma4",
    "phi3",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "falcon",
    "bloom",
    "deepseek_v3",
]
DYNAMIC_ROPE = {
    "max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
}
VARIANTS = {
    "falcon with ALiBi": (
        "falcon",
        {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    ),
    "falcon-40b's blocks": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "opt-350m's norms": ("opt", {"do_layer_norm_before": False}),
    "gpt2 upcasting": ("gpt2", {"reorder_and_upcast_attn": True}),
    "mpt clipping": ("mpt", {"attn_config": {"clip_qkv": 0.5, "softmax_scale": 0.4}}),
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama with dynamic RoPE": ("llama", DYNAMIC_ROPE),
    "mistral with layer types": (
        "mistral",
        {"layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "deepseek with no query rank": ("deepseek_v3", {"q_lora_rank": None}),
}


def references_for(model):
    return [parity.reference(model, prompt) for prompt in parity.PROMPTS]


@pytest.mark.parametrize(
    "model_type", [*NAMED, "llama4_text", "phimoe", "qwen2_moe", "mamba2", "mistral3"]
)
def test_matches_transformers_on_the_route_of_the_census(model_type, tmp_path):
    assert (
        check_route(tmp_path, references_for(tiny.save_tiny(model_type, tmp_path)))
        == census()[model_type]
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_configs_match_too(variant, tmp_path):
    model_type, changes = VARIANTS[variant]
    tiny.save_tiny(model_type, tmp_path, **changes)
    load = tiny.model_factory(
        model_type
    ).from_pretrained  # afresh for each prompt, since dynamic RoPE keeps state
    references = [parity.reference(load(tmp_path).eval(), prompt) for prompt in parity.PROMPTS]
    parity.assert_parity(parity.prepare(tmp_path), references)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "mixtral", "gpt2"])
@pytest.mark.parametrize(
    "mode", [ExecutionMode.GENERAL, ExecutionMode.OWN_ATTENTION, ExecutionMode.UNCHUNKED]
)
def test_the_routes_to_fall_back_on(model_type, mode, tmp_path, monkeypatch):
    monkeypatch.setattr("outsize.inference.startup.bundle.modes_for", lambda _: [mode])
    assert check_route(tmp_path, references_for(tiny.save_tiny(model_type, tmp_path))) is mode


@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "gpt_oss", "gemma4", "qwen3_next", "deepseek_v3", "bloom"]
)
def test_the_trace_bounds_the_tensors_of_a_real_pass(model_type, tmp_path):
    tiny.save_tiny(model_type, tmp_path)
    builder, prompt = parity.prepare(tmp_path), [7] * (parity.CONTEXT - 1)
    shapes = builder.setup.traced_model.shapes(parity.CONTEXT, range(32, 33), builder.setup.options)
    cache_bytes = shapes.unspilled_bytes + sum(layer.sequence_bytes for layer in shapes.kv_layers)
    placement = parity.Placement(chunk_tokens=32, kv_tiers=(Tier.RAM,))
    with parity.start(builder, placement) as engine, MemoryTracker() as tracker:
        parity.run(engine, parity.Recorder(prompt, 1, first_logit=-1))
    assert 0.5 <= tracker.peak_bytes / (shapes.chunks[0].working_bytes + cache_bytes) <= 1.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_near_float32_as_transformers_own(tmp_path, dtype):
    model, prompt = tiny.tiny_model("llama").to(dtype), parity.PROMPTS[1]
    model.save_pretrained(tmp_path)
    theirs, exact = (
        parity.reference(model.to(kind), prompt)[1][: len(prompt)]
        for kind in (dtype, torch.float32)
    )
    builder = parity.prepare(tmp_path, dtype="auto")
    with parity.start(builder, parity.LAYER_MAJOR) as engine:
        ours = parity.run(engine, parity.Recorder(prompt, 1)).logits
    assert 0 < (ours - exact).norm() <= 1.2 * (theirs - exact).norm()


def test_llama_takes_every_fused_step(llama):
    with contextlib.ExitStack() as stack:
        steps = [
            stack.enter_context(
                mock.patch.object(
                    CompiledKernels, n, autospec=True, side_effect=getattr(CompiledKernels, n)
                )
            )
            for n in ("rms_norm", "rotate", "silu_gate")
        ]
        parity.run(
            stack.enter_context(parity.start(parity.prepare(llama), parity.RESIDENT)),
            parity.Recorder([5], 1),
        )
    assert [step.call_count for step in steps] == [
        2 * tiny.LAYERS + 1,
        2 * tiny.LAYERS,
        tiny.LAYERS,
    ]


def test_the_census_covers_transformers_and_the_docs_list_it():
    results = census()
    assert MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() <= results.keys()
    assert (
        sum(results[name] in list(ExecutionMode) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        >= 150
    )
    assert (ROOT / "docs/models.md").read_text().endswith(as_markdown(results))


def test_a_type_that_failed_the_census_is_refused_by_name(tmp_path):
    assert census()["cpmant"].startswith("refused")
    tiny.save_tiny("cpmant", tmp_path)
    with pytest.raises(InputError, match="does not run models of type cpmant"):
        outsize.plan(tmp_path)
