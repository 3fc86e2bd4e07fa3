"""One rank of a test's job: `rank.py SCENARIO FOLDER`. It ends as the command line does."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from outsize.distributed.health import control_socket, monitor, watchdog
from outsize.distributed.rank_info import find_rank_info, launcher_bytes
from outsize.distributed.train_group import TrainGroup
from outsize.errors import BudgetError, InputError, OutsizeError, ReportedElsewhere

CPU = torch.device("cpu")


def collectives(place):
    assert 0 < launcher_bytes() < 40 << 20
    with TrainGroup(place, CPU) as group:
        ranks = range(place.world_size)
        assert group.gather({"rank": place.rank}) == [{"rank": rank} for rank in ranks]
        assert group.sum(place.rank, 1 + 2**-40) == [sum(ranks), len(ranks) * (1 + 2**-40)]
        deadline = time.monotonic() + min(2, control_socket.SILENCE_SECONDS + 0.5)
        while place.rank == 0 and time.monotonic() < deadline:
            sum(range(100_000))
        group.barrier()
    assert not dist.is_initialized()
    with TrainGroup(place, CPU):
        with TrainGroup(place, CPU) as inner:
            inner.barrier()
        dist.all_reduce(ones := torch.ones(1))  # the inner one left the default group alone
        assert ones.item() == place.world_size


def train(place):
    signal.signal(signal.SIGTERM, lambda *_: None)
    with TrainGroup(place, CPU):
        ready(place)
        while True:
            dist.all_reduce(torch.ones(1))
            time.sleep(0.01)


def shared_error(place):
    with TrainGroup(place, CPU):
        raise BudgetError("It does not fit.")


def one_error(place):
    with TrainGroup(place, CPU) as group:
        if place.rank == 1:
            raise InputError("Line 7 is not JSON.")
        group.barrier()


def one_bug(place):
    dist.init_process_group("gloo")
    with TrainGroup(place, CPU) as group:
        group.sum(1 / (place.rank - 1))


def early_finish(place):
    with TrainGroup(place, CPU) as group:
        if place.rank == 0:
            group.barrier()


def ready(place):
    Path(sys.argv[2], f"{place.rank}.pid").write_text(str(os.getpid()))


def main():
    control_socket.HEARTBEAT_SECONDS, monitor.SETTLE_SECONDS = (
        0.1,
        float(os.environ.get("SETTLE_SECONDS", 10)),
    )
    control_socket.SILENCE_SECONDS = float(os.environ.get("SILENCE_SECONDS", 30))
    watchdog.JOIN_SECONDS = float(os.environ.get("JOIN_SECONDS", 60))
    try:
        globals()[sys.argv[1]](find_rank_info())
    except ReportedElsewhere as error:
        os._exit(error.exit_code)
    except OutsizeError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_code)


if __name__ == "__main__":
    main()
