"""Decides which experts a cache keeps. It holds no weights, only the numbers of slots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.planner.experts import MIN_SLOTS
from outsize.planner.plan import ExpertPool

NO_SLOT = -1

# An expert's chance of being chosen is a mix of moving averages of its use, from recency to
# frequency. Their half-lives are in tokens. benchmarks/routing.py compares such settings.
_HALF_LIVES = np.array([0.3, 2, 16], np.float32)
_FIRST_WEIGHTS = np.array([0.1, 0.2, 0.7])
_MIN_WEIGHT = 0.01
_LAYERS_PER_SAMPLE = 5
_SAMPLES_PER_FIT = 10
_SAMPLE_DECAY = 0.998
_MIN_CHANCE = 1e-4
# A step counts for at most so many tokens, so that a long prompt does not erase what came before.
_MAX_COUNTED_TOKENS = 8
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


class Admission(NamedTuple):
    """A slot that an expert has been given, and the layer and number of the one that lost it."""

    expert: int
    slot: int
    evicted: tuple[int, int] | None


class _Mix:
    """Fits the averages' weights by least squares, since some routers repeat more than others."""

    def __init__(self) -> None:
        self.weights = _FIRST_WEIGHTS
        self._covariance = np.zeros((len(_HALF_LIVES), len(_HALF_LIVES)))
        self._correlation = np.zeros(len(_HALF_LIVES))
        self._num_samples = 0

    def add_sample(self, averages: NDArray[np.float32], chosen: NDArray[np.float64]) -> None:
        """Learn from a layer's averages, and the share of tokens that then chose each expert."""
        self._covariance = _SAMPLE_DECAY * self._covariance + averages @ averages.T
        self._correlation = _SAMPLE_DECAY * self._correlation + averages @ chosen
        self._num_samples += 1
        if self._num_samples % _SAMPLES_PER_FIT == 0:
            # The first weights count as a little evidence, so there is always one solution.
            prior = np.eye(len(_HALF_LIVES)) / 2
            fitted = np.linalg.solve(
                self._covariance + prior, self._correlation + prior @ _FIRST_WEIGHTS
            )
            self.weights = np.maximum(fitted, _MIN_WEIGHT)


