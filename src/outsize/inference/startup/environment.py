"""The machine that a job is planned for: this one as measured, or another as described."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from outsize.backend.device.base import Accelerator
from outsize.backend.device.factory import choose_accelerator
from outsize.backend.probe import probe, ram_total_and_free
from outsize.errors import InputError
from outsize.inference.startup.bundle import ModelBundle
from outsize.options import Options
from outsize.planner.catalog.machines import Machine
from outsize.planner.gpu_info import Gpu
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage
from outsize.utils import host_limits
from outsize.utils.reporter import Reporter
from outsize.utils.units import GiB, parse_size

_DISK_MARGIN_BYTES = GiB


@dataclass(frozen=True)
class Environment:
    """The devices that one rank has, and their speeds."""

    hardware: Hardware
    gpu: Accelerator | None
    """The GPU that this process has started. A described machine has none."""
    gpu_info: Gpu | None
    """The GPU to plan for, whether it is real or described."""
    scratch: Path
    machine: Machine | None = None
    """Set if the job is planned for another machine."""

    def ranks_per_host(self, num_ranks: int) -> int:
        """Return how many of a job's ranks share a host."""
        if self.machine and self.gpu_info:
            return min(num_ranks, len(self.machine.cards))
        return num_ranks

    def launch_command(self, arguments: str, num_ranks: int) -> str:
        """Return the shell command that starts `outsize arguments` on so many ranks."""
        per_host = self.ranks_per_host(num_ranks)
        if per_host == num_ranks:
            return f"outsize {arguments}"
        return (
            f"torchrun --nnodes {num_ranks // per_host} --nproc-per-node {per_host} "
            f"--node-rank $NODE --master-addr $FIRST_HOST -m outsize {arguments}"
        )

    def free_memory(self) -> MemoryUsage:
        """Return the RAM and VRAM that were free when the machine was looked at."""
        vram = (self.gpu_info.free_bytes,) if self.gpu_info else ()
        return MemoryUsage(self.hardware.cpu.free_bytes, vram)

    def disk_total_and_free(self) -> tuple[int, int]:
        """Return the size of the scratch disk, and how much of it a job may fill."""
        if self.machine:
            return self.machine.disk_bytes, self.machine.disk_bytes
        folder = nearest_folder(self.scratch)
        disk = shutil.disk_usage(folder)
        if host_limits.is_in_ram(folder):
            return disk.total, 0
        return disk.total, max(0, disk.free - _DISK_MARGIN_BYTES)


def detect(options: Options, bundle: ModelBundle, reporter: Reporter) -> Environment:
    """Choose this machine's device, and measure it and the disk that the weights will be on."""
    gpu = choose_accelerator(options.device, ram_budget(options, *ram_total_and_free()), reporter)
    scratch = _scratch_folder(options)
    hardware = probe(gpu, _weights_location(bundle, options, scratch))
    return Environment(hardware, gpu, gpu, scratch)


def describe(machine: Machine, options: Options) -> Environment:
    """Return the environment that a job would have on another machine."""
    scratch = _scratch_folder(options)
    if options.device == "cuda" and not machine.cards:
        raise InputError(f"--device cuda cannot be used: {machine.name} has no GPU.")
    if machine.cards and options.device != "cpu":
        return Environment(machine.hardware, None, machine.cards[0], scratch, machine)
    cpu_only = replace(machine.hardware, gpu=None, link=None)
    return Environment(cpu_only, None, None, scratch, machine)


def ram_budget(options: Options, total_bytes: int, free_bytes: int) -> int:
    """Return --ram in bytes. By default it is what is free, less a margin."""
    if options.ram is None:
        return free_bytes - min(free_bytes // 16, 2 * GiB)
    return parse_size(options.ram, option="--ram", total_bytes=total_bytes)


def vram_budget(options: Options, gpu: Gpu) -> int:
    """Return --vram in bytes for one GPU. By default it is what is free, less a margin."""
    if options.vram is None:
        return gpu.free_bytes - min(gpu.free_bytes // 32, GiB)
    return parse_size(options.vram, option="--vram", total_bytes=gpu.total_bytes)


def nearest_folder(path: Path) -> Path:
    """Return `path` or its nearest ancestor that exists, since scratch is made only if needed."""
    found = next(folder for folder in (path, *path.parents) if folder.exists())
    if not found.is_dir():
        raise InputError(f"Cannot use {path} as --scratch: {found} is not a folder.")
    return found


def _scratch_folder(options: Options) -> Path:
    return Path(options.scratch or host_limits.cache_folder()).expanduser().absolute()


def _weights_location(bundle: ModelBundle, options: Options, scratch: Path) -> Path:
    """Return a weight file to measure the disk on, or else the folder that will hold one."""
    if options.random_weights:
        return nearest_folder(scratch)
    if bundle.has_weights:
        first_tensor = next(iter(bundle.tensors.values()))
        weight_file = Path(first_tensor.extents[0].file)
        if weight_file.exists():
            return weight_file
    return bundle.source.path
