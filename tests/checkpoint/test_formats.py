"""Every layout of files gives transformers' results, and every broken one is named."""

import json
import os
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import outsize
from outsize.errors import InputError, OutsizeError
from outsize.model.compatibility import census
from tests.support import parity, tiny


def take_tensors(folder):
    """Remove a folder's weight file, and return what it held."""
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    (folder / "model.safetensors").unlink()
    return tensors


def save_shards(tensors, folder, stem, suffix, save):
    files = {
        name: f"{stem}-0000{number % 3 + 1}-of-00003.{suffix}"
        for number, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": files}))


def save_legacy(tensors, path):
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


def as_views(tensors):
    """Return copies that are column-major, with gaps between columns, and all in one storage."""
    storage = torch.zeros(3 * sum(tensor.numel() for tensor in tensors.values()))
    views = {}
    start = 5
    for name, tensor in tensors.items():
        strides = (1, len(tensor) + 3) if tensor.ndim == 2 else (2,)
        views[name] = storage.as_strided(tensor.shape, strides, start).copy_(tensor)
        start += 2 * tensor.numel()
    return views


def save_unaligned(tensors, path):
    """Save with a header that is a byte too long for any tensor to be aligned."""
    save_file(tensors, path)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes(struct.pack("<Q", end - 7) + data[8:end] + b" " + data[end:])


LAYOUTS = {
    "sharded safetensors": lambda tensors, folder: save_shards(
        tensors, folder, "model", "safetensors", save_file
    ),
    "unaligned safetensors": lambda tensors, folder: save_unaligned(
        tensors, folder / "model.safetensors"
    ),
    "zipped pickle": lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"),
    "legacy pickle": lambda tensors, folder: save_legacy(tensors, folder / "pytorch_model.bin"),
    "sharded pickles": lambda tensors, folder: save_shards(
        tensors, folder, "pytorch_model", "bin", torch.save
    ),
    "strided views": lambda tensors, folder: torch.save(
        as_views(tensors), folder / "pytorch_model.bin"
    ),
    "legacy views": lambda tensors, folder: save_legacy(
        as_views(tensors), folder / "pytorch_model.bin"
    ),
}


def assert_matches_in_every_placement(folder, reference):
    parity.assert_parity(parity.prepare(folder), [reference])


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """A model's folder and its reference. More layers would be stored no differently."""
    folder = tmp_path_factory.mktemp("one_layer")
    model = tiny.save_tiny("llama", folder, num_hidden_layers=1)
    return folder, parity.reference(model, parity.PROMPTS[0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_file_layouts(one_layer, layout, tmp_path):
    original, reference = one_layer
    folder = shutil.copytree(original, tmp_path / "model")
    LAYOUTS[layout](take_tensors(folder), folder)
    assert_matches_in_every_placement(folder, reference)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_files_compute_exactly_in_float32(tmp_path, dtype):
    tiny.tiny_model("llama", num_hidden_layers=1).to(dtype).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).eval()
    assert_matches_in_every_placement(tmp_path, parity.reference(model, parity.PROMPTS[0]))


@pytest.mark.parametrize(
    ("model_type", "prefix", "changes"),
    [("gpt2", "transformer.", {"n_layer": 1}), ("opt", "model.", {"num_hidden_layers": 1})],
)
def test_old_key_layouts(tmp_path, model_type, prefix, changes):
    model = tiny.save_tiny(model_type, tmp_path, **changes)
    tensors = {name.removeprefix(prefix): tensor for name, tensor in take_tensors(tmp_path).items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    save_legacy(tensors, tmp_path / "pytorch_model.bin")
    assert_matches_in_every_placement(tmp_path, parity.reference(model, parity.PROMPTS[0]))


def test_the_head_may_be_the_stored_side_of_a_tie(tmp_path):
    model = tiny.save_tiny("llama", tmp_path, tie_word_embeddings=True, num_hidden_layers=1)
    tensors = take_tensors(tmp_path)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches_in_every_placement(tmp_path, parity.reference(model, parity.PROMPTS[0]))


class Payload:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_a_pickle_cannot_run_code(copy_of_llama, save):
    state = take_tensors(copy_of_llama) | {"x": Payload(copy_of_llama / "ran")}
    save(state, copy_of_llama / "pytorch_model.bin")
    with pytest.raises(InputError, match="mkdir"):
        outsize.load(copy_of_llama)
    assert not (copy_of_llama / "ran").exists()


def test_auto_map_is_never_followed(copy_of_llama, llama_references):
    (copy_of_llama / "own.py").write_text("raise SystemExit('ran the code of a checkpoint')")
    tiny.edit_json(
        copy_of_llama / "config.json",
        auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"},
    )
    tiny.edit_json(
        copy_of_llama / "tokenizer_config.json",
        tokenizer_class="T",
        auto_map={"AutoTokenizer": ["own.T", None]},
    )
    builder = parity.prepare(copy_of_llama)
    parity.assert_parity(builder, llama_references[:1], [parity.RESIDENT])
    assert (
        builder.setup.tokenizer.decode(
            builder.setup.tokenizer.encode("Hi", raw=True, max_num_tokens=9)
        )
        == "Hi"
    )


def rewrite(folder, change):
    save_file(change(take_tensors(folder)), folder / "model.safetensors")


def write_header(folder, **entry):
    valid_entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    header = json.dumps({"lm_head.weight": valid_entry | entry}).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))


def cut_pickle(folder, save):
    save(take_tensors(folder), folder / "pytorch_model.bin")
    os.truncate(folder / "pytorch_model.bin", 200_000)


def lose_shard(folder):
    save_shards(take_tensors(folder), folder, "model", "safetensors", save_file)
    (folder / "model-00002-of-00003.safetensors").unlink()


def lose_norm(folder):
    rewrite(folder, lambda tensors: {name: tensors[name] for name in tensors if name != NORM})


def store_norm_as_int8(folder):
    rewrite(folder, lambda tensors: tensors | {NORM: tensors[NORM].char()})


def truncate(num_bytes):
    return lambda folder: os.truncate(folder / "model.safetensors", num_bytes)


def configure(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def overwrite(name, data):
    return lambda folder: (folder / name).write_bytes(data)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
NORM = "model.norm.weight"
DAMAGE = {
    r"model\.safetensors is truncated": truncate(200_000),
    r"ends inside its header": truncate(100),
    r"pytorch_model\.bin is truncated or damaged": lambda folder: cut_pickle(folder, torch.save),
    r"pytorch_model\.bin is truncated:": lambda folder: cut_pickle(folder, save_legacy),
    r"lacks model-00002-of-00003": lose_shard,
    r"model\.safetensors is a Git LFS pointer": overwrite("model.safetensors", POINTER),
    r"tokenizer\.json is a Git LFS pointer": overwrite("tokenizer.json", POINTER),
    r"lacks the tensor model\.norm\.weight": lose_norm,
    r"has shape \[96, 64\].*calls for \[128, 64\]": configure(intermediate_size=128),
    r"stores model\.norm\.weight as torch\.int8": store_norm_as_int8,
    r"claims a header of 9,223": overwrite("model.safetensors", struct.pack("<Q", 2**63) + b"{}"),
    r"but the header gives it 4": lambda folder: write_header(folder, shape=[2**40, 2**40]),
    r"no valid shape": lambda folder: write_header(folder, shape=[-1]),
    r"as F6_E2M3": lambda folder: write_header(folder, dtype="F6_E2M3"),
    r"not a GGUF file": lambda folder: (folder / "model.safetensors").rename(folder / "model.gguf"),
    r"has no weights.*--random-weights": take_tensors,
    r"quantized with hqq": configure(quantization_config={"quant_method": "hqq"}),
    r"not a causal language model \(it is t5\)": configure(model_type="t5"),
    r"not a causal language model \(it is LlamaForSeq": configure(
        architectures=["LlamaForSequenceClassification"]
    ),
    r"'homemade', which transformers .* does not have": configure(model_type="homemade"),
    r"num_hidden_layers is 1,000,000": configure(num_hidden_layers=10**6),
    r"config\.json is not valid JSON": overwrite("config.json", b"{"),
    r"has no config\.json": lambda folder: (folder / "config.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_broken_checkpoint_is_refused_with_its_cause(copy_of_llama, message):
    DAMAGE[message](copy_of_llama)
    with pytest.raises(InputError, match=message):
        outsize.load(copy_of_llama)


@pytest.mark.parametrize("io", ["direct", "cached"])
def test_weights_that_change_while_they_stream_end_the_job(copy_of_llama, io):
    placement = parity.Placement(parity.STREAMED.tiers, io=io)
    with parity.start(parity.prepare(copy_of_llama), placement) as engine:
        engine.add(parity.Recorder(parity.PROMPTS[2]))
        engine.step()
        with (copy_of_llama / "model.safetensors").open("r+b") as file:
            file.seek(-100, os.SEEK_END)
            file.write(bytes(100))
        with pytest.raises(OutsizeError, match=r"model\.safetensors was changed while"):
            engine.step()


def test_a_config_that_is_nested_too_deeply_is_refused(copy_of_llama):
    tiny.edit_json(copy_of_llama / "config.json", deep=json.loads("[" * 600 + "]" * 600))
    with pytest.raises(InputError, match="nested more than"):
        outsize.plan(copy_of_llama)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    model = tiny.tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", model_type="kimi_k2")
    references = [parity.reference(model, parity.PROMPTS[0])]
    parity.assert_parity(parity.prepare(tmp_path), references, [parity.RESIDENT])


def test_the_text_of_an_unlisted_multimodal_type_runs(tmp_path, monkeypatch):
    results = {name: result for name, result in census().items() if name != "voxtral"}
    monkeypatch.setattr("outsize.model.compatibility.census", lambda: results)
    references = [parity.reference(tiny.save_tiny("voxtral", tmp_path), parity.PROMPTS[0])]
    parity.assert_parity(parity.prepare(tmp_path), references, [parity.RESIDENT])
