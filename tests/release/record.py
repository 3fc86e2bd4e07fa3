"""Record a NEW release: `python -m tests.release.record VERSION`, from the root of that release's
checkout.

Never use it to record an existing release again. A recorded folder is the evidence of what users
have, so when a test
fails against it, fix the code. Before a new release, add its new commands, routes and formats to
scenarios.py.
"""

import contextlib
import inspect
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import typer.main

import outsize
from outsize.cli.main import app

from . import harness, scenarios
from .fields import type_name, values_at
from .harness import TRAINING_ROWS, read_json_lines, run_command, run_json


def walk(value, path=""):
    """Yield the path and the value of everything inside a JSON document or a Python object."""
    if path:
        yield path, value
    if path.endswith(scenarios.OPAQUE_FIELDS):
        return
    if type_name(value) == "array":
        for item in value:
            yield from walk(item, f"{path}[]")
    elif type_name(value) == "object":
        members = value.items() if isinstance(value, dict) else inspect.getmembers(value)
        for name, member in members:
            if not name.startswith("_") and not callable(member):
                yield from walk(member, f"{path}.{name}".lstrip("."))


def describe(document, values=(), skip=()):
    """Record the type of each field but those that start with `skip`, and the values of the fields
    in `values`.
    """
    types = {}
    for path, value in walk(document):
        if not path.startswith(tuple(skip)):
            types.setdefault(path, set()).add(type_name(value))
    fields = {path: " or ".join(sorted(names)) for path, names in types.items()}
    # A field that was null here says nothing about its type.
    fields = {path: "any" if names == "null" else names for path, names in fields.items()}
    fields |= {path: names for path, names in scenarios.FIELD_TYPES.items() if path in fields}
    found = {path: list(dict.fromkeys(values_at(document, path))) for path in values}
    return {"fields": fields, "values": {path: each for path, each in found.items() if each}}


def describe_flag(option):
    annotation = str(option.type_descriptor.annotation)
    numbers = ["0.5"] if "float" in annotation else ["3"] if "int" in annotation else []
    details = {
        "short": next((flag for flag in option.opts if not flag.startswith("--")), None),
        "required": option.required,
        "repeats": option.multiple,
        "examples": scenarios.FLAG_VALUES.get(option.opts[0], numbers),
    }
    described = {"default": option.default, "num_values": 0 if option.is_flag else option.nargs}
    return described | {name: detail for name, detail in details.items() if detail}


def record_commands():
    commands = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each.param_type_name == "option"]
        commands[name] = {
            "arguments": [
                {"name": each.name, "required": each.required, "default": each.default}
                for each in arguments
            ],
            "flags": {option.opts[0]: describe_flag(option) for option in options},
        }
    exit_codes = {command: run_command(command)[0] for command in scenarios.EXITING_COMMANDS}
    return {"commands": commands, "exit_codes": exit_codes, "hardware": scenarios.HARDWARE}


def record_outputs():
    cases = {}
    for name, scenario in scenarios.OUTPUTS.items():
        command = f"{scenario['command']} --json"
        exit_code, outputs = harness.run_for_outputs(command, scenario.get("files", []))
        values, skip = scenario.get("values", []), scenario.get("skip", [])
        described = {
            output: describe(document, values, skip) for output, document in outputs.items()
        }
        cases[name] = {"command": command, "exit_code": exit_code, "outputs": described}
    return {"outputs": cases, "causes": scenarios.CAUSES}


def record_server():
    cases = {}
    with harness.serving() as server:
        for name, scenario in scenarios.REQUESTS.items():
            response = server.request(
                scenario["route"], scenario.get("body"), scenario.get("with_key", True)
            )
            head = {"status": response.status, "content_type": response.content_type}
            cases[name] = scenario | head | describe(response.document(), scenarios.RESPONSE_VALUES)
        return {"stdout": describe(server.summary), "requests": cases, "metrics": server.metrics()}


