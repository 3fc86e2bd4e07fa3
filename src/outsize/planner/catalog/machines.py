"""Works out what the user means by --hardware."""

import difflib
import json
import math
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from outsize.errors import InputError
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.hardware import Hardware, Link, Processor
from outsize.utils.units import GiB, MiB, parse_size

# The shares of nominal rates that jobs are taken to reach.
_FLOP_SHARE, _MEMORY_SHARE, _LINK_SHARE = 0.6, 0.8, 0.75
# What the catalogue does not state.
_CORE_FLOP_RATE, _CORE_MEMORY_RATE, _MAX_MEMORY_RATE, _DISK_RATE = 60e9, 8e9, 120e9, 2e9
_CORES_PER_GPU, _DISK_GB, _MIN_RAM_GIB, _FREE_RAM_SHARE = 8, 2000, 32, 0.95
_GPU_LATENCY_SECONDS = 5e-5
NETWORK = Link(1e-4, 10e9)

_MAX_HOSTS, _MAX_GPUS = 64, 16
_COUNTED = re.compile(
    r"(?:(\d{1,4})\s*[x×*]\s*)?(?:(\d{1,4})\s*[x×*]\s*)?(.*?)(?:\s*[ :×*]x?\s*(\d))?"
)
_UNTELLING = re.compile(r"^(aws|ml)\b|nvidia|geforce|tesla|sxm\d?|hbm\de?|gpus?\b")


@dataclass(frozen=True)
class Machine:
    """One or more hosts that are alike. All but `hosts` describes one of them."""

    name: str
    hardware: Hardware
    """With its first GPU, and the link between its GPUs."""
    cards: tuple[GpuInfo, ...]
    disk_bytes: int
    hosts: int = 1
    has_peer_access: bool = True
    is_measured: bool = False
    ram_is_assumed: bool = False
    unverified: str = ""

    @property
    def gpus(self) -> int:
        return self.hosts * len(self.cards)


@cache
def _entries() -> dict[str, Any]:
    entries: dict[str, Any] = json.loads(Path(__file__).with_name("machines.json").read_text())
    return entries


def gpu_names() -> list[str]:
    return [gpu["name"] for gpu in _entries()["gpus"]]


def _key(name: str) -> str:
    name = _UNTELLING.sub("", name.lower().strip())
    return re.sub(r"[^a-z0-9]", "", re.sub(r"(\d) ?(gib|gb|g)\b(?<!a10g)", r"\1gb", name))


def _find_gpu(name: str) -> dict[str, Any] | None:
    for key in (_key(name), _key(name).replace("pcie", "")):
        for gpu in _entries()["gpus"]:
            names, size = (
                [_key(each) for each in (gpu["name"], *gpu["aliases"])],
                f"{gpu['nominal_gb']}gb",
            )
            if key in names or (size in key and key.replace(size, "") in names):
                return dict(gpu)
    return None


def find_machine(name: str | Path, ram: str | int | None = None) -> Machine:
    """A GPU (`A100 80GB`), a cloud instance, several of either (`4xt4`, `2x8xh100`), or a file from `doctor --json`.

    Where the name does not tell the RAM, a host has as much as the budget `ram`.
    """
    text = str(name).strip()
    if text.endswith(".json") or "/" in text or (len(text) < 200 and Path(text).is_file()):
        return _read_report(Path(text).expanduser())
    match = _COUNTED.fullmatch(" ".join(text.lower().split()))
    assert match
    counts, kind = [int(count) for count in match.group(1, 2, 4) if count], match[3]
    instance = next(
        (each for each in _entries()["instances"] if _key(each["name"]) == _key(kind)), None
    )
    if instance:
        gpu, hosts, gpus = _find_gpu(instance["gpu"]), math.prod(counts), instance["gpus"]
    else:
        gpu, hosts, gpus = _find_gpu(kind), math.prod(counts[:-1]), counts[-1] if counts else 1
    if gpu is None:
        raise InputError(f"--hardware {text!r} is not known. {_nearest(kind)}")
    if hosts == 1 and gpus > 8 and gpus % 8 == 0:
        hosts, gpus = gpus // 8, 8
    if not (0 < hosts <= _MAX_HOSTS and 0 < gpus <= _MAX_GPUS):
        raise InputError(
            f"--hardware {text!r} must have 1 to {_MAX_HOSTS} hosts of 1 to {_MAX_GPUS} GPUs."
        )
    machine = _build(gpu, instance or {}, hosts, gpus)
    if ram is None or not machine.ram_is_assumed or str(ram).strip().endswith("%"):
        return machine
    ram_bytes = parse_size(ram, option="--ram", total_bytes=0)
    cpu = replace(machine.hardware.cpu, total_bytes=ram_bytes, free_bytes=ram_bytes)
    return replace(machine, hardware=replace(machine.hardware, cpu=cpu), ram_is_assumed=False)


