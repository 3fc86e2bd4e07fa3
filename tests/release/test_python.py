"""The Python interface keeps the names, signatures and keywords of every release."""

import builtins
import dataclasses
import inspect
import logging
import logging.handlers
import operator
from pathlib import Path

import pytest

import outsize

from .cases import each_case, each_release
from .fields import differences
from .harness import TRAINING_ROWS, python_objects, read_json


@each_release
def test_the_package_keeps_its_names(release):
    names = read_json(release / "python.json")["__all__"]
    assert set(names) <= set(outsize.__all__)
    assert [name for name in names if not hasattr(outsize, name)] == []


@each_case("python.json", "signatures")
def test_a_function_keeps_its_signature(release, name, case):
    signature = inspect.signature(operator.attrgetter(name)(outsize))
    positional_names = [
        parameter.name
        for parameter in signature.parameters.values()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    assert positional_names[: len(case["positional"])] == case["positional"]

    defaults = {parameter.name: parameter.default for parameter in signature.parameters.values()}
    assert {keyword: defaults.get(keyword, "missing") for keyword in case["defaults"]} == case[
        "defaults"
    ]

    # This raises if a call that was complete now lacks an argument.
    required = [keyword for keyword in case["positional"] if keyword not in case["defaults"]]
    signature.bind(*required)


@each_case("python.json", "errors")
def test_an_error_keeps_its_bases_and_exit_code(release, name, case):
    error = getattr(outsize, name)("A message.")
    assert error.exit_code == case["exit_code"]
    assert str(error) == "A message."
    for base in case["bases"]:
        assert isinstance(error, getattr(builtins, base, None) or getattr(outsize, base))


@each_release
def test_returned_objects_keep_their_attributes(workspace, release):
    objects = python_objects()
    for name, recorded in read_json(release / "python.json")["objects"].items():
        assert differences(objects[name], recorded) == [], name

    plan, result = objects["plan()"], objects["Model.generate()"]
    assert isinstance(plan, outsize.Plan)
    assert isinstance(result, outsize.Result)
    assert dataclasses.asdict(result)["planned_peak"]["ram"] == result.planned_peak.ram
    assert plan.planned_peak.within(plan.budget)
    tier, part_name, num_bytes = part = plan.parts[0]
    assert (tier, part_name, num_bytes) == (part.tier, part.name, part.num_bytes)


@each_case("python.json", "plan_keywords")
def test_plan_takes_its_keywords(workspace, release, name, case):
    assert outsize.plan("model", **case).fits


@each_release
def test_a_model_takes_its_keywords_and_gives_the_same_answers(workspace, release):
    recorded = read_json(release / "python.json")["model"]
    prompt, settings = recorded["prompt"], recorded["settings"]

    with outsize.load("model", **recorded["options"]) as model:
        assert isinstance(model, outsize.Model)
        result = model.generate(prompt, **settings)
        results = model.generate([prompt, prompt], **settings)
        pieces = list(model.stream([{"role": "user", "content": prompt}], **settings))
        logprobs = model.score(prompt, recorded["continuation"])

    assert result.token_ids == recorded["token_ids"]
    assert [each.token_ids for each in results] == [recorded["token_ids"]] * 2
    assert "".join(pieces) == result.text
    assert logprobs == pytest.approx(recorded["logprobs"], abs=1e-3)


@each_case("python.json", "trainers")
def test_a_trainer_takes_its_keywords_and_gives_the_same_losses(workspace, release, name, case):
    with outsize.Trainer("model", **case["keywords"]) as trainer:
        steps = [trainer.step(TRAINING_ROWS, labels=None) for _ in range(2)]
        loss = trainer.evaluate(TRAINING_ROWS)
        assert trainer.steps == 2
        trainer.save("saved")

    assert steps[0].lr == case["lr"]
    assert Path("saved", case["saves"]).is_file()
    if (
        "losses" in case
    ):  # New weights come from torch's generator, whose normal values differ between CPUs.
        assert [steps[0].loss, steps[1].loss, loss] == pytest.approx(case["losses"], rel=1e-4)


def test_failures_raise_the_public_errors(inputs):
    with pytest.raises(outsize.InputError):
        outsize.load("model", device="abacus")
    with pytest.raises(outsize.BudgetError):
        outsize.load("model", ram="10MiB")
    assert not outsize.plan("model", ram="10MiB").fits


def test_warnings_go_to_the_logger_named_outsize(inputs):
    logger = logging.getLogger("outsize")
    handler = logging.handlers.BufferingHandler(capacity=100)
    logger.addHandler(handler)
    try:
        outsize.plan("model", device="cpu", vram="1GiB")
    finally:
        logger.removeHandler(handler)
    assert any("vram" in record.getMessage() for record in handler.buffer)