def describe_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        "positional": [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD],
        "defaults": {
            each.name: each.default for each in parameters if each.default is not each.empty
        },
    }


def record_python():
    functions = {"load": outsize.load, "plan": outsize.plan, "Trainer": outsize.Trainer}
    for kind in (outsize.Model, outsize.Trainer):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                functions[f"{kind.__name__}.{name}"] = method
    errors = {}
    for name in outsize.__all__:
        kind = getattr(outsize, name)
        if inspect.isclass(kind) and issubclass(kind, Exception):
            errors[name] = {
                "exit_code": kind.exit_code,
                "bases": [base.__name__ for base in kind.__mro__[1:-2]],
            }
    return {
        "__all__": outsize.__all__,
        "signatures": {name: describe_signature(function) for name, function in functions.items()},
        "errors": errors,
        "objects": {name: describe(value) for name, value in harness.python_objects().items()},
        "plan_keywords": scenarios.PLAN_KEYWORDS,
        "model": record_model(scenarios.MODEL),
        "trainers": {
            name: record_trainer(scenario) for name, scenario in scenarios.TRAINERS.items()
        },
    }


def record_model(scenario):
    with outsize.load("model", **scenario["options"]) as model:
        result = model.generate(scenario["prompt"], **scenario["settings"])
        logprobs = model.score(scenario["prompt"], scenario["continuation"])
    return scenario | {"token_ids": result.token_ids, "logprobs": logprobs}


def record_trainer(scenario):
    keywords = scenario["keywords"]
    with outsize.Trainer("model", **keywords) as trainer:
        steps = [trainer.step(TRAINING_ROWS) for _ in range(2)]
        losses = [steps[0].loss, steps[1].loss, trainer.evaluate(TRAINING_ROWS)]
    has_new_weights = keywords.get("lora") or keywords.get("from_scratch")
    return scenario | {"lr": steps[0].lr} | ({} if has_new_weights else {"losses": losses})


def neutral_model_path():
    """Make the model seem to be in /models, since a cache holds its absolute path."""
    plain_resolve = Path.resolve

    def resolve(path, strict=False):
        return Path("/models/model") if path.name == "model" else plain_resolve(path, strict)

    return mock.patch.object(Path, "resolve", resolve)


def store_trainer_checkpoint(name, keywords):
    with outsize.Trainer("model", **keywords) as trainer:
        trainer.step(TRAINING_ROWS)
        trainer.save_checkpoint(name)
        trainer.save("adapter")
        losses = [trainer.step(TRAINING_ROWS).loss for _ in range(3)]
    config_path = Path("adapter", "adapter_config.json")
    config_path.write_text(config_path.read_text().replace(str(Path.cwd()), "/models"))
    return {"keywords": keywords, "steps": 1, "losses": losses}


