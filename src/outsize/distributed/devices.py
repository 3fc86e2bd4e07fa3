"""Assigns each rank its device."""

import os
from collections.abc import Sequence

import torch

from outsize.distributed.rank_info import RankInfo, too_many_ranks


def own_device(rank_info: RankInfo, device: str, gpus: Sequence[int] = ()) -> torch.device:
    """Return the device that this rank computes on.

    `device` is "cpu", "cuda" or "auto". `gpus` has the GPU of each local rank, or is empty to take
    them in order.
    """
    if gpus:
        return torch.device("cuda", gpus[rank_info.local_rank])
    num_gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if num_gpus == 0 and device != "cuda":
        return torch.device("cpu")
    if num_gpus == 1 and "SLURM_GPUS_PER_TASK" in os.environ:  # Each task sees only its own GPU.
        return torch.device("cuda", 0)
    if num_gpus < rank_info.local_size:
        raise too_many_ranks(rank_info.local_size, num_gpus)
    return torch.device("cuda", rank_info.local_rank)
