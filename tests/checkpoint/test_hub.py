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
from outsize.cli.convert import convert
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.options import Options
from tests.support import ggufs, parity

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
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
            return self.reply(
                200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()
            )
        if "org/gated" in self.path:
            return self.reply(403, X_Error_Code="GatedRepo")
        name = self.path.partition(f"{COMMIT}/")[2]
        data = (hub.folder / name).read_bytes()
        if self.command == "HEAD":
            return self.reply(
                200, data, ETag=f'"{hashlib.sha256(data).hexdigest()}"', X_Repo_Commit=COMMIT
            )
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
        server.folder, server.weight_bytes, server.spoil = llama, 0, lambda start, body: body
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


def test_a_plan_needs_only_the_header(hub, llama):
    plan, file_bytes = (
        outsize.plan("org/model", **hub.options),
        (llama / "model.safetensors").stat().st_size,
    )
    assert (plan.download_bytes, plan.parameters) == (file_bytes, outsize.plan(llama).parameters)
    assert hub.weight_bytes <= 256 * 1024 < file_bytes


def test_a_download_lands_in_the_shared_cache_and_then_works_offline(hub, llama, llama_references):
    assert answer(hub) == llama_references[0][0]
    cached = huggingface_hub.try_to_load_from_cache(
        "org/model", "model.safetensors", hub.options["download_dir"]
    )
    assert filecmp.cmp(cached, llama / "model.safetensors", shallow=False)
    hub.shutdown()
    hub.server_close()
    assert answer(hub) == llama_references[0][0]


def test_a_broken_download_resumes_where_it_stopped(hub, llama, llama_references):
    hub.spoil = lambda start, body: body[: max(0, 400_000 - start)]
    with pytest.raises(OutsizeError, match="again to resume"):
        answer(hub)
    left_bytes = (llama / "model.safetensors").stat().st_size - 400_000
    assert outsize.plan("org/model", **hub.options).download_bytes == left_bytes
    starts = []
    hub.spoil = lambda start, body: starts.append(start) or body
    assert answer(hub) == llama_references[0][0]
    assert starts == [0, 400_000]  # the header, then the rest


def test_a_dropped_connection_is_taken_up_again(hub, llama_references):
    hub.spoil = lambda start, body: body[:90_000]
    assert answer(hub) == llama_references[0][0]


def test_damaged_bytes_are_not_kept(hub, llama_references):
    hub.spoil = lambda start, body: body[:-1] + bytes([body[-1] ^ 1])
    with pytest.raises(OutsizeError, match="checksum"):
        answer(hub)
    hub.spoil = lambda start, body: body
    assert answer(hub) == llama_references[0][0]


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
    hub.shutdown()
    hub.server_close()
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
    assert outsize.plan("org/model", **hub.options).download_bytes == sum(
        path.stat().st_size for path in parts
    )
    assert hub.weight_bytes <= len(parts) * 256 * 1024 < sum(path.stat().st_size for path in parts)
    (hub.folder / "tiny-Q8_0.gguf").touch()
    with pytest.raises(
        InputError, match=r"2 GGUF models: F32, Q8_0. Choose one, as in org/model:F32"
    ):
        outsize.plan("org/model", **hub.options)
    assert outsize.plan(
        f"https://huggingface.co/org/model/blob/main/F32/{parts[1].name}", **hub.options
    ).fits
    assert answer(hub, "org/model:f32") == llama_references[0][0]
    cached = hub.options["download_dir"].glob("*/snapshots/*/**/*.*")
    assert sorted(path.name for path in cached) == [path.name for path in parts]
    hub.shutdown()
    hub.server_close()
    assert answer(hub, "hf.co/org/model:F32") == llama_references[0][0]
