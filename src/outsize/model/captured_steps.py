"""Replays a decode step on a GPU as CUDA graphs, in the place of launching each kernel from Python.

A shape of step that keeps coming is first watched, and then captured. What happens to each `live`
op depends on what it was seen to do:

- One that only launches our programs is captured, since they take all that changes from tables.
  Before each replay, those ops that made a table are called again with the launcher muted.
- Any other, such as one that leaves missed experts to the CPU, runs between two graphs.

Capturing computes nothing, so the step can still run as usual if it fails.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from outsize.backend.device.base import Accelerator, Graph
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.gpu.uploads import FixedTables, send_now
from outsize.errors import first_line
from outsize.model.chunk import Chunk
from outsize.model.device_activity import DeviceActivity
from outsize.model.ops import ModelOps
from outsize.model.recorded_steps import StepShape, WatchedChunk, shape_of
from outsize.planner.launches import MAX_GRAPH_TOKENS
from outsize.utils.units import MiB

_MAX_SHAPES = 8
_POOL_BYTES = 64 * MiB  # All the graphs share their intermediate tensors.
_GRAPH_BYTES_PER_BLOCK = MiB // 8  # for the driver's own copy of one shape's launches
# The first runs compile and check the kernels, and show that the shape comes back.
_MIN_RUNS_OF_ONE_TOKEN = 1
_MIN_RUNS = 4

_Forward = Callable[[], torch.Tensor]


def graph_bytes(num_blocks: int) -> int:
    """Return the VRAM to plan for the graphs of a model."""
    return _POOL_BYTES + _MAX_SHAPES * num_blocks * _GRAPH_BYTES_PER_BLOCK


class _Break(NamedTuple):
    """A live op that has to run outside of the graphs."""

    output: torch.Tensor | None
    """A meta tensor like the one that it returns."""
    follows_work: bool
    """Whether anything is launched between the break before and this one."""


class _Watcher:
    """Runs a step as usual, and finds out how it could be captured."""

    def __init__(self, kernels: TritonKernels) -> None:
        self._launcher = kernels.launcher
        self.activity = DeviceActivity()
        self.live_ops: list[_Break | None] = []
        self.table_bytes: list[int] = []
        self.obstacle: str | None = None
        self._is_in_live_op = False
        self._launches_at_break = self._count_launches()

    def _count_launches(self) -> int:
        return self.activity.launches + self._launcher.num_launches

    def give_up(self, obstacle: str) -> None:
        """Note that the step cannot be captured, unless the obstacle lies inside a live op."""
        if not self._is_in_live_op:
            self.obstacle = obstacle

    def check_outside_live_ops(self) -> None:
        """Give up if the forward itself has copied anything to or from the GPU."""
        if self.activity.waits or self.activity.uploads:
            self.give_up("the forward copies values between the CPU and the GPU")

    def send(self, table: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Upload a table without counting that."""
        if not self._is_in_live_op:
            self.give_up("the forward makes a table outside of a live op")
        self.table_bytes.append(table.nbytes)
        self.activity.is_paused = True
        try:
            return send_now(table, device)
        finally:
            self.activity.is_paused = False

    def call_live(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a live op, and note whether it is a break."""
        if self._is_in_live_op:
            return function(*args)
        self.check_outside_live_ops()
        follows_work = self._count_launches() > self._launches_at_break
        launches_before = self.activity.launches
        num_tables = len(self.table_bytes)
        self._is_in_live_op = True
        result = function(*args)
        self._is_in_live_op = False

        if self.activity.launches == launches_before:
            self.live_ops.append(None)
            return result
        if not isinstance(result, torch.Tensor | None):
            self.give_up(f"{function.__name__} cannot run between two graphs")
        elif len(self.table_bytes) > num_tables:
            self.give_up(f"{function.__name__} makes a table, and needs the CPU too")
        else:
            output = None if result is None else torch.empty_like(result, device="meta")
            self.live_ops.append(_Break(output, follows_work))
        self.activity.waits = self.activity.uploads = 0
        self._launches_at_break = self._count_launches()
        return result


@dataclass
class _CapturedStep:
    """All that a replay needs."""

    inputs: Mapping[str, torch.Tensor]
    tables: FixedTables
    table_makers: list[Callable[[], object]] = field(default_factory=list)
    calls: list[Callable[[], object]] = field(default_factory=list)
    """The graphs and the breaks between them, in order."""
    output: torch.Tensor = field(init=False)


class _Capturer:
    """Captures the graphs of one step, as its `_Watcher` says."""

    def __init__(self, gpu: Accelerator, watcher: _Watcher, step: _CapturedStep) -> None:
        self._gpu = gpu
        self._step = step
        self._live_ops = list(watcher.live_ops)
        self._graph: Graph | None = None
        self._is_in_live_op = False

    def begin_graph(self) -> None:
        """Start to capture, unless the next break comes before any launch."""
        next_break = next(filter(None, self._live_ops), None)
        if next_break is None or next_break.follows_work:
            self._graph = self._gpu.begin_graph()

    def end_graph(self) -> None:
        """Stop capturing, if that has started."""
        graph, self._graph = self._graph, None
        if graph:
            graph.capture_end()
            self._step.calls.append(graph.replay)

    def call_live(self, function: Callable[..., Any], *args: Any) -> Any:
        """Capture a live op, or else leave it for the replay and return its output's buffer."""
        if self._is_in_live_op:
            return function(*args)
        call = partial(function, *args)
        if live_break := self._live_ops.pop(0):
            self.end_graph()
            output = live_break.output
            if output is not None:
                output = torch.empty_like(output, device=self._gpu.torch_device)
                call = partial(_call_into, output, call)
            self._step.calls.append(call)
            self.begin_graph()
            return output

        num_tables = self._step.tables.num_placed
        self._is_in_live_op = True
        result = call()
        self._is_in_live_op = False
        if self._step.tables.num_placed > num_tables:
            self._step.table_makers.append(call)
        return result


def _call_into(output: torch.Tensor, call: _Forward) -> None:
    output.copy_(call())


class CapturedSteps:
    """Does on a GPU what `RecordedSteps` does on the CPU."""

    def __init__(self, ops: ModelOps, kernels: TritonKernels, gpu: Accelerator) -> None:
        self._ops = ops
        self._kernels = kernels
        self._gpu = gpu
        self._num_runs = Counter[StepShape]()
        self._watched: dict[StepShape, _Watcher] = {}
        self._steps: dict[StepShape, _CapturedStep] = {}
        self._has_failed = False
        self.num_replays = 0
        self.obstacles: dict[StepShape, str] = {}
        """Why the shapes that cannot be captured cannot."""

    def run(self, chunk: Chunk, inputs: Mapping[str, Any], forward: _Forward) -> torch.Tensor:
        """Return what `forward` gives for the running chunk. It reads the tensors in `inputs`."""
        shape = shape_of(chunk)
        is_too_large = chunk.num_tokens > MAX_GRAPH_TOKENS
        if self._has_failed or is_too_large or chunk.has_branches or shape in self.obstacles:
            return forward()
        if step := self._steps.get(shape):
            if self._refresh(step, inputs):
                return self._replay(step)
            del self._steps[shape]
        if watcher := self._watched.pop(shape, None):
            if step := self._capture(watcher, inputs, forward):
                self._steps[shape] = step
                return self._replay(step)
            return forward()

        self._num_runs[shape] += 1
        min_runs = _MIN_RUNS_OF_ONE_TOKEN if chunk.num_tokens == 1 else _MIN_RUNS
        has_room = len(self._steps) + len(self._watched) < _MAX_SHAPES or chunk.num_tokens == 1
        if self._num_runs[shape] > min_runs and has_room:
            return self._watch(shape, forward)
        return forward()

    def _watch(self, shape: StepShape, forward: _Forward) -> torch.Tensor:
        ops = self._ops
        chunk = ops.chunk
        watcher = _Watcher(self._kernels)
        ops.recorder = watcher
        ops.chunk = cast(Chunk, WatchedChunk(chunk, watcher.give_up))
        try:
            with self._kernels.uploads.sending_with(watcher.send), watcher.activity.watching():
                output = forward()
        finally:
            ops.recorder = None
            ops.chunk = chunk
        watcher.check_outside_live_ops()
        if watcher.obstacle:
            self.obstacles[shape] = watcher.obstacle
        else:
            self._watched[shape] = watcher
        return output

    def _capture(
        self, watcher: _Watcher, inputs: Mapping[str, Any], forward: _Forward
    ) -> _CapturedStep | None:
        tensors = {name: each for name, each in inputs.items() if torch.is_tensor(each)}
        step = _CapturedStep(tensors, FixedTables(watcher.table_bytes, self._gpu.torch_device))
        capturer = _Capturer(self._gpu, watcher, step)
        self._ops.recorder = capturer
        try:
            with self._kernels.uploads.sending_with(step.tables.place):
                capturer.begin_graph()
                step.output = forward()
                capturer.end_graph()
        except Exception as error:  # It may be CUDA's, torch's or the model's own.
            self._has_failed = True
            warnings.warn(
                f"CUDA graphs cannot be used, so decoding is slower: {first_line(error)}",
                stacklevel=1,
            )
            return None
        finally:
            self._ops.recorder = None
            with suppress(RuntimeError):
                capturer.end_graph()
        return step if step.tables.send() else None

    def _refresh(self, step: _CapturedStep, inputs: Mapping[str, Any]) -> bool:
        """Give a step the running chunk's inputs and tables. Return False if those do not fit."""
        for name, tensor in step.inputs.items():
            tensor.copy_(inputs[name])
        with self._kernels.uploads.sending_with(step.tables.place), self._kernels.launcher.muted():
            for make_tables in step.table_makers:
                make_tables()
        return step.tables.send()

    def _replay(self, step: _CapturedStep) -> torch.Tensor:
        self.num_replays += 1
        for call in step.calls:
            call()
        return step.output.clone()
