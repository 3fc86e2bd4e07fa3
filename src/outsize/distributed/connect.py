"""Finds links that work between a team's devices, and how fast they are."""

import secrets
from collections.abc import Sequence

from outsize.distributed import transport_probe
from outsize.distributed.communicator import WrongValues
from outsize.distributed.devices import own_device
from outsize.distributed.rank import Rank
from outsize.distributed.transports import TRANSPORTS, Transport, choose_transport
from outsize.distributed.worker_group import Connection, WorkerGroup
from outsize.errors import OutsizeError
from outsize.utils.reporter import Reporter


def connect(
    workers: WorkerGroup, device: str, gpus: Sequence[int], reporter: Reporter
) -> Connection:
    """`gpus` has the card for each local rank, or nothing to take them in order."""
    choices = TRANSPORTS[device]

    def fault_of(transport: Transport) -> str:
        faults: list[transport_probe.TransportFault] = workers.everyone(
            _try, transport, device, gpus, secrets.token_hex(8)
        )
        return max(faults).text

    with reporter.phase("Checking the links"), workers.phase("checking the links"):
        transport, fault = choose_transport(choices, fault_of)
        speeds = workers.everyone(_connect, transport, device, gpus)
    connection = Connection(
        transport.name, max(s[0] for s in speeds), min(s[1] for s in speeds), fault
    )
    if fault:
        reporter.warn(
            f"{choices[0].name} failed its check ({fault}). Using {transport.name}, where {transport.cost}: "
            f"{connection.byte_rate / 1e9:.1f} GB/s, and {connection.latency_seconds * 1e6:,.0f} µs for each."
        )
    return connection


def _try(
    rank: Rank, transport: Transport, device: str, gpus: Sequence[int], key: str
) -> transport_probe.TransportFault:
    return transport_probe.find_fault(rank, transport, own_device(rank.place, device, gpus), key)


def _connect(
    rank: Rank, transport: Transport, device: str, gpus: Sequence[int]
) -> tuple[float, float]:
    own = own_device(rank.place, device, gpus)
    if own.type == "cuda":
        rank.activity.work_done = lambda: 0
    try:
        rank.connect(transport, own)
        return rank.links.measure()
    except WrongValues as error:
        raise OutsizeError(
            f"Over {transport.name}, {error}. Check the host's RAM and network, or use --ranks 1."
        ) from None
    finally:
        rank.activity.work_done = None
