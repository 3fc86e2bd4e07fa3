"""One model's quantized matrices on disk: built once, checked at each start, rebuilt if need be."""

import os
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from outsize.checkpoint.atomic_io import sync_folder
from outsize.checkpoint.quantizer import checksums
from outsize.checkpoint.quantizer.cache_dir import QuantCacheDir, model_key
from outsize.checkpoint.quantizer.cache_format import QuantCacheTable, UnusableCache
from outsize.checkpoint.quantizer.encode import encode_bands
from outsize.checkpoint.quantizer.layout import PlacedTensor
from outsize.checkpoint.stored_tensor import StoredTensor, files_of
from outsize.checkpoint.weight_files import ALIGNMENT, WeightFiles
from outsize.checkpoint.write_back import SyncingWriter, write_through
from outsize.errors import InputError, OutsizeError
from outsize.utils.integers import round_down
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

_ALWAYS_CHECKED_BYTES = 64 * MiB
"""A cache of up to this size is checked in full at every start."""
_MAX_FIXED_BYTES = 16 * ALIGNMENT
"""A cache's header, and all of its table but the tensors' entries."""
_MAX_TABLE_ENTRY_BYTES = 256
_MAX_OFFSET = 1 << 60
_COARSEST_MTIME_SECONDS = 2
"""Some file systems keep modification times no more finely than this."""


def max_file_bytes(tensors: Iterable[int]) -> int:
    """Return an upper bound on the size of a cache whose tensors have these sizes in bytes."""
    overhead_bytes = ALIGNMENT + _MAX_TABLE_ENTRY_BYTES  # Each has padding, and is in the table.
    return _MAX_FIXED_BYTES + sum(num_bytes + overhead_bytes for num_bytes in tensors)


