"""Measures what the training processes on a host take besides the model, and their peak."""

import gc
from typing import NamedTuple, Self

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

# What training adds that tracing cannot see, measured with benchmarks/train.py. The figures for
# CUDA and NCCL are estimates.
_CODE_BYTES = 24 * MiB  # Pages of torch's libraries that training is the first to touch.
_PROCESS_BYTES = 16 * MiB  # Workers, small objects, and pieces on their way into or out of files.
_BYTES_PER_UNIT = 256 * KiB
_BYTES_PER_THREAD = 2 * MiB  # The scratch space of torch's attention.
_BYTES_PER_TOKEN = 64  # Ids, labels, targets and the targets' positions.
_DISTRIBUTED_BYTES = 16 * MiB  # FSDP2's code and objects, and torch's own matmul.
_LAUNCHER_BYTES = 32 * MiB
_CUDA_KERNELS_RAM_BYTES = 512 * MiB  # Kernels are loaded on first use.
_CUDA_KERNELS_VRAM_BYTES = 384 * MiB
_NCCL_RAM_BYTES = 512 * MiB
_NCCL_VRAM_BYTES = 1024 * MiB


class HostMemory(NamedTuple):
    """The RAM that the ranks of one host, and their launcher, have resident."""

    private_bytes: int
    shared_bytes: int
    """The libraries, which every rank maps and which are counted once."""

    @classmethod
    def of(cls, ranks: TrainRanks, local_ranks: int) -> Self:
        """Measure this host, as it would be with `local_ranks` ranks. Every rank must call this.

        Ranks that are only being planned for are taken to be the size of this one.
        """
        gc.collect()
        host.trim_heap()
        own_private_bytes = host.private_bytes()
        own_shared_bytes = host.resident_bytes() - own_private_bytes
        own_node = ranks.place.node
        gathered = ranks.gather((own_node, HostMemory(own_private_bytes, own_shared_bytes)))
        running = [memory for node, memory in gathered if node == own_node]

        num_simulated = local_ranks - len(running)
        private_bytes = sum(memory.private_bytes for memory in running)
        private_bytes += num_simulated * own_private_bytes
        if num_simulated > 0:
            private_bytes += _LAUNCHER_BYTES
        if ranks.place.world_size > 1:
            private_bytes += launcher_bytes()
        shared_bytes = max(memory.shared_bytes for memory in running)
        return cls(private_bytes, shared_bytes)


def measure_overheads(
    memory: HostMemory,
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    gpu: Gpu | None,
    held_bytes: int,
    startup_peak_bytes: int,
) -> Overheads:
    """Return what a host will hold besides the model: what is resident, and what training adds.

    `held_bytes` is what each rank needs to read its data.
    """
    rank_bytes = held_bytes + _added_rank_bytes(shapes, job, hardware, gpu)
    resident_bytes = memory.private_bytes + memory.shared_bytes
    runtime_bytes = resident_bytes + _CODE_BYTES + job.local_ranks * rank_bytes
    if gpu:
        workspace_bytes = 0
        gpu_context_bytes = gpu.context_bytes + _CUDA_KERNELS_VRAM_BYTES
        if job.ranks > 1:
            gpu_context_bytes += _NCCL_VRAM_BYTES
    else:
        workspace_bytes = _cpu_workspace_bytes(shapes, job, hardware)
        gpu_context_bytes = 0
    return Overheads(
        runtime_bytes=runtime_bytes,
        workspace_bytes=workspace_bytes,
        gpu_context_bytes=gpu_context_bytes,
        startup_peak_bytes=startup_peak_bytes,
    )


def _added_rank_bytes(
    shapes: TrainShapes, job: TrainJob, hardware: Hardware, gpu: Gpu | None
) -> int:
    """Return the RAM that training will add to each rank, besides the model and the data."""
    num_bytes = _PROCESS_BYTES
    num_bytes += len(shapes.units) * _BYTES_PER_UNIT
    num_bytes += job.rows * job.seq_len * _BYTES_PER_TOKEN
    if job.ranks > 1:
        num_bytes += _DISTRIBUTED_BYTES
    if not gpu:
        return num_bytes + hardware.threads * _BYTES_PER_THREAD
    num_bytes += _CUDA_KERNELS_RAM_BYTES
    if isinstance(gpu, GpuInfo):  # CUDA has not started, so its RAM is not yet measured.
        num_bytes += CUDA_HOST_BYTES
    if job.ranks > 1:
        num_bytes += _NCCL_RAM_BYTES
    return num_bytes


def _cpu_workspace_bytes(shapes: TrainShapes, job: TrainJob, hardware: Hardware) -> int:
    """Return the scratch space of our CPU kernels."""
    is_sharded = job.ranks > 1 and not shapes.is_packed
    if is_sharded:  # Under FSDP2, torch does the matmuls.
        return 0
    if hardware.kernels:
        return compiled.workspace_bytes(hardware.threads)
    return portable.workspace_bytes(on_gpu=False)


def measured_peak(ranks: TrainRanks, gpu: Accelerator | None, disk_bytes: int) -> MemoryUsage:
    """Return the combined peak of the ranks on this host. Every rank must call this."""
    peaks = ranks.gather(RankPeak.own(ranks.place, gpu, disk_bytes))
    return sum_peaks([peak for peak in peaks if peak.node == ranks.place.node])
