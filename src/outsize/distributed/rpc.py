"""Sends Python values from one rank to another."""

import pickle
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch

from outsize.distributed.health.activity import Activity


class RpcChannel:
    """Carries pickled values over a Gloo group, in the order that they were sent.

    Channels that share a group need a `tag` each.
    """

    def __init__(self, gloo: Any, activity: Activity, *, tag: int, max_unread: int) -> None:
        self._gloo = gloo
        self._activity = activity
        self._tag = tag
        self._max_unread = max_unread
        # For each receiver, and for each value on its way there, Gloo's handles of its two sends.
        self._pending: defaultdict[int, deque[list[Any]]] = defaultdict(deque)

    def send(self, value: object, ranks: Sequence[int]) -> None:
        """Send `value` to `ranks`. Wait only for a rank that has `max_unread` others unread."""
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for rank in ranks:
            size_work = self._gloo.send([torch.tensor([len(data)])], rank, self._tag)
            data_work = self._gloo.send([data], rank, self._tag)
            pending = self._pending[rank]
            pending.append([size_work, data_work])
            with self._activity.waiting():
                if len(pending) > self._max_unread:
                    for work in pending.popleft():
                        work.wait()

    def receive(self, rank: int) -> Any:
        """Wait for the next value from `rank`, and return it."""
        size = torch.zeros(1, dtype=torch.long)
        with self._activity.waiting():
            self._gloo.recv([size], rank, self._tag).wait()
            data = torch.empty(int(size), dtype=torch.uint8)
            self._gloo.recv([data], rank, self._tag).wait()
        return pickle.loads(data.numpy().data)
