"""`outsize cache`: the quantized copies of models that --quantize has made."""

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
    cache_dir = QuantCacheDir((scratch or cache_folder()).expanduser().absolute())
    try:
        cleared = [] if clear is None else _clear(cache_dir, clear)
        entries = cache_dir.entries()
    except OSError as error:
        raise InputError(f"Cannot use {cache_dir.folder}: {error.strerror}.") from None
    if as_json:
        lists = {"entries": [*map(asdict, entries)], "cleared": [*map(asdict, cleared)]}
        print(
            json.dumps(
                {"folder": str(cache_dir.folder), "bytes": sum(entry.bytes for entry in entries)}
                | lists
            )
        )
    elif clear is not None:
        print(f"Cleared {_summary(cleared)}")
    else:
        width = max((len(entry.name) for entry in entries), default=0)
        for entry in entries:
            made = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.made))
            print(
                f"{entry.name:{width}}  {format_size(entry.bytes):>9}  {entry.problem or f'{made}  {entry.model}'}"
            )
        print(f"{_summary(entries)} in {cache_dir.folder}")


def _summary(entries: list[QuantCacheEntry]) -> str:
    return f"{len(entries)} cache{'s' * (len(entries) != 1)} ({format_size(sum(entry.bytes for entry in entries))})"


def _clear(cache_dir: QuantCacheDir, which: str) -> list[QuantCacheEntry]:
    def chosen() -> list[QuantCacheEntry]:
        return [
            e
            for e in cache_dir.entries()
            if which in ("all", e.name) or (which and model_key(which) == e.model)
        ]

    if not chosen():
        if which == "all":
            return []
        raise InputError(
            f"{cache_dir.folder} has no cache of {which!r}. Give a name or a model that `outsize cache` lists."
        )
    with cache_dir.locked(Terminal()):  # a draft may be in the making
        for entry in (entries := chosen()):
            Path(entry.path).unlink(missing_ok=True)
    return entries
