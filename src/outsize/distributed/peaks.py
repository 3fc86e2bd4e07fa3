"""The most memory that processes have held, as they measure it themselves."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from outsize.backend.device import host
from outsize.backend.device.base import Accelerator
from outsize.distributed.rank_info import RankInfo, launcher_bytes
from outsize.planner.inputs import MemoryUsage


class RankPeak(NamedTuple):
    node: int
    private_bytes: int
    shared_bytes: int
    """Libraries, which every rank of a host maps, and the host's launcher. They count once."""
    vram: tuple[int, ...]
    disk_bytes: int

    @classmethod
    def own(cls, place: RankInfo, gpu: Accelerator | None, disk_bytes: int) -> Self:
        mapped_bytes = host.resident_bytes() - host.private_bytes()
        shared_bytes = mapped_bytes + (launcher_bytes() if place.launcher_is_apart else 0)
        vram = (gpu.peak_bytes(),) if gpu else ()
        return cls(
            place.node, host.peak_resident_bytes() - mapped_bytes, shared_bytes, vram, disk_bytes
        )


def sum_peaks(peaks: Sequence[RankPeak]) -> MemoryUsage:
    """The fullest host's RAM and disk. The ranks' peaks may have come at different times, so it errs high."""
    hosts = [
        [peak for peak in peaks if peak.node == node] for node in {peak.node for peak in peaks}
    ]
    return MemoryUsage(
        max(sum(p.private_bytes for p in own) + max(p.shared_bytes for p in own) for own in hosts),
        tuple(size for peak in peaks for size in peak.vram),
        max(sum(peak.disk_bytes for peak in own) for own in hosts),
    )
