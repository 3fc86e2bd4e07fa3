"""One model's quantized matrices on disk: made once, checked at each start, and made again if need be."""

import os
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from outsize.checkpoint.atomic_io import sync_folder
from outsize.checkpoint.quantizer.cache_dir import QuantCacheDir, model_key
from outsize.checkpoint.quantizer.cache_format import QuantCacheTable, UnusableCache
from outsize.checkpoint.quantizer.encode import bands
from outsize.checkpoint.quantizer.layout import PlacedTensor
from outsize.checkpoint.stored_tensor import StoredTensor, files_of
from outsize.checkpoint.weight_files import ALIGNMENT, WeightFiles, read_error, write_through
from outsize.errors import InputError, OutsizeError
from outsize.utils.reporter import Advance, Reporter
from outsize.utils.units import MiB

_DIRTY_BYTES = 32 * MiB
_ALWAYS_CHECKED_BYTES = 64 * MiB
_SAMPLE_BYTES = 256


def max_file_bytes(tensors: Iterable[int]) -> int:
    """Of a cache with tensors of these sizes: each has its padding, and its line in the table."""
    return 16 * ALIGNMENT + sum(num_bytes + ALIGNMENT + 256 for num_bytes in tensors)


class QuantCache:
    def __init__(self, scratch: Path, model: str, quantize: str, reporter: Reporter) -> None:
        self._cache_dir, self._key, self._quantize, self._reporter = (
            QuantCacheDir(scratch),
            model_key(model),
            quantize,
            reporter,
        )
        self._title, self.path = (
            f"{quantize} cache of {model}",
            self._cache_dir.path(self._key, quantize),
        )

    def disk_bytes(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def provide(
        self, layout: Mapping[str, PlacedTensor], sources: Mapping[str, StoredTensor]
    ) -> dict[str, PlacedTensor]:
        """Where the file has these tensors. One that an earlier release made may have them in other places."""
        sources = {name: sources[name] for name in layout}
        with suppress(UnusableCache, FileNotFoundError):
            return self._open(layout, sources)
        try:
            with self._cache_dir.locked(self._reporter):
                try:
                    return self._open(layout, sources)  # whoever held the lock may have made it
                except UnusableCache as cause:
                    self._reporter.warn(f"The {self._title} {cause}, so it is made again.")
                except FileNotFoundError:
                    pass
                with self._cache_dir.adding(self.path) as file:
                    self._make(file, layout, sources)
                with suppress(OSError), self.path.open("rb") as file:
                    self._seal(QuantCacheTable.read(file))
                sync_folder(self._cache_dir.folder)
        except OSError as error:
            raise OutsizeError(
                f"Cannot write the {self._title} to {self._cache_dir.folder}: {error.strerror}. Choose another --scratch."
            ) from None
        return dict(layout)

    def _seal(self, table: QuantCacheTable) -> None:
        os.utime(self.path, (time.time(), table.made))

    def _open(
        self, layout: Mapping[str, PlacedTensor], sources: Mapping[str, StoredTensor]
    ) -> dict[str, PlacedTensor]:
        try:
            with self.path.open("rb") as file:
                table = QuantCacheTable.read(file)
                if (table.files, table.samples) != (_stamps(sources), _samples(sources)):
                    raise UnusableCache("is stale, since the model's files have changed")
                found = {name: _find(table, name, placed) for name, placed in layout.items()}
                self._check(file, table, {placed: name for name, placed in found.items()})
        except FileNotFoundError:
            raise
        except OSError as error:
            raise UnusableCache(f"cannot be read ({error.strerror})") from None
        return found

    def _check(
        self, file: IO[bytes], table: QuantCacheTable, names: Mapping[PlacedTensor, str]
    ) -> None:
        """All of a cache that is small, or was written to or copied. Of another, the two ends of each tensor."""
        status = os.fstat(file.fileno())
        is_touched, is_small = (
            status.st_mtime != table.made,
            status.st_size <= _ALWAYS_CHECKED_BYTES,
        )
        reporter = self._reporter if is_touched and not is_small else Reporter()
        with reporter.progress(
            "Checking the cache", sum(placed.num_bytes for placed in names)
        ) as advance:
            for placed, name in names.items():
                whole, ends = table.tensors[name][4:]
                if (
                    _crc(file, placed, advance) != whole
                    if is_touched or is_small
                    else _ends_crc(file, placed) != ends
                ):
                    raise UnusableCache(f"is damaged in {name}")
        if is_touched:
            with suppress(OSError):
                self._seal(table)

    def _make(
        self,
        file: IO[bytes],
        layout: Mapping[str, PlacedTensor],
        sources: Mapping[str, StoredTensor],
    ) -> None:
        stamps, samples = _stamps(sources), _samples(sources)
        names = {placed: name for name, placed in reversed([*layout.items()])}
        crcs, flushed = {}, 0
        with (
            WeightFiles(files_of(sources.values())) as files,
            self._reporter.progress(
                "Quantizing", sum(placed.num_bytes for placed in names)
            ) as advance,
        ):
            for placed in sorted(names, key=lambda placed: placed.offset):
                source, crc = sources[names[placed]], 0
                file.seek(placed.offset)
                rows = source.transpose(-2, -1) if placed.transposed else source
                for band in bands(files, names[placed], rows, placed.format):
                    file.write(data := band.flatten().numpy().data)
                    crc = zlib.crc32(data, crc)
                    advance(len(data))
                    if file.tell() - flushed >= _DIRTY_BYTES:
                        write_through(file)
                        flushed = file.tell()
                crcs[placed] = crc, _ends_crc(file, placed)
        if stamps != _stamps(sources):
            raise InputError(
                f"The model's files changed while the {self._title} was being made. Run it again."
            )
        tensors = {name: [*placed, *crcs[placed]] for name, placed in layout.items()}
        made = (
            int(time.time()) // 2 * 2 - 2
        )  # a time that any file system can hold, and that no later write gives
        QuantCacheTable(self._key, self._quantize, made, stamps, samples, tensors).write(
            file, file.seek(0, os.SEEK_END)
        )
        write_through(file)


def _find(table: QuantCacheTable, name: str, wanted: PlacedTensor) -> PlacedTensor:
    match table.tensors.get(name):
        case [format, list(shape), transposed, int(offset), int(), int()] if 0 < offset < 1 << 60:
            if (found := PlacedTensor(format, tuple(shape), transposed, offset))[:3] == wanted[:3]:
                return found
    raise UnusableCache(f"is stale, since it lacks {name} as the model now has it")


def _stamps(sources: Mapping[str, StoredTensor]) -> list[list[Any]]:
    stamps = []
    for path in sorted(files_of(sources.values())):
        try:
            status = Path(path).stat()
        except OSError as error:
            raise read_error(path, error) from None
        stamps.append([Path(path).name, status.st_size, status.st_mtime_ns])
    return stamps


def _samples(sources: Mapping[str, StoredTensor]) -> int:
    """For files that are replaced and keep their times, as an image's do."""
    crc, data = 0, torch.empty(_SAMPLE_BYTES, dtype=torch.uint8)
    with WeightFiles(files_of(sources.values())) as files:
        for name in sorted(sources):
            raw, _ = sources[name].extents[0].reads[0]
            files[raw.file].read(
                raw.offset + raw.num_bytes // 2, sample := data[: raw.num_bytes // 2]
            )
            crc = zlib.crc32(sample.numpy().data, crc)
    return crc


def _crc(file: IO[bytes], placed: PlacedTensor, advance: Advance) -> int:
    crc = 0
    file.seek(placed.offset)
    for start in range(0, placed.num_bytes, MiB):
        crc = zlib.crc32(data := file.read(min(MiB, placed.num_bytes - start)), crc)
        advance(len(data))
    return crc


def _ends_crc(file: IO[bytes], placed: PlacedTensor) -> int:
    crc, length = 0, min(ALIGNMENT, placed.num_bytes)
    for offset in (placed.offset, placed.offset + placed.num_bytes - length):
        file.seek(offset)
        crc = zlib.crc32(file.read(length), crc)
    return crc
