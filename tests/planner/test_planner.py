"""Properties of inference plans on one device, for random models, jobs and machines."""

from dataclasses import dataclass, replace

from hypothesis import given
from hypothesis import strategies as st

from outsize.planner.hardware import Hardware, Processor
from outsize.planner.inputs import (
    ChunkShape,
    ExpertShape,
    InferenceJob,
    KVLayer,
    MemoryUsage,
    ModelShapes,
    Overheads,
    SlabShape,
)
from outsize.planner.plan import Plan, Tier
from outsize.planner.planner import make_plan
from outsize.planner.shortfall import describe_shortfall
from outsize.utils.units import GiB, MiB, TiB

# These are stated again here, so that the planner's sums are checked independently.
PAGE_TOKENS = 32
STAGING_SLOTS = 3


@dataclass(frozen=True)
class Problem:
    """All the arguments of `make_plan` but the budget."""

    shapes: ModelShapes
    job: InferenceJob
    hardware: Hardware
    overheads: Overheads

    @property
    def device(self) -> Tier:
        return Tier.VRAM if self.hardware.gpu else Tier.RAM

    def plan(self, ram_bytes: int, vram_bytes: int = 0, disk_bytes: int = TiB) -> Plan:
        budget = MemoryUsage(ram_bytes, (vram_bytes,) if self.hardware.gpu else (), disk_bytes)
        return make_plan(self.shapes, self.job, self.hardware, self.overheads, budget)

    def minimum(self) -> tuple[int, int]:
        """Return the least RAM and VRAM that the planner says the job needs."""
        minimum = self.plan(0, 0).minimum
        return minimum.ram, sum(minimum.vram)


# Strategies are built once, since building and validating them takes longer than planning.
SLAB_BYTES = st.integers(1, 8 * MiB)
BLOCK_SLABS = st.lists(SLAB_BYTES, min_size=1, max_size=12)
EXPERT_PAGES = st.none() | st.integers(1, 3000)
TABLE_SLABS = st.lists(SLAB_BYTES, max_size=4)
WINDOWS = st.sampled_from([None, None, 500])
IO_MODES = st.sampled_from(["auto", "direct", "cached"])
AMOUNTS = st.integers(0, 3000).map(lambda mebibytes: mebibytes * MiB)


