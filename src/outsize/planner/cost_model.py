"""Estimates how long forward steps take, given the tiers of the weights and the KV cache."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from outsize.planner.experts import miss_rate
from outsize.planner.hardware import Hardware, Processor
from outsize.planner.inputs import InferenceJob, ModelShapes
from outsize.planner.launches import MAX_GRAPH_TOKENS, launch_seconds
from outsize.planner.placement import Placement, device_tier
from outsize.planner.plan import Tier
from outsize.utils.integers import ceil_div

_PYTHON_SECONDS_PER_BLOCK = 4e-4
# The CPU replays a small step of a packed model that is all resident.
_REPLAY_SECONDS_PER_BLOCK = 1.5e-4
_MAX_REPLAYED_TOKENS = 8

# When the CPU multiplies for a GPU, each matmul waits for the GPU and copies its input and output.
_HANDOVER_SECONDS_PER_BLOCK = 7e-4

# The step sizes at which the CPU is considered for the weights that are in RAM.
_CPU_MATMUL_TOKENS = (1, 2, 4, 8, 16, 32)

# The share of the draft tokens' arithmetic that does not hide behind the reading of weights.
_UNHIDDEN_SHARE = 0.5

# When experts are read from disk, this share of the reads or of the arithmetic, whichever is
# shorter, does not overlap the other.
_UNHIDDEN_EXPERTS_SHARE = 0.75

# The experts that draft tokens bring in displace others, of which this share are read again.
_DISPLACED_SHARE = 0.5

_ALL_TIERS = tuple(Tier)
_HOST_TIERS = (Tier.RAM, Tier.DISK)
_RAM_ONLY = (Tier.RAM,)
_DISK_ONLY = (Tier.DISK,)


class Timing(NamedTuple):
    """A duration, and the name of the resource that limits it."""

    seconds: float
    bottleneck: str


class _Step(NamedTuple):
    """The contents of a forward step. The counts can be averages over many steps."""

    num_tokens: float
    num_chunks: int
    num_decoding: float
    """How many sequences decode one token each. The other tokens are of prompts."""
    sequence_tokens: float
    """The typical length of a decoding sequence."""


class CostModel:
    """Times a job's forward steps for one placement of its weights and KV cache.

    Reads, copies and arithmetic overlap, so a step takes as long as the slowest of them.
    """

    def __init__(
        self,
        shapes: ModelShapes,
        job: InferenceJob,
        hardware: Hardware,
        placement: Placement,
        *,
        is_cached: bool,
    ) -> None:
        """Take the placement as it is now. With `is_cached`, disk reads hit the page cache."""
        # Each of the steps in flight has its own sequences, and this rank takes them in turn.
        self._job = replace(
            job, rows=ceil_div(job.rows, job.depth), batch=ceil_div(job.batch, job.depth)
        )
        self._shapes = shapes
        self._hardware = hardware
        self._is_cached = is_cached
        self._device = hardware.gpu or hardware.cpu
        self._python_seconds = _PYTHON_SECONDS_PER_BLOCK * len(shapes.block_slabs)
        is_resident = placement.holds_all_experts and not placement.streamed_tiers()
        is_lone_cpu = bool(hardware.kernels) and not (hardware.gpu or hardware.link)
        self._replays = is_resident and is_lone_cpu and shapes.is_paged

        placed_slabs = list(zip(shapes.slabs, placement.slab_tiers, strict=True))
        self._flops_per_token = sum(2 * slab.num_weights * slab.share for slab in shapes.slabs)
        self._ram_flops_per_token = sum(
            2 * slab.num_weights * slab.share for slab, tier in placed_slabs if tier is Tier.RAM
        )
        # Slabs and layers that are alike are grouped, since a plan times many steps.
        self._bytes_by_tier_and_share: Counter[tuple[Tier, float]] = Counter()
        for slab, tier in placed_slabs:
            self._bytes_by_tier_and_share[tier, slab.share] += slab.num_bytes
        self._add_experts(placement)
        self._can_capture = (
            shapes.is_paged
            and not (shapes.exchanges or job.kept_tokens or placement.has_offloaded_kv())
            and all(tier is Tier.VRAM for slab, tier in placed_slabs if slab.share)
        )
        """Whether a GPU's decode steps can be CUDA graphs."""
        self._kv_layer_counts = Counter(zip(placement.kv_tiers, shapes.kv_layers, strict=True))

        self.attends_on_cpu = self._should_attend_on_cpu()
        """Whether decoding attends to offloaded pages on the CPU, rather than on the GPU."""
        self.cpu_tokens = self._max_cpu_matmul_tokens()
        """With a GPU, the largest step in which the CPU multiplies the weights that are in RAM."""

    def _add_experts(self, placement: Placement) -> None:
        """Count the experts' arithmetic, and find the share of them that the caches hold."""
        layers = self._shapes.experts
        self._expert_bytes_by_share = Counter[float]()
        for layer in layers:
            self._expert_bytes_by_share[layer.share] += layer.num_experts * layer.num_bytes
        all_bytes = max(1, placement.all_experts_bytes)
        self._share_in_vram = placement.held_expert_bytes(Tier.VRAM) / all_bytes
        self._share_held = placement.held_expert_bytes(Tier.VRAM, Tier.RAM) / all_bytes
        flops = sum(2 * layer.num_weights * layer.num_chosen for layer in layers)
        self._flops_per_token += flops
        self._ram_flops_per_token += flops * (self._share_held - self._share_in_vram)
        self._rereads_experts = any(
            pool.num_slots < layers[pool.layers[0]].num_experts
            for pool in placement.expert_pools[Tier.RAM]
        )
        """Whether the cache is too small to keep a layer's experts for a step's later chunks."""

    def decode(self) -> Timing:
        """Time one new token of a single sequence."""
        return self._time_step(self._lone_sequence_step(1), self._is_cached)

    def verify_seconds(self, num_tokens: int, *, is_cached: bool) -> float:
        """Return the time of a step in which all but one of `num_tokens` are draft tokens."""
        unhidden_flops = _UNHIDDEN_SHARE * (num_tokens - 1) * self._flops_per_token
        timing = self._time_step(self._lone_sequence_step(num_tokens), is_cached)
        seconds = timing.seconds + unhidden_flops / self._device.flop_rate
        if is_cached:
            return seconds
        added_bytes = self._expert_bytes(num_tokens, _DISK_ONLY) - self._expert_bytes(1, _DISK_ONLY)
        return seconds + _DISPLACED_SHARE * added_bytes / self._hardware.disk_rate

    def prefill_seconds(self, chunk_tokens: int, chunks_per_step: int) -> float:
        """Return the time to the first token. The first step finds the page cache empty."""

        def step_seconds(num_tokens: int, is_cached: bool) -> float:
            if not num_tokens:
                return 0
            num_chunks = ceil_div(num_tokens, chunk_tokens)
            step = _Step(num_tokens, num_chunks, num_decoding=0, sequence_tokens=0)
            return self._time_step(step, is_cached).seconds

        prompt_tokens = self._job.prompt_tokens
        step_tokens = min(chunk_tokens * chunks_per_step, prompt_tokens)
        num_later_steps, leftover_tokens = divmod(prompt_tokens - step_tokens, step_tokens)

        later_seconds = step_seconds(step_tokens, self._is_cached)
        first_seconds = max(step_seconds(step_tokens, is_cached=False), later_seconds)
        leftover_seconds = step_seconds(leftover_tokens, self._is_cached)
        return first_seconds + leftover_seconds + num_later_steps * later_seconds

    def batch(self, chunk_tokens: int, step_tokens: int) -> Timing:
        """Time a job of many sequences, as seconds for each of its new tokens.

        Steps mix prefill and decoding until the last prompt is in. In the tail that follows, the
        sequences that are left only decode, for as many steps as an answer has tokens.
        """
        job = self._job
        sequence_tokens = job.prompt_tokens + job.new_tokens / 2
        num_in_tail = self._num_in_tail(step_tokens)

        all_tokens = job.rows * (job.prompt_tokens + job.new_tokens)
        mixed_tokens = all_tokens - num_in_tail * job.new_tokens
        # However large a step may be, a sequence holds its slot in the batch until it finishes.
        num_earlier_batches = ceil_div(job.rows, job.batch) - 1
        num_mixed_steps = max(mixed_tokens / step_tokens, num_earlier_batches * job.new_tokens, 1)
        mean_step_tokens = mixed_tokens / num_mixed_steps
        mixed_step = _Step(
            num_tokens=max(1, mean_step_tokens),
            num_chunks=math.ceil(mean_step_tokens / chunk_tokens),
            num_decoding=(job.rows - num_in_tail) * job.new_tokens / num_mixed_steps,
            sequence_tokens=sequence_tokens,
        )
        tail_step = _Step(
            num_tokens=num_in_tail,
            num_chunks=1,
            num_decoding=num_in_tail,
            sequence_tokens=sequence_tokens,
        )
        # A pipeline's stage waits while the first step reaches it, or the last one leaves.
        num_idle_steps = 1 - 1 / job.depth

        mixed = self._time_steps(mixed_step, num_mixed_steps + num_idle_steps)
        tail = self._time_steps(tail_step, job.new_tokens)
        seconds_per_token = (mixed.seconds + tail.seconds) / (job.rows * job.new_tokens)
        return Timing(seconds_per_token, max(mixed, tail).bottleneck)

    def _num_in_tail(self, step_tokens: int) -> float:
        """Return how many sequences decode in an average step after the last prompt is in."""
        job = self._job
        # What the steps can take in the time that one sequence decodes.
        tokens_per_lifetime = job.new_tokens * step_tokens
        num_running: float = job.batch
        if job.rows > job.batch:
            num_sustained = tokens_per_lifetime / (job.prompt_tokens + job.new_tokens)
            num_running = min(job.batch, max(1, num_sustained))
        num_at_start = min(num_running, tokens_per_lifetime / job.prompt_tokens)
        # Sequences that started at different steps also finish at different steps.
        stagger = min(1.0, num_running * job.prompt_tokens / step_tokens / job.new_tokens)
        return max(1.0, num_at_start * (1 - stagger / 2))

    def _should_attend_on_cpu(self) -> bool:
        gpu = self._hardware.gpu
        if gpu is None or not self._shapes.is_paged or self._job.kept_tokens:
            return False
        return self._hardware.cpu.memory_rate > gpu.feed_rate

    def _max_cpu_matmul_tokens(self) -> int:
        """Return the largest step for which multiplying in RAM beats sending weights to the GPU."""
        gpu = self._hardware.gpu
        if gpu is None or not self._hardware.kernels or not self._shapes.suits_cpu:
            return 0
        if self._shapes.exchanges:  # Several ranks would have to share the cores.
            return 0
        max_tokens = 0
        for num_tokens in _CPU_MATMUL_TOKENS:
            sending_seconds = self._weights_read_bytes(num_tokens, _RAM_ONLY) / gpu.feed_rate
            if self._cpu_matmul_seconds(num_tokens) < sending_seconds:
                max_tokens = num_tokens
        return max_tokens

    def _lone_sequence_step(self, num_tokens: int) -> _Step:
        prompt_tokens = self._job.prompt_tokens
        return _Step(num_tokens, num_chunks=1, num_decoding=1, sequence_tokens=prompt_tokens)

    def _time_steps(self, step: _Step, count: float) -> Timing:
        """Time `count` steps that are alike."""
        timing = self._time_step(step, self._is_cached)
        return Timing(count * timing.seconds, timing.bottleneck)

    def _time_step(self, step: _Step, is_cached: bool) -> Timing:
        """Time one forward step. The parts of its computation add up, and transfers overlap it."""
        hardware = self._hardware
        compute_parts = self._compute_parts(step)
        compute_seconds = sum(compute_parts.values())
        if not hardware.gpu:
            compute_seconds += step.num_chunks * self._python_seconds
        if self._replays and step.num_tokens <= _MAX_REPLAYED_TOKENS:
            saved_per_block = _PYTHON_SECONDS_PER_BLOCK - _REPLAY_SECONDS_PER_BLOCK
            compute_seconds -= saved_per_block * len(self._shapes.block_slabs)

        disk_bytes = self._weights_read_bytes(step.num_tokens, _DISK_ONLY)
        if self._rereads_experts:
            chunk_tokens = step.num_tokens / step.num_chunks
            disk_bytes += step.num_chunks * self._expert_bytes(chunk_tokens, _DISK_ONLY)
            disk_bytes -= self._expert_bytes(step.num_tokens, _DISK_ONLY)
        disk_bytes += self._kv_read_bytes(step, _DISK_ONLY)
        overlapped: dict[str, float] = {}
        if not is_cached:
            overlapped["disk"] = disk_bytes / hardware.disk_rate
        elif hardware.gpu:
            overlapped["page cache"] = disk_bytes / hardware.cpu.feed_rate
        else:  # The same threads copy and multiply, so the copy overlaps nothing.
            copy_seconds = disk_bytes / hardware.cpu.feed_rate
            compute_seconds += max(0.0, copy_seconds - disk_bytes / self._device.memory_rate)
            # This only names the bottleneck. It is doubled to outweigh "memory bandwidth", which
            # counts the same bytes.
            compute_parts["page cache"] = 2 * copy_seconds

        if hardware.gpu:
            overlapped["GPU link"] = self._gpu_link_seconds(step, hardware.gpu)
            if step.num_tokens <= self.cpu_tokens:
                cpu_seconds = self._cpu_matmul_seconds(step.num_tokens)
                compute_parts["CPU's memory bandwidth"] = cpu_seconds
                compute_seconds += cpu_seconds
            if self.attends_on_cpu:
                sequence_bytes = self._sequence_kv_bytes(step.sequence_tokens, _HOST_TIERS)
                compute_seconds += step.num_decoding * sequence_bytes / hardware.cpu.memory_rate

        if not is_cached and self._expert_bytes_by_share and self._share_held < 1:
            # The disk cannot run far ahead of the routers.
            unhidden_seconds = _UNHIDDEN_EXPERTS_SHARE * min(overlapped["disk"], compute_seconds)
            overlapped["disk"] += unhidden_seconds
            compute_seconds += unhidden_seconds

        overlapped[slowest(compute_parts)] = compute_seconds
        bottleneck = slowest(overlapped)
        return Timing(overlapped[bottleneck], bottleneck)

    def _compute_parts(self, step: _Step) -> dict[str, float]:
        """Return the seconds that the device spends on each resource in a step."""
        shapes = self._shapes
        # The first token's arithmetic is part of the rate at which the weights are read.
        flops = (step.num_tokens - 1) * self._flops_per_token
        num_prefilled = step.num_tokens - step.num_decoding
        flops += num_prefilled * shapes.attention_flops * self._job.prompt_tokens / 2
        flops += num_prefilled * self._cache_flops(self._job.prompt_tokens / 2)
        flops += step.num_decoding * self._cache_flops(step.sequence_tokens)

        chunk_tokens = step.num_tokens / step.num_chunks
        read_bytes = step.num_chunks * self._weights_read_bytes(chunk_tokens, _ALL_TIERS)
        read_bytes += self._kv_read_bytes(step, _ALL_TIERS)
        parts = {
            "arithmetic": flops / self._device.flop_rate,
            "memory bandwidth": read_bytes / self._device.memory_rate,
        }
        if self._hardware.gpu:
            parts["kernel launches"] = step.num_chunks * launch_seconds(
                shapes,
                is_captured=self._can_capture and step.num_tokens <= MAX_GRAPH_TOKENS,
                misses_experts=self._share_in_vram < 1,
            )
        if link := self._hardware.link:
            waiting_seconds = step.num_chunks * shapes.exchanges * link.latency_seconds
            sending_seconds = step.num_tokens * shapes.exchanged_bytes / link.byte_rate
            parts["links between ranks"] = waiting_seconds + sending_seconds
        return parts

    def _cache_flops(self, num_earlier_tokens: float) -> float:
        """Return one token's arithmetic in attention, in indexers and in recurrent layers."""
        flops = 0.0
        for (_, layer), count in self._kv_layer_counts.items():
            num_keys = min(num_earlier_tokens, layer.window or layer.max_keys or math.inf)
            flops += count * (layer.flops_per_token + layer.flops_per_key * num_keys)
        return flops

    def _gpu_link_seconds(self, step: _Step, gpu: Processor) -> float:
        """Return the time to send the GPU the weights and KV pages that the CPU leaves to it."""
        sent_tiers = _DISK_ONLY if step.num_tokens <= self.cpu_tokens else _HOST_TIERS
        weights_bytes = self._weights_read_bytes(step.num_tokens, sent_tiers)
        if self.attends_on_cpu:
            kv_bytes = self._prefill_kv_bytes(step, _HOST_TIERS)
        else:
            kv_bytes = self._kv_read_bytes(step, _HOST_TIERS)
        return (weights_bytes + kv_bytes) / gpu.feed_rate

    def _cpu_matmul_seconds(self, num_tokens: float) -> float:
        """Return the time for the CPU to multiply the weights that are in RAM, beside a GPU."""
        cpu = self._hardware.cpu
        handover_seconds = _HANDOVER_SECONDS_PER_BLOCK * len(self._shapes.block_slabs)
        reading_seconds = self._weights_read_bytes(num_tokens, _RAM_ONLY) / cpu.memory_rate
        arithmetic_seconds = (num_tokens - 1) * self._ram_flops_per_token / cpu.flop_rate
        return handover_seconds + reading_seconds + arithmetic_seconds

    def _weights_read_bytes(self, num_tokens: float, tiers: tuple[Tier, ...]) -> float:
        """Return the expected size of the weights in `tiers` that any of the tokens uses."""
        return self._expert_bytes(num_tokens, tiers) + sum(
            num_bytes * (1 - (1 - share) ** num_tokens)
            for (tier, share), num_bytes in self._bytes_by_tier_and_share.items()
            if tier in tiers
        )

    def _expert_bytes(self, num_tokens: float, tiers: tuple[Tier, ...]) -> float:
        """Return the expected size of the chosen experts that are found no nearer than `tiers`."""
        num_bytes = 0.0
        for share, all_bytes in self._expert_bytes_by_share.items():
            used_share = 1 - (1 - share) ** num_tokens
            beyond_vram = miss_rate(self._share_in_vram, used_share)
            on_disk = miss_rate(self._share_held, used_share)
            found = {
                Tier.VRAM: 1 - beyond_vram,
                Tier.RAM: beyond_vram - on_disk,
                Tier.DISK: on_disk,
            }
            num_bytes += all_bytes * used_share * sum(found[tier] for tier in tiers)
        return num_bytes

    def _kv_read_bytes(self, step: _Step, tiers: tuple[Tier, ...]) -> float:
        """Return the bytes of KV cache in `tiers` that a step's attention reads."""
        decode_bytes = step.num_decoding * self._sequence_kv_bytes(step.sequence_tokens, tiers)
        return decode_bytes + self._prefill_kv_bytes(step, tiers)

    def _prefill_kv_bytes(self, step: _Step, tiers: tuple[Tier, ...]) -> float:
        """Return the part of that which prompts read. On average a chunk follows half a prompt."""
        if step.num_tokens <= step.num_decoding:
            return 0
        return step.num_chunks * self._sequence_kv_bytes(self._job.prompt_tokens / 2, tiers)

    def _sequence_kv_bytes(self, num_tokens: float, tiers: tuple[Tier, ...]) -> float:
        """Return the bytes of KV cache in `tiers` that a sequence of `num_tokens` attends to."""
        kept_tokens = num_tokens
        if self._job.kept_tokens:
            _, kept_tokens = self._job.kept_tokens
        sizes = []
        for (tier, layer), count in self._kv_layer_counts.items():
            if tier in tiers:
                visible_tokens = min(num_tokens, layer.window or kept_tokens)
                if layer.max_keys and tier is device_tier(self._hardware):  # Else all are fetched.
                    visible_tokens = min(visible_tokens, layer.max_keys)
                sizes.append(count * (layer.sequence_bytes + layer.token_bytes * visible_tokens))
        return sum(sizes)


def slowest(seconds: dict[str, float]) -> str:
    """Return the name of the resource that takes the longest, or the first of those that tie."""
    return max(seconds, key=seconds.__getitem__)
