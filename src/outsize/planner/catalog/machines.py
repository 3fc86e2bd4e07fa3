"""Works out the machine that the user means by --hardware."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from outsize.errors import InputError
from outsize.planner.catalog.described import describe_spec, is_description
from outsize.planner.catalog.doctor_report import read_doctor_report
from outsize.planner.catalog.machine_specs import (
    DEFAULT_DISK_BYTES,
    Spec,
    find_gpu_spec,
    find_instance_spec,
    gpu_specs,
    similar_names,
    with_memory,
)
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.hardware import NETWORK as NETWORK
from outsize.planner.hardware import Hardware, Processor, assumed_gpu_link
from outsize.utils.units import GiB, parse_size

# The shares of the makers' nominal rates that jobs are taken to reach.
_FLOP_SHARE = 0.6
_MEMORY_SHARE = 0.8
_LINK_SHARE = 0.75

# What is assumed of a host, where the catalog does not say.
_CORE_FLOP_RATE = 60e9
_CORE_MEMORY_RATE = 8e9
_MAX_MEMORY_RATE = 120e9
_DISK_RATE = 2e9
_CORES_PER_GPU = 8
_MIN_RAM_GIB = 32
_FREE_RAM_SHARE = 0.95
_TYPICAL_GPUS_PER_HOST = 8

# What the GPU may use of a memory that it shares with the CPU. macOS allows less of a small one.
_UNIFIED_GPU_SHARE = 0.75
_SMALL_UNIFIED_GPU_SHARE = 2 / 3
_SMALL_UNIFIED_GIB = 32
_CUDA_UNIFIED_GPU_SHARE = 0.9

_MAX_HOSTS = 64
_MAX_GPUS_PER_HOST = 16

# A longer name is not looked for on disk, since the file system could refuse it.
_MAX_FILE_NAME_CHARACTERS = 200

_TIMES = r"\s*[x\u00d7*](?!tx?\b)\s*"  # The XT in "9070 XT" is no count.

# A name with up to two counts before it, as in "2x8xh100", and one after it, as in "h100:8".
_COUNTED_NAME = re.compile(
    rf"(?:(?P<first>\d{{1,4}}){_TIMES})?"
    rf"(?:(?P<second>\d{{1,4}}){_TIMES})?"
    r"(?P<name>.*?)"
    r"(?:\s*[ :\u00d7*]x?\s*(?P<last>\d))?"
)

# A comma before a size, as in "RTX 4060 Ti, 16 GB", is part of a name.
_LIST_SEPARATOR = re.compile(r",(?!\s*\d+\s*g)", re.IGNORECASE)


@dataclass(frozen=True)
class Machine:
    """One or more hosts that are alike. Every field but `name` and `hosts` describes one host."""

    name: str
    hardware: Hardware
    """The host with its first GPU, and the link between its GPUs."""
    cards: tuple[GpuInfo, ...]
    """All the host's GPUs."""
    disk_bytes: int
    hosts: int = 1
    has_peer_access: bool = True
    """Whether its GPUs can copy to each other directly."""
    is_measured: bool = False
    """Whether its rates were measured, rather than derived from nominal figures."""
    ram_is_assumed: bool = False
    """Whether neither its name nor the user gave the size of its RAM."""
    unverified: str = ""
    """The figures of its entry in the catalog that no source confirmed."""
    unified_bytes: int = 0
    """The size of a memory that its CPU and GPU share. `hardware` divides it between them."""
    with_other_gpus: "Machine | None" = None
    """If outsize cannot use its GPUs and so sees none, the machine as other engines see it."""

    @property
    def gpus(self) -> int:
        """The number of GPUs on all hosts."""
        return self.hosts * len(self.cards)


def gpu_names() -> list[str]:
    """Return the name of every card in the catalog that outsize can use, and a host can take."""
    cards = [spec for spec in gpu_specs() if spec.get("cuda", True) and not spec.get("unified")]
    return [spec["name"] for spec in cards if not spec["name"].endswith("laptop")]


def find_machines(names: Sequence[str], ram: str | int | None = None) -> list[Machine]:
    """Return the machines that the values of --hardware mean. Each may be a list with commas."""
    machines = []
    for name in names:
        is_list = not is_description(name) and not _is_path(name)
        parts = _LIST_SEPARATOR.split(name) if is_list else [name]
        machines += [find_machine(part, ram) for part in parts]
    return machines


