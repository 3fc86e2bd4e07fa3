"""`outsize doctor`: shows the machine as outsize sees it, and checks its kernels and links."""

import json
import platform
import shutil
from contextlib import closing
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from outsize.backend.device import host
from outsize.backend.device.base import Accelerator
from outsize.backend.device.cuda import other_cards
from outsize.backend.device.factory import choose_accelerator
from outsize.backend.kernels.check import check_kernels
from outsize.backend.kernels.factory import check_triton
from outsize.backend.kernels.portable import PortableKernels
from outsize.backend.probe import cpu_kernels, probe, ram_total_and_free
from outsize.cli.terminal import Terminal, make_console
from outsize.distributed.connect import connect
from outsize.distributed.rank_info import shared_rank_info, too_many_ranks
from outsize.distributed.worker_group import WorkerGroup
from outsize.errors import OutsizeError
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.hardware import Hardware, Processor
from outsize.utils.units import format_size

_REPORT_FORMAT = 1  # `plan --hardware` reads a saved report.


@dataclass(frozen=True, kw_only=True)
class _Findings:
    """All that `doctor` finds."""

    versions: dict[str, str]
    hardware: Hardware
    runtime_bytes: int
    """The RAM that Python and torch take."""
    hub_cache: Path
    """The folder on whose disk the speed and the free space were measured."""
    free_disk_bytes: int
    gpus: list[Accelerator | GpuInfo]
    link: dict[str, Any] | None
    """The number of ranks and the connection between them, if there are several."""
    checks: dict[str, bool]
    """Whether each kernel gave the right results."""
    triton: dict[str, str | None]
    """Why each of the GPU's Triton kernels cannot be used, or None if it can."""


def doctor(num_ranks: int | None, *, as_json: bool) -> None:
    """Measure and check this machine, print the report, and raise if a kernel is wrong."""
    report = _examine(num_ranks)
    if as_json:
        print(json.dumps(_json_fields(report)))
    else:
        _show(report)
    failed_checks = [name for name, passed in report.checks.items() if not passed]
    if failed_checks:
        raise OutsizeError(
            f"Wrong results from: {', '.join(failed_checks)}. "
            "Please report this, with the output above."
        )


def _examine(num_ranks: int | None) -> _Findings:
    terminal = Terminal()
    runtime_bytes = host.resident_bytes()
    _, free_ram_bytes = ram_total_and_free()
    gpu = choose_accelerator("auto", free_ram_bytes, terminal)
    hub_cache = Path(constants.HF_HUB_CACHE)
    existing_folder = next(path for path in (hub_cache, *hub_cache.parents) if path.exists())
    hardware = probe(gpu, existing_folder, remeasure=True)
    checks = _check_all_kernels(hardware, gpu)
    triton = check_triton(gpu) if gpu else {}

    gpus: list[Accelerator | GpuInfo] = [gpu, *other_cards()] if gpu else []
    link = _check_links(num_ranks or len(gpus) or 1, len(gpus), terminal)

    versions = {"python": platform.python_version()}
    for package in ("outsize", "torch", "transformers"):
        versions[package] = version(package)
    return _Findings(
        versions=versions,
        hardware=hardware,
        runtime_bytes=runtime_bytes,
        hub_cache=hub_cache,
        free_disk_bytes=shutil.disk_usage(existing_folder).free,
        gpus=gpus,
        link=link,
        checks=checks,
        triton=triton,
    )


def _check_all_kernels(hardware: Hardware, gpu: Accelerator | None) -> dict[str, bool]:
    cpu_checks = check_kernels(cpu_kernels(hardware.threads), torch.device("cpu"))
    checks = {f"cpu {name}": passed for name, passed in cpu_checks.items()}
    if gpu:
        gpu_checks = check_kernels(PortableKernels(), gpu.torch_device)
        checks |= {f"gpu {name}": passed for name, passed in gpu_checks.items()}
    return checks


