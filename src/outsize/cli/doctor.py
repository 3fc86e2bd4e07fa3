"""`outsize doctor`: the machine as outsize sees it, and checks of the kernels and links that it would use."""

import json
import platform
import shutil
from contextlib import closing
from dataclasses import asdict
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
from outsize.backend.kernels.factory import gpu_kernels
from outsize.backend.probe import cpu_kernels, probe, ram_total_and_free
from outsize.cli.terminal import Terminal, make_console
from outsize.distributed.connect import connect
from outsize.distributed.rank_info import shared_rank_info, too_many_ranks
from outsize.distributed.worker_group import WorkerGroup
from outsize.errors import OutsizeError
from outsize.planner.gpu_info import GpuInfo
from outsize.utils.units import format_size

_CARD_FIELDS = "name", "total_bytes", "free_bytes", "supports_bfloat16"


def doctor(ranks: int | None, *, as_json: bool) -> None:
    terminal, runtime_bytes = Terminal(), host.resident_bytes()
    gpu = choose_accelerator("auto", ram_total_and_free()[1], terminal)
    cache = Path(constants.HF_HUB_CACHE)
    folder = next(folder for folder in (cache, *cache.parents) if folder.exists())
    hardware = probe(gpu, folder, remeasure=True)
    checks = {
        f"cpu {name}": ok
        for name, ok in check_kernels(cpu_kernels(hardware.threads), torch.device("cpu")).items()
    }
    if gpu:
        checks |= {
            f"gpu {name}": ok
            for name, ok in check_kernels(gpu_kernels(gpu), gpu.torch_device).items()
        }
    cards = other_cards() if gpu else []
    links = _check_links(ranks or len(cards) + 1, gpu, cards, terminal)
    versions = {"python": platform.python_version()} | {
        name: version(name) for name in ("outsize", "torch", "transformers")
    }
    if as_json:
        every = [
            {name: getattr(card, name) for name in _CARD_FIELDS}
            for card in ([gpu, *cards] if gpu else [])
        ]
        found = {
            "link": links,
            "cards": every,
            "disk_bytes": shutil.disk_usage(folder).free,
            "checks": checks,
        }
        print(json.dumps({"format": 1, "versions": versions, **asdict(hardware), **found}))
    else:
        cpu, card = hardware.cpu, hardware.gpu
        kernels = (
            f"{hardware.kernels} kernels"
            if hardware.kernels
            else "no native kernels (the slower path)"
        )
        lines = {
            "Software": ", ".join(f"{name} {number}" for name, number in versions.items()),
            "CPU": f"{cpu.name}, {hardware.threads} threads, {kernels}, {cpu.flop_rate / 1e9:.0f} GFLOP/s",
            "RAM": f"{format_size(cpu.free_bytes)} free of {format_size(cpu.total_bytes)}, "
            f"{cpu.memory_rate / 1e9:.0f} GB/s; Python and torch take {format_size(runtime_bytes)}",
            "Disk": f"{hardware.disk_rate / 1e9:.2f} GB/s at {cache}",
            "GPU": "none in use"
            if card is None
            else f"{card.name}, {format_size(card.free_bytes)} free of {format_size(card.total_bytes)}, "
            f"{card.flop_rate / 1e12:.0f} TFLOP/s, link {card.feed_rate / 1e9:.0f} GB/s",
            "Links": _describe_links(links)
            if links
            else "one device; --ranks N checks N processes",
            "Checks": ", ".join(
                f"{name} {'ok' if ok else 'FAILED'}" for name, ok in checks.items()
            ),
        }
        for label, line in lines.items():
            make_console(stderr=False).print(f"{label:10}{line}")
    if failed := [name for name, ok in checks.items() if not ok]:
        raise OutsizeError(
            f"Wrong results from: {', '.join(failed)}. Please report this, with the output above."
        )


def _check_links(
    count: int, gpu: Accelerator | None, cards: list[GpuInfo], terminal: Terminal
) -> dict[str, Any] | None:
    """As a job does before it loads."""
    if count == 1:
        return None
    place = shared_rank_info(count, by_default=False)
    if gpu and not place and count > len(cards) + 1:
        raise too_many_ranks(count, len(cards) + 1)
    with closing(
        WorkerGroup.join(place, terminal) if place else WorkerGroup.spawn(count, None, terminal)
    ) as workers:
        return {"ranks": count} | connect(workers, "cuda" if gpu else "cpu", (), terminal)._asdict()


def _describe_links(links: dict[str, Any]) -> str:
    speed = (
        f"{links['byte_rate'] / 1e9:.1f} GB/s, {links['latency_seconds'] * 1e6:,.0f} µs an exchange"
    )
    return f"{links['ranks']} ranks over {links['transport']}, values ok, {speed}"
