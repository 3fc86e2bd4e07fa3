"""`explain` on excerpts of public bug reports, and on the logs in the manual."""

import json
from pathlib import Path

import pytest

from tests.tools.explain.logs import SAMPLES, explained, likeliest

REPORTS_PATH = Path(__file__).with_name("reports.json")
REPORTS = json.loads(REPORTS_PATH.read_text(encoding="utf-8"))["reports"]


@pytest.mark.parametrize("last_line_only", [False, True])
def test_public_reports_are_mostly_right_and_never_confidently_wrong(last_line_only):
    wrong = {}
    for report in REPORTS:
        log = report["log"]
        if last_line_only:
            if report["set"] != "development":
                continue
            log = log.splitlines()[-1]
        finding = likeliest(log)
        if finding.cause != report["cause"]:
            wrong[report["source"]] = finding.confidence
    assert len(wrong) <= (1 if last_line_only else 5)
    assert "high" not in wrong.values()


@pytest.mark.parametrize(
    ("name", "cause", "evidence", "fix", "command"),
    [
        (
            "colossalai-opt-66b",
            "host_ram_duplicate_load",
            "8 ranks x 244.82 GiB",
            "LazyInitContext",
            "--nnodes 2",
        ),
        (
            "flexgen-h2o",
            "attention_scores",
            "64 x 32 heads x 2048 x 2048 x 4 B",
            "--gpu-batch-size 42",
            "-keep 0.4",
        ),
        (
            "metaseq-blenderbot",
            "weights",
            "13.96 GiB on each of 4",
            "--num-output-parts 8",
            "--port 6010",
        ),
        (
            "litgpt-gh200",
            "activations",
            "91.40 GiB of 94.88 GiB",
            "--train.micro_batch_size",
            "--from-scratch",
        ),
        (
            "vllm-mpt-30b",
            "weights",
            "294 MiB = 21504 x 7168 x 2 B, one Wqkv",
            "--tensor-parallel-size 4",
            "mpt-30b",
        ),
        (
            "vllm-peer-access",
            "peer_access",
            "another's memory",
            "NCCL_P2P_DISABLE=1",
            "outsize serve",
        ),
    ],
)
def test_the_sample_logs(name, cause, evidence, fix, command):
    finding = likeliest((SAMPLES / f"{name}.log").read_bytes())
    assert finding.cause == cause
    assert evidence in " ".join(finding.evidence)
    assert fix in finding.fixes[0]
    assert command in finding.fixes[-1]


def test_a_log_that_cannot_decide_asks_for_the_model():
    diagnosis = explained((SAMPLES / "litgpt-gh200.log").read_bytes())
    assert {finding.confidence for finding in diagnosis.causes} == {"low"}
    assert "fragmentation" not in [finding.cause for finding in diagnosis.causes]
    assert "--model" in diagnosis.question


def test_the_model_then_decides():
    finding = likeliest((SAMPLES / "litgpt-gh200.log").read_bytes(), "Llama-3.1-8B")
    assert finding.cause == "optimizer_state"
    assert f"{8_030_261_248 * 16 / 2**30:.2f} GiB" in finding.evidence[0]
