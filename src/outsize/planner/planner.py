"""Shares a budget between weights that stay and the memory that makes prefill fast.

More memory never plans slower, because every share below only grows with the budget: prefill gets a fixed fraction of
what is spare until it has all it can use, and slabs become resident in one fixed order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from outsize.hardware.spec import Hardware
from outsize.planner.inputs import ChunkShape, Footprint, Job, Overheads, Shapes, SlabShape
from outsize.planner.plan import Layout, Part, Plan, Tier
from outsize.planner.speed import Speed
from outsize.units import KiB, MiB

RING_SLOTS = 4
_PAGE_BYTES = 4 * KiB
_SLAB_ALIGNMENT = 256
_PREFILL_SHARE = 1 / 3
_DEEPER_SHARE = 1 / 8  # of spare RAM, for up to RING_SLOTS more: a fast disk needs a longer queue to stay busy
_NEAR_ENOUGH = 1.01
# The measured runtime differs a little between processes, and a stated minimum has to work in the next one.
_JITTER_BYTES = 4 * MiB


def slab_bytes(hardware: Hardware) -> int:
    """Large enough to keep the processor busy for a call, and otherwise small, since the least budget holds a ring."""
    return 32 * MiB if hardware.gpu or hardware.threads > 16 else 8 * MiB


def padded(num_bytes: int) -> int:
    """What a resident slab takes."""
    return -(-num_bytes // _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT


@dataclass(frozen=True)
class _Prefill:
    chunk: ChunkShape
    chunks_per_pass: int
    slots: int
    slot_bytes: int

    @property
    def working_bytes(self) -> int:
        return self.chunk.working_bytes + (self.chunks_per_pass - 1) * self.chunk.paused_bytes

    @property
    def num_bytes(self) -> int:
        return self.working_bytes + self.slots * self.slot_bytes

    def seconds(self, speed: Speed, job: Job) -> float:
        return speed.prefill(job.prompt_tokens, self.chunk.num_tokens, self.chunks_per_pass)


def _prefills(shapes: Shapes, job: Job, slot_bytes: int) -> Iterator[_Prefill]:
    holding_slots = max(shapes.block_slabs, default=0) + RING_SLOTS
    for chunk in shapes.chunks:
        yield _Prefill(chunk, 1, RING_SLOTS, slot_bytes)
        count, most = 1, -(-job.prompt_tokens // chunk.num_tokens)
        while count < min(most, 256):
            count = min(2 * count, most)
            yield _Prefill(chunk, count, holding_slots, slot_bytes)


def _residence_order(slabs: Sequence[SlabShape]) -> list[int]:
    """The most used first. Any prefix is spread evenly over a pass, so that the disk never idles."""
    return sorted(range(len(slabs)), key=lambda index: (-slabs[index].share, index * 0.6180339887498949 % 1))


def _fill(homes: list[Tier], slabs: Sequence[SlabShape], tier: Tier, room_bytes: int, ring_bytes: int) -> None:
    """Moves slabs from disk to `tier`. If the ring's room would let all that stream stay, no ring is needed."""
    order = [index for index in _residence_order(slabs) if homes[index] is Tier.DISK]
    if sum(padded(slabs[index].num_bytes) for index in order if slabs[index].share) <= room_bytes + ring_bytes:
        room_bytes += ring_bytes
    for index in order:
        room_bytes -= padded(slabs[index].num_bytes)
        if room_bytes < 0:
            break
        homes[index] = tier


def _total(parts: Sequence[Part], tier: Tier) -> int:
    return sum(part.num_bytes for part in parts if part.tier is tier)


def _essentials(shapes: Shapes, overheads: Overheads, near: Tier) -> list[Part]:
    return [
        Part(Tier.RAM, "runtime", overheads.runtime_bytes),
        Part(Tier.VRAM, "runtime", overheads.gpu_context_bytes),
        Part(near, "weights", shapes.fixed_bytes),
        Part(near, "KV cache", shapes.kv_bytes),
        Part(near, "working", overheads.workspace_bytes),
    ]


