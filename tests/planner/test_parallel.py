"""Plans for hosts of several GPUs, from a config and the GPUs' published figures."""

import json
from itertools import combinations, pairwise
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import outsize
from outsize.errors import InputError
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.pipeline import StageCapacity, cut_stages
from outsize.utils.units import GiB, MiB
from tests.support.gpu_double import GpuDouble


class GpuFigures(NamedTuple):
    usable_gib: float
    supports_bfloat16: bool
    rates: list[float]
    """The FLOP, the bytes from VRAM and the bytes from RAM in a second."""


GPUS = {
    "T4": GpuFigures(14.56, False, [6.5e13, 3.2e11, 1.2e10]),
    "A10G": GpuFigures(21.98, True, [7e13, 6e11, 1.2e10]),
    "A100": GpuFigures(39.39, True, [3.1e14, 1.55e12, 2.4e10]),
}
_LLAMA = {"model_type": "llama", "dtype": "float16", "vocab_size": 32000}
MODELS = {
    "OPT-30B": {
        "model_type": "opt",
        "dtype": "float16",
        "hidden_size": 7168,
        "ffn_dim": 28672,
        "num_attention_heads": 56,
        "num_hidden_layers": 48,
        "vocab_size": 50272,
    },
    "LLaMA-33B": _LLAMA
    | {
        "hidden_size": 6656,
        "intermediate_size": 17920,
        "num_attention_heads": 52,
        "num_hidden_layers": 60,
    },
    "LLaMA-65B": _LLAMA
    | {
        "hidden_size": 8192,
        "intermediate_size": 22016,
        "num_attention_heads": 64,
        "num_hidden_layers": 80,
    },
    "MPT-30B": {
        "model_type": "mpt",
        "dtype": "bfloat16",
        "d_model": 7168,
        "n_heads": 64,
        "n_layers": 48,
        "vocab_size": 50432,
    },
    # A billion parameters in few blocks, since each block takes time to trace.
    "LLaMA-1B": _LLAMA
    | {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "num_hidden_layers": 4,
    },
}


@pytest.fixture
def plan_on(tmp_path):
    def plan(model, name, free_shares, **options):
        """Plan a model on GPUs of one kind, each of which has a share of its memory free."""
        (tmp_path / "config.json").write_text(json.dumps(MODELS[model]))
        usable_gib, supports_bfloat16, rates = GPUS[name]
        total_bytes = int(usable_gib * GiB)
        first, *others = (
            GpuInfo(number, name, total_bytes, int(usable_gib * GiB * share), supports_bfloat16)
            for number, share in enumerate(free_shares)
        )
        gpu = GpuDouble()
        gpu.name = name
        gpu.total_bytes = total_bytes
        gpu.free_bytes = first.free_bytes
        gpu.supports_bfloat16 = supports_bfloat16
        gpu.context_bytes = 500 * MiB
        with (
            mock.patch(
                "outsize.inference.startup.environment.choose_accelerator", return_value=gpu
            ),
            mock.patch("outsize.inference.parallel.rank_pool.other_cards", return_value=others),
            mock.patch("outsize.backend.rates.gpu_rates", return_value=rates),
        ):
            return outsize.plan(
                tmp_path, ram="192GiB", prompt_tokens=1536, max_new_tokens=512, **options
            )

    return plan


def weights_by_tier(plan):
    return {part.tier: part.num_bytes for part in plan.parts if part.name == "weights"}


@pytest.mark.parametrize(
    ("model", "gpu", "num_gpus"),
    [("OPT-30B", "T4", 4), ("LLaMA-33B", "A100", 1), ("LLaMA-65B", "A10G", 4)],
)
def test_what_overflows_the_gpus_streams_from_ram(plan_on, model, gpu, num_gpus):
    plan = plan_on(model, gpu, [1] * num_gpus)
    assert plan.fits
    assert plan.ranks == num_gpus
    assert not any(part.tier == "disk" for part in plan.parts)
    for used_bytes in plan.planned_peak.vram:
        assert 0.85 <= used_bytes / (GPUS[gpu].usable_gib * GiB) <= 1

    weights = weights_by_tier(plan)
    assert sum(weights.values()) == pytest.approx(2 * plan.parameters, rel=0.02)
    assert weights["ram"]
    assert plan.planned_peak.ram < weights["ram"] + 3 * num_gpus * GiB


@pytest.mark.parametrize(("gpu", "num_gpus"), [("A10G", 4), ("A10G", 8), ("A100", 2)])
def test_mpt_30b_sits_in_vram(plan_on, gpu, num_gpus):
    plan = plan_on("MPT-30B", gpu, [1] * num_gpus)
    assert plan.fits
    assert plan.ranks == num_gpus
    assert list(weights_by_tier(plan)) == ["vram"]


def test_a_partly_used_gpu_gets_fewer_blocks(plan_on):
    plan = plan_on("MPT-30B", "A100", [1, 0.72])
    assert plan.parallel == "pipeline"
    on_idle_gpu, on_used_gpu = (rank_plan.shard_spec.blocks for rank_plan in plan.layout.members)
    assert len(on_idle_gpu) > 1.2 * len(on_used_gpu)
    # Only the embedding may be in RAM, since it is read by row.
    assert weights_by_tier(plan).get("ram", 0) <= 50432 * 7168 * 2


def test_gpus_that_do_not_help_are_left_alone(plan_on):
    assert plan_on("LLaMA-1B", "A100", [1, 1]).ranks == 1
    with pytest.raises(InputError, match="4 ranks on this host, and GPUs for 2"):
        plan_on("LLaMA-1B", "A100", [1, 1], ranks=4)


@pytest.mark.parametrize("parallel", ["tensor", "pipeline"])
def test_ranks_share_the_hosts_ram_and_its_minimum_works(tmp_path, parallel):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["LLaMA-1B"]))
    options = {"ranks": 2, "parallel": parallel, "device": "cpu", "prompt_tokens": 64}
    short = outsize.plan(tmp_path, ram="100MiB", **options)
    assert not short.fits
    for ram_bytes in (short.minimum.ram + 8 * MiB, short.minimum.ram + GiB):
        plan = outsize.plan(tmp_path, ram=ram_bytes, **options)
        assert plan.fits
        rank_peaks = [rank_plan.plan.planned_peak.ram for rank_plan in plan.layout.members]
        assert sum(rank_peaks) == plan.planned_peak.ram
        assert 0.9 * ram_bytes < plan.planned_peak.ram <= ram_bytes


@given(
    block_sizes=st.lists(st.integers(1, 9), min_size=3, max_size=7),
    rooms=st.lists(st.integers(0, 30), min_size=2, max_size=3),
)
def test_no_other_cut_is_better(block_sizes, rooms):
    def cost(stages):
        total = 0
        for stage, room in zip(stages, rooms, strict=True):
            size = sum(block_sizes[index] for index in stage)
            total += (size + 8 * max(0, size - room)) ** 2
        return total

    num_blocks = len(block_sizes)
    every_split = [
        [range(start, stop) for start, stop in pairwise([0, *cuts, num_blocks])]
        for cuts in combinations(range(1, num_blocks), len(rooms) - 1)
    ]
    capacities = [StageCapacity(room, resident_rate=1, streaming_rate=1 / 8) for room in rooms]
    stages = cut_stages(block_sizes, capacities, last_cut=num_blocks - 1)
    assert stages in every_split
    assert cost(stages) == min(map(cost, every_split))
