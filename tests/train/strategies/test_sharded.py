"""Ranks over Gloo, with real processes, against a plain PyTorch loop.

On 4 ranks, one of them is given no rows.
"""

import sys
from pathlib import Path

import pytest
import torch

from outsize.distributed.supervisor import launch
from outsize.train.checkpoints import Checkpoints
from tests.support import training
from tests.support.training import LR, NAMED


def run_ranks(count, root, names, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (
        launch(
            [sys.executable, str(Path(__file__).with_name("ranked.py")), str(root), *names], count
        )
        == 0
    )
    return {name: torch.load(root / f"{name}-{count}.pt") for name in names}


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ten_steps_match(count, tmp_path, monkeypatch):
    types = ["llama", "gpt2", "mixtral"] if count == 2 else NAMED
    expected = {
        name: training.reference(training.save_tiny(name, tmp_path / name), 10) for name in types
    }
    setup, batches = training.prepare(tmp_path / "llama"), list(training.batches(10))
    with training.start(setup) as run:
        for batch in batches[:4]:
            run.step(batch, LR)
        run.save_checkpoint(Checkpoints(tmp_path / "alone"), {})
    others = (
        ["mixtral+experts", "gpt2+new", "llama+dpo"] if count == 2 else ["llama+lora", "llama+int4"]
    )
    outcomes = run_ranks(count, tmp_path, [*types, "llama+resumed", *others], monkeypatch)
    for name in types:
        training.assert_matches(training.Outcome(*outcomes[name]), expected[name])

    # A checkpoint of one rank resumes on several, and theirs on one.
    with training.start(
        setup, checkpoint=Checkpoints(tmp_path / f"llama-{count}/first").latest()
    ) as run:
        for batch in batches[1:]:
            run.step(batch, LR)
        for weights in (outcomes["llama+resumed"], training.weights_of(run, setup)):
            training.assert_matches(expected["llama"]._replace(weights=weights), expected["llama"])

    for name in others:  # one device is compared with PEFT and transformers elsewhere
        model_type, _, mode = name.partition("+")
        setup = training.prepare(tmp_path / model_type, **training.MODES[mode])
        with training.start(setup, training.Placement(pass_rows=6)) as run:
            start = training.weights_of(run, setup)
            alone = training.train(run, setup, 10, tmp_path)._replace(start=start)
        training.assert_matches(training.Outcome(*outcomes[name]), alone)
