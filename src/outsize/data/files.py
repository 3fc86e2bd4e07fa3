"""A file, or a folder of them, as one source."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from outsize.data.source import RECORD_BYTES, Bundle, Document, bundle_bytes, bundled, num_sweeps
from outsize.data.text import TextFile, Unusable
from outsize.errors import InputError
from outsize.reporter import Reporter
from outsize.units import KiB, MiB

_SAMPLE_BYTES = 64 * KiB
_HASHED_BYTES = 64 * MiB


class Files:
    def __init__(self, path: Path, seq_len: int, reporter: Reporter) -> None:
        self._paths: list[Path] = []
        texts: list[TextFile] = []
        skipped: list[str] = []
        for each in _walk(path, skipped, set()) if path.is_dir() else [path]:
            try:
                if not each.is_file():
                    raise Unusable("not a file that can be read again each epoch")
                if not each.stat().st_size:
                    continue
                texts.append(TextFile.inspect(each))
                self._paths.append(each)
            except OSError as error:
                raise InputError(f"Cannot read {each}: {error.strerror}.") from None
            except Unusable as error:
                if each == path:
                    raise InputError(f"{path} is {error}.") from None
                skipped.append(f"{each.relative_to(path)} ({error})")
        listed = ", ".join(skipped[:5]) + (f" and {len(skipped) - 5:,} more" if skipped[5:] else "")
        if not self._paths:
            raise InputError(f"{path} has no file to train on. Skipped: {listed}." if skipped else f"{path} is empty.")
        if skipped:
            reporter.warn(f"Skipped in {path}: {listed}.")
        self._groups = [
            _Ranges([file for file in texts if file.can_seek], seq_len),
            *(_Swept(file, seq_len) for file in texts if not file.can_seek),
        ]
        self._starts = [0, *accumulate(group.num_parts for group in self._groups)]
        self.num_parts, self.num_bundles = self._starts[-1], sum(group.num_bundles for group in self._groups)
        self.held_bytes = RECORD_BYTES if any(file.layout for file in texts) else MiB

    def bundles(self, part: int) -> Iterator[Bundle]:
        at = bisect_right(self._starts, part) - 1
        return self._groups[at].bundles(part - self._starts[at])

    def identity(self) -> str:
        return fingerprint(self._paths)


class _Ranges:
    """Files laid end to end, and cut into equal ranges of bytes."""

    def __init__(self, files: Sequence[TextFile], seq_len: int) -> None:
        self._files, self._starts = files, [0, *accumulate(file.num_bytes for file in files)]
        self.num_parts = self.num_bundles = -(-self._starts[-1] // bundle_bytes(seq_len))

    def bundles(self, part: int) -> Iterator[Bundle]:
        yield self._documents(*(self._starts[-1] * edge // self.num_parts for edge in (part, part + 1)))

    def _documents(self, start: int, stop: int) -> Iterator[Document]:
        for at in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)):
            yield from self._files[at].documents_between(start - self._starts[at], stop - self._starts[at])


class _Swept:
    def __init__(self, file: TextFile, seq_len: int) -> None:
        self._file, self._seq_len = file, seq_len
        num_bytes = file.num_bytes * (3 if file.is_compressed else 1)
        self.num_parts, self.num_bundles = num_sweeps(num_bytes), 1 + num_bytes // bundle_bytes(seq_len)

    def bundles(self, part: int) -> Iterator[Bundle]:
        return bundled(self._file.documents(), self._seq_len, part, self.num_parts)


def fingerprint(paths: Sequence[Path]) -> str:
    """Of every size, and of every byte in small data. Large data is sampled evenly."""
    try:
        sizes, digest = [path.stat().st_size for path in paths], hashlib.sha256()
        step = _SAMPLE_BYTES * (1 + sum(sizes) // _HASHED_BYTES)
        for path, size in zip(paths, sizes, strict=True):
            digest.update(size.to_bytes(8))
            with path.open("rb") as file:
                for start in range(0, size, step):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return digest.hexdigest()


def _walk(folder: Path, skipped: list[str], seen: set[Path]) -> Iterator[Path]:
    """In the same order on every system. Links are followed, and no folder is entered twice."""
    seen.add(folder.resolve())
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    for name in names:
        path = folder / name
        if name.startswith("."):
            skipped.append(f"{name} (hidden)")
        elif not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, skipped, seen)
