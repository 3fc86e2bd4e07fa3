"""One of the processes that share a model for inference, with its connections to the others."""

import os

import torch
import torch.distributed as dist

from outsize.distributed import process_group
from outsize.distributed.communicator import Communicator
from outsize.distributed.health.activity import Activity
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.rpc import RpcChannel
from outsize.distributed.transports import Transport

_RPC_TAG = 1
_SHAPES_TAG = 2


class Rank:
    """This process's connections to the other ranks. Creating it waits for them all."""

    links: Communicator
    """Exchanges tensors. It exists only after `connect`."""

    def __init__(self, rank_info: RankInfo, store: dist.Store, activity: Activity) -> None:
        self.place = rank_info
        self.activity = activity
        self._store = store
        rpc_store = dist.PrefixStore("rpc", store)
        self._gloo = process_group.open_process_group("gloo", rpc_store, rank_info)
        # A pipeline can have as many forward steps under way as it has ranks.
        max_unread = rank_info.world_size + 1
        self.rpc = RpcChannel(self._gloo, activity, tag=_RPC_TAG, max_unread=max_unread)
        """Carries rank 0's calls to the other ranks, and their results back."""

    def connect(self, transport: Transport, device: torch.device) -> None:
        """Create the communicator over `transport`, and raise unless it delivers right values."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
        os.environ.update(transport.variables)
        if transport.backend == "gloo":
            group = self._gloo
        else:
            tensor_store = dist.PrefixStore("tensors", self._store)
            group = process_group.open_process_group(transport.backend, tensor_store, self.place)
            # Otherwise each pair of ranks would set up a link of its own at its first send.
            group.eager_connect_single_device(device)
        self.links = Communicator(
            group,
            rank_info=self.place,
            device=device,
            shape_channel=RpcChannel(self._gloo, self.activity, tag=_SHAPES_TAG, max_unread=2),
            activity=self.activity,
        )
        self.links.check()
