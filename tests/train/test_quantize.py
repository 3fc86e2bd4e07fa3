"""LoRA with --quantize: its plan, a small run beside a GPU, and what it refuses."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch

import outsize
from outsize.errors import InputError
from outsize.options import Options
from outsize.planner.catalog.machines import find_machine
from outsize.planner.plan import Tier
from outsize.planner.training.plan import StateKind
from outsize.train.config import TrainConfig
from outsize.train.engine import TrainEngine
from outsize.train.planning import plan_training, require_trainable_plan
from outsize.train.setup import prepare_training
from outsize.utils.reporter import Reporter
from outsize.utils.units import GiB
from tests.support import tiny, training
from tests.train.test_gpu import gpu  # noqa: F401


def frozen_bytes(plan):
    return {part.tier: part.num_bytes for part in plan.parts if part.name == StateKind.FROZEN}


def test_a_4_bit_70b_needs_no_disk_beside_24_gib_of_vram_and_64_of_ram():
    options, machine = Options(quantize="int4", ram="64GiB"), find_machine("rtx-4090", "64GiB")
    setup = prepare_training(
        "meta-llama/Llama-3.1-70B",
        options,
        TrainConfig(lora=16),
        Reporter(),
        planning_only=True,
        machine=machine,
    )
    tables = 2 * 128256 * 8192
    stored_bytes = (70.55e9 - tables) * 18 / 32 + tables * 34 / 32
    plan = plan_training(setup)
    assert plan.fits and plan.planned_peak.vram[0] <= 24 * GiB and plan.planned_peak.ram <= 64 * GiB
    assert plan.read_bytes_per_step == plan.written_bytes_per_step == 0
    assert sum(frozen_bytes(plan).values()) == pytest.approx(stored_bytes, rel=1e-3)
    assert plan.weights_bytes == pytest.approx(stored_bytes, rel=0.02)

    setup = setup.with_options(replace(options, ram="96GiB"), find_machine("2xrtx-4090", "96GiB"))
    held = frozen_bytes(pair := plan_training(setup, hosts=(1, 2)))
    assert pair.fits and held[Tier.VRAM] + held[Tier.RAM] / 2 == pytest.approx(
        stored_bytes, rel=1e-3
    )


def test_a_small_copy_of_that_matches_peft(gpu, tmp_path):  # noqa: F811
    """The planner itself splits the base between VRAM and RAM."""
    model = training.save_tiny("llama", tmp_path / "model", num_hidden_layers=2)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q4_0" if ".layers." in name else "Q8_0"]
            weight.data = torch.from_numpy(
                gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind)
            )
    setup = training.prepare(tmp_path / "model", gpu, quantize="int4", lora=4)
    with training.small_pieces():
        setup = setup.with_options(replace(setup.options, vram=1))
        least = plan_training(setup)
        in_ram = sum(
            p.num_bytes for p in least.parts if p.tier is Tier.RAM and p.name in list(StateKind)
        )
        vram_bytes = least.planned_peak.vram[0] + in_ram - frozen_bytes(least)[Tier.RAM] // 2
        setup = setup.with_options(replace(setup.options, vram=vram_bytes))
        plan = plan_training(setup, split=(1, 1))
        require_trainable_plan(setup, plan)
        assert frozen_bytes(plan).keys() == {Tier.VRAM, Tier.RAM} and not plan.read_bytes_per_step
        setup.download()
        with closing(TrainEngine(setup, plan, None)) as run:
            run.export(tmp_path)
            outcome = training.train(run, setup, 3, tmp_path)
            assert gpu.peak_bytes() <= plan.planned_peak.vram[0] <= vram_bytes
    training.assert_matches(outcome, training.peft_reference(model, tmp_path, 3), drift=1e-2)


def test_only_an_adapter_trains(llama):
    with pytest.raises(InputError, match="--quantize int8 freezes the weights, so it needs --lora"):
        outsize.Trainer(llama, quantize="int8")


def test_resuming_notices_a_change(tmp_path):
    fixture, batch = Path(__file__).with_name("version_1"), next(training.batches(1))
    model, settings = (
        shutil.copytree(fixture / "model", tmp_path / "model"),
        {"lora": 2, "seq_len": 20, "lr": 1e-2},
    )
    with outsize.Trainer(model, quantize="int8", **settings) as trainer:
        trainer.step(*batch)
        trainer.save_checkpoint(out := tmp_path / "out")
        loss = trainer.evaluate(*batch)
    with outsize.Trainer(model, resume=out, quantize="int8", **settings) as trainer:
        assert trainer.evaluate(*batch) == loss
    with pytest.raises(InputError, match="--quantize int8, not none"):
        outsize.Trainer(model, resume=out, **settings)
    [manifest] = out.rglob("checkpoint.json")  # as it was before there was such a setting
    earlier = tiny.read_json(manifest)["settings"]
    tiny.edit_json(
        manifest, settings={name: value for name, value in earlier.items() if name != "quantize"}
    )
    with pytest.raises(InputError, match="--quantize none, not int8"):
        outsize.Trainer(model, resume=out, quantize="int8", **settings)
