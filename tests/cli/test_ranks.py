"""Several ranks as users start them: with --ranks, under torchrun, and from a script."""

import json
import socket
import subprocess
import sys

import psutil
import pytest

import outsize
from tests.cli.test_commands import COMMAND, ENDLESS, call

PROMPTS = "Why?", "How far is it to the river?", "Hello"


@pytest.fixture(scope="module")
def expected(llama):
    with outsize.load(llama) as model:
        return [result.token_ids for result in model.generate(PROMPTS, max_new_tokens=8)]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.mark.slow
def test_two_torchrun_nodes_answer_a_batch_once(llama, expected, listener, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={listener.getsockname()[1]}",
    )
    listener.close()
    job = (
        "-m",
        "outsize",
        "batch",
        llama,
        "in.txt",
        "-o",
        "out.jsonl",
        "--max-new-tokens",
        "8",
        "--json",
    )
    nodes = [
        subprocess.Popen(
            [sys.executable, *launcher, f"--node-rank={node}", *job],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
        )
        for node in (0, 1)
    ]
    summary, nothing = (node.communicate(timeout=300)[0] for node in nodes)
    assert (
        [node.returncode for node in nodes] == [0, 0]
        and not nothing
        and json.loads(summary)["completed"] == 3
    )
    rows = sorted(
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()),
        key=lambda row: row["id"],
    )
    assert [row["token_ids"] for row in rows] == expected


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_keeps_to_its_plan(llama, expected, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import json, outsize, psutil, torch
print("started")
threads = torch.get_num_threads()
with outsize.load({str(llama)!r}, ranks=2, device="cpu") as model:
    first = model.generate({PROMPTS[0]!r}, max_new_tokens=8)
    results = model.generate({PROMPTS!r}, max_new_tokens=8)
assert first.measured_peak.ram <= first.planned_peak.ram and model.plan.ranks == 2
assert not psutil.Process().children() and not psutil.Process().net_connections()
assert torch.get_num_threads() == threads and not torch.distributed.is_initialized()
print(json.dumps([result.token_ids for result in (first, *results)]))
""")
    output = subprocess.run(
        [sys.executable, script], check=True, stdout=subprocess.PIPE, text=True, timeout=300
    ).stdout
    assert output == f"started\n{json.dumps([expected[0], *expected])}\n"


@pytest.mark.parametrize("victim", ["the command", pytest.param("a rank", marks=pytest.mark.slow)])
def test_a_kill_leaves_no_orphan(llama, victim):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = psutil.Popen(
        [*COMMAND, "run", llama, "Hello", *ENDLESS, "--ranks", "2", "--device", "cpu"], **pipes
    )
    assert process.stdout.read(1)
    [rank] = [
        child
        for child in process.children()
        if "outsize.distributed.worker_main" in child.cmdline()
    ]
    (rank if victim == "a rank" else process).kill()
    error = process.communicate(timeout=60)[
        1
    ].decode()  # the pipes close only when every descendant has ended
    if victim == "a rank":
        assert process.returncode == 1 and "Traceback" not in error
        assert error.endswith(
            f"error: rank 1 on {socket.gethostname()}, while generating, was killed by SIGKILL.\n"
        )


def test_a_port_in_use_is_named(llama, listener, monkeypatch):
    port = str(listener.getsockname()[1])
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code, _, error = call("run", llama, "Hello")
    assert code == 2 and error.count(f"Port {port} on {socket.gethostname()} is in use") == 1
