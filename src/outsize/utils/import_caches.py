"""Keeps on disk what importing torch and transformers would otherwise work out at every start.

Like `__pycache__`, these files can be deleted at any time, and one that is damaged is made again.
"""

import dataclasses
import marshal
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any

from outsize.utils.host_limits import cache_folder

_CHECKSUM_BYTES = 4

_ClassList = dict[frozenset[str], dict[str, set[str]]]


def list_classes(scan: Callable[..., _ClassList], path: str | Path, prefix: str = "") -> _ClassList:
    """Return the names in each of transformers' model files, by the packages that they need.

    `scan` reads thousands of files to find them, so its answer is kept until they are reinstalled.
    """
    folder = Path(path) if Path(path).is_dir() else Path(path).parent
    installation = (str(folder), folder.stat().st_mtime_ns, folder.stat().st_ctime_ns)
    classes = _read("transformers-classes").get(installation)
    if classes is None:
        classes = scan(folder)
        _write("transformers-classes", {installation: classes})
    lead = f"{prefix}." if prefix else ""
    return {
        needs: {lead + module: names for module, names in modules.items()}
        for needs, modules in classes.items()
    }


@contextmanager
def caching_dataclass_methods() -> Iterator[None]:
    """Reuse the bytecode of the methods that `dataclasses` writes within the block.

    It compiles the source of each anew, and torch and transformers have thousands.
    """
    known: dict[str, CodeType] = _read("dataclass-methods")
    used: dict[str, CodeType] = {}

    def exec_cached(source: str, *namespaces: dict[str, Any]) -> None:
        code = used.get(source) or known.get(source)
        used[source] = code or compile(source, "<string>", "exec", dont_inherit=True)
        exec(used[source], *namespaces)

    vars(dataclasses)["exec"] = exec_cached
    try:
        yield
    finally:
        del vars(dataclasses)["exec"]
    if used.keys() - known.keys():
        _write("dataclass-methods", known | used)


def _path(name: str) -> Path:
    return cache_folder() / f"{name}-v1.{sys.implementation.cache_tag}"


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def _read(name: str) -> dict[Any, Any]:
    """Return what was last written under `name`, or nothing if it is missing or damaged."""
    with suppress(OSError):
        contents = _path(name).read_bytes()
        data = contents[_CHECKSUM_BYTES:]
        if data and contents.startswith(_checksum(data)):
            return dict(marshal.loads(data))
    return {}


def _write(name: str, values: dict[Any, Any]) -> None:
    """Replace a file at once, if the folder can be written to."""
    path = _path(name)
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}")
    data = marshal.dumps(values)
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(_checksum(data) + data)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
