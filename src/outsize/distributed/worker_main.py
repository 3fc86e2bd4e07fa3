"""What every rank but the first does: it carries out rank 0's orders, in turn, and answers each."""

import os
import signal
from typing import NoReturn

from outsize.distributed.health.failure import Failure
from outsize.distributed.health.watchdog import Watchdog
from outsize.distributed.rank import Rank
from outsize.distributed.rank_info import LEADER, RankInfo, find_rank_info
from outsize.distributed.store import open_store


def follow(place: RankInfo) -> NoReturn:
    watchdog, failure = Watchdog(place, trusts_rank_0=LEADER in os.environ), None
    watchdog.enter("starting")
    try:
        watchdog.meet(store := open_store(place))
        rank = Rank(place, store, watchdog.activity)
        watchdog.is_joining = False
        _obey(rank, watchdog)
    except BaseException as error:
        failure = Failure.of(error, place.rank)
    verdict = watchdog.leave(failure)
    os._exit(verdict.exit_code if verdict else 0)


def _obey(rank: Rank, watchdog: Watchdog) -> None:
    """An order is a function of the `Rank`. If it is a class, later orders are methods of what it makes."""
    estimator: object = rank
    while order := rank.mail.receive(0):
        phase, function, arguments = order
        watchdog.enter(phase)
        if isinstance(function, type):
            estimator, answer = function(rank, *arguments), None
        else:
            answer = function(estimator, *arguments)
        rank.mail.send(answer, [0])


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is rank 0's to answer
    follow(find_rank_info() or RankInfo())
