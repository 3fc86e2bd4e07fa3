"""The exchanges of tensors that tensor and pipeline parallelism need."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from outsize.distributed.health.activity import Activity
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.rpc import RpcChannel
from outsize.errors import OutsizeError
from outsize.utils.units import KiB, MiB

_CPU = torch.device("cpu")
_TENSOR_TAG = 0  # The RPC channels that may share the group have other tags.
_SMALL_EXCHANGE_BYTES = 8 * KiB
_LARGE_EXCHANGE_BYTES = 4 * MiB


class WrongValuesError(OutsizeError):
    """A transport delivered something other than what was sent."""


class Communicator:
    """Exchanges tensors on `device` over a process group. Gloo carries a GPU's through RAM.

    `shape_channel` tells the receiver in a pipeline which tensors are about to come.
    """

    def __init__(
        self,
        group: Any,
        *,
        rank_info: RankInfo,
        device: torch.device,
        shape_channel: RpcChannel,
        activity: Activity,
    ) -> None:
        self._group = group
        self._rank = rank_info.rank
        self._world_size = rank_info.world_size
        self._device = device
        self._transfer_device = _CPU if group.name() == "gloo" else device
        self._shape_channel = shape_channel
        self._activity = activity
        self._pending_sends: list[Any] = []

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """Add up `x` over all ranks, which all get the same bits. It may overwrite `x`."""
        total = self._for_transfer(x)
        if total.numel():
            self._wait(self._group.allreduce([total]))
        return total.to(self._device)

    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        """Concatenate the ranks' tensors along the last dimension, whose sizes are `widths`.

        Unless `everywhere`, only rank 0 gets the result, and the others get their own `x` back.
        """
        if not x.numel():
            return x.new_empty((*x.shape[:-1], sum(widths)))
        # The collectives take only tensors of one shape.
        padding = max(widths) - x.shape[-1]
        padded = self._for_transfer(F.pad(x, (0, padding)))
        is_receiver = everywhere or self._rank == 0
        parts = [torch.empty_like(padded) for _ in widths] if is_receiver else []
        if everywhere:
            self._wait(self._group.allgather(parts, padded))
        else:
            self._wait(self._group.gather(parts, padded, 0))
        if not is_receiver:
            return x
        unpadded = [part[..., :width] for part, width in zip(parts, widths, strict=True)]
        return torch.cat(unpadded, -1).to(self._device)

    def pass_on(self, value: Any) -> None:
        """Send a nested structure of tensors to the next rank, which for the last is rank 0.

        It waits only for the previous send to finish, and not for this one.
        """
        self._wait(*self._pending_sends)
        next_rank = (self._rank + 1) % self._world_size
        self._shape_channel.send(tree_map_only(torch.Tensor, _without_data, value), [next_rank])
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
        self._pending_sends = [
            self._group.send([self._for_transfer(tensor)], next_rank, _TENSOR_TAG)
            for tensor in tensors
            if tensor.numel()
        ]

    def take_over(self) -> Any:
        """Wait for what the previous rank sends with `pass_on`, and return it."""
        previous_rank = (self._rank - 1) % self._world_size

        def receive(meta: torch.Tensor) -> torch.Tensor:
            tensor = torch.empty(meta.shape, dtype=meta.dtype, device=self._transfer_device)
            if tensor.numel():
                self._wait(self._group.recv([tensor], previous_rank, _TENSOR_TAG))
            return tensor.to(self._device)

        return tree_map_only(torch.Tensor, receive, self._shape_channel.receive(previous_rank))

    def check(self) -> None:
        """Try every kind of exchange, small and large. Raise `WrongValuesError` if one is wrong."""
        large_size = _LARGE_EXCHANGE_BYTES // torch.float32.itemsize // self._world_size
        for size in (8, large_size):
            for name, (actual, expected) in self._exchange_known_values(size).items():
                if not torch.equal(actual, expected):
                    raise WrongValuesError(f"a {name} between the ranks gave wrong values")
        self._wait(*self._pending_sends)
        self._pending_sends = []

    def _exchange_known_values(self, size: int) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Return what each kind of exchange delivered, and what it should have."""
        rank = self._rank
        world_size = self._world_size
        # Each rank sends `base + rank`. Small whole numbers add up exactly, in any order.
        base = torch.arange(size, dtype=torch.float32, device=self._device) % 251
        widths = [size] * world_size
        gathered = torch.cat([base + other for other in range(world_size)])

        results = {}
        results["sum"] = (self.sum(base + rank), world_size * base + sum(range(world_size)))
        results["gather"] = (self.gather(base + rank, widths, everywhere=True), gathered)
        results["gather to one"] = (
            self.gather(base + rank, widths, everywhere=False),
            gathered if rank == 0 else base + rank,
        )
        # As in a pipeline, the copies start at rank 1 and end at rank 0.
        if rank != 1:
            previous_rank = (rank - 1) % world_size
            results["copy"] = (self.take_over(), base + previous_rank)
        if rank != 0:
            self.pass_on(base + rank)
        return results

    def measure(self) -> tuple[float, float]:
        """Return the seconds that a small sum takes, and the bytes per second of a large one."""
        latency_seconds = self._time_sum(_SMALL_EXCHANGE_BYTES, sums_per_timing=8)
        large_seconds = self._time_sum(_LARGE_EXCHANGE_BYTES, sums_per_timing=1)
        return latency_seconds, _LARGE_EXCHANGE_BYTES / large_seconds

    def _time_sum(self, num_bytes: int, sums_per_timing: int) -> float:
        """Return the seconds for one sum, as the best of five timings."""
        x = torch.zeros(num_bytes // torch.float32.itemsize, device=self._device)
        durations = []
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(sums_per_timing):
                total = self.sum(x)
            total[0].item()  # This waits for a GPU to finish.
            durations.append((time.perf_counter() - start) / sums_per_timing)
        return min(durations)

    def abort(self) -> None:
        """Free the thread that waits in an exchange. Any other thread may call it."""
        if self._transfer_device != _CPU:  # Gloo notices by itself that a peer has gone.
            self._group.abort()

    def _for_transfer(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor as the process group needs it, copying it only if necessary."""
        return tensor.to(self._transfer_device).contiguous()

    def _wait(self, *works: Any) -> None:
        with self._activity.waiting():
            for work in works:
                work.wait()


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
