"""Which device is a rank's own."""

import os
from collections.abc import Sequence

import torch

from outsize.distributed.rank_info import RankInfo, too_many_ranks


def own_device(place: RankInfo, device: str, gpus: Sequence[int] = ()) -> torch.device:
    """`gpus` has the card for each local rank, or nothing to take them in order."""
    if gpus:
        return torch.device("cuda", gpus[place.local_rank])
    count = 0 if device == "cpu" else torch.cuda.device_count()
    if count == 1 and "SLURM_GPUS_PER_TASK" in os.environ:  # each task then sees only its own
        return torch.device("cuda", 0)
    if count < place.local_size and (count or device == "cuda"):
        raise too_many_ranks(place.local_size, count)
    return torch.device("cuda", place.local_rank) if count else torch.device("cpu")
