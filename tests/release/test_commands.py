"""The commands of every release keep their flags, their JSON and their exit codes."""

import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

from outsize.cli.main import app

from .cases import each_case, each_release
from .fields import differences
from .harness import read_json, run_command, run_for_outputs, run_json


@pytest.fixture(scope="module")
def commands():
    return typer.main.get_command(app).commands


def parameters_of(command, kind):
    return [parameter for parameter in command.params if parameter.param_type_name == kind]


@each_case("commands.json", "commands")
def test_a_command_keeps_its_arguments(commands, release, name, case):
    arguments = parameters_of(commands[name], "argument")
    num_released = len(case["arguments"])

    assert len(arguments) >= num_released
    for argument, recorded in zip(arguments, case["arguments"], strict=False):
        assert argument.default == recorded["default"], recorded["name"]
        assert recorded["required"] or not argument.required, recorded["name"]
    assert not any(argument.required for argument in arguments[num_released:])


@each_case("commands.json", "commands")
def test_a_command_keeps_its_flags(commands, release, name, case):
    options = parameters_of(commands[name], "option")
    flags = {flag: option for option in options for flag in [*option.opts, *option.secondary_opts]}

    assert case["flags"].keys() - flags.keys() == set()
    for flag, recorded in case["flags"].items():
        option = flags[flag]
        num_values = 0 if option.is_flag else option.nargs
        assert option.default == recorded["default"], flag
        assert num_values == recorded["num_values"], flag
        assert option.multiple or not recorded.get("repeats"), flag
        assert flags.get(recorded.get("short", flag)) is option, flag

    was_required = {
        flags[flag].name for flag, recorded in case["flags"].items() if recorded.get("required")
    }
    assert {option.name for option in options if option.required} <= was_required


@each_case("commands.json", "commands")
def test_a_command_parses_the_values_that_it_took(commands, release, name, case):
    positionals = ["file"] * len(case["arguments"])
    required = [
        f"{flag}=file" for flag, recorded in case["flags"].items() if recorded.get("required")
    ]

    for flag, recorded in case["flags"].items():
        for example in recorded.get("examples", []):
            words = [*positionals, *required, flag, *[example] * recorded["num_values"]]
            context = commands[name].make_context(name, words)
            assert context.args == [], flag


@each_case("outputs.json", "outputs")
def test_a_command_keeps_its_json(workspace, release, name, case):
    files = [output for output in case["outputs"] if output != "stdout"]
    exit_code, outputs = run_for_outputs(case["command"], files)

    assert exit_code == case["exit_code"]
    for output, recorded in case["outputs"].items():
        assert differences(outputs[output], recorded) == [], output


@each_case("outputs.json", "causes")
def test_explain_keeps_the_name_of_a_cause(workspace, release, name, case):
    Path("crash.log").write_text("\n".join(case) + "\n")
    diagnosis = run_json("explain crash.log")
    assert name in [finding["cause"] for finding in diagnosis["causes"]]


@each_case("commands.json", "exit_codes")
def test_a_command_keeps_its_exit_code(workspace, release, name, case):
    exit_code, _ = run_command(name)
    assert exit_code == case


@each_release
def test_hardware_keeps_its_names(workspace, release):
    names = read_json(release / "commands.json")["hardware"]
    Path("crash.log").write_text("MemoryError\n")
    exit_codes = {name: run_command(f"explain crash.log --hardware {name}")[0] for name in names}
    assert exit_codes == dict.fromkeys(names, 0)


def test_any_other_failure_exits_with_1(inputs):
    weights = Path("model/model.safetensors")
    data = weights.read_bytes()
    header_bytes = 8 + int.from_bytes(data[:8], "little")
    weights.write_bytes(data[:header_bytes].ljust(len(data), b"\xff"))  # Every weight is now NaN.

    exit_code, _ = run_command("run model Hello --max-new-tokens 1")
    assert exit_code == 1


def test_an_interrupt_exits_with_130():
    with subprocess.Popen(
        [sys.executable, "-m", "outsize", "explain"], stdin=subprocess.PIPE
    ) as process:
        # This is more than a pipe holds, so the write returns only once the command is reading.
        process.stdin.write(b"step 1\n" * 200_000)
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def test_the_installed_command_calls_main(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["outsize"] == "outsize.cli.main:main"

    exit_code, stdout = run_command("--version")
    assert exit_code == 0
    assert stdout.startswith("outsize ")
