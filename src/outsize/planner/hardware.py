"""A machine as the planner sees it: sizes in bytes, and rates per second."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Processor:
    """A CPU with its RAM, or a GPU with its VRAM."""

    name: str
    total_bytes: int
    free_bytes: int
    """What this process could hold, counting what it holds already."""
    flop_rate: float
    memory_rate: float
    """The bytes of resident weights that it multiplies by one token in a second."""
    feed_rate: float
    """The bytes a second that reach a CPU from the page cache, or a GPU from RAM."""


@dataclass(frozen=True)
class Link:
    """The connection between the ranks of a job, as an all-reduce over all of them measures it."""

    latency_seconds: float
    byte_rate: float


@dataclass(frozen=True)
class Hardware:
    """What one rank runs on."""

    cpu: Processor
    threads: int
    kernels: str | None
    """The instruction set of the native CPU kernels, or None without them."""
    disk_rate: float
    gpu: Processor | None = None
    link: Link | None = None


# What is assumed of links that have not been measured. This one is between hosts.
NETWORK = Link(latency_seconds=1e-4, byte_rate=10e9)
# These two are for the GPUs of one host.
GPU_LINK_LATENCY_SECONDS = 5e-5
ALL_REDUCE_RATE_SHARE = 0.5  # An all-reduce sends each byte out, and then brings it back.


def assumed_gpu_link(one_way_rate: float) -> Link:
    """Return the link to assume between GPUs that can copy `one_way_rate` bytes a second."""
    return Link(GPU_LINK_LATENCY_SECONDS, one_way_rate * ALL_REDUCE_RATE_SHARE)
