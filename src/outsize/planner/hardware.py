"""A machine, as the planner sees it. Rates are per second."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Processor:
    """A CPU or a GPU, with the memory beside it."""

    name: str
    total_bytes: int
    free_bytes: int
    """What this process could hold, counting what it holds already."""
    flop_rate: float
    memory_rate: float
    """Bytes of resident weights multiplied by one token."""
    feed_rate: float
    """Bytes that reach it from the next tier down: the page cache for a CPU, and RAM for a GPU."""


@dataclass(frozen=True)
class Link:
    """Between the ranks of a job, as a sum over all of them finds it."""

    latency_seconds: float
    byte_rate: float


@dataclass(frozen=True)
class Hardware:
    cpu: Processor
    threads: int
    kernels: str | None
    """The instruction set of the native kernels, or None without them."""
    disk_rate: float
    gpu: Processor | None = None
    link: Link | None = None
