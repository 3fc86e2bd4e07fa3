"""Mixtures on the Triton kernels, with all or some of their experts in VRAM."""

from bisect import bisect_left
from contextlib import closing
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from outsize.backend.kernels.portable import PortableKernels
from outsize.inference.startup.workload import Workload
from outsize.model.loaded_experts import LoadedExperts
from outsize.planner.plan import Tier
from outsize.utils.units import KiB
from tests.support import parity, tiny
from tests.support.parity import Placement, Recorder

PROMPT = parity.PROMPTS[2]
WORKLOAD = Workload.any_prompt(parity.CONTEXT)
SLAB_BYTES = 1 << 20


def never_one_by_one():
    return mock.patch.object(LoadedExperts, "mix", side_effect=AssertionError("the slow path"))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_with_all_experts_in_vram_a_step_is_one_graph(triton_gpu, model_type, tmp_path):
    reference = parity.reference(tiny.save_tiny(model_type, tmp_path), PROMPT[:3])
    builder = parity.prepare(tmp_path, gpu=triton_gpu.accelerator, slab_bytes=SLAB_BYTES)
    with (
        triton_gpu.running(),
        never_one_by_one(),
        parity.start(builder, Placement((Tier.VRAM,))) as engine,
    ):
        parity.assert_matches(parity.run(engine, Recorder(PROMPT[:3])), reference)
        (step,) = engine.runner.inference_model.recorded_steps._steps.values()
        assert len(step.calls) == 1


def weights_in_vram(plan):
    return sum(part.num_bytes for part in plan.parts if part[:2] == (Tier.VRAM, "weights"))


def with_a_third_in_vram(builder):
    """Return the builder with the least --vram that holds a third of the weights, and its plan."""

    def planned(vram_bytes):
        limited = builder.with_options(replace(builder.setup.options, vram=vram_bytes))
        return limited, limited.plan(WORKLOAD)

    def share_in_vram(vram_bytes):
        _, plan = planned(vram_bytes)
        return plan.fits * weights_in_vram(plan) / plan.weights_bytes

    most_bytes = builder.plan(WORKLOAD).planned_peak.vram[0]
    budgets = range(most_bytes - 8192 * KiB, most_bytes + 8192 * KiB, 4 * KiB)
    return planned(budgets[bisect_left(budgets, 1 / 3, key=share_in_vram)])


@pytest.mark.parametrize("cpu_tokens", [0, 4], ids=["copied", "multiplied in RAM"])
def test_a_quantized_hybrid_with_a_third_in_vram_gives_the_cpus_tokens(
    triton_gpu, cpu_tokens, tmp_path
):
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    tiny.save_tiny("qwen3_5_moe_text", tmp_path / "model", **sizes)
    prepare = partial(
        parity.prepare, tmp_path / "model", slab_bytes=SLAB_BYTES, quantize="int8", scratch=tmp_path
    )
    with parity.start(prepare(), parity.RESIDENT) as engine:
        on_cpu = parity.run(engine, Recorder(PROMPT))
    # The native kernels round the activations of a quantized product, and PyTorch's do not.
    with (
        mock.patch(
            "outsize.inference.startup.rank_loader.cpu_kernels", return_value=PortableKernels()
        ),
        parity.start(prepare(), parity.RESIDENT) as engine,
    ):
        unrounded = parity.run(engine, Recorder(PROMPT))

    gpu = triton_gpu.accelerator
    with triton_gpu.running(), never_one_by_one():
        builder, plan = with_a_third_in_vram(prepare(gpu=gpu))
        assert weights_in_vram(plan) < 0.36 * plan.weights_bytes
        plan = replace(plan, layout=replace(plan.layout, cpu_tokens=cpu_tokens))
        with closing(builder.start(plan)) as engine:
            vram = engine.runner.experts.nearest
            first_slots = vram.policy.slots.copy()
            on_gpu = parity.run(engine, Recorder(PROMPT))
            assert gpu.peak_bytes() <= plan.planned_peak.vram[0] <= plan.budget.vram[0]
            assert engine.runner.inference_model.recorded_steps.num_replays
            assert (vram.policy.slots != first_slots).any()
    assert on_gpu.answer == on_cpu.answer
    parity.assert_close(on_gpu.logits, unrounded.logits, 0.1 if cpu_tokens else parity.TOLERANCE)
