"""The other ranks of a generation job: how many there may be, and their processes once started."""

from contextlib import ExitStack, closing

import torch

from outsize.backend.device.cuda import other_cards
from outsize.distributed.rank_info import is_launched, too_many_ranks
from outsize.distributed.worker_group import WorkerGroup
from outsize.inference.parallel.distributed_executor import DistributedExecutor, set_up_workers
from outsize.inference.parallel.parallel_planner import require_splittable
from outsize.inference.startup.setup import Setup
from outsize.planner.gpu_info import GpuInfo
from outsize.utils.host_limits import core_quota


class RankPool:
    """Starts no process until a plan needs one. `workers` that are given stay the caller's."""

    def __init__(self, workers: WorkerGroup | None = None) -> None:
        self.settled_count: int | None = None
        """The ranks of the first plan that fitted. Later plans keep to them."""
        self._workers = workers
        self._are_set_up = False
        self._gpu_numbers: list[int] = []
        self._local_gpus: list[GpuInfo] | None = None
        self._resources = ExitStack()

    @property
    def are_started(self) -> bool:
        """Return whether there are other ranks."""
        return self._workers is not None

    def adopt(self, workers: WorkerGroup) -> None:
        """Take over ranks that are running, and end them on `close`."""
        self._workers = self._resources.enter_context(closing(workers))

    def spawn(self, setup: Setup, num_ranks: int) -> None:
        """Start processes on this host, so that there are `num_ranks` with this one."""
        gpu = setup.environment.gpu
        if gpu:
            other_numbers = [other.number for other in self.other_gpus(setup)]
            self._gpu_numbers = [gpu.torch_device.index, *other_numbers]
        self.adopt(WorkerGroup.spawn(num_ranks, core_quota(), setup.reporter))

    def executor(self, setup: Setup) -> DistributedExecutor:
        """Return the leader of the started ranks. The first call has each open the model."""
        assert self._workers, "the ranks have been started"
        if not self._are_set_up:
            set_up_workers(self._workers, setup, self._gpu_numbers)
            self._are_set_up = True
        return DistributedExecutor(self._workers, setup)

    def count(self, setup: Setup) -> int | None:
        """Return the number of ranks, or None if planning is to choose how many GPUs help."""
        fixed_count = setup.options.ranks or self.settled_count
        if fixed_count:
            return fixed_count
        return None if self.other_gpus(setup) else 1

    def other_gpus(self, setup: Setup) -> list[GpuInfo]:
        """Return the GPUs that further ranks could have, in the order of their use.

        Without --ranks, that leaves out any that lack the model's dtype, and any that a launcher
        may have given to other processes.
        """
        environment = setup.environment
        if environment.machine and environment.gpu_info:
            return list(environment.machine.cards * environment.machine.hosts)[1:]
        is_asked = setup.options.ranks is not None
        if not environment.gpu or self.are_started or (is_launched() and not is_asked):
            return []
        if self._local_gpus is None:
            self._local_gpus = list(other_cards())
        needs_bfloat16 = setup.traced_model.dtype is torch.bfloat16 and not is_asked
        return [gpu for gpu in self._local_gpus if gpu.supports_bfloat16 or not needs_bfloat16]

    def require_usable(self, setup: Setup) -> None:
        """Refuse a --ranks that the machine or the model cannot take."""
        num_ranks = self.count(setup)
        if num_ranks is None:
            return
        num_gpus = len(self.other_gpus(setup)) + 1
        if setup.environment.gpu_info and not self.are_started and num_ranks > num_gpus:
            raise too_many_ranks(num_ranks, num_gpus)
        if num_ranks > 1:
            require_splittable(setup, num_ranks)
        elif setup.options.parallel != "auto":
            setup.reporter.warn("--parallel is ignored, since there is one rank.")

    def close(self) -> None:
        """End the ranks that this pool started or adopted."""
        self._resources.close()
