"""Reads the description of a machine that `outsize doctor --json` wrote on it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outsize.errors import InputError
from outsize.planner.catalog.machine_specs import DEFAULT_DISK_BYTES, find_gpu_spec
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.hardware import Hardware, Link, Processor
from outsize.utils.units import MiB

_FORMAT = 1

# A report is far smaller, so any other file that is given by mistake is not read whole.
_MAX_REPORT_BYTES = MiB

# No real size or rate is this large.
_MAX_FIGURE = 1e20


@dataclass(frozen=True)
class DoctorReport:
    """What was measured on one host."""

    hardware: Hardware
    gpus: tuple[GpuInfo, ...]
    disk_bytes: int


def read_doctor_report(path: Path) -> DoctorReport:
    """Read a report. Raise `InputError` if the file cannot be read or is anything else."""
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MAX_REPORT_BYTES))
        if fields["format"] != _FORMAT:
            raise InputError(
                f"{path} has format {fields['format']!r}, which needs a newer outsize."
            )
        return _parse_report(fields)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError:  # It is also a ValueError, and must keep its own message.
        raise
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise InputError(f"{path} is not what `outsize doctor --json` writes.") from None


def _parse_report(fields: dict[str, Any]) -> DoctorReport:
    gpu = _parse_processor(fields["gpu"]) if fields["gpu"] else None
    link = None
    if gpu and fields.get("link"):
        link = Link(
            latency_seconds=_positive(fields["link"]["latency_seconds"]),
            byte_rate=_positive(fields["link"]["byte_rate"]),
        )
    hardware = Hardware(
        cpu=_parse_processor(fields["cpu"]),
        threads=math.ceil(_positive(fields["threads"])),
        kernels=str(fields["kernels"]) if fields["kernels"] else None,
        disk_rate=_positive(fields["disk_rate"]),
        gpu=gpu,
        link=link,
    )
    disk_bytes = int(fields.get("disk_bytes", DEFAULT_DISK_BYTES))
    return DoctorReport(hardware, _parse_gpus(fields, gpu), disk_bytes)


def _parse_gpus(fields: dict[str, Any], first_gpu: Processor | None) -> tuple[GpuInfo, ...]:
    """Return all the host's GPUs. A report of an older version lists none, and has at most one."""
    listed = tuple(
        GpuInfo(
            number=number,
            name=str(card["name"]),
            total_bytes=int(card["total_bytes"]),
            free_bytes=int(card["free_bytes"]),
            supports_bfloat16=bool(card["supports_bfloat16"]),
        )
        for number, card in enumerate(fields.get("cards") or [])
    )
    if first_gpu is None:
        return ()
    if listed:
        return listed
    spec = find_gpu_spec(first_gpu.name)
    only_gpu = GpuInfo(
        number=0,
        name=first_gpu.name,
        total_bytes=first_gpu.total_bytes,
        free_bytes=first_gpu.free_bytes,
        supports_bfloat16=spec["bfloat16"] if spec else True,
    )
    return (only_gpu,)


def _parse_processor(fields: dict[str, Any]) -> Processor:
    return Processor(
        name=str(fields["name"]),
        total_bytes=int(_positive(fields["total_bytes"])),
        free_bytes=int(_positive(fields["free_bytes"])),
        flop_rate=_positive(fields["flop_rate"]),
        memory_rate=_positive(fields["memory_rate"]),
        feed_rate=_positive(fields["feed_rate"]),
    )


def _positive(value: float) -> float:
    """Return a figure if it is positive and plausible, and otherwise raise `ValueError`."""
    if not 0 < value < _MAX_FIGURE:
        raise ValueError(value)
    return value
