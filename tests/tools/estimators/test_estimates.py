import pytest
import torch

from outsize.planner.catalog.machines import find_machine
from outsize.planner.catalog.models import find_model
from outsize.tools.estimators import transformers, vllm
from outsize.tools.estimators.estimate import EngineQuery
from outsize.utils.units import GiB
from tests.tools.estimators.published import training_gib, vllm_figures

_FIGURES = list(vllm_figures())


def _ask(engine, model, hardware, **fields):
    return engine.advise(
        EngineQuery(model=find_model(model).dimensions(), machine=find_machine(hardware), **fields)
    )


def test_vllms_weights_are_within_a_percent():
    errors = [f["estimate"] / f["value"] - 1 for f in _FIGURES if f["measured"] == "weights_gib"]
    assert len(errors) == 16 and max(map(abs, errors)) < 0.01


def test_vllms_pool_is_within_seven_percent_for_llama_and_qwen():
    pools = [f for f in _FIGURES if f["measured"] != "weights_gib" and "B-Instruct" in f["model"]]
    assert len(pools) == 12 and max(abs(f["estimate"] / f["value"] - 1) for f in pools) < 0.07


def test_vllm_gets_more_of_the_card_only_for_a_context_that_it_refused():
    started, refused = (
        _ask(vllm, "Llama-3.1-8B", "rtx-3090", context_tokens=n).flags for n in (20_000, 29_000)
    )
    assert (started, refused) == (
        "--max-model-len 20000",
        "--max-model-len 29000 --gpu-memory-utilization 0.95",
    )


def test_vllm_is_given_every_gpu_and_a_dtype_that_they_have():
    assert (
        _ask(vllm, "mpt-30b", "g5.12xlarge").flags
        == "--tensor-parallel-size 4 --max-model-len 8192"
    )
    assert "--dtype float16" in _ask(vllm, "Llama-3.1-8B", "2xt4").flags
    assert (
        "--tensor-parallel-size 4 --pipeline-parallel-size 2"
        in _ask(vllm, "Qwen2.5-7B", "g5.48xlarge").flags
    )
    assert not _ask(vllm, "mpt-30b", "a10g").fits


def test_training_matches_a_published_peak():
    assert training_gib("Llama-3.2-3B", 2, 4096) == pytest.approx(60.0, rel=0.05)


def test_transformers_counts_the_scores_of_a_model_without_fused_attention():
    parts = transformers.generation_parts(find_model("mpt-30b").dimensions(), 1, 8000, 1, 2)
    assert parts["attention scores"] >= torch.empty((64, 8000, 8000), device="meta").nbytes


def test_each_rank_loads_a_copy_unless_it_is_told_not_to():
    advice = _ask(
        transformers,
        "opt-66b",
        "2x8xh100",
        trains=True,
        rows=16,
        dtype="float32",
        ram_bytes=1000 * GiB,
    )
    assert "8 x 244.82 GiB" in advice.notes[1] and "cpu_ram_efficient_loading" in advice.flags