class QuantCache:
    """The cache file of one model for one value of --quantize. It need not exist yet."""

    def __init__(self, scratch: Path, model: str, quantize: str, reporter: Reporter) -> None:
        self._cache_dir = QuantCacheDir(scratch)
        self._model_key = model_key(model)
        self._quantize = quantize
        self._reporter = reporter
        self._title = f"{quantize} cache of {model}"
        self.path = self._cache_dir.path(self._model_key, quantize)

    def disk_bytes(self) -> int:
        """Return the file's size, or 0 if there is none."""
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def provide(
        self, layout: Mapping[str, PlacedTensor], sources: Mapping[str, StoredTensor]
    ) -> dict[str, PlacedTensor]:
        """Make sure that the file holds the tensors of `layout`, quantized from `sources`.

        Returns where it has them. A cache from an earlier release may have them at other offsets.
        """
        sources = {name: sources[name] for name in layout}
        with suppress(UnusableCache, FileNotFoundError):
            return self._verify(layout, sources)
        try:
            with self._cache_dir.locked(self._reporter):
                return self._verify_or_build(layout, sources)
        except OSError as error:
            raise OutsizeError(
                f"Cannot write the {self._title} to {self._cache_dir.folder}: {error.strerror}. "
                "Choose another --scratch."
            ) from None

    def _verify_or_build(
        self, layout: Mapping[str, PlacedTensor], sources: Mapping[str, StoredTensor]
    ) -> dict[str, PlacedTensor]:
        """Build the file, unless the process that held the lock before this one has done so."""
        try:
            return self._verify(layout, sources)
        except UnusableCache as cause:
            self._reporter.warn(f"The {self._title} {cause}, so it is made again.")
        except FileNotFoundError:
            pass
        with self._cache_dir.create(self.path) as file:
            table = self._build(file, layout, sources)
        self._mark_untouched(table)
        sync_folder(self._cache_dir.folder)
        return dict(layout)

    def _mark_untouched(self, table: QuantCacheTable) -> None:
        """Set the file's modification time to the table's, so that any later write will show."""
        with suppress(OSError):  # Without the mark, the next start only checks more.
            os.utime(self.path, (time.time(), table.made))

    def _verify(
        self, layout: Mapping[str, PlacedTensor], sources: Mapping[str, StoredTensor]
    ) -> dict[str, PlacedTensor]:
        """Check the file, and return where it has these tensors.

        Raises `UnusableCache`, or `FileNotFoundError` if there is no file.
        """
        try:
            with self.path.open("rb") as file:
                table = QuantCacheTable.read(file)
                stamps = checksums.file_stamps(sources)
                samples = checksums.samples_crc(sources)
                if table.files != stamps or table.samples != samples:
                    raise UnusableCache("is stale, since the model's files have changed")
                found = {name: _look_up(table, name, placed) for name, placed in layout.items()}
                self._check_contents(file, table, found)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise UnusableCache(f"cannot be read ({error.strerror})") from None
        return found

    def _check_contents(
        self, file: IO[bytes], table: QuantCacheTable, layout: Mapping[str, PlacedTensor]
    ) -> None:
        """Compare the tensors with their checksums.

        All is read of a cache that is small, or that has been written to or copied since it was
        last checked. Of any other, only the two ends of each tensor are.
        """
        status = os.fstat(file.fileno())
        is_touched = status.st_mtime != table.made
        is_small = status.st_size <= _ALWAYS_CHECKED_BYTES
        takes_long = is_touched and not is_small
        reporter = self._reporter if takes_long else Reporter()
        names = {placed: name for name, placed in layout.items()}  # Tied tensors come once.
        total_bytes = sum(placed.num_bytes for placed in names)
        with reporter.progress("Checking the cache", total_bytes) as advance:
            for placed, name in names.items():
                whole_crc, ends_crc = table.tensors[name][-2:]
                if is_touched or is_small:
                    is_intact = checksums.whole_crc(file, placed, advance) == whole_crc
                else:
                    is_intact = checksums.ends_crc(file, placed) == ends_crc
                if not is_intact:
                    raise UnusableCache(f"is damaged in {name}")
        if is_touched:
            self._mark_untouched(table)

    def _build(
        self,
        file: IO[bytes],
        layout: Mapping[str, PlacedTensor],
        sources: Mapping[str, StoredTensor],
    ) -> QuantCacheTable:
        """Write a whole cache to an empty file, and return its table."""
        stamps = checksums.file_stamps(sources)
        samples = checksums.samples_crc(sources)
        crcs = self._write_tensors(file, layout, sources)
        if stamps != checksums.file_stamps(sources):
            raise InputError(
                f"The model's files changed while the {self._title} was being made. Run it again."
            )
        # A time that any file system can hold, and that no later write can give the file.
        made = round_down(int(time.time()), _COARSEST_MTIME_SECONDS) - _COARSEST_MTIME_SECONDS
        table = QuantCacheTable(
            model=self._model_key,
            quantize=self._quantize,
            made=made,
            files=stamps,
            samples=samples,
            tensors={name: [*placed, *crcs[placed]] for name, placed in layout.items()},
        )
        table.write(file, offset=file.seek(0, os.SEEK_END))
        write_through(file)
        return table

    def _write_tensors(
        self,
        file: IO[bytes],
        layout: Mapping[str, PlacedTensor],
        sources: Mapping[str, StoredTensor],
    ) -> dict[PlacedTensor, tuple[int, int]]:
        """Quantize each tensor into the file. Return the CRC-32s of all of it and of its ends."""
        names: dict[PlacedTensor, str] = {}
        for name, placed in layout.items():
            names.setdefault(placed, name)  # Tied tensors are written once.
        total_bytes = sum(placed.num_bytes for placed in names)
        writer = SyncingWriter(file)
        crcs = {}
        with (
            WeightFiles(files_of(sources.values())) as files,
            self._reporter.progress("Quantizing", total_bytes) as advance,
        ):
            for placed in sorted(names, key=lambda placed: placed.offset):
                name = names[placed]
                rows = placed.swap_if_transposed(sources[name])
                file.seek(placed.offset)
                whole_crc = 0
                for band in encode_bands(files, name, rows, placed.format):
                    data = band.flatten().numpy().data
                    writer.write(data)
                    whole_crc = zlib.crc32(data, whole_crc)
                    advance(len(data))
                crcs[placed] = (whole_crc, checksums.ends_crc(file, placed))
        return crcs


def _look_up(table: QuantCacheTable, name: str, wanted: PlacedTensor) -> PlacedTensor:
    """Return the table's entry for a tensor, which must be as `wanted` in all but its offset."""
    match table.tensors.get(name):
        case [format_name, list(shape), transposed, int(offset), int(), int()]:
            found = PlacedTensor(format_name, tuple(shape), transposed, offset)
            if 0 < offset < _MAX_OFFSET and found == wanted._replace(offset=offset):
                return found
    raise UnusableCache(f"is stale, since it lacks {name} as the model now has it")