def make_plan(shapes: Shapes, job: Job, hardware: Hardware, overheads: Overheads, budget: Footprint) -> Plan:
    slabs, near = shapes.slabs, Tier.VRAM if hardware.gpu else Tier.RAM
    # A direct read starts and ends on a page, and a slab does neither.
    slot_bytes = (max((slab.num_bytes for slab in slabs if slab.share), default=0) // _PAGE_BYTES + 3) * _PAGE_BYTES
    ring_bytes = RING_SLOTS * slot_bytes
    prefills = sorted(_prefills(shapes, job, slot_bytes), key=lambda prefill: prefill.num_bytes)
    parts = _essentials(shapes, overheads, near)
    least = {tier: _total(parts, tier) for tier in (Tier.RAM, Tier.VRAM)}
    least[near] += prefills[0].num_bytes
    least[Tier.RAM] += ring_bytes if hardware.gpu else 0
    limits = {Tier.RAM: budget.ram, Tier.VRAM: budget.vram[0] if hardware.gpu else 0}
    spare = {tier: max(0, limits[tier] - least[tier]) for tier in least}

    streamed = Speed(shapes, hardware, [Tier.DISK] * len(slabs), cached=False)
    fastest = min(prefill.seconds(streamed, job) for prefill in prefills)
    ample = next(prefill for prefill in prefills if prefill.seconds(streamed, job) <= fastest * _NEAR_ENOUGH)
    ample_bytes = ample.num_bytes - prefills[0].num_bytes
    prefill_bytes = min(int(spare[near] * _PREFILL_SHARE), ample_bytes)

    deeper_bytes = min(int(spare[Tier.RAM] * _DEEPER_SHARE), ring_bytes)

    homes = [Tier.DISK] * len(slabs)
    if hardware.gpu:
        _fill(homes, slabs, Tier.VRAM, spare[Tier.VRAM] - prefill_bytes, ring_bytes)
        _fill(homes, slabs, Tier.RAM, spare[Tier.RAM] - deeper_bytes, deeper_bytes)
    else:
        _fill(homes, slabs, Tier.RAM, spare[Tier.RAM] - prefill_bytes - deeper_bytes, ring_bytes + deeper_bytes)
    streams = {home for slab, home in zip(slabs, homes, strict=True) if slab.share and home is not near}

    # The page cache can keep the streamed weights if RAM could have held the whole job.
    needed_bytes = least[Tier.RAM] + sum(slab.num_bytes for slab in slabs if slab.share)
    needed_bytes += -(spare[Tier.VRAM] - prefill_bytes) if hardware.gpu else ample_bytes
    io = "direct" if job.io == "auto" and needed_bytes > 0.95 * hardware.cpu.free_bytes else job.io
    speed = Speed(shapes, hardware, homes, cached=io != "direct")
    affordable = [prefill for prefill in prefills if prefill.num_bytes <= prefills[0].num_bytes + prefill_bytes]
    prefill = min(affordable, key=lambda prefill: prefill.seconds(speed, job))

    slots = dict.fromkeys((Tier.RAM, Tier.VRAM), 0)
    slots[Tier.RAM] = RING_SLOTS if hardware.gpu else 0  # a GPU loads through them even when nothing streams
    slots[near] = prefill.slots if streams else 0
    slots[Tier.RAM] += deeper_bytes // slot_bytes if Tier.DISK in streams else 0
    parts.append(Part(near, "working", prefill.working_bytes))
    parts += [Part(tier, "read-ahead", count * slot_bytes) for tier, count in slots.items()]
    parts += [Part(home, "weights", padded(slab.num_bytes)) for slab, home in zip(slabs, homes, strict=True)]

    def footprint(ram_bytes: int, vram_bytes: int, disk_bytes: int) -> Footprint:
        ram_bytes = max(ram_bytes, overheads.startup_peak_bytes)
        return Footprint(ram_bytes, (vram_bytes,) if hardware.gpu else (), disk_bytes if job.uses_scratch else 0)

    def steady(num_bytes: int) -> int:
        return -(-(num_bytes + _JITTER_BYTES) // MiB) * MiB

    peak = footprint(_total(parts, Tier.RAM), _total(parts, Tier.VRAM), _total(parts, Tier.DISK))
    least_ram_bytes = max(least[Tier.RAM], overheads.startup_peak_bytes)
    decode_seconds, bottleneck = speed.decode(job.prompt_tokens)
    return Plan(
        fits=peak.within(budget),
        parameters=shapes.parameters,
        weights_bytes=shapes.weights_bytes,
        active_bytes=int(sum(slab.num_bytes * slab.share for slab in slabs)),
        kv_bytes_per_token=shapes.kv_bytes_per_token,
        context_tokens=job.context_tokens,
        prompt_tokens=job.prompt_tokens,
        budget=budget,
        planned_peak=peak,
        minimum=footprint(steady(least_ram_bytes), steady(least[Tier.VRAM]), sum(padded(s.num_bytes) for s in slabs)),
        first_token_seconds=prefill.seconds(speed, job),
        tokens_per_second=1 / decode_seconds,
        bottleneck=bottleneck,
        parts=_merged(parts),
        layout=Layout(
            tuple(homes), prefill.chunk.num_tokens, prefill.chunks_per_pass,
            slots[Tier.RAM], slots[Tier.VRAM], slot_bytes, io,
        ),
    )  # fmt: skip


def _merged(parts: Sequence[Part]) -> tuple[Part, ...]:
    totals: dict[tuple[Tier, str], int] = {}
    for tier, name, num_bytes in parts:
        totals[tier, name] = totals.get((tier, name), 0) + num_bytes
    return tuple(Part(*key, num_bytes) for key, num_bytes in totals.items() if num_bytes)
