"""`outsize pull` and `outsize models`, against the stand-in hub."""

import io
import json

import huggingface_hub
import pytest

from outsize.cli.models import models
from outsize.cli.pull import pull
from outsize.errors import InputError, OutsizeError
from tests.checkpoint.test_hub import go_offline, hub, open_model  # noqa: F401
from tests.support import ggufs

# ruff: noqa: F811


@pytest.fixture
def listing(hub, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))

    def run_models(remove=None, yes=True):
        capsys.readouterr()
        models(hub.options["download_dir"], tmp_path / "scratch", remove, yes=yes, as_json=True)
        return json.loads(capsys.readouterr().out)["models"]

    return run_models


def pull_model(hub, name):
    pull(name, hub.options["download_dir"], yes=True, as_json=False)


def answer_at_terminal(monkeypatch, reply):
    stdin = io.StringIO(reply)
    stdin.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", stdin)


def test_a_pulled_model_is_listed_works_offline_and_is_removed(hub, listing, monkeypatch):
    assert listing() == []
    pull_model(hub, "org/model")
    go_offline(hub)
    assert open_model(hub).index()
    num_bytes = huggingface_hub.scan_cache_dir(hub.options["download_dir"]).size_on_disk
    assert listing() == [{"name": "org/model", "bytes": num_bytes, "store": "hub", "note": ""}]

    with pytest.raises(InputError, match="Add --yes"):
        listing("org/model", yes=False)
    answer_at_terminal(monkeypatch, "\n")
    with pytest.raises(OutsizeError, match="Nothing was removed"):
        listing("org/model", yes=False)
    answer_at_terminal(monkeypatch, "y\n")
    assert listing("org/model", yes=False) == []
    assert not list(hub.options["download_dir"].glob("models--*"))


def test_one_gguf_of_several_is_removed(hub, listing, plain_llama, tmp_path):
    hub.folder = tmp_path / "repo"
    hub.folder.mkdir()
    kept = hub.folder / "tiny-F32.gguf"
    ggufs.save(plain_llama, kept, metadata=ggufs.BYTE_TOKENIZER)
    (hub.folder / "tiny-Q8_0.gguf").write_bytes(kept.read_bytes() + bytes(32))
    pull_model(hub, "org/model:F32")
    pull_model(hub, "org/model:Q8_0")
    assert listing()[0]["note"] == "F32, Q8_0"
    [left] = listing("org/model:q8_0")
    assert (left["note"], left["bytes"]) == ("F32", kept.stat().st_size)


def test_ollamas_models_are_listed(listing, tmp_path):
    manifest = tmp_path / "ollama/manifests/registry.ollama.ai/library/qwen3/8b"
    blob = tmp_path / "ollama/blobs" / f"sha256-{'a' * 64}"
    for path in (manifest, blob):
        path.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'a' * 64}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    blob.write_bytes(bytes(123))
    assert listing() == [{"name": "ollama:qwen3:8b", "bytes": 123, "store": "ollama", "note": ""}]


@pytest.mark.parametrize(
    ("name", "message"),
    [("org/other", "not stored"), ("..", "not stored"), ("ollama:qwen3:8b", "ollama rm qwen3:8b")],
)
def test_what_is_not_ours_is_not_removed(listing, name, message):
    with pytest.raises(InputError, match=message):
        listing(name)
