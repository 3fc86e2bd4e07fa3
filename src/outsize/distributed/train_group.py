"""The ranks of a job, joined and watched."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from outsize.distributed.communicator import PATIENT_TIMEOUT
from outsize.distributed.health.failure import Failure
from outsize.distributed.health.watchdog import Watchdog
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.store import open_store
from outsize.errors import InputError, ReportedElsewhere

T = TypeVar("T")

# The watchdog finds dead ranks. This only ends a collective that living ranks disagree about.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


class TrainGroup:
    """Joins torch's default process group, or uses the one that exists. Every rank must make the same calls.

    The block ends on all ranks together. If it fails on any, each node prints one message. Then the ranks that raised
    that failure raise `ReportedElsewhere` from it, and the other processes exit. A lone rank's exception passes as it is.
    """

    def __init__(self, place: RankInfo, device: torch.device) -> None:
        self.place = place
        self._owns_default = not dist.is_initialized()
        if not self._owns_default and (dist.get_rank(), dist.get_world_size()) != (
            place.rank,
            place.world_size,
        ):
            raise InputError(
                f"torch.distributed has this process as rank {dist.get_rank()} of {dist.get_world_size()}, "
                f"but it was launched as rank {place.rank} of {place.world_size}."
            )
        self._watchdog = Watchdog(place)
        try:
            if device.type == "cuda" and device.index is not None:
                torch.cuda.set_device(device)
            if self._owns_default:
                self._join(device)
            # Our own, so that it can wait for longer, and has Gloo whatever the default group has.
            self._gloo = dist.new_group(backend="gloo", timeout=PATIENT_TIMEOUT)
            if not self._owns_default and place.world_size > 1:
                self._watchdog.connect(
                    self.gather(self._watchdog.invite() if place.rank == 0 else {})[0]
                )
            self.barrier()
        except BaseException as error:
            self._leave(error)
            raise
        self._watchdog.is_joining = False

    def _join(self, device: torch.device) -> None:
        place, store = self.place, open_store(self.place)
        if place.world_size > 1:  # first, so that the hub can name a rank that never comes
            self._watchdog.meet(store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend,
            store=store,
            rank=place.rank,
            world_size=place.world_size,
            timeout=_COLLECTIVE_TIMEOUT,
        )

    def __enter__(self) -> "TrainGroup":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave(None if isinstance(error, SystemExit) and not error.code else error)
        if dist.is_initialized():
            dist.destroy_process_group(None if self._owns_default else self._gloo)
        del self._gloo  # its threads must end before the interpreter does

    def _leave(self, error: BaseException | None) -> None:
        failure = (
            Failure.of(error, self.place.rank)
            if error is not None and self.place.world_size > 1
            else None
        )
        if verdict := self._watchdog.leave(failure):
            raise ReportedElsewhere(verdict.exit_code) from error

    def gather(self, value: T) -> list[T]:
        """Every rank's small value, by rank."""
        self._watchdog.calls += 1
        values: list[Any] = [None] * self.place.world_size
        dist.all_gather_object(values, value, self._gloo)
        return values

    def sum(self, *values: float) -> list[float]:
        """Each value added up over the ranks, in float64. All ranks get the same bits."""
        self._watchdog.calls += 1
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=self._gloo)
        return totals.tolist()

    def barrier(self) -> None:
        """Waits for every rank, for as long as they all live."""
        self.sum(0)  # torch's own barrier may start CUDA
