"""The standard streams when they are closed, full or left unread."""

import json
import os
import subprocess
import sys

import pytest

import outsize
from outsize.cli.main import app
from outsize.errors import InputError


@pytest.mark.parametrize(
    ("words", "exit_code", "message"),
    [
        ("--version >&-", 1, "standard output: it is closed"),
        ("--version >/dev/full", 1, "standard output: No space left"),
        ("run --help >/dev/full", 1, "standard output: No space left"),
        ("run model --ram 8 2>&-", 2, ""),
        ("run model --ram 8 2>/dev/full", 2, ""),
    ],
)
def test_a_broken_stream_gets_one_line_and_its_exit_code(words, exit_code, message):
    done = subprocess.run(
        f"{sys.executable} -m outsize {words}", shell=True, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (exit_code, "")
    assert message in done.stderr and done.stderr.count("\n") == bool(message)


def test_a_closed_input_is_refused(llama, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(InputError, match="standard input: it is closed"):
        app(["run", str(llama)], standalone_mode=False)


def test_a_deleted_working_folder_is_named(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(InputError, match="current folder has been deleted"):
        app(["run", str(llama), "Hi"], standalone_mode=False)


@pytest.fixture
def run(llama, capsys, monkeypatch):
    """Runs the command with `piped` on standard input, and returns its JSON and standard error."""

    def call(piped, *words, stays_open=False):
        reader, writer = os.pipe()
        with os.fdopen(reader) as stdin, os.fdopen(writer, "wb", buffering=0) as pipe:
            pipe.write(piped)
            if not stays_open:
                pipe.close()
            monkeypatch.setattr(sys, "stdin", stdin)
            app(["run", str(llama), "--json", *map(str, words)], standalone_mode=False)
        out, err = capsys.readouterr()
        return json.loads(out), err

    return call


@pytest.mark.parametrize("piped", [b"", b"notes"])
def test_unread_input_gets_a_warning_and_an_open_pipe_does_not_hang(run, piped):
    _, err = run(piped, "Summarise", "--max-new-tokens", 1, stays_open=True)
    assert err.count("--prompt-file -") == bool(piped)


def test_a_pipe_joins_the_prompt_and_the_answer_has_its_schema(run, llama, tmp_path):
    schema = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 5, "maxItems": 5}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    with outsize.load(llama) as model:
        expected = model.generate("Summarise\n\nGröße", system="Be brief.", schema=schema)
    flags = "--prompt-file", "-", "--system", "Be brief.", "--schema", tmp_path / "schema.json"
    result, err = run("Größe\r\n".encode("cp1252"), "Summarise", *flags)
    assert (result["text"], result["prompt_tokens"]) == (expected.text, expected.prompt_tokens)
    assert len(json.loads(result["text"])) == 5 and "warning" not in err
