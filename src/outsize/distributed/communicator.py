"""How ranks that share a model pass values. Nothing here touches torch's default process group."""

import pickle
import sys
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from outsize.distributed.health import control_socket as lines
from outsize.distributed.health.activity import Activity
from outsize.distributed.rank_info import LOOPBACK, RankInfo
from outsize.errors import OutsizeError
from outsize.utils.units import MiB

PATIENT_TIMEOUT = timedelta(
    days=20
)  # as milliseconds, it must fit 31 bits. The watchdog has the real deadlines
CPU = torch.device("cpu")
TRIAL_BYTES = 4 * MiB


class WrongValues(OutsizeError):
    """A link delivered something other than what was sent."""


def open_backend(name: str, store: dist.Store, place: RankInfo) -> Any:
    """Waits for every rank."""
    distributed: Any = dist
    if name == "nccl":
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = PATIENT_TIMEOUT
        return distributed.ProcessGroupNCCL(store, place.rank, place.world_size, options)
    gloo = distributed.ProcessGroupGloo
    if lines.host_of_rank_0(place) not in (LOOPBACK, "localhost") or sys.platform == "win32":
        return gloo(store, place.rank, place.world_size, PATIENT_TIMEOUT)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], PATIENT_TIMEOUT
    return gloo(store, place.rank, place.world_size, options)


class RpcChannel:
    """Python values between two ranks, in order. A send returns at once, unless `max_unread` others are unread."""

    def __init__(self, gloo: Any, tag: int, max_unread: int, activity: Activity) -> None:
        self._gloo, self._tag, self._max_unread, self._activity = gloo, tag, max_unread, activity
        self._sends: defaultdict[int, deque[list[Any]]] = defaultdict(deque)

    def send(self, value: object, ranks: Sequence[int]) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for rank in ranks:
            sends = self._sends[rank]
            sends.append(
                [
                    self._gloo.send([part], rank, self._tag)
                    for part in (torch.tensor([len(data)]), data)
                ]
            )
            with self._activity.waiting():
                for work in sends.popleft() if len(sends) > self._max_unread else ():
                    work.wait()

    def receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.long)
        with self._activity.waiting():
            self._gloo.recv([size], rank, self._tag).wait()
            data = torch.empty(int(size), dtype=torch.uint8)
            self._gloo.recv([data], rank, self._tag).wait()
        return pickle.loads(data.numpy().data)


class Communicator:
    """Tensors on `device`. Gloo carries a GPU's through RAM. `forms` carries their shapes."""

    def __init__(
        self,
        backend: Any,
        place: RankInfo,
        device: torch.device,
        forms: RpcChannel,
        activity: Activity,
    ) -> None:
        self._backend, self._device, self._forms, self._activity = backend, device, forms, activity
        self._rank, self._count = place.rank, place.world_size
        self._carrier = CPU if backend.name() == "gloo" else device
        self._sends: list[Any] = []

    def _wait(self, *works: Any) -> None:
        with self._activity.waiting():
            for work in works:
                work.wait()

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """Over all ranks, which get the same bits. It may overwrite `x`."""
        total = x.to(self._carrier).contiguous()
        if total.numel():
            self._wait(self._backend.allreduce([total]))
        return total.to(self._device)

    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        """Joins the ranks' last dimensions. Unless `everywhere`, only rank 0 gets more than its own."""
        if not x.numel():
            return x.new_empty((*x.shape[:-1], sum(widths)))
        own = (
            torch.nn.functional.pad(x, (0, max(widths) - x.shape[-1]))
            .to(self._carrier)
            .contiguous()
        )
        parts = [torch.empty_like(own) for _ in widths] if everywhere or self._rank == 0 else []
        self._wait(
            self._backend.allgather(parts, own)
            if everywhere
            else self._backend.gather(parts, own, 0)
        )
        if not parts:
            return x
        return torch.cat(
            [part[..., :width] for part, width in zip(parts, widths, strict=True)], -1
        ).to(self._device)

    def pass_on(self, value: Any) -> None:
        """Sends nested tensors to the next rank, which for the last is rank 0. It waits only for the send before."""
        self._wait(*self._sends)
        to = (self._rank + 1) % self._count
        self._forms.send(
            tree_map_only(
                torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), value
            ),
            [to],
        )
        tensors = [
            leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.numel()
        ]
        self._sends = [
            self._backend.send([tensor.to(self._carrier).contiguous()], to, 0) for tensor in tensors
        ]

    def take_over(self) -> Any:
        """What the rank before passed on."""
        source = (self._rank - 1) % self._count

        def receive(form: torch.Tensor) -> torch.Tensor:
            tensor = torch.empty(form.shape, dtype=form.dtype, device=self._carrier)
            if tensor.numel():
                self._wait(self._backend.recv([tensor], source, 0))
            return tensor.to(self._device)

        return tree_map_only(torch.Tensor, receive, self._forms.receive(source))

    def check(self) -> None:
        """Uses every kind of exchange, small and large, on values whose results are known."""
        rank, count = self._rank, self._count
        for size in (8, TRIAL_BYTES // 4 // count):
            values = torch.arange(size, dtype=torch.float32, device=self._device) % 251
            everyone = torch.cat([values + other for other in range(count)])
            results = {
                "sum": (self.sum(values + rank), count * values + sum(range(count))),
                "gather": (self.gather(values + rank, [size] * count, True), everyone),
                "gather to one": (
                    self.gather(values + rank, [size] * count, False),
                    values + rank if rank else everyone,
                ),
            }
            if rank != 1:
                results["copy"] = self.take_over(), values + (rank - 1) % count
            if rank != 0:
                self.pass_on(values + rank)
            for name, (found, expected) in results.items():
                if not torch.equal(found, expected):
                    raise WrongValues(f"a {name} between the ranks gave wrong values")
        self._wait(*self._sends)
        self._sends = []

    def measure(self) -> tuple[float, float]:
        """The seconds that a small sum takes, and the bytes a second of a large one."""

        def seconds(num_bytes: int, repeats: int) -> float:
            x, times = torch.zeros(num_bytes // 4, device=self._device), []
            for _ in range(5):
                start = time.perf_counter()
                [self.sum(x) for _ in range(repeats)][-1][0].item()  # a GPU has to finish, too
                times.append((time.perf_counter() - start) / repeats)
            return min(times)

        return seconds(8192, 8), TRIAL_BYTES / seconds(TRIAL_BYTES, 1)

    def abort(self) -> None:
        """Any thread may call it, to free the one that waits. Gloo notices by itself that a peer has gone."""
        if self._carrier != CPU:
            self._backend.abort()