def _nearest(kind: str) -> str:
    names = {
        _key(entry["name"]): entry["name"]
        for entry in (*_entries()["gpus"], *_entries()["instances"])
    }
    nearest = [names[key] for key in difflib.get_close_matches(_key(kind), names, 4, cutoff=0)]
    return f"The nearest are {', '.join(nearest)}. For another machine, give the file that `outsize doctor --json` writes."


def _build(gpu: dict[str, Any], instance: dict[str, Any], hosts: int, gpus: int) -> Machine:
    entry, total_bytes = gpu | instance, int(gpu["usable_gib"] * GiB)
    modules = 1 if instance else gpus  # a superchip brings its own RAM and cores
    ram_gib = (
        entry["ram_gib"] * modules
        if "ram_gib" in entry
        else max(_MIN_RAM_GIB, 2 * gpus * gpu["nominal_gb"])
    )
    cores, link_rate = (
        entry.get("cores", _CORES_PER_GPU) * modules,
        entry["host_link_gb_s"] * 1e9 * _LINK_SHARE,
    )
    memory_rate = min(cores * _CORE_MEMORY_RATE, _MAX_MEMORY_RATE)
    cpu = Processor(
        "CPU",
        ram_gib * GiB,
        int(ram_gib * GiB * _FREE_RAM_SHARE),
        cores * _CORE_FLOP_RATE,
        memory_rate,
        memory_rate / 2,
    )
    rates = gpu["tflops"] * 1e12 * _FLOP_SHARE, gpu["memory_gb_s"] * 1e9 * _MEMORY_SHARE, link_rate
    card = Processor(gpu["name"], total_bytes, total_bytes, *rates)
    peers = Link(_GPU_LATENCY_SECONDS, (gpu["peer_gb_s"] * 1e9 * _LINK_SHARE or link_rate) / 2)
    counts = [hosts] * (hosts > 1) + ([] if instance or gpus * hosts == 1 else [gpus])
    return Machine(
        name="".join(f"{count}x" for count in counts) + entry["name"],
        hardware=Hardware(cpu, max(1, cores // gpus), "avx2", _DISK_RATE, card, peers),
        cards=tuple(
            GpuInfo(n, gpu["name"], total_bytes, total_bytes, gpu["bfloat16"]) for n in range(gpus)
        ),
        disk_bytes=entry.get("disk_gb", _DISK_GB) * 10**9,
        hosts=hosts,
        has_peer_access=bool(gpu["peer_gb_s"]),
        ram_is_assumed="ram_gib" not in entry,
        unverified=", ".join(
            dict.fromkeys(
                ", ".join([gpu["unverified"], entry["unverified"]]).strip(", ").split(", ")
            )
        ),
    )


def _read_report(path: Path) -> Machine:
    try:
        with path.open("rb") as file:
            report = json.loads(file.read(MiB))
        if report["format"] != 1:
            raise InputError(
                f"{path} has format {report['format']!r}, which needs a newer outsize."
            )
        return _from_report(str(path), report)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise InputError(f"{path} is not what `outsize doctor --json` writes.") from None


def _from_report(name: str, report: dict[str, Any]) -> Machine:
    """Reports from before `cards` and `disk_bytes` were written have one GPU at most."""
    cpu, gpu = _processor(report["cpu"]), _processor(report["gpu"]) if report["gpu"] else None
    links = report.get("link") if gpu else None
    link = (
        Link(_positive(links["latency_seconds"]), _positive(links["byte_rate"])) if links else None
    )
    cards = [
        GpuInfo(
            n,
            str(card["name"]),
            int(card["total_bytes"]),
            int(card["free_bytes"]),
            bool(card["supports_bfloat16"]),
        )
        for n, card in enumerate(report.get("cards") or [])
    ]
    if gpu and not cards:
        cards = [
            GpuInfo(
                0,
                gpu.name,
                gpu.total_bytes,
                gpu.free_bytes,
                (_find_gpu(gpu.name) or {}).get("bfloat16", True),
            )
        ]
    threads, disk_rate = math.ceil(_positive(report["threads"])), _positive(report["disk_rate"])
    hardware = Hardware(
        cpu, threads, report["kernels"] and str(report["kernels"]), disk_rate, gpu, link
    )
    disk_bytes = int(report.get("disk_bytes", _DISK_GB * 10**9))
    return Machine(name, hardware, tuple(cards) if gpu else (), disk_bytes, is_measured=True)


def _processor(fields: dict[str, Any]) -> Processor:
    sizes = int(_positive(fields["total_bytes"])), int(_positive(fields["free_bytes"]))
    rates = (_positive(fields[name]) for name in ("flop_rate", "memory_rate", "feed_rate"))
    return Processor(str(fields["name"]), *sizes, *rates)


def _positive(value: float) -> float:
    if not 0 < value < 1e20:
        raise ValueError(value)
    return value
