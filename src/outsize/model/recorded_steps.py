"""Replays the forward of a decode step, in the place of running the model's Python again.

A packed forward learns of its step in two ways only: from its input tensors, and through the ops.
The tensors are overwritten for each replay, and the ops that read the chunk are marked `live`.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch

from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.recording.recorder import Recorder, Recording
from outsize.model.chunk import Chunk
from outsize.model.ops import ModelOps
from outsize.utils.units import KiB, MiB

_MAX_TOKENS = 8  # In a larger step, the arithmetic dwarfs the Python.
_MAX_RECORDINGS = 4
_MAX_BUFFER_BYTES = 4 * MiB  # for all the recordings together
_CALL_BYTES_PER_BLOCK = 24 * KiB
# Recording costs about as much as ten replays save, so a shape has to show that it comes back.
_MIN_RUNS_OF_ONE_TOKEN = 2
_MIN_RUNS = 12

_Op = TypeVar("_Op", bound=Callable[..., Any])
StepShape = tuple[tuple[int, int], ...]
"""The number of tokens and of logits in each span."""


def recording_bytes(num_blocks: int) -> int:
    """Return the most RAM that the recordings of a model take."""
    return _MAX_BUFFER_BYTES + _MAX_RECORDINGS * num_blocks * _CALL_BYTES_PER_BLOCK


def shape_of(chunk: Chunk) -> StepShape:
    """Return what must be the same in the steps that one recording serves."""
    return tuple((len(span.token_ids), span.num_logits) for span in chunk.spans)


def live(op: _Op) -> _Op:
    """Mark a method of the ops that a replay has to call, since it does not always do the same.

    Its arguments are passed by position, and `Recorder.call_live` says what it may return.
    """

    @wraps(op)
    def call(ops: ModelOps, *args: Any) -> Any:
        if ops.recorder is None:
            return op(ops, *args)
        return ops.recorder.call_live(op, ops, *args)

    return cast(_Op, call)


class WatchedChunk:
    """Stands in for the chunk while it is recorded, and notices any use that is not `live`."""

    def __init__(self, chunk: Chunk, give_up: Callable[[str], None]) -> None:
        self._chunk = chunk
        self._give_up = give_up
        # These are the same in every step of one shape.
        self.num_tokens = chunk.num_tokens
        self.starts = chunk.starts
        self.has_branches = chunk.has_branches

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._chunk, name)
        self._give_up(f"the forward reads the chunk's {name}")
        return value

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._chunk

    def __hash__(self) -> int:
        return hash(self._chunk)


class _RecordedStep(NamedTuple):
    recording: Recording
    inputs: Mapping[str, torch.Tensor]


class RecordedSteps:
    """Records the forward of each shape of step that keeps coming, and replays it from then on."""

    def __init__(self, ops: ModelOps, kernels: CompiledKernels) -> None:
        self._ops = ops
        self._kernels = kernels
        self._steps: dict[StepShape, _RecordedStep] = {}
        """The one that was used longest ago comes first."""
        self._num_runs = Counter[StepShape]()
        self.num_replays = 0
        self.obstacles: dict[StepShape, str] = {}
        """Why the shapes that cannot be recorded cannot."""

    def run(
        self, chunk: Chunk, inputs: Mapping[str, Any], forward: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        """Return what `forward` gives for the running chunk. It reads the tensors in `inputs`."""
        if chunk.num_tokens > _MAX_TOKENS or chunk.has_branches:
            return forward()
        shape = shape_of(chunk)
        if step := self._steps.pop(shape, None):
            self._steps[shape] = step
            for name, tensor in step.inputs.items():
                tensor.copy_(inputs[name])
            self.num_replays += 1
            return step.recording.replay()

        self._num_runs[shape] += 1
        min_runs = _MIN_RUNS_OF_ONE_TOKEN if chunk.num_tokens == 1 else _MIN_RUNS
        if self._num_runs[shape] < min_runs or shape in self.obstacles:
            return forward()
        del self._num_runs[shape]
        return self._record(shape, inputs, forward)

    def _record(
        self, shape: StepShape, inputs: Mapping[str, Any], forward: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        while len(self._steps) >= _MAX_RECORDINGS or self._buffer_bytes() > _MAX_BUFFER_BYTES / 2:
            del self._steps[next(iter(self._steps))]
        ops = self._ops
        chunk = ops.chunk
        recorder = Recorder(_MAX_BUFFER_BYTES - self._buffer_bytes())
        ops.recorder = recorder
        ops.chunk = cast(Chunk, WatchedChunk(chunk, recorder.give_up))
        try:
            with self._kernels.reporting_to(recorder), recorder.watching():
                output = forward()
        finally:
            ops.recorder = None
            ops.chunk = chunk

        if recording := recorder.finish(output):
            tensors = {name: each for name, each in inputs.items() if torch.is_tensor(each)}
            self._steps[shape] = _RecordedStep(recording, tensors)
        else:
            self.obstacles[shape] = str(recorder.obstacle)
        return output.clone()

    def _buffer_bytes(self) -> int:
        return sum(step.recording.buffers.num_bytes for step in self._steps.values())
