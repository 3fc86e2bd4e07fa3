"""The prefetch ring, with slabs of one byte whose value is their number."""

import contextlib
import time

import torch
from hypothesis import given
from hypothesis import strategies as st

from outsize.checkpoint.stored_tensor import Extent
from outsize.memory.prefetch_ring import PrefetchRing

SLABS = [Extent.dense("file", number, torch.uint8, [1]) for number in range(10)]
CYCLE = SLABS[:8]


def make_ring(num_slots, reads):
    """Return a ring that appends the number of each slab that it fetches to `reads`."""

    def fill(slab, slot):
        reads.append(slab.offset)
        slot.buffer.fill_(255)
        time.sleep(0)  # lets a reader see the half-filled slot, if it ever could
        return slot.buffer.fill_(slab.offset)

    buffers = torch.empty(num_slots, 1, dtype=torch.uint8).unbind()
    return contextlib.closing(PrefetchRing(CYCLE, buffers, fill, num_workers=3))


@given(
    groups=st.lists(st.lists(st.sampled_from(SLABS), min_size=1, max_size=3, unique=True)),
    skipped=st.sets(st.sampled_from(SLABS)),
)
def test_any_order_gets_the_right_bytes(groups, skipped):
    with make_ring(4, []) as ring:
        ring.skipped = skipped
        for group in groups:
            with ring.holding(group) if len(group) > 1 else contextlib.nullcontext():
                for slab in group * 2:
                    assert int(ring.acquire(slab)) == slab.offset
                    ring.release()


def test_steps_in_order_read_each_slab_once_and_run_ahead():
    reads = []
    with make_ring(5, reads) as ring:
        for start in (0, 4, 0, 4):
            block = SLABS[start : start + 4]
            with ring.holding(block):
                for slab in block * 3:
                    ring.acquire(slab)
                    ring.release()
        for fetch in ring._fetches:
            fetch.data.result()
    assert sorted(reads) == sorted([*range(8), *range(8), *range(5)])


def test_skipped_slabs_are_not_read():
    reads = []
    with make_ring(2, reads) as ring:
        ring.skipped = {SLABS[2], SLABS[3]}
        for number in (0, 1, 4, 5):
            ring.acquire(SLABS[number])
            ring.release()
    assert {0, 1, 4, 5} <= set(reads) <= {0, 1, 4, 5, 6, 7}
