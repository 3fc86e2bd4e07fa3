"""OPT-6.7B with 64 sequences of 2,048 + 2,048 tokens, whose whole KV cache is 128 GiB."""

import json
from unittest import mock

import pytest

import outsize
from benchmarks.checkpoints import OPT_6_7B
from outsize.cli.main import app
from outsize.utils.units import GiB
from tests.support.gpu_double import GpuDouble


def plan_on(tmp_path, gibibytes, **options):
    """Plan the job on one GPU. Return the plan, and the size of its KV cache in each tier."""
    (tmp_path / "config.json").write_text(json.dumps(OPT_6_7B))
    gpu = GpuDouble()
    gpu.name = "A100"
    gpu.context_bytes = GiB // 2
    gpu.total_bytes = gibibytes * GiB
    gpu.free_bytes = gpu.total_bytes
    with (
        mock.patch("outsize.inference.startup.environment.choose_accelerator", return_value=gpu),
        mock.patch("outsize.backend.rates.gpu_rates", return_value=[2.5e14, 1.6e12, 2.4e10]),
    ):
        lengths = {"context": 4096, "prompt_tokens": 2048, "max_new_tokens": 2048, "batch": 64}
        plan = outsize.plan(tmp_path, random_weights=True, ram="16GiB", **lengths, **options)
    assert plan.fits
    assert plan.planned_peak.vram[0] <= gibibytes * GiB
    return plan, {part.tier: part.num_bytes for part in plan.parts if part.name == "KV cache"}


def test_it_fits_79_gib_with_nothing_lossy(tmp_path):
    plan, kv_bytes = plan_on(tmp_path, 79)
    assert 64 * 4096 * plan.kv_bytes_per_token == 128 * GiB
    assert plan.batch >= 16
    assert sum(kv_bytes.values()) >= plan.batch * 2 * GiB


def test_all_64_fit_45_gib_with_eviction(tmp_path):
    plan, kv_bytes = plan_on(tmp_path, 45, kv_keep=0.4)
    assert plan.batch == 64
    assert list(kv_bytes) == ["vram"]
    assert set(plan.layout.tiers) == {"vram"}
    assert kv_bytes["vram"] == pytest.approx(64 * 819 * GiB / 2048, rel=0.05)


@pytest.mark.parametrize("lossy", [[], ["--kv-keep", "0.4"]])
def test_a_small_copy_runs_as_users_type_it(tmp_path, capsys, lossy):
    small = {
        "hidden_size": 64,
        "word_embed_proj_dim": 64,
        "ffn_dim": 128,
        "num_hidden_layers": 2,
        "vocab_size": 300,
        "num_attention_heads": 4,
        "max_position_embeddings": 24,
    }
    (tmp_path / "config.json").write_text(json.dumps(OPT_6_7B | small))
    arguments = ["batch", str(tmp_path), "-o", str(tmp_path / "out.jsonl"), "--json", *lossy]
    arguments += ["--random-weights", "--ignore-eos", "--synthetic", "64"]
    arguments += ["--context", "48", "--prompt-tokens", "24", "--max-new-tokens", "24"]
    app(arguments, standalone_mode=False)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["completed"], summary["failed"], summary["new_tokens"]) == (64, 0, 64 * 24)
