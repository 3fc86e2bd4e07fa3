"""The compatibility matrix's check, on the most used types and on other configs of them."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import outsize
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.errors import InputError
from outsize.model.compatibility import ExecutionMode, census, is_refusal
from outsize.model.model_shapes import model_shapes
from outsize.model.tracing.memory_tracker import MemoryTracker
from outsize.model.tracing.tracer import Tracer
from outsize.planner.plan import Tier
from tests.compatibility.generation import as_markdown, check_generation
from tests.compatibility.results import ROOT
from tests.support import parity, tiny

# Between them, these have plain, transposed and experts' matrices, windows, RoPE that depends on
# the length, and caches of their own. They are tried in every placement.
REPRESENTATIVE_TYPES = ["llama", "gpt2", "gpt_oss", "phi3", "bloom", "mamba2"]
OTHER_TYPES = [
    *("opt", "mpt", "falcon", "gpt_neox", "deepseek_v3", "llama4_text", "phimoe"),
    *("mistral", "mistral3", "mixtral", "gemma2", "gemma3", "gemma4"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"),
    *("glm_moe_dsa", "deepseek_v4", "qwen4_exp", "minimax_m3_vl", "kimi_linear", "jamba"),
]
# One has everything resident and in one chunk. The other streams, chunks and spills.
EXTREME_PLACEMENTS = [parity.RESIDENT, parity.LAYER_MAJOR]
FALLBACK_MODES = [ExecutionMode.GENERAL, ExecutionMode.OWN_ATTENTION, ExecutionMode.UNCHUNKED]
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


@pytest.fixture
def one_memory_trace(monkeypatch):
    """Trace a model's memory at its first size only, for tests that override the plan anyway."""
    measure = Tracer.measure
    measurements = {}

    def measure_once(tracer, *args, **kwargs):
        if tracer not in measurements:
            measurements[tracer] = measure(tracer, *args, **kwargs)
        return measurements[tracer]

    monkeypatch.setattr(Tracer, "measure", measure_once)


def check_extremes(folder, references):
    """Do as `check_generation` does, but with single prompts only in the extreme placements."""
    builder = parity.prepare(folder)
    parity.assert_parity(builder, references[:1], EXTREME_PLACEMENTS)
    parity.assert_batches(builder, references)
    return builder.setup.traced_model.mode


@pytest.mark.parametrize("model_type", REPRESENTATIVE_TYPES)
def test_matches_transformers_in_every_placement(model_type, tiny_checkpoint):
    assert check_generation(*tiny_checkpoint(model_type)) == census()[model_type]


@pytest.mark.usefixtures("one_memory_trace")
@pytest.mark.parametrize("model_type", OTHER_TYPES)
def test_matches_transformers_in_its_listed_mode(model_type, tiny_checkpoint):
    assert check_extremes(*tiny_checkpoint(model_type)) == census()[model_type]


@pytest.mark.usefixtures("one_memory_trace")
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_configs_match_too(variant, tmp_path):
    model_type, changes = VARIANTS[variant]
    model = tiny.save_tiny(model_type, tmp_path, **changes)
    # Dynamic RoPE keeps state, so each prompt gets a model that has seen no other.
    references = [parity.reference(copy.deepcopy(model), prompt) for prompt in parity.PROMPTS]
    parity.assert_parity(parity.prepare(tmp_path), references, EXTREME_PLACEMENTS)


@pytest.fixture(params=FALLBACK_MODES)
def fallback_mode(request, monkeypatch):
    """Each execution mode but the best, as the only one that a model may use."""
    mode = request.param
    monkeypatch.setattr("outsize.inference.startup.bundle.modes_for", lambda _: [mode])
    return mode


def test_the_modes_to_fall_back_on_in_every_placement(fallback_mode, tiny_checkpoint):
    assert check_generation(*tiny_checkpoint("llama")) is fallback_mode


@pytest.mark.usefixtures("one_memory_trace")
@pytest.mark.parametrize("model_type", ["gemma3_text", "mixtral", "gpt2"])
def test_the_modes_to_fall_back_on(model_type, fallback_mode, tiny_checkpoint):
    assert check_extremes(*tiny_checkpoint(model_type)) is fallback_mode


