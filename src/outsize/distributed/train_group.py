"""The ranks of a training job, which all run the same program and watch each other."""

from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from outsize.distributed.health.failure import Failure
from outsize.distributed.health.watchdog import Watchdog
from outsize.distributed.process_group import PATIENT_TIMEOUT
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.store import open_store
from outsize.errors import InputError, ReportedElsewhere

T = TypeVar("T")

# The watchdog finds dead ranks. This only ends a collective that living ranks disagree about.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


class TrainGroup:
    """A context manager that creates torch's default process group, or uses the one that exists.

    Every rank must make the same calls, and the block ends on all of them together. If it fails on
    any, each node prints one message. The ranks that raised that failure then raise
    `ReportedElsewhere` from it, and the other processes exit. A lone rank's exception passes
    through as it is.
    """

    def __init__(self, rank_info: RankInfo, device: torch.device) -> None:
        self.place = rank_info
        self._owns_default_group = not dist.is_initialized()
        if not self._owns_default_group:
            _check_default_group_matches(rank_info)
        self._watchdog = Watchdog(rank_info)
        try:
            self._join(device)
        except BaseException as error:
            self._leave(error)
            raise
        self._watchdog.is_joining = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        self._leave(None if is_clean_exit else error)
        if dist.is_initialized():
            dist.destroy_process_group(None if self._owns_default_group else self._gloo)
        del self._gloo  # Its threads must end before the interpreter does.

    def gather(self, value: T) -> list[T]:
        """Return every rank's small, picklable value, in the order of the ranks."""
        self._watchdog.num_collectives += 1
        values: list[Any] = [None] * self.place.world_size
        dist.all_gather_object(values, value, self._gloo)
        return values

    def sum(self, *values: float) -> list[float]:
        """Add up each value over the ranks, in float64. All ranks get the same bits."""
        self._watchdog.num_collectives += 1
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=self._gloo)
        return totals.tolist()

    def barrier(self) -> None:
        """Wait for every rank, for as long as they all live."""
        self.sum(0)  # torch's own barrier may start CUDA.

    def _join(self, device: torch.device) -> None:
        """Connect to the other ranks, and wait until they all have."""
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        if self._owns_default_group:
            self._create_default_group(device)
        # A group of our own can wait for longer, and has Gloo whatever the default group has.
        self._gloo = dist.new_group(backend="gloo", timeout=PATIENT_TIMEOUT)
        if not self._owns_default_group and self.place.world_size > 1:
            # The caller's group has no store that we know of, so the invitation is gathered.
            invitation = self._watchdog.start_monitor() if self.place.rank == 0 else {}
            self._watchdog.connect(self.gather(invitation)[0])
        self.barrier()

    def _create_default_group(self, device: torch.device) -> None:
        store = open_store(self.place)
        if self.place.world_size > 1:
            # This comes first, so that the health monitor can name a rank that never comes.
            self._watchdog.connect_through(store)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=self.place.rank,
            world_size=self.place.world_size,
            timeout=_COLLECTIVE_TIMEOUT,
        )

    def _leave(self, error: BaseException | None) -> None:
        """Wait for the job's verdict, and raise `ReportedElsewhere` if that is this `error`."""
        failure = None
        if error is not None and self.place.world_size > 1:
            failure = Failure.from_exception(error, self.place.rank)
        if verdict := self._watchdog.leave(failure):
            raise ReportedElsewhere(verdict.exit_code) from error


def _check_default_group_matches(rank_info: RankInfo) -> None:
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    if rank != rank_info.rank or world_size != rank_info.world_size:
        raise InputError(
            f"torch.distributed has this process as rank {rank} of {world_size}, "
            f"but it was launched as rank {rank_info.rank} of {rank_info.world_size}."
        )
