"""Sizes and durations, as people type and read them."""

import re

from outsize.errors import InputError
from outsize.utils.integers import ceil_div

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30
TiB = 1 << 40

_NUMBER_AND_UNIT = re.compile(r"(\d{1,18}\.?\d*|\.\d+)\s*(%|b|[kmgt](?:i?b|i)?)?")
_EXPONENTS = {"b": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_DECIMAL_UNITS = ("kb", "mb", "gb", "tb")


def parse_size(size: str | int, *, option: str, total_bytes: int) -> int:
    """Return the bytes in a size such as `1GiB`, `8G` (binary), `8GB` (decimal) or `80%`.

    A percentage is of `total_bytes`, and an int is a number of bytes. Errors name `option`.
    """
    if isinstance(size, int):
        if size < 0:
            raise InputError(f"{option} is {size}, and a size cannot be negative.")
        return size
    match = _NUMBER_AND_UNIT.fullmatch(str(size).strip().lower())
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
    base = 1000 if unit in _DECIMAL_UNITS else 1024
    return int(float(number) * base ** _EXPONENTS[unit[0]])


def format_size(num_bytes: float) -> str:
    """Format a size for people to read, such as `1.50 GiB`."""
    if num_bytes >= TiB:
        return f"{num_bytes / TiB:.2f} TiB"
    if num_bytes >= GiB:
        return f"{num_bytes / GiB:.2f} GiB"
    if num_bytes >= MiB:
        return f"{num_bytes / MiB:.0f} MiB"
    if num_bytes >= KiB:
        return f"{num_bytes / KiB:.0f} KiB"
    return f"{num_bytes:.0f} B"


def size_flag(num_bytes: int) -> str:
    """Format a size as the value of a flag, such as `900MiB`, rounding up so that it is enough."""
    mebibytes = ceil_div(num_bytes, MiB)
    if mebibytes % 1024 == 0:
        return f"{mebibytes // 1024}GiB"
    return f"{mebibytes}MiB"


def format_seconds(seconds: float) -> str:
    """Format a duration for people to read, such as `40 ms` or `1.5 h`."""
    if seconds >= 90 * 60:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds >= 0.1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms"
