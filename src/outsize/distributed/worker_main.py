"""The program of every inference rank but the first: it runs the calls that rank 0 sends.

A call is a function and its arguments, and the function gets this process's `Rank` before them. If
the function is a class, the worker keeps the object that it makes. Later functions get that object
in place of the `Rank`, so they can be its methods. Each call's result is sent back, in order.
"""

import os
import signal
from typing import NoReturn

from outsize.distributed.health.failure import Failure
from outsize.distributed.health.watchdog import Watchdog
from outsize.distributed.rank import Rank
from outsize.distributed.rank_info import STARTED_BY_RANK_0_VARIABLE, RankInfo, find_rank_info
from outsize.distributed.store import open_store
from outsize.utils.quick_imports import defer_unused_imports


def follow(rank_info: RankInfo) -> NoReturn:
    """Serve as a worker until rank 0 ends the job or the job fails, and then exit the process."""
    watchdog = Watchdog(rank_info, trusts_rank_0=STARTED_BY_RANK_0_VARIABLE in os.environ)
    watchdog.begin_phase("starting")
    failure = None
    try:
        store = open_store(rank_info)
        watchdog.connect_through(store)
        rank = Rank(rank_info, store, watchdog.activity)
        watchdog.is_joining = False
        _serve_calls(rank, watchdog)
    except BaseException as error:
        failure = Failure.from_exception(error, rank_info.rank)
    verdict = watchdog.leave(failure)
    os._exit(verdict.exit_code if verdict else 0)


def _serve_calls(rank: Rank, watchdog: Watchdog) -> None:
    """Run rank 0's calls until it sends None."""
    target: object = rank
    while call := rank.rpc.receive(0):
        phase, function, arguments = call
        watchdog.begin_phase(phase)
        if isinstance(function, type):
            target = function(rank, *arguments)
            result = None
        else:
            result = function(target, *arguments)
        rank.rpc.send(result, [0])


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Rank 0 decides what Ctrl-C does.
    defer_unused_imports()  # A worker must take no more RAM than rank 0, which plans for it.
    follow(find_rank_info() or RankInfo())
