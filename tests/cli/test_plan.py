"""`plan` as an adviser, and the commands on the troubleshooting page."""

import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import outsize
from outsize.cli.main import app
from outsize.errors import BudgetError
from tests.cli.test_commands import call

_DOCS = Path(__file__).parents[2] / "docs"


def ask(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert done.exception is None or isinstance(done.exception, BudgetError), done.exception
    return json.loads(done.stdout)


def test_a_doctors_report_plans_what_the_machine_itself_does(llama, tmp_path):
    (report := tmp_path / "box.json").write_text(call("doctor", "--json")[1])
    there, here = (
        ask("plan", llama, "--ram", "4GiB", "--hardware", report),
        outsize.plan(llama, ram="4GiB"),
    )
    assert (there["fits"], there["estimated"], there["weights_bytes"]) == (
        True,
        False,
        here.weights_bytes,
    )
    assert not there["planned_peak"]["vram"]


def test_the_longest_resident_context_is_near_what_the_card_has_room_for(tmp_path):
    plot = tmp_path / "plan.svg"
    answer = ask(
        "plan",
        "llama-3.2-1b",
        "--hardware",
        "rtx-4060",
        "--vram",
        "6GiB",
        "--find",
        "context",
        "--plot",
        plot,
    )
    resident, streamed = answer["found"]
    room_tokens = (6 * 2**30 - answer["weights_bytes"]) // (2 * 16 * 8 * 64 * 2)
    assert answer["estimated"] and 0.4 * room_tokens < resident["value"] < room_tokens
    assert (streamed["value"], streamed["is_resident"]) == (131_072, False)
    heights = [
        float(p.split(",")[1])
        for p in ElementTree.parse(plot).find("{*}polyline").get("points").split()
    ]
    assert heights == sorted(heights, reverse=True) and heights[0] > heights[-1]


def test_the_largest_batch_and_smallest_hardware_for_vllm():
    flags = "plan", "llama-3.1-8b", "--engine", "vllm", "--context", 2048
    answer = ask(*flags, "--hardware", "a100-40gb", "--find", "batch")
    assert answer["found"][0]["value"] == pytest.approx(answer["kv_cache_tokens"] // 2048, rel=0.04)
    names = [
        limit["value"] for limit in ask(*flags, "--hardware", "t4", "--find", "hardware")["found"]
    ]
    assert names[:2] == ["a10g", "2xrtx-3060"]


def test_each_alternative_is_a_command_with_that_speed():
    hardware = "--hardware", "rtx-4060", "--prompt-tokens", 60_000
    others = ask("plan", "llama-3.2-3b", *hardware)["alternatives"]
    assert {other["quality"].startswith("lossy") for other in others} == {False, True}
    again = ask("plan", *shlex.split(others[-1]["command"])[2:], *hardware)
    assert again["tokens_per_second"] == pytest.approx(others[-1]["tokens_per_second"], rel=0.02)


def test_an_engine_that_cannot_fit_gets_the_command_that_can():
    answer = ask("plan", "huggyllama/llama-13b", "--hardware", "rtx-4060", "--engine", "vllm")
    assert (answer["fits"], answer["flags"], answer["command"]) == (
        False,
        "",
        "outsize run huggyllama/llama-13b",
    )


def _commands():
    """Each has a comment under it that names a cause, or says whether the job fits."""
    for page in [_DOCS / "troubleshooting.md"]:
        text = page.read_text().replace("\\\n", "")
        for command, comment in re.findall(
            r"^outsize ((?:plan|explain) .*)\n(.*)", text, re.MULTILINE
        ):
            yield pytest.param(command, comment, id=f"{page.stem}-{command.split()[0]}")


@pytest.mark.parametrize(("command", "comment"), list(_commands()))
def test_the_troubleshooting_page_tells_the_truth(command, comment, monkeypatch):
    monkeypatch.chdir(_DOCS)
    answer = ask(*shlex.split(command))
    verdict, _, detail = comment.removeprefix("# ").partition(": ")
    if "causes" in answer:
        first = answer["causes"][0]
        assert first["cause"] == verdict and any(
            detail in line for line in first["evidence"] + first["fixes"]
        )
    else:
        assert {"fits": True, "cannot fit": False}[verdict] == answer["fits"]
        assert detail in answer["command"]


def test_a_larger_batch_is_advised_before_an_adapter():
    answer = ask("plan", "llama-3.2-3b", "--job", "train", "--hardware", "4xrtx-3060")
    rates = {each["name"]: each["tokens_per_second"] for each in answer["alternatives"]}
    assert list(rates).index("a batch of 128") < list(rates).index("LoRA")
    assert rates["a batch of 128"] > 1.05 * answer["tokens_per_second"]