def store_batch(name, scenario):
    """Run a batch to its end, and then keep only the lines that a kill halfway would have left."""
    command = f"batch model prompts.jsonl -o {name} {scenario['flags']}"
    run_json(command)
    rows = sorted(read_json_lines(name), key=lambda row: row["row"])
    lines = Path(name).read_bytes().splitlines(keepends=True)
    Path(name).write_bytes(b"".join(lines[: len(lines) // 2]))
    kept = scenario["compared"]
    return {"command": command, "rows": [{field: row.get(field) for field in kept} for row in rows]}


def store_training_run(name, flags):
    """Run training to its end for the expected metrics, and then again with Ctrl-C after the third
    step.
    """
    command = f"train model --out {name} {flags}"
    summary = run_json(command)
    metrics = read_json_lines(Path(name, "metrics.jsonl"))
    shutil.rmtree(name)
    plain_open = Path.open

    def open_or_interrupt(path, mode="r", *args, **kwargs):
        if path.name == "metrics.jsonl" and mode == "a" and len(read_json_lines(path)) == 2:
            signal.raise_signal(signal.SIGINT)
        return plain_open(path, mode, *args, **kwargs)

    with mock.patch.object(Path, "open", open_or_interrupt):
        assert run_command(command)[0] == 130
    losses = {
        field: value
        for field, value in summary.items()
        if field.endswith("loss") and value is not None
    }
    return {
        "command": command,
        "summary": losses,
        "metrics": [
            {field: value for field, value in step.items() if field != "seconds"}
            for step in metrics
        ],
    }


def store_quantized_cache(quantize):
    command = f"eval model story.txt --quantize {quantize} --scratch scratch"
    with neutral_model_path():
        perplexity = run_json(command)["perplexity"]
        name = harness.cache_path("scratch", "model", quantize).as_posix()
    return name, {"command": command, "quantize": quantize, "perplexity": perplexity}


def store_doctor_reports():
    """Store this machine's report, and a copy with two GPUs written into it, since recording hides
    real ones.
    """
    _, text = run_command("doctor --json --ranks 2")
    Path("doctor.json").write_text(text)
    Path("doctor-edited-for-gpus.json").write_text(
        json.dumps(json.loads(text) | scenarios.DOCTOR_GPUS) + "\n"
    )
    cases = {}
    for name, flags in {"doctor.json": "", "doctor-edited-for-gpus.json": " --ranks 2"}.items():
        command = f"plan large-model --hardware {name} --ram 16GiB{flags}"
        plan = run_json(command)
        values = {field: [plan[field]] for field in ("fits", "estimated", "hardware", "ranks")}
        cases[name] = {"command": command, "fields": {}, "values": values}
    cases["doctor-edited-for-gpus.json"]["fields"] = {"budget.vram[]": "integer"}
    return cases


def record_stored(folder):
    inputs = {path.name for path in Path().iterdir()}
    recorded = {
        "trainer_checkpoints": {
            "trainer": store_trainer_checkpoint("trainer", scenarios.TRAINER_CHECKPOINT)
        },
        "batches": {
            name: store_batch(name, scenario) for name, scenario in scenarios.BATCHES.items()
        },
        "training_runs": {
            name: store_training_run(name, flags) for name, flags in scenarios.TRAINING_RUNS.items()
        },
        "quantized_caches": dict(store_quantized_cache(quantize) for quantize in ("int8", "int4")),
        "doctor_reports": store_doctor_reports(),
    }
    shutil.copytree(
        ".", folder, ignore=lambda parent, names: inputs if parent == "." else [".lock"]
    )
    return recorded


def main(version):
    release = harness.HERE / f"v{version}"
    if release.exists():
        sys.exit(f"{release.name} is recorded already, and must never be recorded again.")
    with (
        tempfile.TemporaryDirectory() as cache,
        tempfile.TemporaryDirectory() as work,
        contextlib.chdir(work),
    ):
        os.environ.update(harness.environment(cache))
        harness.copy_inputs(Path(work))
        files = {"stored.json": record_stored(release / "stored")}
        files["commands.json"] = record_commands()
        files["python.json"] = record_python()
        files["server.json"] = record_server()
        files["outputs.json"] = record_outputs()
    for name, recorded in files.items():
        (release / name).write_text(format_json(recorded) + "\n", encoding="utf-8")


def format_json(value, indent=""):
    """Format JSON with each short list or object on one line."""
    text = json.dumps(value)
    if len(indent + text) <= 100 or not isinstance(value, dict | list):
        return text
    inner = indent + "  "
    if isinstance(value, list):
        lines = [inner + format_json(item, inner) for item in value]
    else:
        lines = [
            f"{inner}{json.dumps(key)}: {format_json(item, inner)}" for key, item in value.items()
        ]
    return text[0] + "\n" + ",\n".join(lines) + "\n" + indent + text[-1]


if __name__ == "__main__":
    main(*sys.argv[1:])
