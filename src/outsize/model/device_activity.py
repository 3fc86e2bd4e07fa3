"""Counts what torch's operations ask of a GPU: launches, uploads, and waits for it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outsize.backend.recording import torch_calls
from outsize.model.ops import WeightProxy

_VALUE_READERS = ("tolist", "item", "__bool__", "__int__", "__float__", "__index__")
_FROM_PYTHON = ("tensor", "as_tensor", "new_tensor")
_INDEXING = ("__getitem__", "__setitem__")
_OF_FIRST_ARGUMENT = ("to", "type_as", "expand_as", "view_as")  # Others only lend their type.


class DeviceActivity:
    """Counts while `watching`. An operation may be several launches, so that is a lower bound."""

    def __init__(self) -> None:
        self.launches = 0
        """Every copy counts as one too."""
        self.uploads = 0
        self.waits = 0
        self.is_paused = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Count the operations that this thread calls within the context."""
        operations = _OperationCounter()
        with _Functions(self, operations), operations:
            yield


class _OperationCounter(TorchDispatchMode):
    """Counts the basic operations that compute anything, on whichever device."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.num_computing = 0
        self.num_reading_values = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes a second.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
            result = func(*args, **kwargs)
            if torch_calls.depends_on_values(func, args, result):
                self.num_reading_values += 1
            self.num_computing += torch_calls.computes(func, args, result)
        return result


class _Functions(TorchFunctionMode):
    """Sees on which devices each function's arguments and results are."""

    def __init__(self, activity: DeviceActivity, operations: _OperationCounter) -> None:
        super().__init__()
        self._activity = activity
        self._operations = operations

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if WeightProxy in types:
            with self:
                return WeightProxy.__torch_function__(func, types, args, kwargs)
        self._operations.num_computing = self._operations.num_reading_values = 0
        result = func(*args, **kwargs)
        if not self._activity.is_paused and func.__name__ != "__get__":
            self._count(func.__name__, args, kwargs, result)
        return result

    def _count(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> None:
        activity = self._activity
        num_computing = self._operations.num_computing
        inputs = _tensors(args[0] if name in _OF_FIRST_ARGUMENT else (args, kwargs))
        outputs = _tensors(result)
        if all(tensor.is_cpu for tensor in inputs + outputs):
            return
        is_download = name in _VALUE_READERS or any(tensor.is_cpu for tensor in outputs)
        is_upload = (
            name in _FROM_PYTHON
            or any(tensor.is_cpu and tensor.ndim for tensor in inputs)
            or (name in _INDEXING and _has_list(args[1]))
        )
        if is_download:
            activity.launches += 1
            activity.waits += 1
        elif is_upload:
            activity.launches += 2 if name in _INDEXING else 1
            activity.uploads += 1
            activity.waits += not kwargs.get("non_blocking")
        else:
            activity.launches += num_computing
            activity.waits += self._operations.num_reading_values


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _has_list(index: Any) -> bool:
    return any(type(each) is list for each in (index if type(index) is tuple else [index]))
