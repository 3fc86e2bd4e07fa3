"""Downloads, against a hub of our own on the loopback interface."""

import filecmp
import hashlib
import json
import shutil
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import outsize
from outsize.checkpoint import hub_requests
from outsize.checkpoint.hub_address import HubAddress
from outsize.checkpoint.resolve import open_source
from outsize.cli.convert import convert
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.options import Options
from outsize.utils.reporter import Reporter
from tests.support import ggufs, parity

COMMIT = "c0ffee" + "0" * 34
NEW_COMMIT = "decade" + "1" * 34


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
        hub.requests.append((self.command, self.path))
        if headers := hub.limit(self):
            return self.reply(429, **headers)
        if self.path.startswith("/api/models/"):
            revision = unquote(self.path.partition("?")[0].partition("/revision/")[2])
            commit = hub.commits.get(revision or "main", revision)
            if commit not in hub.commits.values():
                return self.reply(404, X_Error_Code="RevisionNotFound")
            folder = hub.folders.get(commit, hub.folder)
            siblings = [
                {"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")
            ]
            info = {"id": "org/model", "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if "org/gated" in self.path:
            return self.reply(403, X_Error_Code="GatedRepo")
        commit, name = self.path.partition("/resolve/")[2].split("/", 1)
        data = (hub.folders.get(commit, hub.folder) / name).read_bytes()
        is_weights = name.endswith((".safetensors", ".gguf"))
        if self.command == "HEAD":
            git_hash = hashlib.sha1(b"blob %d\0%s" % (len(data), data))
            etag = (hashlib.sha256(data) if is_weights else git_hash).hexdigest()
            return self.reply(200, data, ETag=f'"{etag}"', X_Repo_Commit=commit)
        if not hub.serves_ranges:
            return self.reply(200, data)
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = data[start : last + 1]
        if is_weights:
            body = hub.spoil(start, body)
            hub.weight_bytes += len(body)
        else:
            body = hub.spoil_text(body)
        self.reply(206, body, Content_Length=last + 1 - start)

    do_HEAD = do_GET


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = llama
        server.commits = {"main": COMMIT}
        server.folders = {}  # Of the commits that differ from `folder`.
        server.requests = []
        server.limit = lambda request: None  # It may return the headers of a 429.
        server.serves_ranges = True
        server.spoil_text = lambda body: body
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
        monkeypatch.setattr(hub_requests, "_BACKOFF_SECONDS", (0, 0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def answer(hub, name="org/model"):
    with outsize.load(name, **hub.options) as model:
        return model.generate(
            parity.PROMPTS[0], max_new_tokens=parity.NEW_TOKENS, ignore_eos=True
        ).token_ids


def open_model(hub, name="org/model"):
    return open_source(name, hub.options["download_dir"], Reporter())


def download(hub):
    """Download the model, and return whether its weight file arrived as the hub has it."""
    source = open_model(hub)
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


def test_a_broken_download_resumes_where_it_stopped(hub, llama):
    hub.spoil = lambda start, body: body[: max(0, 100_000 - start)]
    with pytest.raises(OutsizeError, match="again to resume"):
        download(hub)
    left_bytes = open_model(hub).download_bytes()
    file_bytes = (llama / "model.safetensors").stat().st_size
    assert file_bytes - 100_000 <= left_bytes <= file_bytes
    hub.spoil = lambda start, body: body[: max(0, file_bytes - 5 - start)]
    hub.limit = lambda request: time.sleep(0.05)  # The other parts finish before the last fails.
    with pytest.raises(OutsizeError, match="again to resume"):
        download(hub)
    assert open_model(hub).download_bytes() == 5
    hub.spoil = lambda start, body: body
    hub.weight_bytes = 0
    assert download(hub)
    assert hub.weight_bytes == 5
    assert not list(hub.options["download_dir"].glob("*/blobs/*.*"))


def test_parts_are_fetched_at_the_same_time(hub):
    two_parts = threading.Barrier(2, timeout=20)

    def wait_for_another_part(start, body):
        if len(body) > 1 and start <= 256 * 1024:
            two_parts.wait()
        return body

    hub.spoil = wait_for_another_part
    assert download(hub)
    assert not two_parts.broken


def test_a_server_without_ranges_sends_the_file_once(hub):
    hub.serves_ranges = False
    assert download(hub)
    gets = [path for command, path in hub.requests if command == "GET" and "safetensors" in path]
    assert len(gets) == 2  # The first only finds that out.


def test_another_clients_partial_file_is_left_alone(hub, llama):
    etag = hashlib.sha256((llama / "model.safetensors").read_bytes()).hexdigest()
    foreign = hub.options["download_dir"] / f"models--org--model/blobs/{etag}.incomplete"
    foreign.parent.mkdir(parents=True)
    foreign.write_bytes(b"not the model")
    assert download(hub)
    assert foreign.read_bytes() == b"not the model"


def test_a_damaged_small_file_is_not_kept(hub):
    hub.spoil_text = lambda body: body.replace(b"2", b"3")
    with pytest.raises(OutsizeError, match="arrived damaged"):
        open_model(hub)


@pytest.mark.parametrize(
    ("step", "headers"),
    [
        ("GET /api", lambda: {"RateLimit": '"api";r=0;t=8'}),
        ("HEAD /org", lambda: {"Retry_After": 8}),
        ("GET /org", lambda: {"Retry_After": formatdate(time.time() + 9, usegmt=True)}),
    ],
)
def test_a_rate_limit_is_waited_out(hub, monkeypatch, caplog, step, headers):
    waits = []
    monkeypatch.setattr(hub_requests, "Event", lambda: SimpleNamespace(wait=waits.append))
    monkeypatch.setattr("outsize.checkpoint.download.Event", lambda: RecordingEvent(waits))
    hub.limit = lambda request: not waits and request.requestline.startswith(step) and headers()
    assert download(hub)
    assert 8 <= waits[0] <= 10
    assert "limiting requests" in caplog.text


class RecordingEvent(threading.Event):
    def __init__(self, waits):
        super().__init__()
        self.wait = waits.append


def test_a_very_long_rate_limit_is_named_and_the_cache_needs_no_wait(hub):
    hub.limit = lambda request: {"Retry_After": 7200}
    with pytest.raises(InputError, match="limiting requests for the next 2"):
        open_model(hub)
    hub.limit = lambda request: None
    assert download(hub)
    hub.limit = lambda request: {"Retry_After": 500}
    assert download(hub)


def test_a_new_commit_does_not_hide_the_cached_weights(hub, llama, caplog):
    assert download(hub)
    ref = hub.options["download_dir"] / "models--org--model/refs/main"
    hub.commits["main"] = NEW_COMMIT
    assert open_model(hub).download_bytes() == 0
    assert ref.read_text() == COMMIT
    go_offline(hub)
    assert open_model(hub).path.name == COMMIT
    ref.write_text(NEW_COMMIT)  # Other clients move it whatever they download.
    assert open_model(hub).weight_files() == ["model.safetensors"]
    assert "Using commit c0ffee0" in caplog.text


def test_the_ref_moves_once_the_new_commit_is_whole(hub):
    assert download(hub)
    hub.commits["main"] = NEW_COMMIT
    hub.weight_bytes = 0
    assert download(hub)
    assert hub.weight_bytes == 0
    assert (hub.options["download_dir"] / "models--org--model/refs/main").read_text() == NEW_COMMIT


def test_a_revision_pins_the_weights_online_and_offline(hub, llama, tmp_path):
    hub.commits |= {"refs/pr/3": NEW_COMMIT}
    hub.folders[NEW_COMMIT] = shutil.copytree(llama, tmp_path / "other")
    (hub.folders[NEW_COMMIT] / "model.safetensors").write_bytes(b"other weights")
    open_model(hub, "org/model@refs/pr/3").download()
    with pytest.raises(InputError, match="no branch, tag or commit named v9"):
        open_model(hub, "org/model@v9")
    open_model(hub, f"org/model@{NEW_COMMIT}")
    hub.requests.clear()
    assert open_model(hub, f"org/model@{NEW_COMMIT}").download_bytes() == 0
    assert hub.requests == []
    go_offline(hub)
    source = open_model(hub, "https://huggingface.co/org/model/tree/refs%2Fpr%2F3")
    assert (source.path / "model.safetensors").read_bytes() == b"other weights"
    with pytest.raises(InputError, match="cannot be reached"):
        open_model(hub)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("gpt2", ("gpt2", "main", "")),
        ("a/b:Q4_0@v1.0", ("a/b", "v1.0", "Q4_0")),
        ("a/b@v1:Q4_0", ("a/b", "v1", "Q4_0")),
        ("hf.co/a/b:Q4_0", ("a/b", "main", "Q4_0")),
        ("https://huggingface.co/a/b/tree/main/", ("a/b", "main", "")),
        ("https://huggingface.co/a/b/tree/v1/Q8_0", ("a/b", "v1", "Q8_0")),
        ("hf.co/a/b/resolve/refs/pr/2/x/m.gguf?download=true", ("a/b", "refs/pr/2", "x/m.gguf")),
        ("hf.co/a/b/m.gguf", ("a/b", "main", "m.gguf")),
        ("hf.co/datasets/a/b", None),
        ("a/b/c", None),
        ("m.gguf", None),
    ],
)
def test_addresses(text, parts):
    assert HubAddress.parse(text) == (parts and HubAddress(*parts))


@pytest.mark.parametrize("revision", ["", "../../x", "/etc", "a b"])
def test_a_revision_stays_inside_the_cache(revision):
    with pytest.raises(InputError, match="not the name of a branch"):
        HubAddress.parse(f"a/b@{revision}")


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
