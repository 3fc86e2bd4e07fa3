"""Copies experts from the cache in RAM to the cache in VRAM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from outsize.backend.device.base import Accelerator, Fence
from outsize.checkpoint.expert_layer import ExpertLayer
from outsize.memory.experts.cache import ExpertCache

# While the CPU can multiply an expert in RAM, it is copied to VRAM only if it is so many times as
# likely to be chosen as one that is there.
_MIN_MARGIN = 2.0
# Each lot takes the slots of the one before, so a long prompt pushes no more than these out.
_MAX_LOT_EXPERTS = 16


class ExpertPromoter:
    """Gives experts that `ram` holds a slot in `vram`, by that cache's policy."""

    def __init__(
        self, layers: Sequence[ExpertLayer], ram: ExpertCache, vram: ExpertCache, gpu: Accelerator
    ) -> None:
        self._layers = layers
        self._ram = ram
        self._vram = vram
        self._gpu = gpu

    def copy_in_lots(self, layer: int, experts: list[int]) -> Iterator[list[int]]:
        """Yield all of `experts`, some at a time. Each lot is in VRAM until the next is due."""
        while experts:
            with self._copying(layer, experts[:_MAX_LOT_EXPERTS]) as lot:
                experts = experts[len(lot) :]
            yield lot

    @contextmanager
    def copying_the_busiest(self, layer: int, experts: list[int]) -> Iterator[None]:
        """Copy one of `experts` during the context, if it has earned a slot.

        The CPU multiplies by them all meanwhile. More copies would take longer than that does.
        """
        policy = self._vram.policy
        busiest = experts[int(policy.averages[-1, layer, experts].argmax())]
        has_earned_slot = policy.outranks_a_held_expert(layer, busiest, _MIN_MARGIN)
        with self._copying(layer, [busiest] if has_earned_slot else []):
            yield

    @contextmanager
    def _copying(self, layer: int, experts: Sequence[int]) -> Iterator[list[int]]:
        """Start to copy as many of `experts` as get slots. They are held once the context ends."""
        if not experts:
            yield []
            return
        vram = self._vram
        arrivals: list[Fence] = []
        try:
            admissions = vram.admit(layer, experts)
            last_use = self._gpu.fence()
            for expert, _, _ in admissions:
                for part in range(self._layers[layer].num_parts(expert)):
                    source = self._ram.data(layer, expert, part)
                    target = vram.room(layer, expert, part)[: len(source)]
                    arrivals.append(self._gpu.copy(target, source, after=last_use))
            yield [admission.expert for admission in admissions]
            while arrivals:
                arrivals.pop().synchronize()
            for expert, slot, _ in admissions:
                parts = range(self._layers[layer].num_parts(expert))
                rooms = [vram.room(layer, expert, part) for part in parts]
                vram.put(layer, expert, [room.data_ptr() for room in rooms])
                vram.policy.is_pinned[slot] = False
        except BaseException:
            for arrival in arrivals:
                arrival.synchronize()
            vram.repair()
            raise
