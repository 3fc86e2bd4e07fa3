"""Trains a checkpoint in a chosen layout, and compares it with a plain PyTorch loop."""

import contextlib
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple
from unittest import mock

import torch

from outsize.options import Options
from outsize.planner.plan import Tier
from outsize.planner.training.plan import StateKind
from outsize.train.checkpoints import Checkpoints
from outsize.train.config import TrainConfig
from outsize.train.engine import TrainEngine
from outsize.train.planning import plan_training
from outsize.train.setup import prepare_training
from outsize.train.strategy import TrainBatch
from outsize.utils.reporter import Reporter
from tests.support import tiny

# A key bias has no true gradient, and AdamW magnifies its rounding noise in any loop. Hard clipping
# damps that.
LR, MAX_NORM, DECAY = 1e-3, 0.1, 0.1
ROWS, TOKENS = 5, 20
NAMED = ["llama", "qwen3_5", "opt", "mpt", "gpt2", "gemma2", "mixtral"]
MODES = {
    "lora": {"lora": 4},
    "experts": {"lora": 4, "lora_targets": "everything"},
    "dpo": {"objective": "dpo", "batch": 3},
    "int4": {"lora": 4, "quantize": "int4"},
    "new": {"from_scratch": True},
}


@dataclass(frozen=True)
class Placement:
    tiers: tuple[Tier, ...] = (Tier.RAM,)  # dealt out to each unit's parts in turn
    chunk_rows: int = ROWS
    pass_rows: int = ROWS
    bays: int = 2
    workers: int = 3
    offloaded_units: frozenset[int] = frozenset()
    keeps_outputs: bool = False


RESIDENT = Placement()
ON_DISK = Placement((Tier.DISK,), chunk_rows=3, bays=1, workers=1)
MIXED = Placement((Tier.DISK, Tier.RAM, Tier.DISK), chunk_rows=2, pass_rows=3)


