"""The estimates for vLLM and transformers, against figures that others published."""

import pytest

from outsize.planner.catalog.machines import find_machine
from outsize.planner.catalog.models import find_model
from outsize.tools.estimators import transformers, vllm
from outsize.tools.estimators.estimate import EngineQuery
from outsize.tools.estimators.transformers_memory import generation_parts
from outsize.utils.units import GiB
from tests.tools.estimators.published import training_gib, vllm_figures

FIGURES = list(vllm_figures())


def query(model, hardware, **fields):
    dimensions = find_model(model).dimensions()
    return EngineQuery(model=dimensions, machine=find_machine(hardware), **fields)


def vllm_flags(model, hardware, **fields):
    return vllm.advise(query(model, hardware, **fields)).flags


def largest_error(figures):
    return max(abs(figure["estimate"] / figure["value"] - 1) for figure in figures)


def test_vllms_weights_are_within_a_percent():
    weights = [figure for figure in FIGURES if figure["measured"] == "weights_gib"]
    assert len(weights) == 16
    assert largest_error(weights) < 0.01


def test_vllms_pool_is_within_seven_percent_for_llama_and_qwen():
    pools = [figure for figure in FIGURES if figure["measured"] != "weights_gib"]
    pools = [figure for figure in pools if "B-Instruct" in figure["model"]]
    assert len(pools) == 12
    assert largest_error(pools) < 0.07


def test_vllm_gets_more_of_the_gpu_only_for_a_context_that_it_refused():
    started = vllm_flags("Llama-3.1-8B", "rtx-3090", context_tokens=20_000)
    assert started == "--max-model-len 20000"
    refused = vllm_flags("Llama-3.1-8B", "rtx-3090", context_tokens=29_000)
    assert refused == "--max-model-len 29000 --gpu-memory-utilization 0.95"


def test_vllm_is_given_every_gpu_and_a_dtype_that_they_have():
    assert vllm_flags("mpt-30b", "g5.12xlarge") == "--tensor-parallel-size 4 --max-model-len 8192"
    assert "--dtype float16" in vllm_flags("Llama-3.1-8B", "2xt4")
    on_eight_gpus = vllm_flags("Qwen2.5-7B", "g5.48xlarge")
    assert "--tensor-parallel-size 4 --pipeline-parallel-size 2" in on_eight_gpus
    assert not vllm.advise(query("mpt-30b", "a10g")).fits


def test_training_matches_a_published_peak():
    assert training_gib("Llama-3.2-3B", rows=2, seq_len=4096) == pytest.approx(60.0, rel=0.05)


def test_transformers_counts_the_scores_of_a_model_without_fused_attention():
    model = find_model("mpt-30b").dimensions()
    parts = generation_parts(model, rows=1, prompt_tokens=8000, new_tokens=1, value_bytes=2)
    float32_scores_bytes = 64 * 8000 * 8000 * 4
    assert parts["attention scores"] >= float32_scores_bytes


def test_each_rank_loads_a_copy_unless_it_is_told_not_to():
    job = query("opt-66b", "2x8xh100", trains=True, rows=16, dtype="float32", ram_bytes=1000 * GiB)
    result = transformers.advise(job)
    assert "8 x 244.82 GiB" in result.notes[1]
    assert "cpu_ram_efficient_loading" in result.flags
