"""`outsize explain` as a command: its input, its output and its errors."""

import json
import shlex
import subprocess
import sys

import pytest
import typer

from outsize.cli.explain import explain
from outsize.cli.main import app
from outsize.errors import InputError
from tests.tools.explain.logs import SAMPLES, cuda_oom, likeliest


def run_explain(*arguments, python_options=(), stdin_text=None):
    command = [sys.executable, *python_options, "-m", "outsize", "explain", *map(str, arguments)]
    return subprocess.run(command, input=stdin_text, capture_output=True, text=True, timeout=60)


def test_json_from_a_pipe_without_torch():
    log = (SAMPLES / "vllm-mpt-30b.log").read_text()
    done = run_explain("--json", python_options=["-X", "importtime"], stdin_text=log)
    answer = json.loads(done.stdout)
    finding = answer["causes"][0]
    assert set(finding) == {"cause", "confidence", "evidence", "fixes"}
    assert (finding["cause"], finding["confidence"]) == ("weights", "high")
    assert answer["question"] is None
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers"}


def test_a_missing_file(tmp_path):
    path = tmp_path / "gone.log"
    done = run_explain(path)
    assert done.returncode == 2
    assert done.stderr == f"error: Cannot read {path}: No such file or directory.\n"


def test_unknown_hardware_and_a_missing_model():
    log = SAMPLES / "litgpt-gh200.log"
    with pytest.raises(InputError, match="nearest are h100"):
        explain(log, None, "h101", as_json=True)
    with pytest.raises(InputError, match="does not exist"):
        explain(log, "./no/such/model", None, as_json=True)


def test_a_model_in_a_folder_gives_its_dimensions(llama, plain_llama, tmp_path, capsys):
    log = tmp_path / "log"
    log.write_text("trainer.train()\n" + cuda_oom("2.00 MiB").replace("80.00 GiB", "1.00 KiB"))
    explain(log, str(llama), None, as_json=True)
    size = 2 * plain_llama.num_parameters()
    assert f"The weights take {size / 1024:.0f} KiB" in capsys.readouterr().out


def test_a_log_cannot_write_markup_or_escapes(tmp_path, capsys):
    log = tmp_path / "log"
    log.write_text("KeyError: [bold]x[/nope] :smile: \x1b]0;title\a\x1b[2J\x9b\x1bc\u202e end")
    explain(log, None, None, as_json=False)
    shown = capsys.readouterr().out
    assert "[bold]x[/nope] :smile:" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["a/b;touch x", "a/$(touch x)", "~/m`touch x`", "--ram"])
def test_a_name_is_one_quoted_word(name):
    command = likeliest(f"vllm model='{name}'\n{cuda_oom('64.00 MiB')}").fixes[-1]
    words = shlex.split(command)
    assert len(words) == 3
    assert shlex.join(words) == command
    assert not words[2].startswith("-")


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.log")), ids=lambda path: path.stem)
def test_outsize_accepts_the_flags_that_it_suggests(path):
    words = shlex.split(likeliest(path.read_bytes()).fixes[-1])
    verb, *arguments = words[words.index("outsize") + 1 :]
    typer.main.get_command(app).commands[verb].make_context(verb, arguments)
