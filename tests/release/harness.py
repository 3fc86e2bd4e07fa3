"""Drive outsize as a user does.

The tests and the recorder share this module, and it uses only public names.
"""

import contextlib
import hashlib
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

import outsize
from outsize.cli.main import main

HERE = Path(__file__).parent
API_KEY = "open-sesame"
WRONG_VALUE = [[1.5]]  # No field of a request takes this.
TRAINING_ROWS = [[3, 14, 15, 92, 65, 35, 89, 79], [27, 18, 28, 182, 84, 59, 45, 23]]


def releases():
    """Return the folder of each recorded release."""
    return sorted(HERE.glob("v*.*"))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def environment(cache_folder):
    """Return the variables that hide any GPU and keep outsize out of the user's cache."""
    return {"CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(cache_folder)}


def copy_inputs(folder):
    """Fill `folder` with the files that the recorded commands name."""
    shutil.copytree(HERE / "inputs", folder, dirs_exist_ok=True)
    # A quantized cache holds the modification time of the weights, which git does not keep.
    os.utime(folder / "model" / "model.safetensors", (0, 0))
    _write_corpus(folder / "corpus.jsonl")


def _write_corpus(path):
    """Write 1 MB of documents and conversations. Stored checkpoints hold its digest, so it must
    never change.

    Some of the data order applies only to files above 512 KiB. The unused field reaches that size
    with few tokens.
    """
    lines = []
    for number in range(200):
        words = hashlib.sha256(str(number).encode()).hexdigest()
        question = {"role": "user", "content": words[:10]}
        answer = {"role": "assistant", "content": words[10:24]}
        record = {"text": words} if number % 2 else {"messages": [question, answer]}
        lines.append(json.dumps(record | {"unused": "." * 5000}) + "\n")
    path.write_bytes("".join(lines).encode())


def cache_path(scratch, model, quantize):
    """Return where format 1 keeps the quantized weights of a local model."""
    model = Path(model).resolve()
    digest = hashlib.sha256(os.fsencode(model)).hexdigest()[:10]
    return Path(scratch, "quantized", f"{model.name}-{quantize}-{digest}.blocks")


def run_command(command):
    """Run `outsize COMMAND` in this process, and return its exit code and standard output."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    exit_code = 0
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch("sys.argv", ["outsize", *shlex.split(command)]))
        stack.enter_context(mock.patch("os._exit", sys.exit))
        stack.enter_context(contextlib.redirect_stdout(stdout))
        try:
            main()
        except SystemExit as end:
            exit_code = end.code or 0
    return exit_code, stdout.buffer.getvalue().decode()


def run_json(command):
    """Run a command that must succeed, and return what it prints with `--json`."""
    exit_code, stdout = run_command(f"{command} --json")
    assert exit_code == 0, f"`outsize {command}` exited with {exit_code}."
    return json.loads(stdout)


def run_for_outputs(command, files):
    """Run a command, and return its exit code and the JSON in its standard output and in the
    `files` it writes.
    """
    exit_code, stdout = run_command(command)
    outputs = {"stdout": json.loads(stdout)}
    for name in files:
        outputs[name] = read_json_lines(name) if name.endswith(".jsonl") else read_json(name)
    return exit_code, outputs


def python_objects():
    """Return an instance of each class that the Python interface hands out."""
    with outsize.load("model") as model:
        result = model.generate("Hello", max_new_tokens=4, ignore_eos=True)
        model_plan = model.plan
    with outsize.Trainer("model", seq_len=8) as trainer:
        step = trainer.step(TRAINING_ROWS)
        return {
            "plan()": outsize.plan("large-model", hardware="t4"),
            "Model.plan": model_plan,
            "Model.generate()": result,
            "Trainer.plan": trainer.plan,
            "Trainer.step()": step,
            "Trainer.measured_peak()": trainer.measured_peak(),
        }


@dataclass(frozen=True)
class Response:
    status: int
    content_type: str
    text: str

    def document(self):
        """Return the JSON body, the list of a stream's events, or an empty object for any other
        body.
        """
        if self.content_type == "application/json" and self.text:
            return json.loads(self.text)
        if self.content_type != "text/event-stream":
            return {}
        lines = self.text.split("\n")
        *events, last = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        assert last == "[DONE]"
        return [json.loads(event) for event in events]


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    summary: dict
    """What `serve --json` printed."""

    def request(self, route, body=None, with_key=True):
        """Send a request to a route such as "GET /health"."""
        method, path = route.split()
        headers = {"Content-Type": "application/json"}
        if with_key:
            headers["Authorization"] = f"Bearer {API_KEY}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.summary["url"] + path, data, headers, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Response(
                response.status, response.headers.get_content_type(), response.read().decode()
            )

    def reads_field(self, route, body, field):
        """Return whether a wrong value of `field` is refused by name.

        A field that is unknown would be ignored.
        """
        response = self.request(route, body | {field: WRONG_VALUE})
        return response.status == 400 and response.document()["error"]["param"].startswith(field)

    def metrics(self):
        """Return the type and the label names of each Prometheus metric."""
        metrics = {}
        for family in text_string_to_metric_families(self.request("GET /metrics").text):
            for sample in family.samples:
                metrics[sample.name] = {"type": family.type, "labels": sorted(sample.labels)}
        return metrics


@contextlib.contextmanager
def serving():
    """Start `outsize serve` on a free local port, with its key in OUTSIZE_API_KEY."""
    command = [sys.executable, "-m", "outsize", "serve", "model", "--port", "0", "--json"]
    variables = os.environ | {"OUTSIZE_API_KEY": API_KEY}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
        try:
            yield Server(process, json.loads(process.stdout.readline()))
        finally:
            process.kill()
