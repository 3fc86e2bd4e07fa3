"""The ways to trade memory for prefill speed: larger chunks, and more chunks in a forward step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from outsize.planner.cost_model import CostModel
from outsize.planner.inputs import ChunkShape, InferenceJob, ModelShapes
from outsize.planner.kv import EVICTION_STEP, WINDOW_PASS_TOKENS, KVSizes
from outsize.utils.integers import ceil_div

_MAX_CHUNKS_PER_STEP = 256

# The sizes that are tried for a step that mixes prefill and decoding.
_MIXED_STEP_TOKENS = (64, 96, 128, 160, 192, 256, 384, 512, 1024)


class StepChoice(NamedTuple):
    """A number of tokens to fill forward steps up to, and the job's time with it."""

    seconds: float
    step_tokens: int


@dataclass(frozen=True)
class PrefillOption:
    """A size of chunk and of forward step, with the prefetch ring that it needs on the device."""

    chunk: ChunkShape
    chunks_per_step: int
    num_slots: int
    slot_bytes: int

    @property
    def working_bytes(self) -> int:
        """The activations of one running chunk, and of the others that wait for it."""
        return self.chunk.working_bytes + (self.chunks_per_step - 1) * self.chunk.paused_bytes

    @property
    def num_bytes(self) -> int:
        """All the memory that the option takes on the device."""
        return self.working_bytes + self.num_slots * self.slot_bytes

    def fastest_step(self, costs: CostModel, job: InferenceJob) -> StepChoice:
        """Return the step size that runs the job fastest with this option.

        The time is that to the first token for one sequence, and that per new token for several.
        """
        chunk_tokens = self.chunk.num_tokens
        max_tokens = chunk_tokens * self.chunks_per_step
        if job.rows == 1:
            return StepChoice(costs.prefill_seconds(chunk_tokens, self.chunks_per_step), max_tokens)
        min_tokens = _min_chunk_tokens(job)
        sizes = [size for size in _MIXED_STEP_TOKENS if min_tokens <= size < max_tokens]
        sizes.append(max_tokens)
        return min(StepChoice(costs.batch(chunk_tokens, size).seconds, size) for size in sizes)


def list_prefill_options(
    shapes: ModelShapes, job: InferenceJob, kv: KVSizes, *, ring_slots: int, slot_bytes: int
) -> list[PrefillOption]:
    """Return every option for the job, from the one that takes the least memory."""
    min_tokens = _min_chunk_tokens(job)
    chunks = [chunk for chunk in shapes.chunks if chunk.num_tokens >= min_tokens]
    if not chunks:
        chunks = [shapes.chunks[-1]]

    # With several chunks, the ring holds a whole block until all of them have used it.
    block_holding_slots = max(shapes.block_slabs, default=0) + ring_slots
    options = []
    for chunk in chunks:
        options.append(PrefillOption(chunk, 1, ring_slots, slot_bytes))
        if shapes.layer_major:
            for count in _doublings_up_to(_max_chunks_per_step(chunk, job, kv)):
                options.append(PrefillOption(chunk, count, block_holding_slots, slot_bytes))
    return sorted(options, key=lambda option: option.num_bytes)


def _min_chunk_tokens(job: InferenceJob) -> int:
    """Return room for a token of each other sequence, and as many again for prompts."""
    num_tokens = 2 * (job.batch - 1)
    if job.kept_tokens:
        num_tokens += EVICTION_STEP
    return num_tokens


def _max_chunks_per_step(chunk: ChunkShape, job: InferenceJob, kv: KVSizes) -> int:
    """Return the most chunks that a step may have and that the batch's prompts could fill."""
    count = min(ceil_div(job.prompt_tokens * job.batch, chunk.num_tokens), _MAX_CHUNKS_PER_STEP)
    if any(pool.drops for pool in kv.pools.values()):
        count = min(count, WINDOW_PASS_TOKENS // chunk.num_tokens)
    return count


def _doublings_up_to(limit: int) -> Iterator[int]:
    """Yield 2, 4, 8 and so on, ending with `limit` itself."""
    count = 1
    while count < limit:
        count = min(2 * count, limit)
        yield count
