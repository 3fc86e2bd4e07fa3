"""What the processes on a host take besides the model, before training and at its peak."""

import gc
from typing import NamedTuple

from outsize.backend.device import host
from outsize.backend.device.base import Accelerator
from outsize.backend.device.factory import CUDA_HOST_BYTES
from outsize.backend.kernels import compiled, portable
from outsize.distributed.peaks import RankPeak, sum_peaks
from outsize.distributed.rank_info import launcher_bytes
from outsize.planner.gpu_info import Gpu, GpuInfo
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.training.plan import TrainJob, TrainShapes
from outsize.train.ranks import TrainRanks
from outsize.utils.units import KiB, MiB

# What training adds that tracing cannot see, measured with benchmarks/train.py. Those for CUDA and NCCL are estimates.
_CODE_BYTES = 24 * MiB  # pages of torch's libraries that are first touched
_PROCESS_BYTES = 16 * MiB  # workers, small objects, and pieces on their way into or out of files
_UNIT_BYTES = 256 * KiB
_THREAD_BYTES = 2 * MiB  # the scratch of torch's attention
_TOKEN_BYTES = 64  # ids, labels, places and targets
_RANK_BYTES = 16 * MiB  # FSDP2's code and objects, and torch's own matmul
_LAUNCHER_BYTES = 32 * MiB
_CUDA_RAM_BYTES, _CUDA_VRAM_BYTES = 512 * MiB, 384 * MiB  # kernels are loaded on first use
_NCCL_BYTES = 1024 * MiB


class HostMemory(NamedTuple):
    """Resident now. Libraries are mapped by every rank, and counted once."""

    private_bytes: int
    shared_bytes: int

    @classmethod
    def of(cls, ranks: TrainRanks, local_ranks: int) -> "HostMemory":
        gc.collect()
        host.trim_heap()
        private = host.private_bytes()
        own = _on_this_host(ranks, private, host.resident_bytes() - private)
        imagined_bytes = (local_ranks - len(own)) * private + (
            local_ranks > len(own)
        ) * _LAUNCHER_BYTES
        launcher = launcher_bytes() if ranks.place.world_size > 1 else 0
        return cls(
            sum(each[0] for each in own) + imagined_bytes + launcher, max(each[1] for each in own)
        )


def _on_this_host(ranks: TrainRanks, *sizes: int) -> list[tuple[int, ...]]:
    node = ranks.place.node
    return [theirs for their_node, theirs in ranks.gather((node, sizes)) if their_node == node]


def measure_overheads(
    memory: HostMemory,
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    gpu: Gpu | None,
    held_bytes: int,
    startup_peak_bytes: int,
) -> Overheads:
    has_peers, threads = job.ranks > 1, hardware.threads
    own_bytes = (
        _PROCESS_BYTES + held_bytes + len(shapes.units) * _UNIT_BYTES + has_peers * _RANK_BYTES
    )
    own_bytes += job.rows * job.seq_len * _TOKEN_BYTES + (
        _CUDA_RAM_BYTES if gpu else threads * _THREAD_BYTES
    )
    own_bytes += isinstance(gpu, GpuInfo) * CUDA_HOST_BYTES  # which this process has not spent
    runtime_bytes = (
        memory.private_bytes + memory.shared_bytes + _CODE_BYTES + job.local_ranks * own_bytes
    )
    if gpu:
        context_bytes = gpu.context_bytes + _CUDA_VRAM_BYTES + has_peers * _NCCL_BYTES
        return Overheads(
            runtime_bytes + has_peers * job.local_ranks * _NCCL_BYTES // 2,
            0,
            context_bytes,
            startup_peak_bytes,
        )
    workspace_bytes = (
        compiled.workspace_bytes(threads)
        if hardware.kernels
        else portable.workspace_bytes(on_gpu=False)
    )
    is_sharded = has_peers and not shapes.is_packed
    return Overheads(runtime_bytes, 0 if is_sharded else workspace_bytes, 0, startup_peak_bytes)


def measured_peak(ranks: TrainRanks, gpu: Accelerator | None, disk_bytes: int) -> MemoryUsage:
    """Of this host."""
    peaks = ranks.gather(RankPeak.own(ranks.place, gpu, disk_bytes))
    return sum_peaks([peak for peak in peaks if peak.node == ranks.place.node])
