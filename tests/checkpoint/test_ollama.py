"""Ollama's store: the names of its models, and running them in place."""

import hashlib
import json

import pytest
from transformers import AutoTokenizer

import outsize
from outsize.checkpoint import ollama
from outsize.checkpoint.resolve import open_source
from outsize.errors import InputError
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.bundle import open_model
from outsize.options import Options
from outsize.utils.reporter import Reporter
from tests.support import ggufs, parity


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


@pytest.fixture(scope="module")
def gguf_bytes(plain_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    return ggufs.save(plain_llama, path, metadata=ggufs.BYTE_TOKENIZER).read_bytes()


def test_a_model_runs_in_place_with_its_modelfile(store, gguf_bytes, llama, plain_llama):
    system = 'Be "brief" {{ é }}.\n'
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}]
    prompt = AutoTokenizer.from_pretrained(llama).apply_chat_template(messages)["input_ids"]
    params = {"temperature": 0.5, "stop": ["<user>", "THE END"], "num_predict": 4, "num_ctx": 99}
    pull(store, model=gguf_bytes, params=params, system=system.encode(), template=b"{{ .Prompt }}")

    text = open_model("ollama:tiny", Options(), Reporter()).text
    assert text.sampling == SamplingParams(
        temperature=0.5, top_k=40, top_p=0.9, max_new_tokens=4, stop=params["stop"]
    )
    assert text.eos_ids == {256, 257}
    with outsize.load("ollama:tiny:latest") as model:
        for conversation in (messages, messages[1:]):
            answer = model.generate(conversation, temperature=0, ignore_eos=True)
            assert answer.token_ids == parity.reference(plain_llama, prompt)[0][:4]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"tensor": b"1"}, "separate tensors"),
        ({"params": {}}, "has no weights on this machine"),
        ({"model": b"GGUF", "adapter": b"GGUF2"}, "has an ADAPTER"),
        ({"model": b"something else"}, "is not a GGUF file"),
    ],
)
def test_what_cannot_run_is_refused(store, layers, message):
    pull(store, **layers)
    with pytest.raises(InputError, match=message):
        outsize.plan("ollama:tiny")


@pytest.mark.parametrize("name", ["sha256-0a1b", "model.bin", "model.safetensors", "model.pt"])
def test_a_gguf_is_known_by_its_first_bytes(name, gguf_bytes, tmp_path):
    (tmp_path / name).write_bytes(gguf_bytes)
    for model in (tmp_path / name, tmp_path):
        source = open_source(model, None, Reporter())
        assert (source.weight_files(), source.config_fields()["model_type"]) == ([name], "llama")
