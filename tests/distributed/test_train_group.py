import re
import socket
import time

import pytest
import torch

from outsize.distributed.health import watchdog
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.train_group import TrainGroup
from outsize.errors import InputError, ReportedElsewhere

HOST = socket.gethostname()
CPU = torch.device("cpu")


def error_lines(jobs, agent):
    """torchrun adds a report of its own, but no rank may add a traceback."""
    code, errors = jobs.end(agent)
    assert code != 0
    assert 'rank.py", line' not in errors
    return re.findall(r"(?m)^error: (.*)", errors)


def test_a_lone_rank_keeps_its_exception():
    with pytest.raises(InputError), TrainGroup(RankInfo(), CPU) as group:
        assert (group.gather("a"), group.sum(1, 2)) == (["a"], [1, 2])
        raise InputError
    assert not torch.distributed.is_initialized()


def test_collectives_and_a_clean_end_beside_a_busy_rank(jobs):
    assert jobs.end(jobs.launch("collectives", SILENCE_SECONDS=1.5)) == (0, "")


def test_a_shared_error_is_shown_once(jobs):
    assert jobs.end(jobs.launch("shared_error")) == (3, "error: It does not fit.\n")


def test_one_ranks_error_reaches_every_node(jobs):
    for node in [jobs.by_hand("one_error", rank, 2, SETTLE_SECONDS=0.1) for rank in range(2)]:
        assert jobs.end(node) == (2, f"error: rank 1 on {HOST} failed: Line 7 is not JSON.\n")


def test_a_bug_has_one_traceback_in_the_callers_own_group(jobs):
    code, errors = jobs.end(jobs.launch("one_bug", SETTLE_SECONDS=0.1))
    assert (code, errors.count("Traceback")) == (1, 1)
    assert errors.endswith(f"error: rank 1 on {HOST} failed: ZeroDivisionError: division by zero\n")


def test_a_rank_that_finishes_early_hangs_nobody(jobs):
    code, errors = jobs.end(jobs.launch("early_finish", SETTLE_SECONDS=0.1))
    assert (code, errors) == (
        1,
        f"error: rank 1 on {HOST} failed: it finished while others wait for it.\n",
    )


def test_a_killed_rank(jobs):
    parent = jobs.launch("train")
    jobs.ranks()[0].kill()
    assert jobs.end(parent) == (1, f"error: rank 0 on {HOST} was killed by SIGKILL.\n")


def test_a_rank_that_never_comes(jobs):
    code, errors = jobs.end(jobs.by_hand("train", 0, 3, JOIN_SECONDS=0.5))
    assert code == 1
    assert re.fullmatch(r"error: Ranks 1, 2 of 3 never came .*\n", errors)


def test_a_port_in_use(capfd, monkeypatch):
    monkeypatch.setattr(watchdog, "_exit_process", pytest.fail)
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(ReportedElsewhere) as raised,
    ):
        port = other.getsockname()[1]
        TrainGroup(RankInfo(0, 2, address="127.0.0.1", port=port), CPU)
    assert raised.value.exit_code == 2
    assert (
        capfd.readouterr().err
        == f"error: Port {port} on {HOST} is in use. Set MASTER_PORT to another.\n"
    )


@pytest.mark.parametrize(
    ("sizes", "harm", "message"),
    [
        ([1, 3], lambda agents, ranks: ranks[1].kill(), "rank 1 on {} ended without a word"),
        (
            [2, 1],
            lambda agents, ranks: ranks[0].suspend(),
            "rank 0 on {} has not answered for 1.5 s",
        ),
        ([1, 1], lambda agents, ranks: agents[0].kill(), "rank 0 on {} lost its launcher"),
    ],
    ids=["killed rank", "stopped rank", "killed agent"],
)
def test_two_torchrun_nodes_end_with_one_line_each(jobs, sizes, harm, message):
    agents = jobs.torchrun("train", sizes, SILENCE_SECONDS=1.5 if "answered" in message else 30)
    ranks = jobs.ranks(sum(sizes))
    harm(agents, ranks)
    started = time.monotonic()
    for agent in agents:
        (line,) = error_lines(jobs, agent)
        assert line.startswith(message.format(HOST))
    assert time.monotonic() - started < 20
