"""The key-value store where the ranks first meet."""

import errno
import functools
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from outsize.errors import InputError, OutsizeError
from outsize.launch import line as lines
from outsize.launch.place import LOOPBACK, Place

_TIMEOUT = timedelta(hours=1)  # the watchdog's deadline comes first, and has a better message


def open_store(place: Place) -> dist.Store:
    """Waits for the store to be served. Its keys are apart from those of any group that these ranks made before."""
    if place.world_size == 1:
        return dist.HashStore()
    store = _serve(place) if place.rank == 0 and not place.agent_store else _connect(place)
    return dist.PrefixStore(f"outsize/{store.add(f'outsize/groups/{place.rank}', 1)}", store)


@functools.cache  # torch may hold a store long after its group has gone, so a second could not have the port
def _serve(place: Place) -> dist.Store:
    try:
        listener = lines.listen(place, place.port)  # torch's own would be open to the network even for one host
    except OSError as error:
        problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
        raise InputError(
            f"Port {place.port} on {socket.gethostname()} {problem}. Set MASTER_PORT to another."
        ) from None
    return dist.TCPStore(
        LOOPBACK, place.port, None, True, _TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _connect(place: Place) -> dist.Store:
    host = lines.host_of_rank_0(place)
    if host is None:
        raise InputError("A job on several hosts needs the address of rank 0. Set MASTER_ADDR.")
    while True:  # torch would retry too, but with pages of warnings
        try:
            socket.create_connection((host, place.port), 10).close()
        except OSError as error:
            if place.agent_store and isinstance(error, ConnectionRefusedError):
                raise OutsizeError(f"torchrun's agent at {host}:{place.port} ended before all ranks came.") from None
            time.sleep(0.1)
        else:
            return dist.TCPStore(host, place.port, timeout=_TIMEOUT)
