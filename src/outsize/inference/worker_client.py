"""What the engine on rank 0 needs from the other ranks that share its model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from outsize.model.chunk import Chunk


class WorkerClient(Protocol):
    """Has the other ranks run their shards of each forward step."""

    bytes_read: int
    """What all of them have streamed from files, up to the last step that ended."""

    @property
    def have_ended(self) -> bool:
        """Return whether the other ranks are gone, after a failure."""

    def generating(self) -> AbstractContextManager[None]:
        """Watch the ranks while steps begin and end, and raise if one dies or is stuck."""

    def begin_step(self, chunks: Sequence[Chunk]) -> None:
        """Send a step's chunks without waiting, so that a pipeline's first stages can start."""

    def end_step(self) -> None:
        """Wait until the other ranks have finished the oldest step, which this rank has run."""

    def unload(self) -> None:
        """Have the other ranks free their shards."""
