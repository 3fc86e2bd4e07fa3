"""The peak memory of each rank, as it measures that itself, and of the job as a whole."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from outsize.backend.device import host
from outsize.backend.device.base import Accelerator
from outsize.distributed.rank_info import RankInfo, launcher_bytes
from outsize.planner.inputs import MemoryUsage


@dataclass(frozen=True)
class RankPeak:
    """The most memory that one rank has held."""

    node: int
    private_bytes: int
    shared_bytes: int
    """RAM that counts once for each host: its launcher, and the libraries that all ranks map."""
    vram: tuple[int, ...]
    """In bytes. It is empty without a GPU."""
    disk_bytes: int

    @classmethod
    def own(cls, rank_info: RankInfo, gpu: Accelerator | None, disk_bytes: int) -> Self:
        """Measure the calling process."""
        mapped_bytes = host.resident_bytes() - host.private_bytes()
        shared_bytes = mapped_bytes
        if rank_info.launcher_is_apart:
            shared_bytes += launcher_bytes()
        vram = (gpu.peak_bytes(),) if gpu else ()
        return cls(
            node=rank_info.node,
            private_bytes=host.peak_resident_bytes() - mapped_bytes,
            shared_bytes=shared_bytes,
            vram=vram,
            disk_bytes=disk_bytes,
        )


def sum_peaks(peaks: Sequence[RankPeak]) -> MemoryUsage:
    """Return the RAM and the disk of the fullest host, and the VRAM of every GPU.

    The ranks' peaks may have come at different times, so the sums err on the high side.
    """
    peaks_by_node: defaultdict[int, list[RankPeak]] = defaultdict(list)
    for peak in peaks:
        peaks_by_node[peak.node].append(peak)
    ram_bytes = max(map(_ram_bytes_of_node, peaks_by_node.values()))
    disk_bytes = max(map(_disk_bytes_of_node, peaks_by_node.values()))
    vram = tuple(num_bytes for peak in peaks for num_bytes in peak.vram)
    return MemoryUsage(ram_bytes, vram, disk_bytes)


def _ram_bytes_of_node(peaks: list[RankPeak]) -> int:
    private_bytes = sum(peak.private_bytes for peak in peaks)
    return private_bytes + max(peak.shared_bytes for peak in peaks)


def _disk_bytes_of_node(peaks: list[RankPeak]) -> int:
    return sum(peak.disk_bytes for peak in peaks)
