"""The speed estimates that both training planners use, and their choice between plans."""

from collections.abc import Sequence

from outsize.planner.hardware import NETWORK, Hardware
from outsize.planner.training.plan import TrainJob, TrainPlan, TrainShapes
from outsize.utils.integers import ceil_div
from outsize.utils.units import MiB

# A chunk of this size runs the device at half its speed.
_CPU_HALF_SPEED_TOKENS = 32
_GPU_HALF_SPEED_TOKENS = 512

# A larger chunk overflows a CPU's caches, and gains nothing.
_CPU_MAX_USEFUL_TOKENS = 512

# The time in Python for a chunk's three trips through a block: forward, recompute and backward.
_PYTHON_SECONDS_PER_BLOCK = 0.004

# A step takes this many times as long as its matmuls alone.
_STEP_TO_MATMUL_RATIO = 1.3

FORWARD_SHARE = 0.27
"""The forward pass's share of a step's arithmetic."""

# A plan that wears the disk less wins if it is within this factor of the fastest.
_SPEED_TOLERANCE = 1.02

# Plans' writes to disk are compared in whole multiples of this.
_WEAR_UNIT_BYTES = 64 * MiB


def compute_seconds(
    shapes: TrainShapes, job: TrainJob, hardware: Hardware, chunk_rows: int
) -> float:
    """Return the time of one rank's optimizer step, if it never had to wait for data."""
    chunk_tokens = chunk_rows * job.seq_len
    if hardware.gpu:
        peak_flop_rate = hardware.gpu.flop_rate
        efficiency = chunk_tokens / (chunk_tokens + _GPU_HALF_SPEED_TOKENS)
    else:
        peak_flop_rate = hardware.cpu.flop_rate / job.local_ranks
        useful_tokens = min(chunk_tokens, _CPU_MAX_USEFUL_TOKENS)
        efficiency = useful_tokens / (useful_tokens + _CPU_HALF_SPEED_TOKENS)

    flops = _STEP_TO_MATMUL_RATIO * shapes.flops_per_token * job.rows_per_rank * job.seq_len
    if job.is_dpo:
        flops *= 1 + FORWARD_SHARE
    device_seconds = flops / (peak_flop_rate * efficiency)
    num_chunks = ceil_div(job.rows_per_rank, chunk_rows)
    python_seconds = _PYTHON_SECONDS_PER_BLOCK * len(shapes.blocks) * num_chunks
    if hardware.gpu:  # Python runs ahead while the GPU works.
        return max(device_seconds, python_seconds)
    return device_seconds + python_seconds


def exchange_rate(job: TrainJob, hardware: Hardware) -> float:
    """Return the bytes a second at which the ranks reduce or gather tensors."""
    rate = hardware.gpu.feed_rate if hardware.gpu else hardware.cpu.feed_rate / job.local_ranks**2
    if job.ranks == job.local_ranks:
        return rate
    return min(rate, NETWORK.byte_rate)


def best_plan(plans: Sequence[TrainPlan], job: TrainJob) -> TrainPlan:
    """Return the plan that wears the disk least, of those that fit and are about as fast as any.

    Plans with the job's own split come before all others. If none fits, it returns the first,
    which must be the smallest.
    """
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        return plans[0]
    with_own_split = [
        plan for plan in fitting if (plan.layout.chunk_rows, plan.layout.pass_rows) == job.split
    ]
    candidates = with_own_split or fitting
    max_seconds = min(plan.step_seconds for plan in candidates) * _SPEED_TOLERANCE
    fast_enough = [plan for plan in candidates if plan.step_seconds <= max_seconds]
    return min(fast_enough, key=_wear_and_time)


def _wear_and_time(plan: TrainPlan) -> tuple[int, float]:
    return plan.written_bytes_per_step // _WEAR_UNIT_BYTES, plan.step_seconds
