"""The files that every release wrote still open, and continue to that release's results."""

import json
from pathlib import Path

import pytest

import outsize

from .cases import each_case
from .fields import differences
from .harness import TRAINING_ROWS, cache_path, read_json_lines, run_json


@each_case("stored.json", "batches")
def test_a_half_finished_batch_continues(workspace, release, name, case):
    finished_bytes = Path(name).read_bytes()
    num_finished = len(read_json_lines(name))

    summary = run_json(case["command"])

    assert summary["resumed"] == num_finished
    assert Path(name).read_bytes().startswith(finished_bytes)
    rows = sorted(read_json_lines(name), key=lambda row: row["row"])
    for row, expected in zip(rows, case["rows"], strict=True):
        assert {field: row.get(field) for field in expected} == expected


@each_case("stored.json", "training_runs")
def test_a_half_finished_training_run_continues(workspace, release, name, case):
    metrics_path = Path(name, "metrics.jsonl")
    finished_steps = read_json_lines(metrics_path)

    summary = run_json(case["command"])

    steps = read_json_lines(metrics_path)
    # The lines hold timings, so they would differ if the run had started again.
    assert steps[: len(finished_steps)] == finished_steps
    for step, expected in zip(steps, case["metrics"], strict=True):
        assert {field: step.get(field) for field in expected} == pytest.approx(expected, rel=1e-3)
    assert {field: summary[field] for field in case["summary"]} == pytest.approx(
        case["summary"], rel=1e-3
    )


@each_case("stored.json", "trainer_checkpoints")
def test_a_trainer_resumes_and_saves_to_the_same_folder(workspace, release, name, case):
    with outsize.Trainer("model", resume=name, **case["keywords"]) as trainer:
        assert trainer.steps == case["steps"]
        losses = [trainer.step(TRAINING_ROWS).loss for _ in case["losses"]]
        trainer.save_checkpoint(name)
    assert losses == pytest.approx(case["losses"], rel=1e-3)


@each_case("stored.json", "quantized_caches")
def test_a_quantized_cache_is_reused(workspace, release, name, case):
    # A cache is named after the model's path, so it takes the name that the release would have
    # given it here.
    path = Path(name).rename(cache_path("scratch", "model", case["quantize"]))
    stored_bytes = path.read_bytes()
    stored_files = set(Path("scratch").rglob("*.blocks"))

    report = run_json(case["command"])

    # A cache holds the time at which it was made, so one that was made again would differ.
    assert path.read_bytes() == stored_bytes
    assert set(Path("scratch").rglob("*.blocks")) == stored_files
    assert report["perplexity"] == pytest.approx(case["perplexity"], rel=0.01)


@each_case("stored.json", "doctor_reports")
def test_a_doctor_report_describes_a_machine_to_plan_for(workspace, release, name, case):
    plan = run_json(case["command"])
    assert differences(plan, case) == []

    # The plan must follow the file's rates. Estimates may improve, so only the direction is held.
    report = json.loads(Path(name).read_text())
    processor = report["gpu"] or report["cpu"]
    processor["memory_rate"] /= 100
    processor["flop_rate"] /= 100
    Path(name).write_text(json.dumps(report))
    assert run_json(case["command"])["tokens_per_second"] < plan["tokens_per_second"]