def batches(steps, rows=ROWS):
    """Rows have different numbers of labels, and token 0, which many models pad with."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        input_ids = torch.randint(0, 140, (rows, TOKENS), generator=generator)
        input_ids[:, 3] = 0
        keeps = (
            torch.rand(input_ids.shape, generator=generator) < torch.linspace(0.3, 1, rows)[:, None]
        )
        yield TrainBatch(input_ids, input_ids.where(keeps, -100))


def save_tiny(model_type, folder, **changes):
    """With every kind of dropout and noise turned off."""

    def quiet(fields):
        for name, value in fields.items():
            if isinstance(value, dict):
                quiet(value)
            elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
                fields[name] = 0.0
        return fields

    tiny.tiny_model(model_type, **changes).save_pretrained(folder)
    config = tiny.read_json(folder / "config.json")
    tiny.edit_json(folder / "config.json", **quiet(config) | changes)
    return load(model_type, folder)


def load(model_type, folder):
    return tiny.auto_class(model_type).from_pretrained(folder, dtype=torch.float32)


class Outcome(NamedTuple):
    losses: list
    norms: list
    first_gradients: dict
    weights: dict
    start: dict | None = None


def cross_entropy(model, input_ids, labels):
    logits = model(input_ids=input_ids, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def reference(model, steps, before_step=lambda number: None, loss_of=cross_entropy, rows=ROWS):
    trained = {
        name: parameter
        for name, parameter in model.train().named_parameters()
        if parameter.requires_grad
    }
    start = {name: parameter.detach().clone() for name, parameter in trained.items()}
    matrices, vectors = (
        [p for p in trained.values() if (p.ndim > 1) == wanted] for wanted in (True, False)
    )
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": DECAY}, {"params": vectors, "weight_decay": 0}], LR
    )
    losses, norms, gradients = [], [], None
    for number, (input_ids, labels) in enumerate(batches(steps, rows)):
        before_step(number)
        loss = loss_of(model, input_ids, labels)
        loss.backward()
        gradients = gradients or {
            name: p.grad.clone() for name, p in trained.items() if p.grad is not None
        }
        losses.append(loss.item())
        norms.append(float(torch.nn.utils.clip_grad_norm_(trained.values(), MAX_NORM)))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > MAX_NORM, "clipping must be active"
    return Outcome(
        losses, norms, gradients, {name: trained[name].detach() for name in gradients}, start
    )


def peft_reference(model, adapter, steps):
    """From a saved adapter, and in our names."""
    import peft  # here, since the ranks of a test import this module and do not need it

    theirs = reference(peft.PeftModel.from_pretrained(model, adapter, is_trainable=True), steps)
    return Outcome(theirs.losses, theirs.norms, *map(without_peft_names, theirs[2:]))


def without_peft_names(tensors):
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): t
        for name, t in tensors.items()
    }


def prepare(folder, gpu=None, ranks=None, dtype="float32", quantize="none", **train_config):
    """Pieces are made small enough to cut the matrices of a tiny model."""
    train_config = TrainConfig(
        **{"batch": ROWS, "seq_len": TOKENS, "max_grad_norm": MAX_NORM, "weight_decay": DECAY}
        | train_config
    )
    with (
        small_pieces(),
        mock.patch("outsize.inference.startup.environment.choose_accelerator", return_value=gpu),
    ):
        return prepare_training(
            folder, Options(dtype=dtype, quantize=quantize), train_config, Reporter(), ranks
        )


def small_pieces():
    return mock.patch("outsize.planner.training.plan._PIECE_BYTES", (32768, 32768))


def start(setup, placement=RESIDENT, checkpoint=None, working=None):
    plan, dealt = plan_training(setup), cycle(placement.tiers)
    setup.download()
    if plan.layout.tiers:
        tiers = tuple({kind: next(dealt) for kind in StateKind} for _ in plan.layout.tiers)
        plan = replace(
            plan,
            layout=replace(
                plan.layout, tiers=tiers, bays=placement.bays, workers=placement.workers
            ),
        )
    layout = replace(plan.layout, chunk_rows=placement.chunk_rows, pass_rows=placement.pass_rows)
    layout = replace(
        layout, offloaded_units=placement.offloaded_units, keeps_outputs=placement.keeps_outputs
    )
    with small_pieces():
        return contextlib.closing(
            TrainEngine(setup, replace(plan, layout=layout), checkpoint, working)
        )


def weights_of(run, setup):
    weights = {name: torch.full(shape, torch.nan) for name, shape in setup.units.trained.items()}
    for name, first, values in run.strategy.masters():
        weights[name].view(-1)[first : first + len(values)] = values
    return weights


def train(run, setup, steps, folder, share=slice(None)):
    """The first gradients are read from a checkpoint, where the first moment is a tenth of the
    clipped gradient.
    """
    results, gradients, trained = [], {}, setup.units.trained
    rows = setup.train_config.batch * setup.train_config.rows_per_example
    for input_ids, labels in batches(steps, rows):
        results.append(run.step(TrainBatch(input_ids[share], labels[share]), LR))
        if not gradients:
            run.save_checkpoint(checkpoints := Checkpoints(folder / "first"), {})
            with (checkpoint := checkpoints.latest()).opened(trained):
                for name, shape in trained.items():
                    checkpoint.read(1, name, 0, (moment := torch.empty(shape)).view(-1))
                    gradients[name] = moment * 10 * (results[0].grad_norm + 1e-6) / MAX_NORM
    losses, norms = [step.loss for step in results], [step.grad_norm for step in results]
    return Outcome(losses, norms, gradients, weights_of(run, setup))


def distance(tensors, others, names):
    return float(
        torch.cat([(tensors[name] - others[name]).detach().flatten() for name in names])
        .double()
        .norm()
    )


def assert_matches(outcome, expected, tolerance=1e-4, drift=3e-4):
    names, scale = list(expected.first_gradients), expected.norms[0]
    assert set(names) <= set(outcome.first_gradients), (
        f"{set(names) - set(outcome.first_gradients)} is not trained"
    )
    assert (
        distance(outcome.first_gradients, expected.first_gradients, names) <= tolerance * scale
    ), "gradients differ"
    for name in names:  # so that a small tensor cannot hide behind the large ones
        allowed = 10 * tolerance * (float(expected.first_gradients[name].norm()) + 1e-4 * scale)
        assert distance(outcome.first_gradients, expected.first_gradients, [name]) <= allowed, (
            f"{name} differs"
        )
    torch.testing.assert_close(outcome.losses, expected.losses, rtol=tolerance, atol=0)
    torch.testing.assert_close(outcome.norms, expected.norms, rtol=tolerance, atol=0)
    error = distance(outcome.weights, expected.weights, names) / distance(
        expected.weights, expected.start, names
    )
    assert error <= drift, f"the weights are off by {error:.1e} of the way that they moved"
