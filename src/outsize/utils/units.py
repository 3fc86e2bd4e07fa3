"""Sizes and durations, as people type and read them."""

import re

from outsize.errors import InputError

KiB, MiB, GiB, TiB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_SIZE = re.compile(r"(\d{1,18}\.?\d*|\.\d+)\s*(%|b|[kmgt](?:i?b|i)?)?")


def parse_size(size: str | int, *, option: str, total_bytes: int) -> int:
    """Bytes in `1GiB`, `8G` (binary), `8GB` (decimal), `80%` (of `total_bytes`), or an int."""
    if isinstance(size, int):
        if size < 0:
            raise InputError(f"{option} is {size}, and a size cannot be negative.")
        return size
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match:
        raise InputError(
            f"{option} {size!r} is not a size. Write it as 900MiB, 1.5GiB, 8GB or 80%."
        )
    number, unit = match.groups()
    if unit is None:
        raise InputError(f"{option} {number} has no unit. Write {number}GiB or {number}MiB.")
    if unit == "%":
        if float(number) > 100:
            raise InputError(f"{option} {size} is more than 100%.")
        return int(total_bytes * float(number) / 100)
    base = 1000 if len(unit) == 2 and unit[1] == "b" else 1024
    return int(float(number) * base ** "bkmgt".index(unit[0]))


def format_size(num_bytes: float) -> str:
    if num_bytes >= TiB:
        return f"{num_bytes / TiB:.2f} TiB"
    if num_bytes >= GiB:
        return f"{num_bytes / GiB:.2f} GiB"
    if num_bytes >= MiB:
        return f"{num_bytes / MiB:.0f} MiB"
    return f"{num_bytes / KiB:.0f} KiB" if num_bytes >= KiB else f"{num_bytes:.0f} B"


def size_flag(num_bytes: int) -> str:
    """A flag's value that is never less than `num_bytes`."""
    mebibytes = -(-num_bytes // MiB)
    return f"{mebibytes}MiB" if mebibytes % 1024 else f"{mebibytes // 1024}GiB"


def format_seconds(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.1f} s" if seconds >= 0.1 else f"{seconds * 1000:.0f} ms"