def draw_shapes(draw, prompt_tokens):
    block = [SlabShape(size, size // 2, share=1) for size in draw(BLOCK_SLABS)]
    table = [SlabShape(size, size // 2, share=0) for size in draw(TABLE_SLABS)]
    num_blocks = draw(st.integers(1, 30))
    slabs = (*table, *block * num_blocks)

    experts = ()
    if num_pages := draw(EXPERT_PAGES):
        size = 4096 * num_pages
        layer = ExpertShape(16, 0.125, size // 2, size, size, size + 8192, min(size, 8 * MiB))
        experts = (layer,) * num_blocks

    token_bytes = draw(st.integers(0, 16_000))
    layer = KVLayer(token_bytes=token_bytes, row_bytes=token_bytes, window=draw(WINDOWS))

    state_bytes = draw(st.integers(1000, 90_000))
    chunk_sizes = [size for size in (64, 128, 256, 512) if size < prompt_tokens]
    chunk_sizes.append(min(prompt_tokens, 1024))
    chunks = tuple(
        ChunkShape(size, working_bytes=10 * size * state_bytes, paused_bytes=size * state_bytes)
        for size in chunk_sizes
    )
    return ModelShapes(
        parameters=sum(slab.num_weights for slab in slabs),
        weights_bytes=sum(slab.num_bytes for slab in slabs),
        slabs=slabs,
        block_slabs=(len(block),) * num_blocks,
        fixed_bytes=draw(st.integers(0, MiB)),
        kv_bytes_per_token=token_bytes * num_blocks,
        kv_layers=(layer,) * num_blocks,
        chunks=chunks,
        attention_flops=200_000,
        experts=experts,
    )


def draw_hardware(draw):
    def rate(slowest):
        return slowest * draw(st.integers(1, 30))

    memory_rate = rate(4e9)
    cpu = Processor(
        name="CPU",
        total_bytes=64 * GiB,
        free_bytes=draw(st.integers(1, 8)) * GiB // 2,
        flop_rate=rate(2e10),
        memory_rate=memory_rate,
        feed_rate=memory_rate / 2,
    )
    gpu = None
    if draw(st.booleans()):
        gpu = Processor(
            name="GPU",
            total_bytes=80 * GiB,
            free_bytes=80 * GiB,
            flop_rate=rate(1e13),
            memory_rate=rate(2e11),
            feed_rate=rate(4e9),
        )
    return Hardware(cpu, threads=4, kernels="avx2", disk_rate=rate(6e7), gpu=gpu)


@st.composite
def problems(draw):
    prompt_tokens = draw(st.integers(1, 9000))
    shapes = draw_shapes(draw, prompt_tokens)
    hardware = draw_hardware(draw)
    job = InferenceJob(
        context_tokens=prompt_tokens + 100,
        prompt_tokens=prompt_tokens,
        io=draw(IO_MODES),
        uses_scratch=draw(st.booleans()),
    )
    runtime_bytes = draw(st.integers(200, 900)) * MiB
    overheads = Overheads(
        runtime_bytes=runtime_bytes,
        workspace_bytes=10 * MiB,
        gpu_context_bytes=400 * MiB if hardware.gpu else 0,
        startup_peak_bytes=runtime_bytes + draw(st.integers(-99, 99)) * MiB,
    )
    return Problem(shapes, job, hardware, overheads)


def bytes_used_by(plan, problem):
    """Add up, in each tier, what an engine that follows the plan's layout would allocate."""
    shapes = problem.shapes
    overheads = problem.overheads
    device = problem.device
    layout = plan.layout
    used = {
        Tier.RAM: overheads.runtime_bytes + layout.ram_slots * layout.slot_bytes,
        Tier.VRAM: overheads.gpu_context_bytes + layout.vram_slots * layout.slot_bytes,
        Tier.DISK: 0,
    }
    used[device] += shapes.fixed_bytes + overheads.workspace_bytes

    chunk = next(chunk for chunk in shapes.chunks if chunk.num_tokens == layout.chunk_tokens)
    used[device] += chunk.working_bytes + (layout.chunks_per_pass - 1) * chunk.paused_bytes

    for layer, tier in zip(shapes.kv_layers, layout.kv.tiers, strict=True):
        if layer.token_bytes:
            used[tier] += PAGE_TOKENS * layout.kv.pools[layer.window].num_pages * layer.token_bytes
    if any(tier is not device for tier in layout.kv.tiers):
        block_bytes = PAGE_TOKENS * layout.kv.block_pages * shapes.kv_layers[0].row_bytes
        used[device] += STAGING_SLOTS * block_bytes

    for slab, tier in zip(shapes.slabs, layout.tiers, strict=True):
        if tier is not Tier.DISK or problem.job.uses_scratch:
            used[tier] += slab.num_bytes

    for tier, pools in ((Tier.RAM, layout.ram_experts), (Tier.VRAM, layout.vram_experts)):
        used[tier] += sum(pool.num_slots * pool.slot_bytes for pool in pools)
    holds_all = any(pool.is_complete for pool in (*layout.ram_experts, *layout.vram_experts))
    if problem.job.uses_scratch and not holds_all:
        used[Tier.DISK] += sum(layer.num_experts * layer.num_bytes for layer in shapes.experts)
    if shapes.experts and not holds_all and not layout.ram_experts:
        assert layout.ram_slots and layout.chunks_per_pass == 1
    return used


@given(problems(), AMOUNTS, AMOUNTS, AMOUNTS, st.sampled_from([1, 1, 1, 3, 3, 100]))
def test_no_plan_that_fits_exceeds_its_budget(problem, ram_bytes, vram_bytes, disk_bytes, rows):
    problem = replace(problem, job=replace(problem.job, rows=rows, new_tokens=100))
    plan = problem.plan(ram_bytes, vram_bytes, disk_bytes)
    layout = plan.layout

    for layer in problem.shapes.kv_layers:
        if layer.token_bytes:
            pool = layout.kv.pools[layer.window]
            kept_tokens = layer.window if pool.drops else problem.job.context_tokens
            assert PAGE_TOKENS * pool.num_pages >= plan.batch * kept_tokens
    for slab, tier in zip(problem.shapes.slabs, layout.tiers, strict=True):
        if slab.share and tier is not problem.device:
            assert slab.num_bytes <= layout.slot_bytes

    used = bytes_used_by(plan, problem)
    peak = plan.planned_peak
    assert max(used[Tier.RAM], problem.overheads.startup_peak_bytes) <= peak.ram
    assert used[Tier.VRAM] <= sum(peak.vram)
    assert used[Tier.DISK] <= peak.disk
    is_within = peak.ram <= ram_bytes and sum(peak.vram) <= vram_bytes and peak.disk <= disk_bytes
    assert plan.fits == is_within


@given(problems(), AMOUNTS, AMOUNTS)
def test_any_budget_from_the_minimum_up_fits_and_much_less_does_not(problem, more_ram, more_vram):
    min_ram, min_vram = problem.minimum()
    assert problem.plan(min_ram, min_vram).fits
    assert problem.plan(min_ram + more_ram, min_vram + more_vram).fits

    short = problem.plan(min_ram - 48 * MiB, min_vram)
    assert not short.fits
    if min_ram % GiB:  # A whole number of GiB is written as that.
        assert f"--ram {min_ram // MiB}MiB" in describe_shortfall("model", short)


@given(problems(), AMOUNTS, AMOUNTS, AMOUNTS, AMOUNTS)
def test_more_memory_never_plans_slower(problem, ram, vram, more_ram, more_vram):
    min_ram, min_vram = problem.minimum()
    small = problem.plan(min_ram + ram // 8, min_vram + vram // 8)
    large = problem.plan(min_ram + (ram + more_ram) // 8, min_vram + (vram + more_vram) // 8)
    assert large.tokens_per_second >= small.tokens_per_second * (1 - 1e-9)
    assert large.first_token_seconds <= small.first_token_seconds * (1 + 1e-9)


@given(problems())
def test_a_model_that_fits_streams_nothing(problem):
    plan = problem.plan(60 * GiB, 60 * GiB)
    assert {*plan.layout.tiers, *plan.layout.kv.tiers} == {problem.device}
    on_gpu_only = ["kernel launches"] if problem.hardware.gpu else []
    assert plan.bottleneck in ["memory bandwidth", *on_gpu_only]


def worked_example(io, free_ram_bytes=GiB):
    """Return 800 MiB of weights in 100 slabs, on a disk that reads 1,000 MiB a second."""
    shapes = ModelShapes(
        parameters=0,
        weights_bytes=800 * MiB,
        slabs=(SlabShape(8 * MiB, 4 * MiB, share=1),) * 100,
        block_slabs=(10,) * 10,
        fixed_bytes=0,
        kv_bytes_per_token=0,
        kv_layers=(),
        chunks=(ChunkShape(num_tokens=8, working_bytes=0, paused_bytes=0),),
        attention_flops=0,
    )
    cpu = Processor("CPU", GiB, free_ram_bytes, flop_rate=1e11, memory_rate=2e10, feed_rate=1e10)
    return Problem(
        shapes=shapes,
        job=InferenceJob(context_tokens=16, prompt_tokens=8, io=io),
        hardware=Hardware(cpu, threads=2, kernels="avx2", disk_rate=1000 * MiB),
        overheads=Overheads(runtime_bytes=300 * MiB, workspace_bytes=0),
    )


def test_a_worked_example():
    # The runtime takes 300 MiB and the ring 35, so 200 MiB of weights stay and 600 stream.
    plan = worked_example("direct").plan(536 * MiB)
    assert plan.bottleneck == "disk"
    assert round(1 / plan.tokens_per_second, 6) == 0.6
    for start in range(0, 100, 20):  # They are spread evenly, so that the disk never idles.
        assert 4 <= plan.layout.tiers[start : start + 20].count(Tier.RAM) <= 6


def test_the_page_cache_is_used_only_if_it_can_hold_the_weights():
    assert worked_example("auto").plan(533 * MiB).layout.io == "direct"
    assert worked_example("auto", free_ram_bytes=8 * GiB).plan(533 * MiB).layout.io == "auto"


def test_a_draft_token_costs_the_experts_that_it_adds():
    """From the disk, a second token is nearly free for dense weights, and not for experts."""
    cpu = Processor("CPU", 8 * GiB, 2 * GiB, flop_rate=1e12, memory_rate=1e11, feed_rate=5e10)
    hardware = Hardware(cpu, threads=4, kernels="avx2", disk_rate=1e9)
    dense = ModelShapes(
        parameters=1,
        weights_bytes=1,
        slabs=(SlabShape(4 * MiB, 2 * MiB, share=1),) * 2048,
        block_slabs=(64,) * 32,
        fixed_bytes=0,
        kv_bytes_per_token=32,
        kv_layers=(KVLayer(token_bytes=1, row_bytes=1),) * 32,
        chunks=(ChunkShape(64, working_bytes=MiB, paused_bytes=0),),
        attention_flops=0,
        sequence_bytes=1024,
    )
    experts = (ExpertShape(64, 4 / 64, 2 * MiB, *[4 * MiB] * 4),) * 32
    mixture = replace(dense, slabs=dense.slabs[:32], block_slabs=(1,) * 32, experts=experts)
    job = InferenceJob(context_tokens=128, prompt_tokens=64, speculates=True)
    for shapes, low, high in ((dense, 1.0, 1.05), (mixture, 1.8, 2.5)):
        plan = Problem(shapes, job, hardware, Overheads(300 * MiB, 0)).plan(GiB)
        seconds = plan.layout.guesses.cold
        assert low <= seconds[2] / seconds[1] <= high
