"""A source of training data from one file, or from a folder of text, JSON and Parquet files."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from outsize.errors import InputError
from outsize.train.data.documents import MAX_RECORD_BYTES, Document
from outsize.train.data.fingerprint import fingerprint
from outsize.train.data.litdata_chunks import is_chunk_index
from outsize.train.data.parquet import RowGroups, is_parquet, read_row_groups
from outsize.train.data.source import Bundle, bundle_bytes, count_sweeps, group_into_bundles
from outsize.train.data.text import TextFile, UnusableFile
from outsize.utils.integers import ceil_div
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

_MAX_SCANNED_BYTES = 128 * MiB  # This much is read in a fraction of a second.
_BUFFER_BYTES = MiB
_TYPICAL_GZIP_RATIO = 3
_MAX_LISTED_FILES = 5


class FileSource:
    """A `DataSource` of a file or a folder. It skips a folder's unusable files, and warns."""

    def __init__(self, path: Path, seq_len: int, reporter: Reporter) -> None:
        found = _find_files(path, seq_len)
        if not found.text_files and not found.row_groups:
            if found.skipped:
                raise InputError(
                    f"{path} has no file to train on. Skipped: {found.list_skipped()}."
                )
            raise InputError(f"{path} is empty.")
        if found.skipped:
            reporter.warn(f"Skipped in {path}: {found.list_skipped()}.")

        self._paths = found.paths
        seekable = [file for file in found.text_files if file.can_seek]
        sequential = [file for file in found.text_files if not file.can_seek]
        self._readers: list[_SeekableFiles | _SequentialFile | RowGroups] = [
            _SeekableFiles(seekable, seq_len),
            *(_SequentialFile(file, seq_len) for file in sequential),
            *found.row_groups,
        ]
        self._first_parts = [0, *accumulate(reader.num_parts for reader in self._readers)]
        self.num_parts = self._first_parts[-1]
        self.num_bundles = sum(reader.num_bundles for reader in self._readers)
        self.held_bytes = _held_bytes(found.text_files, found.row_groups)

    def bundles(self, part: int) -> Iterator[Bundle]:
        """Yield the bundles of one part."""
        index = bisect_right(self._first_parts, part) - 1
        return self._readers[index].bundles(part - self._first_parts[index])

    def identity(self) -> str:
        """Return a fingerprint of the files' content."""
        return fingerprint(self._paths)


class _SeekableFiles:
    """Files that are laid end to end and cut into equal ranges of bytes. A range is one bundle."""

    def __init__(self, files: Sequence[TextFile], seq_len: int) -> None:
        self._files = files
        self._file_starts = [0, *accumulate(file.num_bytes for file in files)]
        self._total_bytes = self._file_starts[-1]
        self.num_parts = ceil_div(self._total_bytes, bundle_bytes(seq_len))
        self.num_bundles = self.num_parts

    def bundles(self, part: int) -> Iterator[Bundle]:
        start = self._total_bytes * part // self.num_parts
        stop = self._total_bytes * (part + 1) // self.num_parts
        yield self._documents_between(start, stop)

    def _documents_between(self, start: int, stop: int) -> Iterator[Document]:
        first_file = bisect_right(self._file_starts, start) - 1
        last_file = bisect_right(self._file_starts, stop - 1) - 1
        for index in range(first_file, last_file + 1):
            file_start = self._file_starts[index]
            yield from self._files[index].documents_between(start - file_start, stop - file_start)


class _SequentialFile:
    """A file that can be read only from its start. Each part is a sweep over all of it."""

    def __init__(self, file: TextFile, seq_len: int) -> None:
        self._file = file
        self._seq_len = seq_len
        text_bytes = file.num_bytes
        if file.is_compressed:
            text_bytes *= _TYPICAL_GZIP_RATIO
        self.num_parts = count_sweeps(text_bytes)
        self.num_bundles = 1 + text_bytes // bundle_bytes(seq_len)

    def bundles(self, part: int) -> Iterator[Bundle]:
        documents = self._file.documents()
        return group_into_bundles(documents, self._seq_len, sweep=part, num_sweeps=self.num_parts)


@dataclass
class _FoundFiles:
    """The files under a path, sorted by how they are read."""

    paths: list[Path] = field(default_factory=list)
    """All the files that are used, in order."""
    text_files: list[TextFile] = field(default_factory=list)
    row_groups: list[RowGroups] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The name of each file that is not used, with the reason."""

    def list_skipped(self) -> str:
        listed = ", ".join(self.skipped[:_MAX_LISTED_FILES])
        num_unlisted = len(self.skipped) - _MAX_LISTED_FILES
        return f"{listed} and {num_unlisted:,} more" if num_unlisted > 0 else listed


def _find_files(root: Path, seq_len: int) -> _FoundFiles:
    """Inspect the file `root`, or every file in the folder `root`. Empty files are passed over."""
    found = _FoundFiles()
    paths = _walk(root, found.skipped, visited=set()) if root.is_dir() else [root]
    for path in paths:
        try:
            if not path.is_file():
                raise UnusableFile("not a file that can be read again each epoch")
            if path.stat().st_size == 0:
                continue
            _refuse_other_formats(path, root)
            if is_parquet(path):
                found.row_groups += read_row_groups(path, seq_len)
            else:
                found.text_files.append(TextFile.inspect(path))
            found.paths.append(path)
        except UnusableFile as error:
            if path == root:
                raise InputError(f"{root} is {error}.") from None
            found.skipped.append(f"{path.relative_to(root)} ({error})")
    return found


def _refuse_other_formats(path: Path, root: Path) -> None:
    """Raise if `path` would read as text, but the user cannot have meant it to."""
    if is_chunk_index(path):
        raise InputError(
            f"{path.parent} holds litdata chunks. Give one such folder itself, not {root}."
        )
    if path == root and path.suffix.lower() in (".csv", ".tsv"):
        raise UnusableFile(
            "a table. Save it as JSON Lines or Parquet, or name it .txt to train on it as it is"
        )


def _walk(folder: Path, skipped: list[str], visited: set[Path]) -> Iterator[Path]:
    """Yield the files under `folder` in the same order on every system, and note hidden ones.

    Links are followed, and no folder is entered twice.
    """
    visited.add(folder.resolve())
    for name in sorted(path.name for path in folder.iterdir()):
        path = folder / name
        if name.startswith("."):
            skipped.append(f"{name} (hidden)")
        elif not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _walk(path, skipped, visited)


def _held_bytes(text_files: Sequence[TextFile], row_groups: Sequence[RowGroups]) -> int:
    """Return the most RAM that reading these files takes."""
    json_bytes = sum(file.num_bytes for file in text_files if file.json_layout)
    scan = json_bytes <= _MAX_SCANNED_BYTES
    record_bytes = max((file.max_record_bytes(scan=scan) for file in text_files), default=0)
    if not row_groups:
        return _BUFFER_BYTES + record_bytes
    largest = max(row_groups, key=lambda groups: groups.num_bytes)
    readers_bytes = 2 * largest.measure_reader_bytes()  # Validation opens a second reader.
    return _BUFFER_BYTES + max(record_bytes, MAX_RECORD_BYTES) + readers_bytes
