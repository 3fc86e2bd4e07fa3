"""Plans for hosts of several GPUs, from a config and the cards' published figures."""

import json
from itertools import combinations, pairwise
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

CARDS = {  # usable GiB, bfloat16, and FLOP, bytes from VRAM and bytes from RAM in a second
    "T4": (14.56, False, [6.5e13, 3.2e11, 1.2e10]),
    "A10G": (21.98, True, [7e13, 6e11, 1.2e10]),
    "A100": (39.39, True, [3.1e14, 1.55e12, 2.4e10]),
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
    "LLaMA-1B": _LLAMA
    | {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 32,
        "num_hidden_layers": 22,
    },
}


@pytest.fixture
def plan_on(tmp_path):
    def plan(model, name, free_shares, **options):
        (tmp_path / "config.json").write_text(json.dumps(MODELS[model]))
        gibibytes, has_bfloat16, rates = CARDS[name]
        first, *others = (
            GpuInfo(n, name, int(gibibytes * GiB), int(gibibytes * GiB * share), has_bfloat16)
            for n, share in enumerate(free_shares)
        )
        gpu = GpuDouble()
        _, gpu.name, gpu.total_bytes, gpu.free_bytes, gpu.supports_bfloat16, _ = first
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


def weights(plan):
    return {part.tier: part.num_bytes for part in plan.parts if part.name == "weights"}


@pytest.mark.parametrize(
    ("model", "card", "count"),
    [("OPT-30B", "T4", 4), ("LLaMA-33B", "A100", 1), ("LLaMA-65B", "A10G", 4)],
)
def test_what_overflows_the_cards_streams_from_ram(plan_on, model, card, count):
    plan = plan_on(model, card, [1] * count)
    assert plan.fits and plan.ranks == count and not any(part.tier == "disk" for part in plan.parts)
    assert all(0.85 <= used / (CARDS[card][0] * GiB) <= 1 for used in plan.planned_peak.vram)
    assert (
        sum(weights(plan).values()) == pytest.approx(2 * plan.parameters, rel=0.02)
        and weights(plan)["ram"]
    )
    assert plan.planned_peak.ram < weights(plan)["ram"] + 3 * count * GiB


@pytest.mark.parametrize(("card", "count"), [("A10G", 4), ("A10G", 8), ("A100", 2)])
def test_mpt_30b_sits_in_vram(plan_on, card, count):
    plan = plan_on("MPT-30B", card, [1] * count)
    assert plan.fits and plan.ranks == count and list(weights(plan)) == ["vram"]


def test_a_partly_used_card_gets_fewer_blocks(plan_on):
    plan = plan_on("MPT-30B", "A100", [1, 0.72])
    counts = [len(member.shard_spec.blocks) for member in plan.layout.members]
    assert plan.parallel == "pipeline" and counts[0] > 1.2 * counts[1]
    assert (
        weights(plan).get("ram", 0) <= 50432 * 7168 * 2
    )  # at most the embedding, which is read by row


def test_gpus_that_do_not_help_are_left_alone(plan_on):
    assert plan_on("LLaMA-1B", "A100", [1, 1]).ranks == 1
    with pytest.raises(InputError, match="4 ranks on this host, and GPUs for 2"):
        plan_on("LLaMA-1B", "A100", [1, 1], ranks=4)


def test_ranks_share_the_hosts_ram_and_its_minimum_works(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["LLaMA-1B"]))
    for parallel in ("tensor", "pipeline"):
        options = {"ranks": 2, "parallel": parallel, "device": "cpu", "prompt_tokens": 64}
        short = outsize.plan(tmp_path, ram="100MiB", **options)
        assert not short.fits
        for ram_bytes in (short.minimum.ram + 8 * MiB, short.minimum.ram + GiB):
            plan = outsize.plan(tmp_path, ram=ram_bytes, **options)
            own = [member.plan.planned_peak.ram for member in plan.layout.members]
            assert plan.fits and 0.9 * ram_bytes < sum(own) == plan.planned_peak.ram <= ram_bytes


@given(
    st.lists(st.integers(1, 9), min_size=3, max_size=7),
    st.lists(st.integers(0, 30), min_size=2, max_size=3),
)
def test_no_other_cut_is_better(sizes, rooms):
    def cost(stages):
        loads = [sum(sizes[index] for index in stage) for stage in stages]
        return sum(
            (load + 8 * max(0, load - room)) ** 2 for load, room in zip(loads, rooms, strict=True)
        )

    cuts = combinations(range(1, len(sizes)), len(rooms) - 1)
    every = [[range(*ends) for ends in pairwise([0, *cut, len(sizes)])] for cut in cuts]
    stages = cut_stages(sizes, [StageCapacity(room, 1, 1 / 8) for room in rooms], len(sizes) - 1)
    assert stages in every and cost(stages) == min(map(cost, every))
