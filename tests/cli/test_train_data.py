"""`outsize train` on the shapes of data that people have, and its preview."""

import json
import math
import shlex
import shutil

import pytest

from outsize.cli.main import app
from outsize.errors import InputError
from tests.train.data.reading import write_lines

ALPACA = [{"instruction": f"{n} and 1?", "input": "", "output": f"{n + 1}."} for n in range(30)]
PAIRS = [{"q": f"{n}?", "chosen": "Gladly.", "rejected": "No" + "!" * n} for n in range(8)]


@pytest.fixture
def train(llama, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(flags, model=llama):
        words = ["train", str(model), "--seq-len", "32", "--device", "cpu", *flags.split()]
        app(words, standalone_mode=False)
        return capsys.readouterr()

    return call


def test_a_preview_marks_the_loss_and_needs_no_weights(train, llama, tmp_path):
    shutil.copytree(llama, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    odd_ones = [{"instruction": "\x1b[2J" + "?" * 40, "output": "[red]é"}, {"instruction": "x"}]
    write_lines(tmp_path / "a.jsonl", [ALPACA[0], *odd_ones, *ALPACA])
    result = json.loads(train("--data a.jsonl --preview 2 --json --out out", "model").out)
    assert result["examples"][0] == {
        "text": "<user>0 and 1?<end>1.<end>",
        "learned": ["1.<end>"],
        "tokens": 13,
    }
    assert len(result["examples"]) == 2
    assert result["files"] == [{"name": "a.jsonl", "kept": 32, "cut": 1, "skipped": 1}]
    assert not (tmp_path / "out").exists()

    shown = train("--data a.jsonl --preview 2", "model")
    assert "<user>\\x1b[2J???" in shown.out
    assert "<end>⟦[red]é<end>⟧" in shown.out
    assert "a.jsonl: 32 kept, 1 of them cut, 1 skipped" in shown.out
    assert "Skipped line 3 of a.jsonl" in shown.err


def test_too_many_bad_records_stop_the_job_before_it_writes(train, tmp_path):
    write_lines(tmp_path / "a.jsonl", [*ALPACA, *[{"instruction": "x"}] * 2])
    with pytest.raises(InputError, match=r"2 of 32 records .* line 31 of a.jsonl"):
        train("--data a.jsonl --out out --steps 1")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="Give --out"):
        train("--data a.jsonl")


def test_the_printed_command_exports_the_result(train, tmp_path):
    write_lines(tmp_path / "a.jsonl", ALPACA)
    lines = train("--data a.jsonl --out My_Run --lora 2 --steps 1").err.splitlines()
    [convert] = [line.removeprefix("In Ollama:") for line in lines if "outsize convert" in line]
    assert "--adapter My_Run" in convert
    app(shlex.split(convert)[1:], standalone_mode=False)
    assert "ollama create my-run -f My_Run-gguf/Modelfile" in map(str.strip, lines)
    assert (tmp_path / "My_Run-gguf/Modelfile").exists()


def test_dpo_learns_the_preference_and_resumes(train, tmp_path):
    write_lines(tmp_path / "a.jsonl", PAIRS)
    flags = "--data a.jsonl --objective dpo --fields instruction=q --lora 2 --batch 3 --lr 0.02"
    [example] = json.loads(train(f"{flags} --preview 1 --json").out)["examples"]
    assert (example["learned"], example["rejected"]["learned"]) == (["Gladly.<end>"], ["No<end>"])

    train(f"{flags} --out out --steps 2")
    train(f"{flags} --out out --steps 5")
    steps = list(map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines()))
    assert len(steps) == 5
    assert steps[0]["loss"] == pytest.approx(math.log(2))
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert steps[-1]["reward_accuracy"] == 1
    with pytest.raises(InputError, match="--fields instruction=q, not prompt=q"):
        train(f"{flags} --out out --steps 6 --fields prompt=q")
