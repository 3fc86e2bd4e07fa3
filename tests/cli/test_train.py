import errno
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import outsize
from outsize.checkpoint import scratch_file
from outsize.cli.main import app
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.planner.training import streamed
from outsize.train import checkpoints
from tests.support import tiny

TEXT = "".join(
    f"The river ran past house number {number}, and down to a field.\n" for number in range(60)
)
FLAGS = [
    "--data",
    "notes",
    "--batch",
    "4",
    "--seq-len",
    "32",
    "--lr",
    "3e-3",
    "--validation",
    "0.1",
    "--device",
    "cpu",
]


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    """With dropout, which a resume has to repeat too."""
    folder = tmp_path_factory.mktemp("model")
    for path in llama.iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    tiny.edit_json(folder / "config.json", attention_dropout=0.1)
    return folder


@pytest.fixture
def train(model, tmp_path, capsys, monkeypatch):
    """Runs the command with all its state on disk, and returns its summary."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/river.txt").write_text(TEXT)
    place = streamed._place
    monkeypatch.setattr(streamed, "_place", lambda shapes, rows, room: place(shapes, rows, {}))

    def call(*flags, out="out", model=model):
        words = "train", model, *FLAGS, "--out", out, "--scratch", "scratch", "--json", *flags
        app(list(map(str, words)), standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return call


def metrics(folder):
    lines = (
        (folder / "metrics.jsonl").read_text().splitlines()
        if (folder / "metrics.jsonl").exists()
        else []
    )
    return [
        {name: json.loads(line)[name] for name in ("step", "loss", "grad_norm", "lr")}
        for line in lines
    ]


def assert_same_run(folder, other):
    assert metrics(folder) == metrics(other)
    ours, theirs = (load_file(each / "model.safetensors") for each in (folder, other))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def start(model, *flags, launcher=()):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "outsize",
        "train",
        str(model),
        *FLAGS,
        "--out",
        "out",
        *map(str, flags),
    ]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def wait_for_step(step, folder, *processes):
    deadline, path = time.monotonic() + 200, folder / "metrics.jsonl"
    while not path.exists() or path.read_text().count("\n") < step:
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)


def test_it_learns_the_text_and_the_result_loads(train, model, tmp_path):
    summary, out = train("--steps", 21, "--warmup-steps", 4), tmp_path / "out"
    ids = AutoTokenizer.from_pretrained(out)(TEXT[:32], return_tensors="pt").input_ids
    before, after = (
        AutoModelForCausalLM.from_pretrained(each)(ids, labels=ids).loss for each in (model, out)
    )
    assert after < before - 2 and summary["validation_loss"] < summary["first_validation_loss"] - 2
    lines = metrics(out)
    assert (summary["steps"], summary["loss"]) == (21, lines[-1]["loss"]) and summary[
        "tokens_per_second"
    ] > 0
    assert 0 < summary["measured_peak"]["disk"] <= summary["planned_peak"]["disk"]
    shares = [0.25, 0.5, 0.75, 1, *(0.55 + 0.45 * math.cos(math.pi * n / 16) for n in range(17))]
    assert [line["lr"] for line in lines] == pytest.approx([3e-3 * share for share in shares])
    curve = next(ElementTree.parse(out / "loss.svg").iterfind("{*}polyline")).get("points").split()
    heights = [-float(point.split(",")[1]) for point in curve]
    assert torch.corrcoef(torch.tensor([heights, [line["loss"] for line in lines]]))[0, 1] > 0.9999
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["0001-step-21"]

    assert (
        train("--steps", 21, "--warmup-steps", 4)["loss"] == summary["loss"]
        and metrics(out) == lines
    )
    assert train("--steps", 23)["steps"] == 23 and metrics(out)[:21] == lines


def test_an_adapter_is_trained_for_an_epoch_and_then_used(train, model, tmp_path, capsys):
    assert train("--lora", 4, "--validation", 0, "--lr", 1e-2)["steps"] == math.ceil(
        len(TEXT) / 32 / 4
    )
    perplexities = []
    for flags in ([], ["--adapter", "out"]):
        app(
            ["eval", str(model), "notes/river.txt", "--context", "32", "--json", *flags],
            standalone_mode=False,
        )
        perplexities.append(json.loads(capsys.readouterr().out)["perplexity"])
    assert perplexities[1] < perplexities[0] / 3


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_run_that_is_stopped_reaches_the_same_weights(how, train, model, tmp_path):
    flags = "--steps", 40, "--save-every", 1 if how == signal.SIGKILL else 100
    process = start(model, *flags)
    wait_for_step(5, tmp_path / "out", process)
    process.send_signal(how)
    error = process.communicate()[1]
    step, done = (
        checkpoints.Checkpoints(tmp_path / "out/checkpoints").latest().progress.step,
        len(metrics(tmp_path / "out")),
    )
    if how == signal.SIGINT:
        assert (process.returncode, step) == (130, done) and f"Step {step} is safe" in error
    assert 4 <= step < 40
    train("--steps", 40)
    train("--steps", 40, out="whole")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (scratch_file.os, "posix_fallocate"),
        (scratch_file.os, "pwrite"),
        (checkpoints, "write_json"),
    ],
)
def test_a_full_disk_loses_nothing_that_was_saved(target, name, train, tmp_path, monkeypatch):
    real = getattr(target, name)

    def fail_later(*args):
        if (tmp_path / "out/checkpoints/0001-step-2").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    with (
        monkeypatch.context() as patch,
        pytest.raises(OutsizeError, match=r"No space left .* Step 2 is safe"),
    ):
        patch.setattr(target, name, fail_later)
        train("--steps", 6, "--save-every", 2)
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["0001-step-2"]
    train("--steps", 6, "--save-every", 2)
    train("--steps", 6, out="whole")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
def test_two_nodes_save_when_terminated_and_end_when_a_rank_dies(train, llama, tmp_path):
    def nodes():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = (
            f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
            " --node-rank"
        )
        return [
            start(llama, "--steps", 60, launcher=f"{launcher} {node}".split()) for node in range(2)
        ]

    out, agents = tmp_path / "out", nodes()
    wait_for_step(3, out, *agents)
    agents[1].terminate()
    errors = [agent.communicate(timeout=100)[1] for agent in agents]
    saved = checkpoints.Checkpoints(out / "checkpoints").latest()
    assert (saved.fields["ranks"], saved.progress.step) == (
        2,
        len(metrics(out)),
    ) and "is safe" in errors[0]

    wait_for_step(saved.progress.step + 2, out, *(agents := nodes()))
    ranks = [psutil.Process(agent.pid).children()[0] for agent in agents]
    ranks[1].kill()
    assert "error: rank 1" in agents[0].communicate(timeout=60)[1]
    agents[1].communicate(timeout=60)
    assert all(agent.returncode for agent in agents) and not any(
        rank.is_running() for rank in ranks
    )

    train("--steps", 60, model=llama)
    train("--steps", 60, model=llama, out="whole")
    for ours, theirs in list(zip(metrics(out), metrics(tmp_path / "whole"), strict=True))[:20]:
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_run_that_diverges_leaves_the_last_good_result(train, tmp_path):
    train("--steps", 3)
    before = (tmp_path / "out/model.safetensors").read_bytes()
    with pytest.raises(OutsizeError, match=r"diverged by step 7, .* Step 3 is safe"):
        train("--steps", 7, "--lr", 2e20)
    assert (tmp_path / "out/model.safetensors").read_bytes() == before
    assert train("--steps", 7)["loss"] < metrics(tmp_path / "out")[0]["loss"]


def test_new_weights_take_their_special_tokens_from_the_tokenizer(train, llama, tmp_path):
    tiny.tiny_model("llama", vocab_size=260).config.save_pretrained(tmp_path / "config")
    train("--steps", 1, "--from-scratch", "--tokenizer", llama, model=tmp_path / "config")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (saved.generation_config.eos_token_id, saved.config.pad_token_id) == (257, None)


def test_a_trainer_replaces_no_other_runs_work(train, model, tmp_path):
    train("--steps", 1)
    with outsize.Trainer(model, seq_len=8, resume="out") as trainer:
        trainer.save("own")
        trainer.save_checkpoint("own")
        with pytest.raises(InputError, match="a run of outsize train"):
            trainer.save_checkpoint("out")
    with (
        outsize.Trainer(model, seq_len=8, lora=2) as trainer,
        pytest.raises(InputError, match="--lora"),
    ):
        trainer.save("own")
    with pytest.raises(InputError, match=r"a run of outsize\.Trainer"):
        train("--steps", 2, out="own")


def test_ranks_launches_one_host(train, llama, tmp_path):
    process = start(llama, "--steps", 3, "--ranks", 2, "--json")
    summary, error = process.communicate()
    assert process.returncode == 0 and error.count("sharded over 2 ranks") == 1, error
    assert json.loads(summary)["loss"] == pytest.approx(
        train("--steps", 3, model=llama, out="alone")["loss"], rel=1e-4
    )
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "alone"))
    first = load_file(llama / "model.safetensors")
    error, change = (
        torch.cat([(w[name] - theirs[name]).flatten() for name in theirs]).norm()
        for w in (ours, first)
    )
    assert (
        error <= 3e-4 * change
    )  # not value by value: Adam magnifies the rounding of a gradient near zero


def test_another_run_is_refused_by_what_differs(train, llama, tmp_path):
    train("--steps", 1)
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    for flags, cause in [
        (("--batch", 2), "--batch 4, not 2"),
        (("--seed", 1), "--seed"),
        (("--lora", 2), "--lora"),
    ]:
        with pytest.raises(InputError, match=cause):
            train("--steps", 2, *flags)
    with pytest.raises(InputError, match="a different model"):
        train("--steps", 2, model=llama)
    with FileLock(tmp_path / "out/.lock"), pytest.raises(InputError, match="Another process"):
        train("--steps", 2)
    (tmp_path / "notes/more.txt").write_text(TEXT)
    with pytest.raises(InputError, match="different data"):
        train("--steps", 2)
    assert all(
        path.read_bytes() == data for path, data in before.items() if path.name != "training.json"
    )
    (tmp_path / "out/checkpoints").rename(tmp_path / "away")
    with pytest.raises(InputError, match="a finished model"):
        train("--steps", 2)


@pytest.mark.parametrize(
    ("flags", "kind", "cause"),
    [
        ("--out notes", InputError, r"holds something else \(river.txt\)"),
        ("--out notes/river.txt", InputError, "is a file"),
        ("--out notes/out", InputError, "would be read as data"),
        ("--data nowhere.txt", InputError, "nowhere.txt"),
        ("--synthetic 4", InputError, "either --data"),
        ("--steps 1 --epochs 1", InputError, "not both"),
        ("--lr nan", InputError, "--lr is nan"),
        ("--seq-len 4096", InputError, "at most 2,048"),
        ("--lora-alpha 4", InputError, "go with --lora"),
        ("--lora 4 --from-scratch", InputError, "cannot go with"),
        ("--ram 50MiB", BudgetError, "Use --ram"),
        ("--disk 1MiB", BudgetError, "Use --disk"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(flags, kind, cause, train, tmp_path):
    with pytest.raises(kind, match=cause):
        train(*flags.split())
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["notes", "river.txt"]


def test_the_plan_gives_a_command_and_the_bytes_that_a_step_writes(
    train, model, capsys, monkeypatch
):
    app(["plan", str(model), "--job", "train", *FLAGS[2:], "--json"], standalone_mode=False)
    plan, written, write = (
        json.loads(capsys.readouterr().out),
        [],
        scratch_file.ScratchFile.write_direct,
    )
    assert (
        plan["fits"]
        and "--data DATA --out DIR --device cpu --batch 4 --seq-len 32 --lr 0.003"
        in plan["command"]
    )
    monkeypatch.setattr(
        scratch_file.ScratchFile, "write_direct", lambda *a: written.append(len(a[2])) or write(*a)
    )
    totals = [train("--steps", steps, out=f"out{steps}") and sum(written) for steps in (1, 2)]
    assert totals[1] - 2 * totals[0] == plan["written_bytes_per_step"]
