"""Checks a conversion's planned peak against its budget, and against what the machine has free."""

import shutil
from pathlib import Path

from outsize.backend.device import host
from outsize.checkpoint.source import CheckpointSource
from outsize.errors import BudgetError
from outsize.utils import host_limits
from outsize.utils.units import MiB, format_size, parse_size, size_flag

_RAM_JITTER_BYTES = 8 * MiB  # How much the need can vary between one start and the next.
_SPARE_DISK_BYTES = 64 * MiB


def require_ram(needed_bytes: int, budget: str | int | None, source_name: str) -> None:
    """Raise `BudgetError` unless `needed_bytes` fit the value of --ram, and the machine's RAM."""
    total_bytes, available_bytes = host_limits.ram_total_and_available()
    need = (
        f"Converting {source_name} needs {format_size(needed_bytes)} of RAM, "
        "mostly for Python and torch"
    )
    if budget is not None:
        budget_bytes = parse_size(budget, option="--ram", total_bytes=total_bytes)
        if needed_bytes > budget_bytes:
            enough = size_flag(needed_bytes + _RAM_JITTER_BYTES)
            raise BudgetError(
                f"{need}; --ram is {format_size(budget_bytes)}. Give it --ram {enough}."
            )
    room_bytes = available_bytes + host.resident_bytes()
    if needed_bytes > room_bytes:
        raise BudgetError(
            f"{need}; there is room for {format_size(room_bytes)}. End another program."
        )


def require_disk(
    needed_bytes: int, budget: str | int | None, source: CheckpointSource, folder: Path
) -> None:
    """Raise `BudgetError` unless `needed_bytes` fit the value of --disk, and the disk of `folder`.

    That disk must also have room for the source's download, if it goes there.
    """
    disk = shutil.disk_usage(folder)
    if budget is not None:
        budget_bytes = parse_size(budget, option="--disk", total_bytes=disk.total)
        if needed_bytes > budget_bytes:
            raise BudgetError(
                f"Converting {source.name} writes {format_size(needed_bytes)}; --disk is {budget}. "
                f"Give it --disk {size_flag(needed_bytes)}."
            )
    shares_disk = folder.stat().st_dev == source.path.stat().st_dev
    download_bytes = source.download_bytes() if shares_disk else 0
    total_bytes = needed_bytes + download_bytes + _SPARE_DISK_BYTES
    if total_bytes > disk.free:
        amount = f"{format_size(total_bytes)} of disk"
        if download_bytes:
            amount += " with its download"
        raise BudgetError(
            f"Converting {source.name} needs {amount}; {format_size(disk.free)} is free at --out. "
            "Free some, or choose another."
        )
