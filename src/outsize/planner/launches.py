"""Estimates the time that a forward step on a GPU spends on launching kernels and on waiting.

The counts are those of benchmarks/launches.py. The times are assumptions, since no card has been
measured.
"""

from outsize.planner.inputs import ModelShapes

MAX_GRAPH_TOKENS = 8
"""A larger step is never captured as a CUDA graph."""

_LAUNCHES_PER_STEP = 18
_LAUNCHES_PER_BLOCK = 14
_EXTRA_LAUNCHES_FOR_EXPERTS = 5
_EXTRA_LAUNCHES_IN_A_HYBRID = 12  # for each block, with its gates and its shared expert
_LAUNCHES_PER_UNPACKED_BLOCK = 60  # Such a model runs more of transformers' own operations.

_SECONDS_PER_LAUNCH = 25e-6  # Nearly all of this is Python.
_SECONDS_PER_CAPTURED_LAUNCH = 2e-6
_SECONDS_PER_WAIT = 1e-4  # The GPU idles until Python has launched something again.


def count_launches(shapes: ModelShapes) -> int:
    """Return about how many kernels one chunk launches."""
    num_blocks = len(shapes.block_slabs)
    per_block = _LAUNCHES_PER_BLOCK
    if shapes.has_state_slots:
        per_block += _EXTRA_LAUNCHES_IN_A_HYBRID
    elif not shapes.is_paged:
        per_block = _LAUNCHES_PER_UNPACKED_BLOCK
    for_experts = len(shapes.experts) * _EXTRA_LAUNCHES_FOR_EXPERTS
    return _LAUNCHES_PER_STEP + num_blocks * per_block + for_experts


def launch_seconds(shapes: ModelShapes, *, is_captured: bool, misses_experts: bool) -> float:
    """Return the time of one chunk's launches and waits.

    With `misses_experts`, each layer of experts waits for its router, and runs outside the graphs.
    """
    num_breaks = len(shapes.experts) if misses_experts else 0
    num_launches = count_launches(shapes)
    num_uncaptured = num_breaks * _EXTRA_LAUNCHES_FOR_EXPERTS if is_captured else num_launches
    return (
        num_uncaptured * _SECONDS_PER_LAUNCH
        + (num_launches - num_uncaptured) * _SECONDS_PER_CAPTURED_LAUNCH
        + (1 + num_breaks) * _SECONDS_PER_WAIT
    )
