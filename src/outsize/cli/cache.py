"""`outsize cache`: lists or clears the quantized copies of models that --quantize has made."""

import json
import time
from dataclasses import asdict
from pathlib import Path

from outsize.checkpoint.quantizer.cache_dir import QuantCacheDir, QuantCacheEntry, model_key
from outsize.cli.terminal import Terminal
from outsize.errors import InputError
from outsize.utils.host_limits import cache_folder
from outsize.utils.units import format_size


def cache(scratch: Path | None, clear: str | None, *, as_json: bool) -> None:
    """List the caches under `scratch`, or delete those that `clear` names."""
    scratch = (scratch or cache_folder()).expanduser().absolute()
    cache_dir = QuantCacheDir(scratch)
    try:
        cleared = [] if clear is None else _clear(cache_dir, clear)
        entries = cache_dir.entries()
    except OSError as error:
        raise InputError(f"Cannot use {cache_dir.folder}: {error.strerror}.") from None

    if as_json:
        report = {
            "folder": str(cache_dir.folder),
            "bytes": sum(entry.bytes for entry in entries),
            "entries": [asdict(entry) for entry in entries],
            "cleared": [asdict(entry) for entry in cleared],
        }
        print(json.dumps(report))
    elif clear is not None:
        print(f"Cleared {_summarize(cleared)}")
    else:
        _print_table(entries)
        print(f"{_summarize(entries)} in {cache_dir.folder}")


def _print_table(entries: list[QuantCacheEntry]) -> None:
    name_columns = max((len(entry.name) for entry in entries), default=0)
    for entry in entries:
        made_at = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.made))
        details = entry.problem or f"{made_at}  {entry.model}"
        print(f"{entry.name:{name_columns}}  {format_size(entry.bytes):>9}  {details}")


def _summarize(entries: list[QuantCacheEntry]) -> str:
    """Return words such as "2 caches (1.50 GiB)"."""
    noun = "cache" if len(entries) == 1 else "caches"
    total_bytes = sum(entry.bytes for entry in entries)
    return f"{len(entries)} {noun} ({format_size(total_bytes)})"


def _clear(cache_dir: QuantCacheDir, name: str) -> list[QuantCacheEntry]:
    """Delete the caches that `name` stands for, and return them."""
    if not _matching_entries(cache_dir, name):
        if name == "all":
            return []
        raise InputError(
            f"{cache_dir.folder} has no cache of {name!r}. "
            "Give a name or a model that `outsize cache` lists."
        )
    with cache_dir.locked(Terminal()):  # Another process may be writing a cache.
        entries = _matching_entries(cache_dir, name)
        for entry in entries:
            Path(entry.path).unlink(missing_ok=True)
    return entries


def _matching_entries(cache_dir: QuantCacheDir, name: str) -> list[QuantCacheEntry]:
    """Return all the caches for "all", or else the one of that name or those of that model."""

    def matches(entry: QuantCacheEntry) -> bool:
        if name in ("all", entry.name):
            return True
        return name != "" and model_key(name) == entry.model

    return [entry for entry in cache_dir.entries() if matches(entry)]
