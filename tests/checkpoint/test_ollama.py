"""Ollama's store: the names of its models, and running them in place."""

import hashlib
import json

import pytest

from outsize.checkpoint import ollama
from outsize.errors import InputError


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    return tmp_path


def pull(store, address="registry.ollama.ai/library/tiny/latest", **layers):
    """Add a model to the store. Each layer is bytes, or a value to store as JSON."""
    entries = []
    for kind, value in layers.items():
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        entries.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = store / "manifests" / address
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))
    return manifest


def test_models_are_listed_and_found_as_ollama_names_them(store):
    pull(store, model=b"12345", license=b"67")
    pull(store, "registry.ollama.ai/someone/tuned/4b", model=b"1")
    pull(store, "hf.co/org/Tiny-GGUF/Q4_K_M", model=b"123")
    pull(store, "registry.ollama.ai/library/broken/latest").write_text("{")
    assert {model.name: model.size_bytes for model in ollama.list_models()} == {
        "ollama:hf.co/org/Tiny-GGUF:Q4_K_M": 3,
        "ollama:someone/tuned:4b": 1,
        "ollama:tiny:latest": 7,
    }
    for name in ("tiny", "Tiny:latest", "library/tiny", "registry.ollama.ai/library/tiny:latest"):
        assert ollama.find_model(f"ollama:{name}").name == "ollama:tiny:latest"
    assert ollama.find_model("ollama:hf.co/org/tiny-gguf:q4_k_m").size_bytes == 3
    with pytest.raises(InputError, match=r"no ollama:someone/tuned:latest. It has ollama:someone"):
        ollama.find_model("ollama:someone/tuned")
    with pytest.raises(InputError, match="not valid JSON"):
        ollama.find_model("ollama:broken")
