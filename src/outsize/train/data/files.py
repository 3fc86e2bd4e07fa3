"""A file, or a folder of them, as one source."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from outsize.errors import InputError
from outsize.train.data.fingerprint import fingerprint
from outsize.train.data.litdata_chunks import is_chunk_index
from outsize.train.data.parquet import RowGroups, row_groups_of
from outsize.train.data.source import (
    RECORD_BYTES,
    Bundle,
    Document,
    bundle_bytes,
    bundled,
    num_sweeps,
)
from outsize.train.data.text import TextFile, UnusableFile
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

_SMALL_BYTES = 128 * MiB  # read in a fraction of a second


class FileSource:
    def __init__(self, path: Path, seq_len: int, reporter: Reporter) -> None:
        self._paths: list[Path] = []
        texts: list[TextFile] = []
        tables: list[RowGroups] = []
        skipped: list[str] = []
        for each in _walk(path, skipped, set()) if path.is_dir() else [path]:
            try:
                if not each.is_file():
                    raise UnusableFile("not a file that can be read again each epoch")
                if not each.stat().st_size:
                    continue
                if is_chunk_index(each):
                    raise InputError(
                        f"{each.parent} holds litdata chunks. Give one such folder itself, not {path}."
                    )
                if each == path and each.suffix.lower() in (".csv", ".tsv"):
                    raise UnusableFile(
                        "a table. Save it as JSON Lines or Parquet, or name it .txt to train on it as it is"
                    )
                if _is_parquet(each):
                    tables += row_groups_of(each, seq_len)
                else:
                    texts.append(TextFile.inspect(each))
                self._paths.append(each)
            except UnusableFile as error:
                if each == path:
                    raise InputError(f"{path} is {error}.") from None
                skipped.append(f"{each.relative_to(path)} ({error})")
        listed = ", ".join(skipped[:5]) + (f" and {len(skipped) - 5:,} more" if skipped[5:] else "")
        if not texts and not tables:
            raise InputError(
                f"{path} has no file to train on. Skipped: {listed}."
                if skipped
                else f"{path} is empty."
            )
        if skipped:
            reporter.warn(f"Skipped in {path}: {listed}.")
        self._groups: list[_Ranges | _Swept | RowGroups] = [
            _Ranges([file for file in texts if file.can_seek], seq_len),
            *(_Swept(file, seq_len) for file in texts if not file.can_seek),
            *tables,
        ]
        self._starts = [0, *accumulate(group.num_parts for group in self._groups)]
        self.num_parts, self.num_bundles = (
            self._starts[-1],
            sum(group.num_bundles for group in self._groups),
        )
        look = sum(file.num_bytes for file in texts if file.layout) <= _SMALL_BYTES
        self.held_bytes = MiB + max(
            [RECORD_BYTES if tables else 0, *(file.record_bytes(look=look) for file in texts)]
        )
        if tables:  # validation opens a second reader
            self.held_bytes += 2 * max(tables, key=lambda groups: groups.num_bytes).reader_bytes()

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
        yield self._documents(
            *(self._starts[-1] * edge // self.num_parts for edge in (part, part + 1))
        )

    def _documents(self, start: int, stop: int) -> Iterator[Document]:
        for at in range(
            bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)
        ):
            yield from self._files[at].documents_between(
                start - self._starts[at], stop - self._starts[at]
            )


class _Swept:
    def __init__(self, file: TextFile, seq_len: int) -> None:
        self._file, self._seq_len = file, seq_len
        num_bytes = file.num_bytes * (3 if file.is_compressed else 1)
        self.num_parts, self.num_bundles = (
            num_sweeps(num_bytes),
            1 + num_bytes // bundle_bytes(seq_len),
        )

    def bundles(self, part: int) -> Iterator[Bundle]:
        return bundled(self._file.documents(), self._seq_len, part, self.num_parts)


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(5) == b"PAR1\x15"


def _walk(folder: Path, skipped: list[str], seen: set[Path]) -> Iterator[Path]:
    """In the same order on every system. Links are followed, and no folder is entered twice."""
    seen.add(folder.resolve())
    for name in sorted(path.name for path in folder.iterdir()):
        path = folder / name
        if name.startswith("."):
            skipped.append(f"{name} (hidden)")
        elif not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, skipped, seen)
