"""Plans for machines that the tests do not have, from the real models' traces."""

import json
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.checkpoints import LLAMA_1B, OPT_6_7B
from outsize.options import Options
from outsize.planner.hardware import NETWORK, Hardware, Processor
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.plan import Tier, total
from outsize.planner.training.costs import exchange_rate
from outsize.planner.training.plan import TrainJob
from outsize.planner.training.streamed import plan_streamed
from outsize.train.config import TrainConfig
from outsize.train.planning import plan_training
from outsize.train.setup import prepare_training
from outsize.utils.reporter import Reporter
from outsize.utils.units import GiB, MiB, TiB
from tests.support.gpu_double import GpuDouble

OPT_66B = OPT_6_7B | {
    "hidden_size": 9216,
    "word_embed_proj_dim": 9216,
    "ffn_dim": 36864,
    "num_hidden_layers": 64,
    "num_attention_heads": 72,
}
LLAMA_30B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 6656,
    "intermediate_size": 17920,
    "num_hidden_layers": 60,
    "num_attention_heads": 52,
    "vocab_size": 32000,
}


def prepare(folder, config, vram_gib, ram_gib, link_rate, **train_config):
    (folder / "config.json").write_text(json.dumps(config))
    gpu = GpuDouble()
    gpu.context_bytes = GiB * 2 // 3
    gpu.total_bytes = int(vram_gib * GiB)
    gpu.free_bytes = gpu.total_bytes
    with (
        mock.patch("outsize.inference.startup.environment.choose_accelerator", return_value=gpu),
        mock.patch(
            "outsize.inference.startup.environment.ram_total_and_free",
            return_value=(ram_gib * GiB, ram_gib * GiB),
        ),
        mock.patch("outsize.backend.rates.gpu_rates", return_value=[7e14, 3e12, link_rate]),
    ):
        setup = prepare_training(
            folder,
            Options(disk=0),
            TrainConfig(seq_len=2048, **train_config),
            Reporter(),
            planning_only=True,
        )
    cpu = Processor("host", ram_gib * GiB, ram_gib * GiB, 2e12, 2e11, 1e11)
    card = Processor("card", gpu.total_bytes, gpu.free_bytes, 7e14, 3e12, link_rate)
    hardware = replace(setup.environment.hardware, cpu=cpu, gpu=card)
    return replace(setup, environment=replace(setup.environment, hardware=hardware))


def assert_fits_without_disk(plan, vram_gib, ram_gib):
    assert plan.fits
    assert plan.planned_peak.within(MemoryUsage(ram_gib * GiB, (int(vram_gib * GiB),), disk=0))
    assert total(plan.parts, Tier.DISK) == 0
    assert plan.written_bytes_per_step == 0
    assert plan.read_bytes_per_step == 0


def test_opt_66b_fits_two_hosts_of_eight_h100(tmp_path):
    setup = prepare(tmp_path, OPT_66B, 79.17, 1000, 5e10, batch=64)
    plan = plan_training(setup, hosts=(2, 8))
    assert_fits_without_disk(plan, 79.17, 1000)
    assert plan.parameters == 65_719_701_504
    assert plan.ranks == 16
    state = [part for part in plan.parts if part.name in ("weights", "moments", "gradients")]
    state_bytes = 16 * total(state, Tier.VRAM) + 2 * total(state, Tier.RAM)
    assert state_bytes == pytest.approx(16 * plan.parameters, rel=0.001)


def test_offload_is_on_only_when_needed_and_sums_the_hosts_ranks(tmp_path):
    setup = prepare(tmp_path, OPT_6_7B, 22, 96, 1.2e10, batch=16)
    roomy, tight, over = (plan_training(setup, hosts=hosts) for hosts in ((4, 4), (2, 2), (1, 4)))
    assert roomy.fits
    assert not roomy.layout.offloads
    assert tight.fits
    assert tight.layout.offloads
    assert 4 * tight.parameters / 2 < tight.planned_peak.ram < 16 * tight.parameters / 2
    assert over.planned_peak.ram > 1.5 * tight.planned_peak.ram


@pytest.mark.parametrize("ram_gib", [1900, 400])
def test_a_70b_on_eight_cards_offloads_only_what_they_cannot_hold(ram_gib, tmp_path):
    config = LLAMA_30B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    plan = plan_training(prepare(tmp_path, config, 79.6, ram_gib, 5e10), hosts=(1, 8))
    state = [part for part in plan.parts if part.name in ("weights", "moments", "gradients")]
    state_bytes = 8 * total(state, Tier.VRAM) + total(state, Tier.RAM)
    assert state_bytes == pytest.approx(16 * plan.parameters, rel=0.001)
    block_shard_bytes = 16 * plan.parameters / 80 / 8
    assert 0 <= plan.budget.vram[0] - plan.planned_peak.vram[0] < block_shard_bytes
    assert plan.fits == (ram_gib == 1900)


def test_pretraining_32b_fills_a_gh200s_two_memories(tmp_path):
    plan = plan_training(
        prepare(tmp_path, LLAMA_30B, 94.88, 447, 3.4e11, batch=512, from_scratch=True)
    )
    assert_fits_without_disk(plan, 94.88, 447)
    assert 16 * plan.parameters > 447 * GiB
    assert plan.bottleneck == "arithmetic"


def test_ranks_on_several_hosts_exchange_at_the_networks_rate():
    processor = Processor("any", GiB, GiB, flop_rate=1e12, memory_rate=1e12, feed_rate=5e10)
    hardware = Hardware(processor, threads=8, kernels=None, disk_rate=1e9, gpu=processor)
    on_one_host = TrainJob(rows=16, seq_len=64, ranks=8, local_ranks=8)
    assert exchange_rate(on_one_host, hardware) == 5e10
    assert exchange_rate(replace(on_one_host, ranks=16), hardware) == NETWORK.byte_rate == 10e9


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    config = LLAMA_1B | {"model_type": "llama", "dtype": "bfloat16"}
    setup = prepare(tmp_path_factory.mktemp("config"), config, 24, 64, 1.2e10)
    return setup.trace(2048).shapes, setup.environment.hardware


@given(
    ram=st.integers(0, 20 * GiB), vram=st.none() | st.integers(0, 20 * GiB), rows=st.integers(1, 9)
)
def test_a_plan_keeps_to_its_budget_and_its_minimum_works(problem, ram, vram, rows):
    shapes, hardware = problem
    if vram is None:
        hardware = replace(hardware, gpu=None)
    job = TrainJob(rows, seq_len=2048)
    overheads = Overheads(
        runtime_bytes=400 * MiB, workspace_bytes=0, gpu_context_bytes=GiB if hardware.gpu else 0
    )
    budget = MemoryUsage(ram, (vram,) if hardware.gpu else (), disk=TiB)

    plan = plan_streamed(shapes, job, hardware, overheads, budget)
    assert plan.fits == plan.planned_peak.within(budget)
    if plan.minimum.within(budget):
        assert plan.fits
    moments_bytes = sum(part.num_bytes for part in plan.parts if part.name == "moments")
    assert moments_bytes >= 8 * shapes.parameters
    assert plan_streamed(shapes, job, hardware, overheads, plan.minimum).fits