@pytest.mark.parametrize(
    "model_type",
    ["llama", "gpt2", "gpt_oss", "gemma4", "qwen3_next", "deepseek_v3", "glm_moe_dsa", "bloom"],
)
def test_the_trace_bounds_the_tensors_of_a_real_forward_step(model_type, tiny_checkpoint):
    builder = parity.prepare(tiny_checkpoint(model_type).folder)
    prompt = [7] * (parity.CONTEXT - 1)
    shapes = model_shapes(
        builder.setup.traced_model, parity.CONTEXT, range(32, 33), builder.setup.options
    )
    cache_bytes = 0 if shapes.is_paged else shapes.sequence_cache_bytes
    # The trace of a recurrent layer allows for PyTorch's version, which takes more than ours.
    min_share = 0.35 if shapes.has_state_slots else 0.5
    placement = parity.Placement(chunk_tokens=32, kv_tiers=(Tier.RAM,))
    with parity.start(builder, placement) as engine, MemoryTracker() as tracker:
        parity.run(engine, parity.Recorder(prompt, 1, first_logit=-1))
    traced_bytes = shapes.chunks[0].working_bytes + cache_bytes
    assert min_share <= tracker.peak_bytes / traced_bytes <= 1.05


@pytest.mark.usefixtures("one_memory_trace")
@pytest.mark.parametrize(
    ("model_type", "multiplies"), [("llama", False), ("deepseek_v3", False), ("jamba", True)]
)
def test_torchs_scratch_is_planned_only_where_the_models_code_multiplies(
    model_type, multiplies, tiny_checkpoint
):
    folder, _ = tiny_checkpoint(model_type)
    assert parity.prepare(folder).setup.traced_model.usage.uses_torch_matmul == multiplies


@pytest.mark.usefixtures("one_memory_trace")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_near_float32_as_transformers_own(tmp_path, dtype):
    model = tiny.tiny_model("llama").to(dtype)
    model.save_pretrained(tmp_path)
    prompt = parity.PROMPTS[1]
    with torch.no_grad():
        theirs = model(torch.tensor([prompt])).logits[0]
        exact = model.float()(torch.tensor([prompt])).logits[0]
    builder = parity.prepare(tmp_path, dtype="auto")
    with parity.start(builder, parity.LAYER_MAJOR) as engine:
        ours = parity.run(engine, parity.Recorder(prompt, 1)).logits
    assert 0 < (ours - exact).norm() <= 1.2 * (theirs - exact).norm()


def test_llama_takes_every_fused_op(llama):
    expected_calls = {
        "rms_norm": 2 * tiny.LAYERS + 1,
        "rotate": 2 * tiny.LAYERS,
        "silu_gate": tiny.LAYERS,
    }
    with contextlib.ExitStack() as stack:
        spies = {}
        for name in expected_calls:
            kernel = getattr(CompiledKernels, name)
            spy = mock.patch.object(CompiledKernels, name, autospec=True, side_effect=kernel)
            spies[name] = stack.enter_context(spy)
        engine = stack.enter_context(parity.start(parity.prepare(llama), parity.RESIDENT))
        parity.run(engine, parity.Recorder([4], 1))
        for spy in spies.values():  # Matching the ops has called the kernels too.
            spy.reset_mock()
        parity.run(engine, parity.Recorder([5], 1))
    assert {name: spy.call_count for name, spy in spies.items()} == expected_calls


def test_the_matrix_covers_transformers_and_the_docs_list_it():
    results = census()
    assert MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() <= results.keys()
    modes = list(ExecutionMode)
    assert sum(results[name] in modes for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) >= 150
    assert as_markdown(results) in (ROOT / "docs/models.md").read_text()


def test_a_type_that_the_matrix_refuses_is_refused_by_name(tmp_path):
    assert is_refusal(census()["cpmant"])
    tiny.save_tiny("cpmant", tmp_path)
    with pytest.raises(InputError, match="does not run models of type cpmant"):
        outsize.plan(tmp_path)
