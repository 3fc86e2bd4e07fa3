"""Connects the devices of a worker group over the best transport that works, and times it."""

import secrets
from collections.abc import Sequence

from outsize.distributed.communicator import WrongValuesError
from outsize.distributed.devices import own_device
from outsize.distributed.rank import Rank
from outsize.distributed.transport_probe import TransportFault, find_fault
from outsize.distributed.transports import TRANSPORTS, Transport, choose_transport
from outsize.distributed.worker_group import Connection, WorkerGroup
from outsize.errors import OutsizeError
from outsize.utils.reporter import Reporter


def connect(
    workers: WorkerGroup, device: str, gpus: Sequence[int], reporter: Reporter
) -> Connection:
    """Give every rank its `Communicator`, and warn if the fastest transport had to be passed over.

    `device` is "cpu" or "cuda". `gpus` has the GPU of each local rank, or is empty to take them in
    order.
    """
    choices = TRANSPORTS[device]

    def fault_of(transport: Transport) -> str:
        return _probe_on_all_ranks(workers, transport, device, gpus)

    with reporter.phase("Checking the links"), workers.phase("checking the links"):
        transport, fault = choose_transport(choices, fault_of)
        speeds = workers.call_on_all_ranks(_connect_rank, transport, device, gpus)
    latencies, byte_rates = zip(*speeds, strict=True)
    connection = Connection(
        transport=transport.name,
        latency_seconds=max(latencies),
        byte_rate=min(byte_rates),
        fault=fault,
    )
    if fault:
        reporter.warn(
            f"{choices[0].name} failed its check ({fault}). "
            f"Using {transport.name}, where {transport.cost}: "
            f"{connection.byte_rate / 1e9:.1f} GB/s, "
            f"and {connection.latency_seconds * 1e6:,.0f} µs for each."
        )
    return connection


def _probe_on_all_ranks(
    workers: WorkerGroup, transport: Transport, device: str, gpus: Sequence[int]
) -> str:
    """Return the likeliest reason why a transport fails, or an empty string if it works."""
    key = secrets.token_hex(8)
    faults: list[TransportFault] = workers.call_on_all_ranks(
        _probe_rank, transport, device, gpus, key
    )
    return max(faults).text


def _probe_rank(
    rank: Rank, transport: Transport, device_type: str, gpus: Sequence[int], key: str
) -> TransportFault:
    device = own_device(rank.place, device_type, gpus)
    return find_fault(rank.place, transport, device, key)


def _connect_rank(
    rank: Rank, transport: Transport, device_type: str, gpus: Sequence[int]
) -> tuple[float, float]:
    """Connect one rank, and return the latency and the byte rate that it measures."""
    device = own_device(rank.place, device_type, gpus)
    if device.type == "cuda":
        # A thread that waits for a GPU spins, so its CPU time must not count as progress.
        rank.activity.work_done = lambda: 0
    try:
        rank.connect(transport, device)
        return rank.links.measure()
    except WrongValuesError as error:
        raise OutsizeError(
            f"Over {transport.name}, {error}. Check the host's RAM and network, or use --ranks 1."
        ) from None
    finally:
        rank.activity.work_done = None
