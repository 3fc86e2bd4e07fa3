"""How long passes over the weights take, given where the weights and the KV cache live."""

from collections import Counter
from dataclasses import replace

from outsize.planner.hardware import Hardware
from outsize.planner.inputs import InferenceJob, ModelShapes
from outsize.planner.placement import Placement
from outsize.planner.plan import Tier

_PYTHON_SECONDS_PER_BLOCK = 4e-4
_HANDOVER_SECONDS_PER_BLOCK = (
    7e-4  # each product waits for the GPU, and copies its input and output
)
_CPU_TOKENS = 1, 2, 4, 8, 16, 32
_UNHIDDEN_SHARE = 0.5
_FAR = Tier.RAM, Tier.DISK


class CostModel:
    """Reads, copies and arithmetic overlap, so a pass takes as long as the slowest of them."""

    def __init__(
        self,
        shapes: ModelShapes,
        job: InferenceJob,
        hardware: Hardware,
        placement: Placement,
        cached: bool,
    ) -> None:
        # Each of the passes under way has its own sequences, and this rank takes them in turn.
        self._job = job = replace(
            job, rows=-(-job.rows // job.depth), batch=-(-job.batch // job.depth)
        )
        self._shapes, self._hardware, self._cached = shapes, hardware, cached
        self._processor = hardware.gpu or hardware.cpu
        self._python_seconds = _PYTHON_SECONDS_PER_BLOCK * len(shapes.block_slabs)
        self._flops_per_token = sum(2 * slab.num_weights * slab.share for slab in shapes.slabs)
        self._layers = Counter(zip(placement.kv_tiers, shapes.kv_layers, strict=True))
        self._bytes: Counter[tuple[Tier, float]] = Counter()
        for slab, home in zip(shapes.slabs, placement.tiers, strict=True):
            self._bytes[home, slab.share] += slab.num_bytes
        paged = any(layer.token_bytes for layer in shapes.kv_layers) and not job.kept_tokens
        self.attends_on_cpu = bool(
            paged and hardware.gpu and hardware.cpu.memory_rate > hardware.gpu.feed_rate
        )
        """Whether decode reads spilled pages where they are, rather than send them over the GPU's link."""
        in_ram = (
            slab
            for slab, home in zip(shapes.slabs, placement.tiers, strict=True)
            if home is Tier.RAM
        )
        self._ram_flops = sum(2 * slab.num_weights * slab.share for slab in in_ram)
        self.cpu_tokens = 0
        """As the layout's."""
        if (
            hardware.gpu and hardware.kernels and shapes.suits_cpu and not shapes.exchanges
        ):  # ranks share the cores
            feed_rate = hardware.gpu.feed_rate
            sizes = (
                n
                for n in _CPU_TOKENS
                if self._on_cpu(n) < self._touched_bytes(n, Tier.RAM) / feed_rate
            )
            self.cpu_tokens = max(sizes, default=0)

    def _on_cpu(self, num_tokens: float) -> float:
        """Seconds to multiply the weights that are in RAM there."""
        cpu, waiting = (
            self._hardware.cpu,
            _HANDOVER_SECONDS_PER_BLOCK * len(self._shapes.block_slabs),
        )
        reading = self._touched_bytes(num_tokens, Tier.RAM) / cpu.memory_rate
        return waiting + reading + (num_tokens - 1) * self._ram_flops / cpu.flop_rate

    def _touched_bytes(self, num_tokens: float, *tiers: Tier) -> float:
        return sum(
            num_bytes * (1 - (1 - share) ** num_tokens)
            for (tier, share), num_bytes in self._bytes.items()
            if tier in tiers
        )

    def _kv_bytes(self, length: float, *tiers: Tier) -> float:
        """That one sequence's attention reads."""
        kept = self._job.kept_tokens[1] if self._job.kept_tokens else length
        return sum(
            count * (layer.sequence_bytes + layer.token_bytes * min(length, layer.window or kept))
            for (tier, layer), count in self._layers.items()
            if tier in tiers
        )

    def _pass(
        self, num_tokens: float, num_chunks: float, decoding: float, length: float, cached: bool
    ) -> tuple[float, str]:
        """Seconds and their limit. `decoding` sequences of about `length` tokens take one each, prompts the rest."""
        hardware, processor, prompt_tokens = (
            self._hardware,
            self._processor,
            self._job.prompt_tokens,
        )
        prefilling = num_chunks * (num_tokens > decoding)

        def kv_bytes(*tiers: Tier, decodes: float = decoding) -> float:
            return decodes * self._kv_bytes(length, *tiers) + prefilling * self._kv_bytes(
                prompt_tokens / 2, *tiers
            )

        flops = (num_tokens - 1) * self._flops_per_token
        flops += (num_tokens - decoding) * self._shapes.attention_flops * prompt_tokens / 2
        reading = num_chunks * self._touched_bytes(num_tokens / num_chunks, *Tier) + kv_bytes(*Tier)
        parts = {
            "arithmetic": flops / processor.flop_rate,
            "memory bandwidth": reading / processor.memory_rate,
        }
        if link := hardware.link:
            waits = num_chunks * self._shapes.exchanges * link.latency_seconds
            parts["links between ranks"] = (
                waits + num_tokens * self._shapes.exchanged_bytes / link.byte_rate
            )
        compute = num_chunks * self._python_seconds + sum(parts.values())
        disk_bytes = self._touched_bytes(num_tokens, Tier.DISK) + kv_bytes(Tier.DISK)
        source = "page cache" if cached else "disk"
        seconds = {source: disk_bytes / (hardware.cpu.feed_rate if cached else hardware.disk_rate)}
        if hardware.gpu:
            link_bytes = kv_bytes(*_FAR, decodes=0 if self.attends_on_cpu else decoding)
            sent = (Tier.DISK,) if num_tokens <= self.cpu_tokens else _FAR
            seconds["GPU link"] = (
                self._touched_bytes(num_tokens, *sent) + link_bytes
            ) / hardware.gpu.feed_rate
            if num_tokens <= self.cpu_tokens:
                parts["CPU's memory bandwidth"] = self._on_cpu(num_tokens)
                compute += self._on_cpu(num_tokens)
            compute += (
                self.attends_on_cpu
                * decoding
                * self._kv_bytes(length, *_FAR)
                / hardware.cpu.memory_rate
            )
        elif cached:  # the same threads copy and multiply
            compute += max(0.0, seconds[source] - disk_bytes / processor.memory_rate)
            parts[source] = 2 * seconds.pop(source)
        seconds[max(parts, key=parts.__getitem__)] = compute
        limit = max(seconds, key=seconds.__getitem__)
        return seconds[limit], limit

    def decode(self) -> tuple[float, str]:
        """Seconds for a lone sequence's token, and what limits them."""
        return self._pass(1, 1, 1, self._job.prompt_tokens, self._cached)

    def verify(self, num_tokens: int, cached: bool) -> float:
        """Seconds for a pass with guesses. Their arithmetic never hides wholly behind the reads."""
        showing = (
            _UNHIDDEN_SHARE * (num_tokens - 1) * self._flops_per_token / self._processor.flop_rate
        )
        return self._pass(num_tokens, 1, 1, self._job.prompt_tokens, cached)[0] + showing

    def prefill(self, chunk_tokens: int, chunks_per_pass: int) -> float:
        """Seconds to the first token. The first pass is taken to find the page cache empty."""

        def seconds(num_tokens: int, cached: bool) -> float:
            return (
                self._pass(num_tokens, -(-num_tokens // chunk_tokens), 0, 0, cached)[0]
                if num_tokens
                else 0
            )

        size = min(chunk_tokens * chunks_per_pass, self._job.prompt_tokens)
        full_passes, rest = divmod(self._job.prompt_tokens - size, size)
        total = max(seconds(size, False), seconds(size, self._cached)) + seconds(rest, self._cached)
        return total + full_passes * seconds(size, self._cached)

    def batch(self, chunk_tokens: int, pass_tokens: int) -> tuple[float, str]:
        """Seconds for each new token of the whole job, and what limits them.

        Passes mix prompts and answers until the last prompt is in, and then its answer takes a pass for each token.
        """
        job, answer = self._job, self._job.new_tokens
        row_tokens, length = job.prompt_tokens + answer, job.prompt_tokens + answer / 2
        live = (
            job.batch
            if job.rows <= job.batch
            else min(job.batch, max(1, answer * pass_tokens / row_tokens))
        )
        staggered = min(1.0, live * job.prompt_tokens / pass_tokens / answer)
        last = max(1.0, min(live, answer * pass_tokens / job.prompt_tokens) * (1 - staggered / 2))
        mixed_tokens = job.rows * row_tokens - last * answer
        passes = max(mixed_tokens / pass_tokens, (-(-job.rows // job.batch) - 1) * answer, 1)
        num_tokens, decoding = mixed_tokens / passes, (job.rows - last) * answer / passes
        mixed, ending = (
            self._pass(
                max(1, num_tokens), -(-num_tokens // chunk_tokens), decoding, length, self._cached
            ),
            self._pass(last, 1, last, length, self._cached),
        )
        passes += (
            1 - 1 / job.depth
        )  # a stage waits while the first pass reaches it, or the last one leaves
        limit = max((passes * mixed[0], mixed[1]), (answer * ending[0], ending[1]))[1]
        return (passes * mixed[0] + answer * ending[0]) / (job.rows * answer), limit
