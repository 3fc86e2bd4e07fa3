"""Watches one forward, and lists the calls that compute it.

A forward is mostly Python that decides which kernel to call on which memory. For a given shape of
input it always decides the same, so the list can be run in its place. Views cost nothing in it.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from outsize.backend.recording import torch_calls
from outsize.backend.recording.buffers import RecordingBuffers
from outsize.backend.recording.torch_calls import Call

# These read a tensor's values without going through torch's dispatcher.
_VALUE_READERS = ("tolist", "numpy", "__array__")


@dataclass(frozen=True)
class Recording:
    """The calls of one forward, on buffers of their own."""

    calls: Sequence[Call]
    output: torch.Tensor
    buffers: RecordingBuffers

    def replay(self) -> torch.Tensor:
        """Compute the forward from what its input tensors hold now."""
        for call in self.calls:
            call()
        return self.output.clone()


class _Handle:
    """What a live call last returned, when that is no tensor. Only other live calls may use it."""

    def __init__(self) -> None:
        self.value: Any = None


class Recorder:
    """Collects the calls that are made inside `watching`.

    Whatever changes from one forward to the next has to come in through an input tensor, or through
    a function that is given to `call_live`.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffers = RecordingBuffers()
        self._calls: list[Call] = []
        self._handles: dict[int, tuple[Any, _Handle]] = {}
        """By the `id` of the value, which is kept so that no other object gets that `id`."""
        self._shared_results: dict[Hashable, Any] = {}
        self.is_paused = False
        self.obstacle: str | None = None
        """Why the forward cannot be replayed, if it cannot."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record torch's operations. Native kernels report their calls through `add`."""
        with _ValueReads(self), _Operations(self):
            yield

    def add(self, call: Call) -> None:
        """Record a call whose arguments are addresses of memory that does not move."""
        if not self.is_paused:
            self._calls.append(call)

    def give_up(self, obstacle: str) -> None:
        """Let the forward finish unrecorded, unless the obstacle lies inside a live call."""
        if not self.is_paused:
            self.obstacle = obstacle
            self.is_paused = True

    def finish(self, output: torch.Tensor) -> Recording | None:
        """Return the recording of the forward that gave `output`, if it can be replayed."""
        if self.obstacle:
            return None
        return Recording(self._calls, self._buffers.for_replay(output), self._buffers)

    def call_live(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function now, and have each replay call it again with the same arguments.

        It may return None, a tensor of a fixed shape, or a tuple of those or of other objects.
        """
        if self.is_paused:
            return function(*args)
        self.is_paused = True
        try:
            result = function(*args)
            is_tuple = type(result) is tuple
            values = [self._adopt(value) for value in (result if is_tuple else (result,))]
            targets = [self._for_replay(value) for value in values]
            self._calls.append(_LiveCall(function, self._for_replay(args), targets))
        finally:
            self.is_paused = False
        return tuple(values) if is_tuple else values[0]

    def call_live_once(self, function: Callable[..., Any], *args: Hashable) -> Any:
        """Do as `call_live`, but give the first result to all later calls that are the same."""
        key = (function, *args)
        if key not in self._shared_results:
            self._shared_results[key] = self.call_live(function, *args)
        return self._shared_results[key]

    def run_operation(self, operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run one of torch's operations, and record it unless it only makes a view."""
        result = operation(*args, **kwargs)
        if self.is_paused or torch.Tag.inplace_view in operation.tags:
            return result
        if operation._schema.is_mutable:
            self.add(partial(operation, *self._for_replay(args), **self._for_replay(kwargs)))
            return result
        # A constant from `torch.tensor` is copied, since the forward may go on to change it.
        if operation is not torch.ops.aten.lift_fresh.default and torch_calls.is_view(result, args):
            return result
        if torch_calls.depends_on_values(operation, args, result):
            self.give_up(f"{operation} depends on a tensor's values")
            return result

        is_one = isinstance(result, torch.Tensor)
        outputs = [self._adopt(tensor) for tensor in ([result] if is_one else result)]
        call = torch_calls.call_into(
            self._for_replay(outputs), operation, self._for_replay(args), self._for_replay(kwargs)
        )
        if call:
            self.add(call)
        if self._buffers.num_bytes > self._max_bytes:
            self.give_up("its tensors are too large")
        return outputs[0] if is_one else type(result)(outputs)

    def _adopt(self, value: Any) -> Any:
        """Move a new tensor into our buffers, or give any other result a handle."""
        if isinstance(value, torch.Tensor):
            return self._buffers.lend_like(value).copy_(value)
        if value is not None:
            self._handles[id(value)] = (value, _Handle())
        return value

    def _for_replay(self, value: Any) -> Any:
        """Return an argument as a recorded call keeps it."""
        if isinstance(value, torch.Tensor):
            return self._buffers.for_replay(value)
        if id(value) in self._handles:
            return self._handles[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)(map(self._for_replay, value))
        if type(value) is dict:
            return {key: self._for_replay(item) for key, item in value.items()}
        return value


class _LiveCall:
    """Calls a function, and puts its results where the calls that follow expect them."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], targets: Sequence[Any]
    ) -> None:
        self._function = function
        self._args = args
        self._targets = targets

    def __call__(self) -> None:
        args = [arg.value if type(arg) is _Handle else arg for arg in self._args]
        result = self._function(*args)
        values = result if type(result) is tuple else (result,)
        for target, value in zip(self._targets, values, strict=True):
            if type(target) is _Handle:
                target.value = value
            elif target is not None:
                target.copy_(value)


class _Operations(TorchDispatchMode):
    """Hands each of torch's operations to a recorder."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes a second.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._recorder.run_operation(func, args, kwargs or {})


class _ValueReads(TorchFunctionMode):
    """Stops a recorder when the forward copies a tensor's values into Python."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in _VALUE_READERS:
            self._recorder.give_up(f"{func.__name__} reads a tensor's values")
        return func(*args, **(kwargs or {}))
