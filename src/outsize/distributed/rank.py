"""One process among those that share a model: its mail, and its links."""

import os

import torch
import torch.distributed as dist

from outsize.distributed import communicator as linking
from outsize.distributed.communicator import Communicator, RpcChannel
from outsize.distributed.health.activity import Activity
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.transports import Transport


class Rank:
    """Creating it waits for the others."""

    links: Communicator
    """Once it has connected."""

    def __init__(self, place: RankInfo, store: dist.Store, activity: Activity) -> None:
        self.place, self.store, self.activity = place, store, activity
        self._gloo = linking.open_backend("gloo", dist.PrefixStore("mail", store), place)
        self.mail = RpcChannel(self._gloo, 1, place.world_size + 1, activity)
        """For rank 0's orders and their answers. There can be as many passes under way as ranks."""

    def connect(self, transport: Transport, device: torch.device) -> None:
        """Raises unless the links deliver the right values."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
        os.environ.update(transport.variables)
        store = dist.PrefixStore("links", self.store)
        backend = (
            self._gloo
            if transport.backend == "gloo"
            else linking.open_backend(transport.backend, store, self.place)
        )
        self.links = Communicator(
            backend, self.place, device, RpcChannel(self._gloo, 2, 2, self.activity), self.activity
        )
        self.links.check()
