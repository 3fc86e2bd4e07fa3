"""What an engine needs of the other ranks that share its model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from outsize.model.chunk import Chunk


class WorkerClient(Protocol):
    bytes_read: int
    """By all of them, up to the last pass that ended."""

    @property
    def have_ended(self) -> bool: ...

    def generating(self) -> AbstractContextManager[None]:
        """Passes begin and end inside it. It raises if a rank dies or is stuck."""

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
        """Returns at once. The earlier stages of a pipeline get to work, while this rank ends older passes."""

    def end_pass(self) -> None:
        """Of the oldest, once this rank has run it."""

    def unload(self) -> None: ...
