"""Counts the bytes of the tensors that are alive, as torch's operations make them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm.default, _aten.bmm.default, _aten.addmm.default, _aten.baddbmm.default}


class MemoryTracker(TorchDispatchMode):
    """A context that counts the storage made within it, until that storage is freed.

    When a model asks for a fake tensor's value, it answers zero. `on_input` is called with every
    tensor that an operation takes.
    """

    def __init__(self, on_input: Callable[[torch.Tensor], None] = lambda tensor: None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = 0
        self.peak_bytes = 0
        self.has_multiplied = False
        """Whether torch itself multiplied matrices, for which it takes scratch memory unseen."""
        self._live_storages: set[int] = set()
        self._on_input = on_input

    def add(self, num_bytes: int) -> None:
        """Count more live bytes, or fewer if the number is negative."""
        self.live_bytes += num_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def __torch_dispatch__(
        self,
        function: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is torch.ops.prim.device.default:  # Asking for a device is no use of a tensor.
            return function(*args)
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        for tensor in inputs:
            self._on_input(tensor)
        if function in _PRODUCTS:
            is_outer_product = args[-1].shape[-2] == 1  # as of positions and rotary frequencies
            self.has_multiplied |= not is_outer_product
        try:
            result = function(*args, **kwargs)
        except DataDependentOutputException:
            return False if args[0].dtype is torch.bool else 0

        # An output that shares an input's storage is a view, or was written in place.
        input_storages = {tensor.untyped_storage()._cdata for tensor in inputs}
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            address = storage._cdata
            if address not in self._live_storages and address not in input_storages:
                self._live_storages.add(address)
                self.add(storage.nbytes())
                weakref.finalize(storage, self._on_freed, address, storage.nbytes())
        return result

    def _on_freed(self, address: int, num_bytes: int) -> None:
        self._live_storages.discard(address)
        self.live_bytes -= num_bytes


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors in any nesting of tuples, lists and dictionaries."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