def find_machine(name: str | Path, ram: str | int | None = None) -> Machine:
    """Return the machine that `name` means, or raise `InputError`.

    The name is a GPU (`A100 80GB`), a cloud instance, several of either (`4xt4`, `2x8xh100`),
    `cpu`, a description (`vram=24GB,bandwidth=900GB/s`), or a file that `outsize doctor --json`
    wrote. Where it does not tell the size of the RAM, each host has as much as the budget `ram`.
    """
    text = str(name).strip()
    if _is_path(text) and not is_description(text):
        path = Path(text).expanduser()
        report = read_doctor_report(path)
        return Machine(str(path), report.hardware, report.gpus, report.disk_bytes, is_measured=True)

    ram_bytes = None
    if ram is not None and not str(ram).strip().endswith("%"):
        ram_bytes = parse_size(ram, option="--ram", total_bytes=0)
    gpu, instance, num_hosts, num_gpus = _find_in_catalog(text)
    machine = _build_machine(gpu, instance, num_hosts, num_gpus)
    if gpu.get("unified"):
        return _unify(machine, gpu, ram_bytes)
    if ram_bytes is not None and machine.ram_is_assumed:
        machine = replace(_with_ram(machine, ram_bytes, ram_bytes), ram_is_assumed=False)
    if not gpu["nominal_gb"]:
        return _without_gpus(machine)
    if not gpu.get("cuda", True):
        return replace(_without_gpus(machine), with_other_gpus=machine)
    return machine


def _unify(machine: Machine, gpu: Spec, ram_bytes: int | None) -> Machine:
    """Divide a chip's one memory between its CPU and GPU, so that no byte is counted twice."""
    has_cuda = gpu.get("cuda", True)
    is_assumed = not has_cuda and not gpu.get("size_is_stated")
    if is_assumed and ram_bytes:
        gpu = with_memory(gpu, ram_bytes / GiB)
    total_bytes = int(gpu["usable_gib"] * GiB)
    free_bytes = int(total_bytes * _FREE_RAM_SHARE)

    if has_cuda and ram_bytes:
        vram_bytes = free_bytes - ram_bytes
        if vram_bytes < GiB:
            raise InputError(
                f"--ram leaves the GPU nothing of the one memory of {machine.name}. "
                "Leave it out, or give less."
            )
    elif has_cuda:
        vram_bytes = int(free_bytes * _CUDA_UNIFIED_GPU_SHARE)
    elif gpu["nominal_gb"] <= _SMALL_UNIFIED_GIB:
        vram_bytes = int(total_bytes * _SMALL_UNIFIED_GPU_SHARE)
    else:
        vram_bytes = int(total_bytes * _UNIFIED_GPU_SHARE)

    machine = replace(
        machine, unified_bytes=total_bytes, ram_is_assumed=is_assumed and not ram_bytes
    )
    assert machine.hardware.gpu
    processor = replace(machine.hardware.gpu, total_bytes=vram_bytes, free_bytes=vram_bytes)
    divided = replace(
        machine,
        hardware=replace(machine.hardware, gpu=processor),
        cards=(machine.cards[0]._replace(total_bytes=vram_bytes, free_bytes=vram_bytes),),
    )
    divided = _with_ram(divided, total_bytes - vram_bytes, free_bytes - vram_bytes)
    if has_cuda:
        return divided
    whole = _with_ram(_without_gpus(machine), total_bytes, free_bytes)
    return replace(whole, with_other_gpus=divided)


def _with_ram(machine: Machine, total_bytes: int, free_bytes: int) -> Machine:
    cpu = replace(machine.hardware.cpu, total_bytes=total_bytes, free_bytes=free_bytes)
    return replace(machine, hardware=replace(machine.hardware, cpu=cpu))


def _without_gpus(machine: Machine) -> Machine:
    threads = machine.hardware.threads * len(machine.cards)
    hardware = replace(machine.hardware, gpu=None, link=None, threads=threads)
    return replace(machine, hardware=hardware, cards=())


def _is_path(text: str) -> bool:
    if text.endswith(".json") or "/" in text.replace(" w/ ", ""):
        return True
    return len(text) < _MAX_FILE_NAME_CHARACTERS and Path(text).is_file()


