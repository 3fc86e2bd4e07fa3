"""Faults in the links and the ranks: each ends in a transport that works, or in a message, and
leaves no process.
"""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from outsize.distributed import connect, process_group
from outsize.distributed.health import control_socket, monitor
from outsize.distributed.worker_group import WorkerGroup
from outsize.errors import InputError, OutsizeError
from outsize.utils.reporter import Reporter

HOST = socket.gethostname()


@pytest.fixture
def spawn():
    earlier = set(psutil.Process().children(recursive=True))
    with contextlib.ExitStack() as stack:
        yield lambda count=2: stack.enter_context(
            contextlib.closing(WorkerGroup.spawn(count, 1, Reporter()))
        )
    assert set(psutil.Process().children(recursive=True)) <= earlier


@pytest.fixture
def with_fault(monkeypatch):
    def inject(fault):
        monkeypatch.setenv("LINK_FAULT", fault)
        monkeypatch.syspath_prepend(Path(__file__).with_name("faults"))
        real = process_group.open_process_group
        monkeypatch.setattr(
            process_group, "open_process_group", lambda _, *rest: real("gloo", *rest)
        )

    with mock.patch.dict(os.environ):
        yield inject


def total(rank):
    return rank.links.sum(torch.tensor([rank.place.rank + 1.0])).item()


@pytest.mark.parametrize(
    ("fault", "transport", "said"),
    [
        ("peer NCCL_P2P_DISABLE", "NCCL without peer access", "peer access is not supported"),
        ("hang NCCL_P2P_DISABLE", "NCCL without peer access", "hung for 3 s"),
        ("bus NCCL_SHM_DISABLE", "NCCL over sockets", "/dev/shm"),
        ("sum NOTHING", "Gloo", "a sum between the ranks gave wrong values"),
    ],
)
def test_a_faulty_transport_is_passed_over(
    spawn, with_fault, monkeypatch, caplog, fault, transport, said
):
    with_fault(fault)
    monkeypatch.setitem(connect.TRANSPORTS, "cpu", connect.TRANSPORTS["cuda"])
    workers = spawn()
    assert connect.connect(workers, "cpu", (), Reporter()).transport == transport
    [warning] = caplog.messages
    assert (
        said in warning
        and f"Using {transport}, where" in warning
        and "GB/s" in warning
        and "\n" not in warning
    )
    with workers.phase("testing"):
        assert workers.call_on_all_ranks(total) == [3, 3]


@pytest.mark.parametrize(
    ("fault", "said"), [("sum", "Over Gloo, a sum .* wrong"), ("hang", "rank 1 .* no progress")]
)
def test_a_fault_in_the_last_transport_is_an_error(spawn, with_fault, monkeypatch, fault, said):
    with_fault(f"{fault} gloo")
    monkeypatch.setattr(monitor, "STALL_SECONDS", 3)
    with pytest.raises(OutsizeError, match=said):
        connect.connect(spawn(), "cpu", (), Reporter())


def misbehave(rank, how):
    if rank.place.rank == 2:
        if how == "raises":
            raise InputError("There is no such file here.")
        if how == "waits":
            rank.rpc.receive(1)
        if how == "sleeps":
            time.sleep(1000)
        signal.raise_signal(signal.SIGKILL if how == "dies" else signal.SIGSTOP)
    return total(rank)


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("dies", "was killed by SIGKILL"),
        ("stops", "has not answered"),
        ("sleeps", "has made no progress"),
        ("waits", "has waited 3 s in an exchange that hangs"),
        ("raises", "failed: There is no such file here"),
    ],
)
def test_a_failing_rank_is_named_with_its_phase_and_this_process_lives_on(
    spawn, monkeypatch, how, said
):
    connect.connect(workers := spawn(3), "cpu", (), Reporter())
    monkeypatch.setattr(
        *((control_socket, "SILENCE_SECONDS") if how == "stops" else (monitor, "STALL_SECONDS")), 3
    )
    monkeypatch.setattr(monitor, "SETTLE_SECONDS", 0.1)
    who = r"\d" if how == "waits" else 2
    with (
        pytest.raises(OutsizeError, match=f"rank {who} on {HOST}, while loading, {said}") as caught,
        workers.phase("loading"),
    ):
        workers.call_on_all_ranks(misbehave, how)
    assert caught.value.exit_code == (2 if how == "raises" else 1)
    with pytest.raises(OutsizeError, match="Load the model again"), workers.phase("generating"):
        pass


def crawl(rank):
    for _ in range(10):
        time.sleep(0.5)
        rank.activity.amount_done += 1


def test_a_slow_rank_that_moves_has_no_deadline_and_shows_its_progress(spawn, monkeypatch):
    workers, amounts = spawn(), []
    monkeypatch.setattr(monitor, "STALL_SECONDS", 3)
    with workers.phase("loading"), workers.showing(amounts.append):
        workers.ask(crawl)
    assert 4 <= sum(amounts) <= 10
