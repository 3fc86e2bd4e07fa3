"""Where rank 0 listens, and where the other ranks find it. Imports no torch."""

import socket

from outsize.distributed.rank_info import RankInfo

LOOPBACK = "127.0.0.1"


def host_of_rank_0(rank_info: RankInfo) -> str | None:
    """Return the address at which to reach rank 0, or None if the launcher gave none."""
    is_one_host = rank_info.local_size == rank_info.world_size
    if is_one_host and not rank_info.agent_store:
        return LOOPBACK
    return rank_info.address


def is_on_loopback(rank_info: RankInfo) -> bool:
    """Return whether every rank reaches rank 0 over loopback.

    A host's name does not count: it may mean loopback here, and this host elsewhere.
    """
    return host_of_rank_0(rank_info) in (LOOPBACK, "localhost")


def listen(rank_info: RankInfo, port: int = 0) -> socket.socket:
    """Open a listening socket, on loopback alone if that will do. Port 0 means any free port."""
    if is_on_loopback(rank_info):
        return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_ipv6
    )
