"""Downloads, against a hub of our own on the loopback interface."""

import filecmp
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import outsize
from outsize.checkpoint import remote_file
from outsize.checkpoint.resolve import open_source
from outsize.cli.convert import convert
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.options import Options
from outsize.utils.reporter import Reporter
from tests.support import ggufs, parity

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    """Serves the server's `folder` as a repository. Its `spoil` may change the weights' bytes."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        if "org/absent" in self.path:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if self.path.startswith("/api/models/"):
            siblings = [
                {"rfilename": path.relative_to(hub.folder).as_posix()}
                for path in hub.folder.rglob("*.*")
            ]
            info = {"id": "org/model", "sha": COMMIT, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if "org/gated" in self.path:
            return self.reply(403, X_Error_Code="GatedRepo")
        name = self.path.partition(f"{COMMIT}/")[2]
        data = (hub.folder / name).read_bytes()
        if self.command == "HEAD":
            etag = hashlib.sha256(data).hexdigest()
            return self.reply(200, data, ETag=f'"{etag}"', X_Repo_Commit=COMMIT)
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = data[start : last + 1]
        if name.endswith((".safetensors", ".gguf")):
            body = hub.spoil(start, body)
            hub.weight_bytes += len(body)
        self.reply(206, body, Content_Length=last + 1 - start)

    do_HEAD = do_GET


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = llama
        server.weight_bytes = 0
        server.spoil = lambda start, body: body
        server.options = {"download_dir": tmp_path / "cache"}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(remote_file, "time", SimpleNamespace(sleep=lambda seconds: None))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def answer(hub, name="org/model"):
    with outsize.load(name, **hub.options) as model:
        return model.generate(
            parity.PROMPTS[0], max_new_tokens=parity.NEW_TOKENS, ignore_eos=True
        ).token_ids


def download(hub):
    """Download the model, and return whether its weight file arrived as the hub has it."""
    source = open_source("org/model", hub.options["download_dir"], Reporter())
    source.download()
    name = "model.safetensors"
    return filecmp.cmp(source.path / name, hub.folder / name, shallow=False)


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


def test_a_plan_needs_only_the_header(hub, llama, plain_llama):
    plan = outsize.plan("org/model", **hub.options)
    file_bytes = (llama / "model.safetensors").stat().st_size
    assert plan.download_bytes == file_bytes
    assert plan.parameters == plain_llama.num_parameters()
    assert hub.weight_bytes <= 256 * 1024 < file_bytes


def test_a_download_lands_in_the_shared_cache_and_then_works_offline(hub, llama, llama_references):
    assert answer(hub) == llama_references[0][0]
    cached = huggingface_hub.try_to_load_from_cache(
        "org/model", "model.safetensors", hub.options["download_dir"]
    )
    assert filecmp.cmp(cached, llama / "model.safetensors", shallow=False)
    go_offline(hub)
    assert answer(hub) == llama_references[0][0]


def test_a_broken_download_resumes_where_it_stopped(hub, llama, llama_references):
    hub.spoil = lambda start, body: body[: max(0, 400_000 - start)]
    with pytest.raises(OutsizeError, match="again to resume"):
        download(hub)
    left_bytes = (llama / "model.safetensors").stat().st_size - 400_000
    assert outsize.plan("org/model", **hub.options).download_bytes == left_bytes
    starts = []

    def record_start(start, body):
        starts.append(start)
        return body

    hub.spoil = record_start
    assert answer(hub) == llama_references[0][0]
    assert starts == [0, 400_000]  # The header, and then the rest.


def test_a_dropped_connection_is_taken_up_again(hub):
    hub.spoil = lambda start, body: body[:90_000]
    assert download(hub)


def test_damaged_bytes_are_not_kept(hub):
    hub.spoil = lambda start, body: body[:-1] + bytes([body[-1] ^ 1])
    with pytest.raises(OutsizeError, match="checksum"):
        download(hub)
    hub.spoil = lambda start, body: body
    assert download(hub)


def test_what_cannot_fit_is_not_downloaded(hub, monkeypatch):
    with pytest.raises(BudgetError, match="needs at least"):
        outsize.load("org/model", ram="50MiB", **hub.options)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000, total=2000))
    with pytest.raises(BudgetError, match="of disk for its download"):
        answer(hub)
    assert hub.weight_bytes <= 2 * 256 * 1024


@pytest.mark.parametrize(
    ("name", "message"),
    [("org/absent", "no such model"), ("org/gated", "is gated"), ("./no/such", "does not exist")],
)
def test_a_model_that_cannot_be_had(hub, name, message):
    with pytest.raises(InputError, match=message):
        outsize.plan(name, **hub.options)


def test_no_network(hub):
    go_offline(hub)
    with pytest.raises(InputError, match="cannot be reached"):
        outsize.plan("org/model", **hub.options)


def test_converting_downloads_only_once_it_fits(hub, plain_llama, tmp_path):
    with pytest.raises(BudgetError):
        convert(
            "org/model",
            Options(ram="1MiB", **hub.options),
            tmp_path / "out",
            yes=True,
            as_json=True,
        )
    assert not list(hub.options["download_dir"].rglob("model.safetensors"))
    convert("org/model", Options(**hub.options), tmp_path / "out", yes=True, as_json=True)
    converted = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(converted.state_dict(), plain_llama.state_dict(), rtol=0, atol=0)


def test_only_the_chosen_gguf_is_downloaded_and_then_works_offline(
    hub, plain_llama, llama_references, tmp_path
):
    hub.folder = tmp_path / "repo"
    (hub.folder / "F32").mkdir(parents=True)
    ggufs.save(
        plain_llama,
        hub.folder / "F32/tiny-F32.gguf",
        metadata=ggufs.BYTE_TOKENIZER,
        split_max_tensors=20,
    )
    parts = sorted(hub.folder.glob("F32/*"))
    for name in ("config.json", "mmproj-F32.gguf"):
        (hub.folder / name).write_text("{}")
    total_bytes = sum(path.stat().st_size for path in parts)
    assert outsize.plan("org/model", **hub.options).download_bytes == total_bytes
    assert hub.weight_bytes <= len(parts) * 256 * 1024 < total_bytes
    (hub.folder / "tiny-Q8_0.gguf").touch()
    with pytest.raises(
        InputError, match=r"2 GGUF models: F32, Q8_0. Choose one, as in org/model:F32"
    ):
        outsize.plan("org/model", **hub.options)
    url = f"https://huggingface.co/org/model/blob/main/F32/{parts[1].name}"
    assert outsize.plan(url, **hub.options).fits
    assert answer(hub, "org/model:f32") == llama_references[0][0]
    cached = hub.options["download_dir"].glob("*/snapshots/*/**/*.*")
    assert sorted(path.name for path in cached) == [path.name for path in parts]
    go_offline(hub)
    assert answer(hub, "hf.co/org/model:F32") == llama_references[0][0]
