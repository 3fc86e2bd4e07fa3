from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from outsize.planner.hardware import Hardware, Processor
from outsize.planner.inputs import (
    ChunkShape,
    InferenceJob,
    KVLayer,
    MemoryUsage,
    ModelShapes,
    Overheads,
    SlabShape,
)
from outsize.planner.plan import Tier
from outsize.planner.planner import make_plan
from outsize.planner.shortfall import describe_shortfall
from outsize.utils.units import GiB, MiB, TiB


@st.composite
def problems(draw):
    """`make_plan`'s arguments, but for the budget."""
    slab_bytes = st.integers(1, 8 * MiB)
    block = [
        SlabShape(n, n // 2, draw(st.sampled_from([1, 1, 0.125])))
        for n in draw(st.lists(slab_bytes, min_size=1, max_size=12))
    ]
    table = [SlabShape(n, n // 2, 0) for n in draw(st.lists(slab_bytes, max_size=4))]
    num_blocks, per_token = draw(st.integers(1, 30)), draw(st.integers(0, 16_000))
    prompt_tokens, row_bytes = draw(st.integers(1, 9000)), draw(st.integers(1000, 90_000))
    sizes = [
        *(size for size in (64, 128, 256, 512) if size < prompt_tokens),
        min(prompt_tokens, 1024),
    ]
    slabs, context_tokens = (*table, *block * num_blocks), prompt_tokens + 100
    layer = KVLayer(per_token, per_token, draw(st.sampled_from([None, None, 500])))
    shapes = ModelShapes(
        sum(slab.num_weights for slab in slabs),
        sum(slab.num_bytes for slab in slabs),
        slabs,
        (len(block),) * num_blocks,
        draw(st.integers(0, MiB)),
        per_token * num_blocks,
        (layer,) * num_blocks,
        tuple(ChunkShape(size, 10 * size * row_bytes, size * row_bytes) for size in sizes),
        200_000,
    )

    def rate(least):
        return least * draw(st.integers(1, 30))

    memory_rate = rate(4e9)
    cpu = Processor(
        "CPU",
        64 * GiB,
        draw(st.integers(1, 8)) * GiB // 2,
        rate(2e10),
        memory_rate,
        memory_rate / 2,
    )
    gpu = (
        Processor("GPU", 80 * GiB, 80 * GiB, rate(1e13), rate(2e11), rate(4e9))
        if draw(st.booleans())
        else None
    )
    job = InferenceJob(
        context_tokens,
        prompt_tokens,
        draw(st.sampled_from(["auto", "direct", "cached"])),
        draw(st.booleans()),
    )
    runtime_bytes = draw(st.integers(200, 900)) * MiB
    overheads = Overheads(
        runtime_bytes,
        10 * MiB,
        400 * MiB * bool(gpu),
        runtime_bytes + draw(st.integers(-99, 99)) * MiB,
    )
    return shapes, job, Hardware(cpu, 4, "avx2", rate(6e7), gpu), overheads


amounts = st.integers(0, 3000).map(lambda mebibytes: mebibytes * MiB)


def plan_with(problem, ram, vram, disk=TiB):
    return make_plan(*problem, MemoryUsage(ram, (vram,) if problem[2].gpu else (), disk))


def minimum_of(problem):
    least = plan_with(problem, 0, 0).minimum
    return least.ram, sum(least.vram)


@given(problems(), amounts, amounts, amounts, st.sampled_from([1, 1, 3, 100]))
def test_no_plan_that_fits_exceeds_its_budget(problem, ram, vram, disk, rows):
    problem = problem[0], replace(problem[1], rows=rows, new_tokens=100), *problem[2:]
    (shapes, job, hardware, overheads), plan = problem, plan_with(problem, ram, vram, disk)
    layout, near = plan.layout, Tier.VRAM if hardware.gpu else Tier.RAM
    chunk = next(chunk for chunk in shapes.chunks if chunk.num_tokens == layout.chunk_tokens)
    used = {
        Tier.RAM: overheads.runtime_bytes + layout.ram_slots * layout.slot_bytes,
        Tier.VRAM: overheads.gpu_context_bytes + layout.vram_slots * layout.slot_bytes,
        Tier.DISK: 0,
    }
    used[near] += shapes.fixed_bytes + overheads.workspace_bytes
    kv_disk_bytes = 0
    for layer, home in zip(shapes.kv_layers, layout.kv.tiers, strict=True):
        if layer.token_bytes:
            pool = layout.kv.pools[layer.window]
            assert 32 * pool.num_pages >= plan.batch * (
                layer.window if pool.drops else job.context_tokens
            )
            kv_disk_bytes += 32 * pool.num_pages * layer.token_bytes * (home is Tier.DISK)
            used[home] += 32 * pool.num_pages * layer.token_bytes * (home is not Tier.DISK)
    block_bytes = 32 * layout.kv.block_pages * shapes.kv_layers[0].row_bytes
    used[near] += 3 * block_bytes * any(home is not near for home in layout.kv.tiers)
    used[near] += chunk.working_bytes + (layout.chunks_per_pass - 1) * chunk.paused_bytes
    for slab, home in zip(shapes.slabs, layout.tiers, strict=True):
        used[home] += slab.num_bytes
        assert home is near or not slab.share or slab.num_bytes <= layout.slot_bytes
    peak = plan.planned_peak
    assert max(used[Tier.RAM], overheads.startup_peak_bytes) <= peak.ram and used[Tier.VRAM] <= sum(
        peak.vram
    )
    assert used[Tier.DISK] * job.uses_scratch + kv_disk_bytes <= peak.disk
    assert plan.fits == (peak.ram <= ram and sum(peak.vram) <= vram and peak.disk <= disk)


@given(problems(), amounts, amounts)
def test_any_budget_from_the_minimum_up_fits(problem, more_ram, more_vram):
    ram, vram = minimum_of(problem)
    assert plan_with(problem, ram, vram).fits
    assert plan_with(problem, ram + more_ram, vram + more_vram).fits


@given(problems())
def test_the_minimum_is_near_the_least_that_fits(problem):
    ram, vram = minimum_of(problem)
    short = plan_with(problem, ram - 48 * MiB, vram)
    assert not short.fits
    assert f"--ram {ram // MiB}MiB" in describe_shortfall("model", short) or ram % GiB == 0


@given(problems(), amounts, amounts, amounts, amounts)
def test_more_memory_never_plans_slower(problem, ram, vram, more_ram, more_vram):
    min_ram, min_vram = minimum_of(problem)
    small = plan_with(problem, min_ram + ram // 8, min_vram + vram // 8)
    large = plan_with(problem, min_ram + (ram + more_ram) // 8, min_vram + (vram + more_vram) // 8)
    assert large.tokens_per_second >= small.tokens_per_second * (1 - 1e-9)
    assert large.first_token_seconds <= small.first_token_seconds * (1 + 1e-9)


@given(problems())
def test_a_model_that_fits_streams_nothing(problem):
    plan = plan_with(problem, 60 * GiB, 60 * GiB)
    assert {*plan.layout.tiers, *plan.layout.kv.tiers} == {
        Tier.VRAM if problem[2].gpu else Tier.RAM
    }
    assert plan.bottleneck == "memory bandwidth"


def test_a_worked_example():
    """800 MiB of weights, of which 200 stay: the other 600 take 0.6 s at 1,000 MiB/s."""
    shapes = ModelShapes(
        0,
        800 * MiB,
        (SlabShape(8 * MiB, 4 * MiB, 1),) * 100,
        (10,) * 10,
        0,
        0,
        (),
        (ChunkShape(8, 0, 0),),
        0,
    )
    hardware = Hardware(Processor("CPU", GiB, GiB, 1e11, 2e10, 1e10), 2, "avx2", 1000 * MiB)
    problem = shapes, InferenceJob(16, 8, "direct"), hardware, Overheads(300 * MiB, 0)
    plan = plan_with(problem, 536 * MiB, 0)  # 300 for the runtime, and 35 for the ring
    assert (plan.bottleneck, round(1 / plan.tokens_per_second, 6)) == ("disk", 0.6)
    for start in range(0, 100, 20):  # spread evenly, so that the disk never idles
        assert 4 <= plan.layout.tiers[start : start + 20].count(Tier.RAM) <= 6
    roomy = replace(hardware, cpu=replace(hardware.cpu, free_bytes=8 * GiB))
    assert (
        plan_with((shapes, InferenceJob(16, 8), hardware, problem[3]), 533 * MiB, 0).layout.io
        == "direct"
    )
    assert (
        plan_with((shapes, InferenceJob(16, 8), roomy, problem[3]), 533 * MiB, 0).layout.io
        == "auto"
    )
