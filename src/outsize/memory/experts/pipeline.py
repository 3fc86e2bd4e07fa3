"""Brings a layer's chosen experts into RAM, and hands each over as soon as it is there."""

from collections.abc import Callable, Iterator, Sequence

from outsize.memory.experts.cache import ExpertCache
from outsize.memory.experts.policy import NO_SLOT
from outsize.memory.experts.reader import ExpertRead, ExpertReader

Guess = Callable[[], Sequence[int]]
"""Names the experts that the next layer is likely to choose, the likeliest first."""

# Each expert on its way takes the slot of one that might have been kept.
_MAX_READS_IN_FLIGHT = 16
# With so few reads left, the disk would soon have nothing to do.
_READS_LEFT_WHEN_IDLE = 2
# So many reads keep the disk busy until the next router has chosen.
_MAX_READS_AHEAD = 4
# A wrong guess costs a read and a slot, so guesses are followed only while this share come true.
_MIN_GUESS_ACCURACY = 0.4
_ACCURACY_STEP = 0.02


class ExpertPipeline:
    """Keeps the disk and the processor busy together.

    The reads of the missed experts start first. The experts that are held are multiplied meanwhile,
    and each of the others when it arrives. The next layer's likely experts queue behind the missed
    ones, and those that its router does not choose are dropped unless they have begun.
    """

    def __init__(self, cache: ExpertCache, reader: ExpertReader) -> None:
        self._cache = cache
        self._policy = cache.policy
        self._reader = reader
        self._reads: dict[tuple[int, int], ExpertRead] = {}
        """Those in flight, by layer and expert."""
        self._guessed: list[tuple[int, int]] = []
        self._accuracy = 1.0
        """A moving average of whether a guessed expert, which was not held, was then chosen."""
        self._follows_guesses = True
        self._was_interrupted = False
        self.num_missed = 0
        """How many chosen experts have had to be read, be it ahead or on demand."""

    def fetch(self, layer: int, chosen: list[int], guess: Guess | None) -> Iterator[list[int]]:
        """Yield all the `chosen` experts, some at a time. Each lot stays until the next is due."""
        if self._was_interrupted:  # An error or Ctrl-C cut the last call short.
            self.stop()
        self._was_interrupted = True
        self._settle_guesses(layer, chosen)
        missing = self._policy.pin(layer, chosen)
        self.num_missed += len(missing)
        waiting = set(chosen)
        must_wait = False
        while waiting:
            self._collect(layer, waiting, wait=must_wait)
            if missing and (room := _MAX_READS_IN_FLIGHT - len(self._reads)) > 0:
                del missing[: self._start(layer, missing[:room])]
            if guess and not missing and len(self._reads) <= _READS_LEFT_WHEN_IDLE:
                self._read_ahead(layer + 1, guess())
                guess = None
            ready = [expert for expert in waiting if self._cache.holds(layer, expert)]
            must_wait = not ready
            if ready:
                yield ready
                waiting.difference_update(ready)
                self._policy.is_pinned[self._policy.slots[layer, ready]] = False
        self._was_interrupted = False

    def stop(self) -> None:
        """Leave no read in flight."""
        self._reader.abandon_all()
        self._reads.clear()
        self._guessed = []
        self._cache.repair()
        self._was_interrupted = False

    def _start(self, layer: int, experts: Sequence[int]) -> int:
        """Start to read as many of `experts` as there are slots for, and return how many."""
        admitted = [admission.expert for admission in self._cache.admit(layer, experts)]
        for read in self._reader.start(layer, admitted):
            self._reads[layer, read.expert] = read
        return len(admitted)

    def _collect(self, layer: int, waiting: set[int], *, wait: bool) -> None:
        """Enter the experts that have arrived in the cache. Only those in `waiting` stay pinned."""
        for read in self._reader.take_finished(wait=wait):
            del self._reads[read.layer, read.expert]
            if read.error:
                raise read.error
            self._cache.put(read.layer, read.expert, read.addresses)
            if read.layer != layer or read.expert not in waiting:
                self._policy.is_pinned[self._policy.slots[read.layer, read.expert]] = False

    def _read_ahead(self, layer: int, likely: Sequence[int]) -> None:
        slots = self._policy.slots[layer]
        missing = [expert for expert in likely if slots[expert] == NO_SLOT][:_MAX_READS_AHEAD]
        self._guessed = [(layer, expert) for expert in missing]
        self._follows_guesses = self._accuracy >= _MIN_GUESS_ACCURACY
        if missing and self._follows_guesses:
            self._start(layer, missing)

    def _settle_guesses(self, layer: int, chosen: list[int]) -> None:
        """Score the last guesses against a router's choice, and drop the wrong ones' reads."""
        for guessed_layer, expert in self._guessed:
            is_right = guessed_layer == layer and expert in chosen
            self._accuracy += _ACCURACY_STEP * (is_right - self._accuracy)
            if is_right and self._follows_guesses and self._policy.slots[layer, expert] != NO_SLOT:
                self.num_missed += 1
            read = self._reads.get((guessed_layer, expert))
            if read and not is_right and self._reader.cancel(read):
                del self._reads[guessed_layer, expert]
                self._policy.release(self._policy.slots[guessed_layer, expert])
        self._guessed = []