class ExpertCachePolicy:
    """Admits every expert at once, in the place of the one whose next use should be the latest.

    That time has two parts: the steps until the expert is chosen, and the layers until its own
    runs. The second keeps a cache that is smaller than one token's experts from missing them all.

    Slots are numbered through the pools in turn. A pinned slot is never given away.
    """

    def __init__(self, num_experts: Sequence[int], pools: Sequence[ExpertPool]) -> None:
        shape = (len(num_experts), max(num_experts, default=0))
        self._num_experts = num_experts
        self._pools = pools
        self.slots = np.full(shape, NO_SLOT, np.int32)
        """[layers, experts]: the slot of each expert."""
        self.averages = np.zeros((len(_HALF_LIVES), *shape), np.float32)
        self._pool_slots: dict[int, slice] = {}
        """The slots that each layer may use."""
        num_slots = 0
        for pool in pools:
            own_slots = slice(num_slots, num_slots + pool.num_slots)
            self._pool_slots |= dict.fromkeys(pool.layers, own_slots)
            num_slots = own_slots.stop
        self._layers = np.zeros(num_slots, np.int32)
        self._experts = np.full(num_slots, NO_SLOT, np.int32)
        self._idle_steps = np.full(num_slots, np.inf, np.float32)
        """How long each slot's expert should go unused. It is infinite for an empty slot."""
        self.is_pinned = np.zeros(num_slots, bool)
        self._running_layer = 0
        self._mix = _Mix()
        self._num_records = 0
        self.keeps_running_layer = False
        """Whether to evict the running layer's experts last, since more chunks are to follow."""

    def fill(self, skipped: NDArray[np.bool_] | None = None) -> None:
        """Give the empty cache the likeliest experts, or an even spread if nothing is known.

        Those that are marked in the [layers, experts] `skipped` come last.
        """
        for pool in self._pools:
            layers = np.repeat(pool.layers, [self._num_experts[layer] for layer in pool.layers])
            experts = np.concatenate([np.arange(self._num_experts[each]) for each in pool.layers])
            idle_steps = self._expected_idle_steps(layers, experts)
            keys = [np.arange(len(layers)) * _INVERSE_GOLDEN_RATIO % 1, idle_steps]
            if skipped is not None:
                keys.append(skipped[layers, experts])
            kept = np.sort(np.lexsort(keys)[: pool.num_slots])
            slots = self._pool_slots[pool.layers[0]].start + np.arange(len(kept))
            self.slots[layers[kept], experts[kept]] = slots
            self._layers[slots] = layers[kept]
            self._experts[slots] = experts[kept]
            self._idle_steps[slots] = idle_steps[kept]

    def record(self, layer: int, counts: NDArray[np.int64], num_tokens: int) -> None:
        """Take note that a layer is running, and of how many of its tokens chose each expert."""
        self._running_layer = layer
        kept_share = (0.5 ** (min(num_tokens, _MAX_COUNTED_TOKENS) / _HALF_LIVES))[:, None]
        averages = self.averages[:, layer, : len(counts)]
        self._num_records += 1
        if self._num_records % _LAYERS_PER_SAMPLE == 0 and num_tokens <= _MAX_COUNTED_TOKENS:
            self._mix.add_sample(averages, counts / num_tokens)
        averages *= kept_share
        averages += (1 - kept_share) / num_tokens * counts
        held = np.flatnonzero(self.slots[layer] != NO_SLOT)
        self._idle_steps[self.slots[layer, held]] = self._expected_idle_steps(layer, held)

    def pin(self, layer: int, experts: list[int]) -> list[int]:
        """Pin the slots of these experts, and return those that have none."""
        slots = self.slots[layer, experts]
        self.is_pinned[slots[slots != NO_SLOT]] = True
        return [each for each, slot in zip(experts, slots.tolist(), strict=True) if slot == NO_SLOT]

    def admit(self, layer: int, experts: Sequence[int]) -> list[Admission]:
        """Give pinned slots to as many of a layer's `experts` as there are slots to be had for."""
        own_slots = self._pool_slots[layer]
        waits = self._waits(own_slots)
        idle_steps = self._expected_idle_steps(layer, experts)
        admissions = []
        for expert, own_idle_steps in zip(experts, idle_steps, strict=True):
            index = int(waits.argmax())
            if waits[index] == -np.inf:
                break
            waits[index] = -np.inf
            slot = own_slots.start + index
            admissions.append(Admission(expert, slot, evicted=self.release(slot)))
            self._layers[slot] = layer
            self._experts[slot] = expert
            self._idle_steps[slot] = own_idle_steps
            self.is_pinned[slot] = True
            self.slots[layer, expert] = slot
        return admissions

    def outranks_a_held_expert(self, layer: int, expert: int, margin: float) -> bool:
        """Return whether an expert is `margin` times as likely as the least likely that is held."""
        own_slots = self._pool_slots[layer]
        longest = self._idle_steps[own_slots].max(where=~self.is_pinned[own_slots], initial=0)
        return bool(margin * self._expected_idle_steps(layer, [expert])[0] < longest)

    def release(self, slot: int) -> tuple[int, int] | None:
        """Empty and unpin a slot. Return the layer and number of the expert that it had, if any."""
        layer, expert = int(self._layers[slot]), int(self._experts[slot])
        self._experts[slot] = NO_SLOT
        self._idle_steps[slot] = np.inf
        self.is_pinned[slot] = False
        if expert == NO_SLOT:
            return None
        self.slots[layer, expert] = NO_SLOT
        return layer, expert

    def retire(self, pool: ExpertPool, count: int) -> list[tuple[int, tuple[int, int] | None]]:
        """Take up to `count` slots out of a pool for good. Return each with what `release` gave."""
        own_slots = self._pool_slots[pool.layers[0]]
        new_stop = min(own_slots.stop, max(own_slots.start + MIN_SLOTS, own_slots.stop - count))
        self._pool_slots |= dict.fromkeys(pool.layers, slice(own_slots.start, new_stop))
        return [(slot, self.release(slot)) for slot in range(new_stop, own_slots.stop)]

    def _waits(self, slots: slice) -> NDArray[np.float64]:
        """Return the steps until each slot is next needed, or minus infinity if it is pinned."""
        num_layers = len(self._num_experts)
        layers = self._layers[slots]
        layers_ahead = (layers - (self._running_layer + 1)) % num_layers
        waits = self._idle_steps[slots] + layers_ahead / num_layers
        if self.keeps_running_layer:
            waits[(layers == self._running_layer) & (waits < np.inf)] = 0
        waits[self.is_pinned[slots]] = -np.inf
        return waits

    def _expected_idle_steps(
        self, layers: int | NDArray[np.int64], experts: Sequence[int] | NDArray[np.int64]
    ) -> NDArray[np.float64]:
        chances: NDArray[np.float64] = self._mix.weights @ self.averages[:, layers, experts]
        return 1 / (chances + _MIN_CHANCE)
