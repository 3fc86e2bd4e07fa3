"""The key-value store where the ranks first meet."""

import errno
import functools
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from outsize.distributed.health import control_socket as lines
from outsize.distributed.rank_info import LOOPBACK, RankInfo
from outsize.errors import InputError, OutsizeError

_TIMEOUT = timedelta(hours=1)  # the watchdog's deadline comes first, and has a better message


def open_store(place: RankInfo) -> dist.Store:
    """Waits for the store to be served. Its keys are apart from those of any group that these ranks made before."""
    if place.world_size == 1:
        return dist.HashStore()
    return _for_group(
        _serve(place) if place.rank == 0 and not place.agent_store else connect_store(place), place
    )


def new_local_store(ranks: int) -> tuple[RankInfo, dist.Store]:
    """Rank 0's, for a job on this host alone, on any free port."""
    listener = lines.listen(RankInfo())
    place = RankInfo(
        world_size=ranks, local_size=ranks, address=LOOPBACK, port=listener.getsockname()[1]
    )
    return place, _for_group(_serve_on(listener), place)


def _for_group(store: dist.Store, place: RankInfo) -> dist.Store:
    return dist.PrefixStore(f"outsize/{store.add(f'outsize/groups/{place.rank}', 1)}", store)


@functools.cache  # torch may hold a store long after its group has gone, so a second could not have the port
def _serve(place: RankInfo) -> dist.Store:
    try:
        listener = lines.listen(
            place, place.port
        )  # torch's own would be open to the network even for one host
    except OSError as error:
        problem = (
            "is in use"
            if error.errno == errno.EADDRINUSE
            else f"cannot be opened ({error.strerror})"
        )
        raise InputError(
            f"Port {place.port} on {socket.gethostname()} {problem}. Set MASTER_PORT to another."
        ) from None
    return _serve_on(listener)


def _serve_on(listener: socket.socket) -> dist.Store:
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK,
        port,
        None,
        True,
        _TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_store(place: RankInfo) -> dist.Store:
    host = lines.host_of_rank_0(place)
    if host is None:
        raise InputError("A job on several hosts needs the address of rank 0. Set MASTER_ADDR.")
    while True:  # torch would retry too, but with pages of warnings
        try:
            socket.create_connection((host, place.port), 10).close()
        except OSError as error:
            if place.agent_store and isinstance(error, ConnectionRefusedError):
                raise OutsizeError(
                    f"torchrun's agent at {host}:{place.port} ended before all ranks came."
                ) from None
            time.sleep(0.1)
        else:
            return dist.TCPStore(host, place.port, timeout=_TIMEOUT)
