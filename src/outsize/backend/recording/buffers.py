"""The fixed memory in which a recorded forward keeps its intermediate tensors."""

import weakref
from collections import defaultdict

import torch


class RecordingBuffers:
    """Lends buffers to the forward that is being recorded, and takes each back when it is dropped.

    The replay makes its calls in the same order, so it can reuse a buffer wherever the forward did.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}
        """All of them, by address."""
        self._free = defaultdict[int, list[torch.Tensor]](list)
        """Those that are not lent, by size."""
        self.num_bytes = 0

    def lend_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return an uninitialized tensor with the dtype, shape and strides of `tensor`."""
        num_bytes = max(tensor.untyped_storage().nbytes(), tensor.itemsize)
        free = self._free[num_bytes]
        if free:
            buffer = free.pop()
        else:
            buffer = torch.empty(num_bytes, dtype=torch.uint8)
            self._buffers[buffer.data_ptr()] = buffer
            self.num_bytes += num_bytes
        # The array lives exactly as long as some view of the lent tensor does.
        array = buffer.numpy()
        weakref.finalize(array, free.append, buffer).atexit = False
        return _view_like(tensor, torch.from_numpy(array))

    def for_replay(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the same memory as a tensor that can be kept without keeping its buffer lent."""
        buffer = self._buffers.get(tensor.untyped_storage().data_ptr())
        return tensor if buffer is None else _view_like(tensor, buffer)


def _view_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    view = torch.empty(0, dtype=tensor.dtype)
    offset = tensor.storage_offset()
    return view.set_(memory.untyped_storage(), offset, tensor.shape, tensor.stride())
