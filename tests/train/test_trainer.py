"""`outsize.Trainer`, and the checkpoints that it writes."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import outsize
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.train.checkpoints import Checkpoints
from outsize.train.strategies.streamed import StreamedStrategy
from tests.support import tiny, training
from tests.support.training import DECAY, LR, MAX_NORM

SETTINGS = {"lr": LR, "max_grad_norm": MAX_NORM, "weight_decay": DECAY, "device": "cpu"}


@pytest.fixture(scope="module")
def expected(llama):
    return training.reference(training.load("llama", llama), 4)


def assert_ends_as(folder, expected):
    weights, names = dict(training.load("llama", folder).named_parameters()), expected.weights
    assert training.distance(weights, names, names) <= 3e-4 * training.distance(
        names, expected.start, names
    )


def test_a_loop_of_ones_own_with_longer_rows_and_a_resume(llama, expected, tmp_path):
    batches, before = (
        list(training.batches(4)),
        {path: path.read_bytes() for path in llama.iterdir()},
    )
    with outsize.Trainer(llama, seq_len=8, scratch=tmp_path / "scratch", **SETTINGS) as trainer:
        steps = [trainer.step(*batches[0])]
        padded = [
            torch.nn.functional.pad(part, (0, 30), value=value)
            for part, value in zip(batches[1], (1, -100), strict=True)
        ]
        steps.append(trainer.step(*padded))
        assert trainer.plan.seq_len >= 50
        trainer.save_checkpoint(tmp_path / "out")
    with outsize.Trainer(llama, resume=tmp_path / "out", **SETTINGS) as trainer:
        steps += [
            trainer.step(input_ids.tolist(), labels.numpy()) for input_ids, labels in batches[2:]
        ]
        trainer.save(tmp_path / "out")
    assert [step.step for step in steps] == [1, 2, 3, 4]
    assert [step.loss for step in steps] == pytest.approx(expected.losses, rel=1e-4)
    assert_ends_as(tmp_path / "out", expected)
    assert before == {path: path.read_bytes() for path in llama.iterdir()} and not list(
        (tmp_path / "scratch").iterdir()
    )
    assert (tmp_path / "out/tokenizer.json").read_bytes() == before[llama / "tokenizer.json"]


def test_a_new_plan_that_fails_loses_nothing(llama, expected, tmp_path, monkeypatch):
    batches, longer, real = list(training.batches(4)), [[5] * 100], StreamedStrategy._load_state
    with (
        outsize.Trainer(llama, seq_len=20, disk="1MiB", **SETTINGS) as trainer,
        pytest.raises(BudgetError, match="disk"),
    ):
        trainer.step(*batches[0])
        trainer.step(longer)
    with outsize.Trainer(llama, seq_len=20, scratch=tmp_path, **SETTINGS) as trainer:
        trainer.step(*batches[0])
        failures = [KeyboardInterrupt]

        def load(*args):
            if failures:
                raise failures.pop()
            real(*args)

        monkeypatch.setattr(StreamedStrategy, "_load_state", load)
        with pytest.raises(KeyboardInterrupt):
            trainer.step(longer)
        with torch.inference_mode():
            trainer.evaluate(longer)
        assert trainer.step(*batches[1]).loss == pytest.approx(expected.losses[1], rel=1e-4)
        failures += [KeyboardInterrupt] * 2
        with pytest.raises(KeyboardInterrupt):
            trainer.step([[5] * 500])
    [kept] = tmp_path.iterdir()
    with outsize.Trainer(llama, seq_len=20, resume=kept, **SETTINGS) as trainer:
        assert trainer.step(*batches[2]).loss == pytest.approx(expected.losses[2], rel=1e-4)


def test_the_working_file_becomes_the_checkpoint_and_is_never_written_again(
    llama, expected, tmp_path
):
    setup, checkpoints = training.prepare(llama), Checkpoints(tmp_path / "checkpoints")
    checkpoints.folder.mkdir()
    with training.start(setup, training.MIXED, working=checkpoints.folder) as run:
        saved = None
        for batch in training.batches(4):
            run.step(batch, LR)
            run.evaluate(batch)
            assert saved is None or saved == file.read_bytes()  # noqa: F821
            inode = (checkpoints.folder / "working.bin").stat().st_ino
            run.save_checkpoint(checkpoints, {})
            [file] = checkpoints.folder.rglob("*.bin")
            assert file.stat().st_ino == inode
            saved = file.read_bytes()
    with training.start(setup, training.RESIDENT, checkpoints.latest()) as run:
        run.export(tmp_path)
    assert_ends_as(tmp_path, expected)


def test_version_1_checkpoints_still_resume(tmp_path):
    """The files were written by the release that defined the format, after two steps, and must
    never be changed.
    """
    fixture = Path(__file__).with_name("version_1")
    model = training.load("llama", fixture / "model")
    expected = training.reference(model, 4)
    with outsize.Trainer(
        fixture / "model", resume=fixture / "out", seq_len=20, **SETTINGS
    ) as trainer:
        losses = [trainer.step(*batch).loss for batch in list(training.batches(4))[trainer.steps :]]
        trainer.save(tmp_path)
    assert losses == pytest.approx(expected.losses[2:], rel=1e-4)
    assert_ends_as(tmp_path, expected)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("rank-0.bin", lambda path: os.truncate(path, 4096), "rank-0.bin is missing, or not"),
        ("rank-1.bin", Path.unlink, "rank-1.bin is missing"),
        ("rank-0.json", lambda path: tiny.edit_json(path, entries=[]), "does not have all of"),
        ("rank-0.json", lambda path: tiny.edit_json(path, entries=[["a", 0]]), "is not an index"),
        ("checkpoint.json", lambda path: tiny.edit_json(path, version=2), "version 2"),
        ("checkpoint.json", lambda path: tiny.edit_json(path, progress={}), "damaged"),
        ("checkpoint.json", lambda path: path.write_text("{"), "not valid JSON"),
    ],
)
def test_a_damaged_checkpoint_is_named(file, damage, cause, tmp_path):
    fixture = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "copy")
    damage(next(fixture.rglob(file)))
    with pytest.raises(InputError, match=cause):
        outsize.Trainer(fixture / "model", resume=fixture / "out", seq_len=20)


def test_a_checkpoint_of_another_model_or_mode_is_refused(llama):
    fixture = Path(__file__).with_name("version_1")
    with pytest.raises(InputError, match="a different model"):
        outsize.Trainer(llama, resume=fixture / "out", seq_len=20)
    with pytest.raises(InputError, match="--lora"):
        outsize.Trainer(fixture / "model", resume=fixture / "out", seq_len=20, lora=2)


def test_a_loss_that_is_not_finite_skips_the_step(tmp_path, caplog):
    model = training.save_tiny("llama", tmp_path)
    model.model.embed_tokens.weight.data[150] = math.inf
    model.save_pretrained(tmp_path)
    expected, poisoned = training.reference(model, 2), [[5, 150, 6]]
    with outsize.Trainer(tmp_path, seq_len=20, **SETTINGS) as trainer:
        for batch, loss in zip(training.batches(2), expected.losses, strict=True):
            assert (
                trainer.step(poisoned).skipped
                and f"step {trainer.steps} is not finite" in caplog.text
            )
            assert trainer.step(*batch).loss == pytest.approx(loss, rel=1e-5)
        with pytest.raises(OutsizeError, match="10 steps in a row, up to step 14"):
            for _ in range(10):
                trainer.step(poisoned)


def test_a_state_that_is_half_updated_is_never_saved(llama, tmp_path, monkeypatch):
    with training.start(training.prepare(llama), training.ON_DISK) as run:
        run.step(batch := next(training.batches(1)), LR)
        with monkeypatch.context() as patch, pytest.raises(OutsizeError, match="No space left"):
            patch.setattr(
                "outsize.checkpoint.scratch_file.ScratchFile.write_direct", fail_for_space
            )
            run.step(batch, LR)
        with pytest.raises(OutsizeError, match="half done"):
            run.save_checkpoint(Checkpoints(tmp_path), {})


def fail_for_space(*_):
    raise OutsizeError("No space left on device")


def test_bad_batches_and_folders_are_named(llama, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with outsize.Trainer(llama, seq_len=8) as trainer:
        for arguments, cause in [
            (([[1, 2], [3]],), "all of one length"),
            ((torch.ones(2, 3),), "whole numbers"),
            (([[1, 260]],), "input_ids has token 260"),
            (([[1, 2]], [[1, -1]]), "labels has token -1"),
            (([[1, 2]], [[1, 2, 3]]), "labels has shape"),
            (([[1, 2]], [[1, -100]]), "nothing to learn"),
            (([[1] * 3000],), "takes 2,048"),
        ]:
            with pytest.raises(InputError, match=cause):
                trainer.step(*arguments)
        for folder, cause in ((tmp_path, "holds something else"), (llama, "never written")):
            with pytest.raises(InputError, match=cause):
                trainer.save(folder)
        assert trainer.step([1, 2, 3]).step == 1
    with pytest.raises(OutsizeError, match="closed"):
        trainer.step([1, 2, 3])
    with pytest.raises(BudgetError, match=r"at least .* Use --ram"):
        outsize.Trainer(llama, ram="100MiB")


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_vl_moe"])
def test_the_result_has_the_layout_of_its_source(model_type, tmp_path, monkeypatch):
    """One stores each expert apart, and the other has a vision tower."""
    monkeypatch.setattr("outsize.checkpoint.safetensors_writer._SHARD_BYTES", 200_000)
    tiny.tiny_model(model_type).to(torch.bfloat16).save_pretrained(tmp_path / "model")
    with outsize.Trainer(tmp_path / "model", seq_len=8, lr=0) as trainer:
        trainer.step([1, 2, 3])
        trainer.save(tmp_path / "out")
    source, shards = (
        load_file(tmp_path / "model/model.safetensors"),
        tmp_path / "out/model.safetensors.index.json",
    )
    places = json.loads(shards.read_text())["weight_map"]
    saved = {
        key: tensor
        for name in set(places.values())
        for key, tensor in load_file(tmp_path / "out" / name).items()
    }
    assert saved.keys() == source.keys() == places.keys()
    assert all(
        saved[key].dtype == tensor.dtype and saved[key].equal(tensor)
        for key, tensor in source.items()
    )
