"""Direct preference optimization, against the paper's loss with a second copy of the model."""

import copy
import math
from functools import partial

import peft
import pytest
import torch

import outsize
from outsize.errors import InputError
from outsize.planner.plan import Tier
from outsize.planner.training import streamed
from outsize.train.checkpoints import Checkpoints
from outsize.train.config import TrainConfig
from outsize.train.planning import plan_training
from tests.support import training

BETA, PAIRS = 0.3, 3
SPLIT_PAIRS = training.Placement((Tier.DISK, Tier.RAM, Tier.DISK), chunk_rows=1, pass_rows=4)


def log_probabilities(model, input_ids, labels):
    logits = model.eval()(input_ids=input_ids, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(
        logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none"
    )
    return -losses.sum(1).view(-1, 2)


def margins(original, model, input_ids, labels):
    with torch.no_grad():
        reference = log_probabilities(original, input_ids, labels)
    chosen, rejected = (log_probabilities(model, input_ids, labels) - reference).T
    return BETA * (chosen - rejected)


def dpo_loss(original, model, input_ids, labels):
    return torch.log1p(torch.exp(-margins(original, model, input_ids, labels))).mean()


@pytest.mark.parametrize("lora", [None, 4])
def test_losses_and_gradients_match_with_dropout_off(lora, tmp_path):
    model = training.save_tiny("llama", tmp_path / "model", attention_dropout=0.3)
    original = copy.deepcopy(model)
    settings = {"objective": "dpo", "beta": BETA, "batch": PAIRS, "lora": lora}
    setup = training.prepare(tmp_path / "model", **settings)
    with training.start(setup, SPLIT_PAIRS) as run:
        if lora:
            run.export(tmp_path)
            model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
        outcome = training.train(run, setup, 4, tmp_path)
        run.save_checkpoint(Checkpoints(tmp_path / "last"), {})
    losses, norms, *tensors = training.reference(
        model, 4, loss_of=partial(dpo_loss, original), rows=2 * PAIRS
    )
    expected = training.Outcome(losses, norms, *map(training.without_peft_names, tensors))
    training.assert_matches(outcome, expected, drift=2e-3)
    assert outcome.losses[0] == pytest.approx(math.log(2))

    # After a resume, the reference is still the original model, and not the checkpoint.
    batch = next(training.batches(1, 2 * PAIRS))
    expected_margins = margins(original, model, *batch).detach()
    with training.start(setup, SPLIT_PAIRS, Checkpoints(tmp_path / "last").latest()) as run:
        loss = run.evaluate(batch)
        step = run.step(batch, training.LR)
    assert loss == pytest.approx(dpo_loss(original, model, *batch).item(), rel=1e-3)
    assert step.reward_margin == pytest.approx(expected_margins.mean().item(), rel=1e-3)
    assert step.reward_accuracy == pytest.approx((expected_margins > 0).float().mean().item())


def test_the_reference_model_takes_no_memory_and_a_pair_shares_a_pass(llama, monkeypatch):
    monkeypatch.setattr(streamed, "_PREFETCHER_SIZES", ((2, 2),))
    plans = [
        plan_training(training.prepare(llama, **settings), split=(1, 2))
        for settings in ({"batch": 6}, {"batch": 3, "objective": "dpo"})
    ]
    sft_parts, dpo_parts = ([p for p in plan.parts if p.name != "runtime"] for plan in plans)
    assert sft_parts == dpo_parts
    assert plans[1].step_seconds > plans[0].step_seconds

    with outsize.Trainer(llama, objective="dpo", batch=3, seq_len=8) as trainer:
        assert trainer.plan.layout.pass_rows % 2 == 0
        with pytest.raises(InputError, match="pairs of rows"):
            trainer.step([[1, 2, 3]])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"objective": "ppo"}, "sft or dpo"),
        ({"beta": 0.1}, "goes with --objective dpo"),
        ({"objective": "dpo", "beta": 0}, "--beta is 0"),
        ({"objective": "dpo", "from_scratch": True}, "compares with a trained model"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        TrainConfig(**settings)
