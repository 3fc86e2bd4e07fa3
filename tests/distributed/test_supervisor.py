import os
import signal
import socket
import sys
import time

import psutil
import pytest

from outsize.distributed import supervisor
from outsize.distributed.health.oom import OomCounter
from outsize.errors import InputError, OutsizeError

HOST = socket.gethostname()
START = """
import os, pathlib, signal, subprocess, sys, time
rank, folder = int(os.environ["RANK"]), pathlib.Path(sys.argv[1])
def ready(): (folder / f"{rank}.pid").write_text(str(os.getpid()))
"""
WITH_CHILD = START + "subprocess.Popen(['sleep', '100']); ready(); time.sleep(100)"
SAVING = f"""{START}
def note(number, _):
    with open(folder / f"{{rank}}.signals", "a") as file: file.write(f"{{number}} ")
signal.signal(signal.SIGINT, note); signal.signal(signal.SIGTERM, note); ready()
while not (folder / f"{{rank}}.saved").exists(): time.sleep(0.02)
sys.exit(130)
"""


def signals_seen(jobs):
    jobs.until(
        lambda: len([path for path in jobs.folder.glob("*.signals") if path.read_text()]) == 2
    )
    time.sleep(0.3)
    return [
        int(word) for path in jobs.folder.glob("*.signals") for word in path.read_text().split()
    ]


@pytest.mark.parametrize(("threads", "expected"), [(None, "1"), ("5", "5")])
def test_ranks_get_their_places_and_threads(monkeypatch, capfd, threads, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", threads) if threads else monkeypatch.delenv(
        "OMP_NUM_THREADS", False
    )
    echo = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $OMP_NUM_THREADS"
    assert supervisor.launch(["sh", "-c", echo], 2, cores=2) == 0
    assert sorted(capfd.readouterr().out.splitlines()) == [
        f"{r} 2 {r} 2 127.0.0.1 {expected}" for r in range(2)
    ]


@pytest.mark.parametrize(
    ("ending", "code", "cause"),
    [
        ("exit 2", 2, None),
        ("exit 3", 3, None),
        ("exit 130", 130, None),
        ("exit 7", 1, "exited with code 7."),
        ("kill -s USR1 $$", 1, "was killed by SIGUSR1."),
    ],
)
def test_a_failed_rank_ends_the_others(monkeypatch, capfd, ending, code, cause):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.05)
    assert supervisor.launch(["sh", "-c", f"[ $RANK = 1 ] && {ending}; exec sleep 1000"], 3) == code
    assert capfd.readouterr().err == (f"error: rank 1 on {HOST} {cause}\n" if cause else "")


def test_the_oom_killer_is_named(monkeypatch, capfd, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job\n")
    events = tmp_path / "sys/fs/cgroup/job/memory.events"
    events.parent.mkdir(parents=True)
    events.write_text("oom 9\noom_kill 4\n")
    monkeypatch.setattr("outsize.distributed.processes.OomCounter", lambda: OomCounter(tmp_path))
    assert supervisor.launch(["sh", "-c", "kill -9 $$"], 1) == 1
    assert "killed by SIGKILL" in capfd.readouterr().err
    assert supervisor.launch(["sh", "-c", f"echo oom_kill 5 > '{events}'; kill -9 $$"], 1) == 1
    assert "OOM killer" in capfd.readouterr().err


def test_bad_input(tmp_path):
    with pytest.raises(InputError, match="--ranks is 0"):
        supervisor.launch(["true"], 0)
    with pytest.raises(OutsizeError, match="Cannot start rank 0"):
        supervisor.launch([str(tmp_path / "absent")], 2)


def test_a_rank_that_ends_before_joining_strands_nobody(monkeypatch, capfd):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.05)
    joining = (
        "from outsize.distributed.health.failure import *; os.environ['RANK'] == '0' and "
        "tell_supervisor(None) and time.sleep"
    )
    assert supervisor.launch([sys.executable, "-c", f"{joining}(1000)"], 2) == 1
    assert (
        capfd.readouterr().err == f"error: rank 1 on {HOST} exited with code 0 before the others.\n"
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_rank_once_and_all_may_save(jobs, number):
    parent = jobs.launch_code(SAVING)
    first, _ = jobs.ranks()
    os.killpg(parent.pid, number)  # as a terminal does
    assert signals_seen(jobs) == [number, number]
    (jobs.folder / "0.saved").touch()
    jobs.until(lambda: not first.is_running())
    assert parent.poll() is None
    (jobs.folder / "1.saved").touch()
    assert jobs.end(parent) == (130, "")


def test_a_second_ctrl_c_ends_the_ranks(jobs):
    parent = jobs.launch_code(SAVING)
    jobs.ranks()
    parent.send_signal(signal.SIGINT)
    signals_seen(jobs)
    parent.send_signal(signal.SIGINT)
    assert jobs.end(parent) == (130, "")


def test_ctrl_z_suspends_the_ranks_and_nothing_outlives_a_killed_parent(jobs):
    parent = jobs.launch_code(WITH_CHILD)
    ranks = jobs.ranks()
    assert parent.memory_info().rss < 40 << 20
    for number, stopped in [
        (signal.SIGTSTP, True),
        (signal.SIGCONT, False),
        (signal.SIGTSTP, True),
    ]:
        parent.send_signal(number)
        jobs.until(
            lambda s=stopped: all(
                (p.status() == psutil.STATUS_STOPPED) == s for p in (parent, *ranks)
            )
        )
    parent.kill()
    jobs.end(parent)
