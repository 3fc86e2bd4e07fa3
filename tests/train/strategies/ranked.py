"""What each rank of test_sharded.py runs: trains every model in a folder, and saves the outcome
beside it.
"""

import sys
from pathlib import Path

import torch

from outsize.distributed.rank_info import find_rank_info
from outsize.train.checkpoints import Checkpoints
from outsize.train.ranks import joined
from outsize.train.strategy import TrainBatch
from tests.support import training

root, names = Path(sys.argv[1]), sys.argv[2:]
with joined(find_rank_info(), "cpu") as ranks:
    rank, count = ranks.place.rank, ranks.place.world_size
    share = (
        slice(rank * 5 // count, (rank + 1) * 5 // count)
        if count == 2
        else [slice(3), slice(0), slice(3, 4), slice(4, 5)][rank]
    )
    for name in names:
        model_type, _, mode = name.partition("+")
        folder, train_config = root / f"{name}-{count}", training.MODES.get(mode, {})
        setup = training.prepare(root / model_type, ranks=ranks, **train_config)
        checkpoint = Checkpoints(root / "alone").latest() if mode == "resumed" else None
        # In DPO's run, FSDP2 has another policy for some of the blocks.
        offloaded = frozenset({len(setup.units.all) - 1} if mode == "dpo" else ())
        placement = training.Placement(chunk_rows=2, pass_rows=2, offloaded_units=offloaded)
        with training.start(setup, placement, checkpoint) as run:
            if checkpoint:
                for input_ids, labels in list(training.batches(10))[run.progress.step :]:
                    run.evaluate(TrainBatch(input_ids[share], labels[share]))
                    run.step(TrainBatch(input_ids[share], labels[share]), training.LR)
                outcome = training.weights_of(run, setup)
            else:
                own_rows = [slice(2), slice(2, 6)][rank] if mode == "dpo" else share
                outcome = tuple(training.train(run, setup, 10, folder, own_rows))
        if rank == 0:
            torch.save(outcome, root / f"{name}-{count}.pt")
