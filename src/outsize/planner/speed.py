"""How long a pass over the weights takes, given where they live."""

from collections import Counter
from collections.abc import Sequence

from outsize.hardware.spec import Hardware
from outsize.planner.inputs import Shapes
from outsize.planner.plan import Tier

_PYTHON_SECONDS_PER_BLOCK = 4e-4


class Speed:
    """Reads, copies and arithmetic overlap, so a pass takes as long as the slowest of them."""

    def __init__(self, shapes: Shapes, hardware: Hardware, homes: Sequence[Tier], cached: bool) -> None:
        self._shapes, self._hardware, self._cached = shapes, hardware, cached
        self._processor = hardware.gpu or hardware.cpu
        self._python_seconds = _PYTHON_SECONDS_PER_BLOCK * len(shapes.block_slabs)
        self._flops_per_token = sum(2 * slab.num_weights * slab.share for slab in shapes.slabs)
        self._bytes: Counter[tuple[Tier, float]] = Counter()
        for slab, home in zip(shapes.slabs, homes, strict=True):
            self._bytes[home, slab.share] += slab.num_bytes

    def _touched_bytes(self, num_tokens: int, *tiers: Tier) -> float:
        return sum(
            num_bytes * (1 - (1 - share) ** num_tokens)
            for (tier, share), num_bytes in self._bytes.items()
            if tier in tiers
        )

    def _feed_seconds(self, num_tokens: int, cached: bool) -> dict[str, float]:
        hardware, disk_bytes = self._hardware, self._touched_bytes(num_tokens, Tier.DISK)
        if cached:
            seconds = {"page cache": disk_bytes / hardware.cpu.feed_rate}
        else:
            seconds = {"disk": disk_bytes / hardware.disk_rate}
        if hardware.gpu:
            seconds["GPU link"] = self._touched_bytes(num_tokens, Tier.RAM, Tier.DISK) / hardware.gpu.feed_rate
        return seconds

    def decode(self, context_tokens: int) -> tuple[float, str]:
        """Seconds for a token, and what limits them."""
        read_bytes = self._touched_bytes(1, *Tier) + self._shapes.kv_bytes_per_token * context_tokens
        seconds = self._feed_seconds(1, self._cached)
        compute = read_bytes / self._processor.memory_rate + self._python_seconds
        if self._cached and not self._hardware.gpu:  # the same threads copy and multiply
            copying = seconds["page cache"]
            compute += max(0.0, copying - self._touched_bytes(1, Tier.DISK) / self._processor.memory_rate)
            return compute, "page cache" if 2 * copying > compute else "memory bandwidth"
        seconds["memory bandwidth"] = compute
        limit = max(seconds, key=seconds.__getitem__)
        return seconds[limit], limit

    def prefill(self, prompt_tokens: int, chunk_tokens: int, chunks_per_pass: int) -> float:
        """Seconds to the first token. The first pass is taken to find the page cache empty."""
        full_passes, rest = divmod(prompt_tokens, chunk_tokens * chunks_per_pass)
        passes = [chunk_tokens * chunks_per_pass] * full_passes + [rest] * bool(rest)
        flops_per_token = self._flops_per_token + self._shapes.attention_flops * prompt_tokens / 2
        chunk_seconds = self._touched_bytes(chunk_tokens, *Tier) / self._processor.memory_rate + self._python_seconds
        total = 0.0
        for index, num_tokens in enumerate(passes):
            compute = num_tokens * flops_per_token / self._processor.flop_rate
            compute += -(-num_tokens // chunk_tokens) * chunk_seconds
            total += max(compute, *self._feed_seconds(num_tokens, self._cached and index > 0).values())
        return total
