"""The key-value store in which the ranks first meet: torch's `TCPStore`, with clearer failures."""

import errno
import functools
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from outsize.distributed.addresses import LOOPBACK, host_of_rank_0, listen
from outsize.distributed.rank_info import RankInfo
from outsize.errors import InputError, OutsizeError

_TIMEOUT = timedelta(hours=1)  # The watchdog's deadline comes first, and has a better message.
_CONNECT_SECONDS = 10.0
_RETRY_SECONDS = 0.1


def open_store(rank_info: RankInfo) -> dist.Store:
    """Serve the job's store or wait for it to be served, and return it for a new group of ranks."""
    if rank_info.world_size == 1:
        return dist.HashStore()
    is_server = rank_info.rank == 0 and not rank_info.agent_store
    store = _serve(rank_info) if is_server else connect_store(rank_info)
    return _with_new_prefix(store, rank_info)


def new_local_store(num_ranks: int) -> tuple[RankInfo, dist.Store]:
    """Serve a store on any free port, for a job on this host alone.

    Return rank 0's `RankInfo`, which has that port, and the store.
    """
    listener = listen(RankInfo())
    port = listener.getsockname()[1]
    rank_info = RankInfo(world_size=num_ranks, local_size=num_ranks, address=LOOPBACK, port=port)
    return rank_info, _with_new_prefix(_serve_on(listener), rank_info)


def connect_store(rank_info: RankInfo) -> dist.Store:
    """Wait for the job's store to be served, and return a new connection to it."""
    host = host_of_rank_0(rank_info)
    port = rank_info.port
    if host is None:
        raise InputError("A job on several hosts needs the address of rank 0. Set MASTER_ADDR.")
    while True:  # torch would retry too, but with pages of warnings.
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
        except OSError as error:
            if rank_info.agent_store and isinstance(error, ConnectionRefusedError):
                raise OutsizeError(
                    f"torchrun's agent at {host}:{port} ended before all ranks came."
                ) from None
            time.sleep(_RETRY_SECONDS)
        else:
            return dist.TCPStore(host, port, timeout=_TIMEOUT)


def _with_new_prefix(store: dist.Store, rank_info: RankInfo) -> dist.Store:
    """Keep this group's keys apart from those of any group that the same ranks formed before."""
    group_number = store.add(f"outsize/groups/{rank_info.rank}", 1)
    return dist.PrefixStore(f"outsize/{group_number}", store)


@functools.cache
def _serve(rank_info: RankInfo) -> dist.Store:
    """Serve the store on the job's port, once for the life of the process.

    torch may hold a store long after its group has gone, so a second could not have the port.
    """
    try:
        # torch's own socket would be open to the network, even for a job on one host.
        listener = listen(rank_info, rank_info.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = "is in use"
        else:
            problem = f"cannot be opened ({error.strerror})"
        raise InputError(
            f"Port {rank_info.port} on {socket.gethostname()} {problem}. "
            "Set MASTER_PORT to another."
        ) from None
    return _serve_on(listener)


def _serve_on(listener: socket.socket) -> dist.Store:
    """Serve a store on a socket that is listening already. The store takes the socket over."""
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
