"""One device against a plain PyTorch loop."""

from functools import partial
from unittest import mock

import pytest
import torch

from outsize.errors import InputError
from outsize.model.compatibility import census, training_census
from outsize.train.loss import TileShape
from outsize.train.strategy import TrainBatch, seed_dropout
from tests.support import tiny, training
from tests.support.marks import slow
from tests.support.training import LR, MIXED, NAMED, ON_DISK, RESIDENT

_SLOW = "qwen3_5", "mixtral"


@pytest.mark.parametrize("model_type", [name for name in NAMED if name not in _SLOW] + slow(*_SLOW))
def test_ten_steps_match_in_every_placement(model_type, tmp_path):
    expected = training.reference(training.save_tiny(model_type, tmp_path / "model"), 10)
    setup = training.prepare(tmp_path / "model")
    for placement in (RESIDENT, ON_DISK, MIXED):
        with training.start(setup, placement) as run:
            training.assert_matches(outcome := training.train(run, setup, 10, tmp_path), expected)
            run.export(tmp_path)
        saved = dict(training.load(model_type, tmp_path).named_parameters())
        assert all(saved[name].equal(values) for name, values in outcome.weights.items())


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        (
            "llama",
            {"tie_word_embeddings": True, "vocab_size": 2500},
        ),  # in several parts, and several tiles
        ("gptj", {}),  # a head with a bias
        ("gpt_oss", {}),  # transposed experts with biases
        ("cohere", {}),  # scaled logits
    ],
)
def test_other_heads_and_experts(model_type, changes, tmp_path, monkeypatch):
    tile_shape = TileShape(32, 512) if changes else TileShape(16, 48)
    monkeypatch.setattr("outsize.train.loss._CPU_TILE_SHAPE", tile_shape)
    expected = training.reference(training.save_tiny(model_type, tmp_path / "model", **changes), 2)
    setup = training.prepare(tmp_path / "model")
    with training.start(setup, MIXED) as run:
        training.assert_matches(training.train(run, setup, 2, tmp_path), expected)


def test_blocks_that_share_keys_pass_their_gradients_back(tmp_path):
    """One step, since in this tiny model AdamW's first update magnifies rounding past the
    tolerance.
    """
    expected = training.reference(training.save_tiny("gemma4_text", tmp_path / "model"), 1)
    setup = training.prepare(tmp_path / "model")
    with training.start(setup, MIXED) as run:
        training.assert_matches(training.train(run, setup, 1, tmp_path), expected, drift=1e-2)


def test_recomputed_dropout_gives_the_gradients_of_stored_activations(tmp_path):
    model = training.save_tiny(
        "gpt2", tmp_path / "model", resid_pdrop=0.2, attn_pdrop=0.3, embd_pdrop=0.1
    )
    cpu, steps = torch.device("cpu"), []

    def before_step(number):
        steps.append(number)
        seed_dropout(cpu, number, 0)

    for index, block in enumerate(model.transformer.h):
        block.register_forward_pre_hook(
            partial(lambda i, *_: seed_dropout(cpu, steps[-1], 0, f"transformer.h.{i}"), index)
        )
    expected, setup = (
        training.reference(model, 3, before_step),
        training.prepare(tmp_path / "model"),
    )
    state = torch.get_rng_state()
    with training.start(setup) as run:
        batch = next(training.batches(1))
        assert abs(run.evaluate(batch) - expected.losses[0]) > 1e-3, "dropout must be active"
        training.assert_matches(training.train(run, setup, 3, tmp_path), expected)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.06), ("float16", 0.01)])
def test_half_precision_stays_near_float32(dtype, tolerance, tmp_path):
    expected = training.reference(training.save_tiny("llama", tmp_path / "model"), 3)
    setup = training.prepare(tmp_path / "model", dtype=dtype)
    with training.start(setup, MIXED) as run:
        run.progress.loss_scale = 2.0**30
        training.assert_matches(
            training.train(run, setup, 3, tmp_path), expected, tolerance, drift=0.3
        )
        assert (run.progress.loss_scale < 2.0**30) == (dtype == "float16"), (
            "an overflow lowers the scale"
        )


def test_evaluation_sees_the_last_update(tmp_path):
    model = training.save_tiny("llama", tmp_path / "model")
    training.reference(model, 1)
    batch = next(training.batches(1))
    with training.start(training.prepare(tmp_path / "model"), MIXED) as run:
        run.step(batch, LR)
        assert run.evaluate(batch) == pytest.approx(
            model(batch.input_ids, labels=batch.labels).loss.item(), rel=1e-5
        )


@pytest.mark.parametrize("polls", [1, 5, 9, 14])
def test_a_step_that_is_stopped_leaves_no_trace(polls, tmp_path):
    expected = training.reference(training.save_tiny("llama", tmp_path / "model"), 3)
    setup, poll = (
        training.prepare(tmp_path / "model"),
        mock.Mock(side_effect=[None] * polls + [TimeoutError]),
    )
    with training.start(setup, MIXED) as run:
        for number, batch in enumerate(training.batches(3)):
            if number == 1:
                with pytest.raises(TimeoutError):
                    run.step(TrainBatch(batch.input_ids.flip(1), batch.labels), LR, poll)
            assert run.step(batch, LR).grad_norm == pytest.approx(expected.norms[number], rel=1e-4)


def test_every_type_that_runs_has_been_tried():
    assert training_census().keys() == {
        name for name, route in census().items() if not route.startswith("refused")
    }
    assert {training_census()[name] for name in NAMED} == {"trains"}


def test_other_types_are_refused_by_name(tmp_path):
    name = next(name for name, result in training_census().items() if result.startswith("refused"))
    tiny.save_tiny(name, tmp_path)
    with pytest.raises(InputError, match=f"does not train models of type {name}"):
        training.prepare(tmp_path)


def test_tied_weights_that_differ_are_refused(tmp_path):
    training.save_tiny("llama", tmp_path, tie_word_embeddings=False)
    tiny.edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    with pytest.raises(InputError, match="different values"):
        training.start(training.prepare(tmp_path))