def _find_in_catalog(text: str) -> tuple[Spec, Spec | None, int, int]:
    """Return the GPU and any instance that a name means, its hosts, and the GPUs of each."""
    match = _COUNTED_NAME.fullmatch(" ".join(text.lower().split()))
    assert match, "The pattern matches any line."
    counts = [int(count) for count in match.group("first", "second", "last") if count]
    name = match["name"]

    instance = find_instance_spec(name)
    if instance:
        gpu = find_gpu_spec(instance["gpu"])
        num_hosts = math.prod(counts)
        num_gpus = instance["gpus"]
    else:
        gpu = describe_spec(name) if is_description(name) else find_gpu_spec(name)
        num_hosts = math.prod(counts[:-1])
        num_gpus = counts[-1] if counts else 1
    if gpu is None:
        raise InputError(
            f"--hardware {text!r} is not known. The nearest are {', '.join(similar_names(name))}. "
            "Describe another machine as vram=24GB,bandwidth=900GB/s, "
            "or give the file that `outsize doctor --json` writes."
        )
    if gpu.get("unified") or not gpu["nominal_gb"]:  # Each of these is a host.
        num_hosts, num_gpus = num_hosts * num_gpus, 1

    fills_several_hosts = (
        num_gpus > _TYPICAL_GPUS_PER_HOST and not num_gpus % _TYPICAL_GPUS_PER_HOST
    )
    if num_hosts == 1 and fills_several_hosts:
        num_hosts = num_gpus // _TYPICAL_GPUS_PER_HOST
        num_gpus = _TYPICAL_GPUS_PER_HOST
    if not (0 < num_hosts <= _MAX_HOSTS and 0 < num_gpus <= _MAX_GPUS_PER_HOST):
        raise InputError(
            f"--hardware {text!r} must have 1 to {_MAX_HOSTS} hosts "
            f"of 1 to {_MAX_GPUS_PER_HOST} GPUs."
        )
    return gpu, instance, num_hosts, num_gpus


def _build_machine(gpu: Spec, instance: Spec | None, num_hosts: int, num_gpus: int) -> Machine:
    """Estimate a machine from nominal figures. `num_gpus` is for each host."""
    host = gpu | (instance or {})
    # An instance's figures are for the whole host. A GPU's are for each: a superchip brings its own
    # RAM and cores.
    num_modules = 1 if instance or gpu.get("is_described") else num_gpus
    num_cores = host.get("cores", _CORES_PER_GPU) * num_modules
    if "ram_gib" in host:
        ram_gib = host["ram_gib"] * num_modules
    else:
        ram_gib = max(_MIN_RAM_GIB, 2 * num_gpus * gpu["nominal_gb"])

    vram_bytes = int(gpu["usable_gib"] * GiB)
    host_link_rate = host["host_link_gb_s"] * 1e9 * _LINK_SHARE
    peer_rate = gpu["peer_gb_s"] * 1e9 * _LINK_SHARE
    first_gpu = Processor(
        name=gpu["name"],
        total_bytes=vram_bytes,
        free_bytes=vram_bytes,
        flop_rate=gpu["tflops"] * 1e12 * _FLOP_SHARE,
        memory_rate=gpu["memory_gb_s"] * 1e9 * _MEMORY_SHARE,
        feed_rate=host_link_rate,
    )
    hardware = Hardware(
        cpu=_assumed_cpu(num_cores, int(ram_gib * GiB), host),
        threads=max(1, num_cores // num_gpus),
        kernels=host.get("kernels", "avx2"),
        disk_rate=_DISK_RATE,
        gpu=first_gpu,
        link=assumed_gpu_link(peer_rate or host_link_rate),
    )
    gpus = tuple(
        GpuInfo(number, gpu["name"], vram_bytes, vram_bytes, supports_bfloat16=gpu["bfloat16"])
        for number in range(num_gpus)
    )

    name = host["name"]
    if not instance and num_hosts * num_gpus > 1 and not gpu.get("unified"):
        name = f"{num_gpus}x{name}"
    if num_hosts > 1:
        name = f"{num_hosts}x{name}"
    return Machine(
        name=name,
        hardware=hardware,
        cards=gpus,
        disk_bytes=host["disk_gb"] * 10**9 if "disk_gb" in host else DEFAULT_DISK_BYTES,
        hosts=num_hosts,
        has_peer_access=peer_rate > 0,
        ram_is_assumed="ram_gib" not in host,
        unverified=_merge_lists(gpu["unverified"], host["unverified"]),
    )


def _assumed_cpu(num_cores: int, ram_bytes: int, host: Spec) -> Processor:
    memory_rate = min(num_cores * _CORE_MEMORY_RATE, _MAX_MEMORY_RATE)
    if "ram_gb_s" in host:
        memory_rate = host["ram_gb_s"] * 1e9 * _MEMORY_SHARE
    elif host.get("unified"):  # The CPU's cores cannot draw all that the GPU can.
        memory_rate = min(host["memory_gb_s"] * 1e9 * _MEMORY_SHARE, _MAX_MEMORY_RATE)
    return Processor(
        name="CPU",
        total_bytes=ram_bytes,
        free_bytes=int(ram_bytes * _FREE_RAM_SHARE),
        flop_rate=num_cores * _CORE_FLOP_RATE,
        memory_rate=memory_rate,
        feed_rate=memory_rate / 2,
    )


def _merge_lists(first: str, second: str) -> str:
    """Join two comma-separated lists, either of which may be empty, without repeating an item."""
    items = [*first.split(", "), *second.split(", ")]
    return ", ".join(dict.fromkeys(item for item in items if item))
