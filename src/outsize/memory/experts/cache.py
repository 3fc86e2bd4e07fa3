"""The experts that one tier holds, each in a slot that it was read or copied straight into."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from outsize.checkpoint.expert_layer import ExpertLayer
from outsize.memory.experts.policy import NO_SLOT, Admission, ExpertCachePolicy
from outsize.planner.plan import ExpertPool


class ExpertCache:
    """Slots in `memory`, which may be RAM or VRAM, and a table of where each expert's parts lie.

    An expert is held once it has addresses. Until then it may have a slot, but is still on its way.
    """

    def __init__(
        self, layers: Sequence[ExpertLayer], pools: Sequence[ExpertPool], memory: torch.Tensor
    ) -> None:
        self._layers = layers
        self.memory = memory
        self.policy = ExpertCachePolicy([layer.num_experts for layer in layers], pools)
        self.has_slots = bool(pools)
        self.is_complete = all(pool.is_complete for pool in pools) and self.has_slots
        """Whether every expert has a slot for good."""
        self.is_padded = not self.is_complete
        """Whether the slots have room for direct reads."""
        self.min_pool_slots = min((pool.num_slots for pool in pools), default=0)
        self.addresses = [
            np.zeros((layer.num_experts, len(layer.part_bytes)), np.int64) for layer in layers
        ]
        """For each layer, the address of every part of every expert, or zeros."""
        self._part_offsets = [layer.part_offsets(is_padded=self.is_padded) for layer in layers]
        self._pools = pools
        sizes = np.repeat([pool.slot_bytes for pool in pools], [pool.num_slots for pool in pools])
        self._slot_offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)

    def holds(self, layer: int, expert: int) -> bool:
        """Return whether an expert is here, and can be multiplied by."""
        return bool(self.addresses[layer][expert, 0])

    def experts_with_slots(self, layer: int) -> list[int]:
        """Return those of a layer's experts that are here, or are meant to be."""
        experts: list[int] = np.flatnonzero(self.policy.slots[layer] != NO_SLOT).tolist()
        return experts

    def room(self, layer: int, expert: int, part: int) -> torch.Tensor:
        """Return the memory that is set aside for one part of an expert that has a slot."""
        start = int(self._slot_offsets[self.policy.slots[layer, expert]])
        offsets = self._part_offsets[layer]
        return self.memory[start + offsets[part] : start + offsets[part + 1]]

    def room_addresses(self, layer: int, expert: int) -> list[int]:
        """Return where `room` begins for each part."""
        start = self.memory.data_ptr() + int(self._slot_offsets[self.policy.slots[layer, expert]])
        return [start + offset for offset in self._part_offsets[layer][:-1]]

    def data(self, layer: int, expert: int, part: int) -> torch.Tensor:
        """Return memory that starts with one part of an expert that is held."""
        start = int(self.addresses[layer][expert, part]) - self.memory.data_ptr()
        return self.memory[start : start + self._layers[layer].part_bytes[part]]

    def admit(self, layer: int, experts: Sequence[int]) -> list[Admission]:
        """Give pinned slots to as many of `experts` as there are slots to be had for."""
        admissions = self.policy.admit(layer, experts)
        for admission in admissions:
            self._forget(admission.evicted)
        return admissions

    def put(self, layer: int, expert: int, addresses: Sequence[int]) -> None:
        """Say that an expert has arrived, and where in its slot each part lies."""
        self.addresses[layer][expert, : len(addresses)] = addresses

    def repair(self) -> None:
        """After an interruption, empty every slot that is not both assigned and filled."""
        self.policy.is_pinned[:] = False
        for layer, addresses in enumerate(self.addresses):
            addresses[self.policy.slots[layer, : len(addresses)] == NO_SLOT] = 0
            for expert in self.experts_with_slots(layer):
                if not self.holds(layer, expert):
                    self.policy.release(self.policy.slots[layer, expert])

    def shrink(self, num_bytes: int, give_back: Callable[[torch.Tensor], None]) -> int:
        """Give up slots of every pool, for about `num_bytes` in all. Return the bytes freed."""
        share = num_bytes / max(1, len(self.memory))
        freed_bytes = 0
        for pool in self._pools:
            for slot, evicted in self.policy.retire(pool, int(np.ceil(share * pool.num_slots))):
                self._forget(evicted)
                give_back(self.memory[self._slot_offsets[slot] : self._slot_offsets[slot + 1]])
                freed_bytes += pool.slot_bytes
        if freed_bytes:
            self.is_complete = False
        return freed_bytes

    def _forget(self, evicted: tuple[int, int] | None) -> None:
        if evicted:
            layer, expert = evicted
            self.addresses[layer][expert] = 0