def _check_links(num_ranks: int, num_gpus: int, terminal: Terminal) -> dict[str, Any] | None:
    """Connect so many ranks, as a job does before it loads, and describe their connection."""
    if num_ranks == 1:
        return None
    rank_info = shared_rank_info(num_ranks, by_default=False)
    if rank_info:
        workers = WorkerGroup.join(rank_info, terminal)
    elif num_gpus and num_ranks > num_gpus:
        raise too_many_ranks(num_ranks, num_gpus)
    else:
        workers = WorkerGroup.spawn(num_ranks, None, terminal)
    with closing(workers):
        connection = connect(workers, "cuda" if num_gpus else "cpu", (), terminal)
    return {"ranks": num_ranks, **connection._asdict()}


def _json_fields(report: _Findings) -> dict[str, Any]:
    gpus = [
        {
            "name": gpu.name,
            "total_bytes": gpu.total_bytes,
            "free_bytes": gpu.free_bytes,
            "supports_bfloat16": gpu.supports_bfloat16,
        }
        for gpu in report.gpus
    ]
    return {
        "format": _REPORT_FORMAT,
        "versions": report.versions,
        **asdict(report.hardware),
        "link": report.link,
        "cards": gpus,
        "disk_bytes": report.free_disk_bytes,
        "checks": report.checks,
        "triton": report.triton,
    }


def _show(report: _Findings) -> None:
    hardware = report.hardware
    versions = [f"{package} {number}" for package, number in report.versions.items()]
    checks = [f"{name} {'ok' if passed else 'FAILED'}" for name, passed in report.checks.items()]
    lines = {
        "Software": ", ".join(versions),
        "CPU": _describe_cpu(hardware),
        "RAM": _describe_ram(hardware.cpu, report.runtime_bytes),
        "Disk": f"{hardware.disk_rate / 1e9:.2f} GB/s at {report.hub_cache}",
        "GPU": _describe_gpu(hardware.gpu),
        "Links": _describe_link(report.link),
        "Checks": ", ".join(checks),
    }
    if report.triton:
        lines["Triton"] = _describe_triton(report.triton)
    console = make_console(stderr=False)
    for label, line in lines.items():
        console.print(f"{label:10}{line}")


def _describe_cpu(hardware: Hardware) -> str:
    if hardware.kernels:
        kernels = f"{hardware.kernels} kernels"
    else:
        kernels = "no native kernels (the slower path)"
    cpu = hardware.cpu
    return f"{cpu.name}, {hardware.threads} threads, {kernels}, {cpu.flop_rate / 1e9:.0f} GFLOP/s"


def _describe_ram(cpu: Processor, runtime_bytes: int) -> str:
    return (
        f"{format_size(cpu.free_bytes)} free of {format_size(cpu.total_bytes)}, "
        f"{cpu.memory_rate / 1e9:.0f} GB/s; Python and torch take {format_size(runtime_bytes)}"
    )


def _describe_gpu(gpu: Processor | None) -> str:
    if gpu is None:
        return "none in use"
    return (
        f"{gpu.name}, {format_size(gpu.free_bytes)} free of {format_size(gpu.total_bytes)}, "
        f"{gpu.flop_rate / 1e12:.0f} TFLOP/s, link {gpu.feed_rate / 1e9:.0f} GB/s"
    )


def _describe_triton(verdicts: dict[str, str | None]) -> str:
    """List the kernels that are used, and then those that are not, by their reason."""
    by_reason: dict[str | None, list[str]] = {None: []}
    for kernel, reason in verdicts.items():
        by_reason.setdefault(reason, []).append(kernel)
    right_kernels = by_reason.pop(None)
    parts = [f"ok: {', '.join(right_kernels)}"] if right_kernels else []
    for reason, kernels in by_reason.items():
        parts.append(f"FAILED, so on the slower path: {', '.join(kernels)} ({reason})")
    return "; ".join(parts)


def _describe_link(link: dict[str, Any] | None) -> str:
    if link is None:
        return "one device; --ranks N checks N processes"
    return (
        f"{link['ranks']} ranks over {link['transport']}, values ok, "
        f"{link['byte_rate'] / 1e9:.1f} GB/s, {link['latency_seconds'] * 1e6:,.0f} µs an exchange"
    )
