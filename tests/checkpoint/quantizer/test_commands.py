"""--quantize in eval, batch, plan and convert."""

import json
import math

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.stored_tensor import files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.cli.main import app
from outsize.errors import BudgetError, InputError
from outsize.model.config import read_config
from outsize.model.meta_model import MetaModel
from outsize.model.weight_mapping import match_tensors
from tests.checkpoint.quantizer.test_weights import rounded
from tests.cli.test_evaluate import plain_logprobs
from tests.support import ggufs, tiny


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("outsize.tools.convert.tensor_copier._RUN_VALUES", 1500)

    def call(*words):
        app([*map(str, words), "--json"], standalone_mode=False)
        out, call.err = capsys.readouterr()
        return json.loads(out)

    return call


def parameters(path):
    source = CheckpointSource("model", path)
    meta_model = MetaModel(read_config(source), torch.float32)
    index = source.index()
    names = [name for name, _ in meta_model.model.named_parameters()]
    found = match_tensors(meta_model, index, names, "model")
    values = {name: torch.empty(stored.shape) for name, stored in found.items()}
    with WeightFiles(files_of(index.values())) as files:
        for name, stored in found.items():
            files.load(stored, values[name])
    return values


def test_eval_shows_the_cost_beside_the_unquantized_model(command, llama, plain_llama, tmp_path):
    text = "The café by the river closed at 9, and nobody said why."
    (tmp_path / "text").write_text(text)
    logprobs = plain_logprobs(plain_llama, AutoTokenizer.from_pretrained(llama).encode(text))
    report = command("eval", llama, "text", "--quantize", "int4", "--scratch", tmp_path)
    assert report["exact_perplexity"] == pytest.approx(
        math.exp(-sum(logprobs) / len(logprobs)), rel=1e-5
    )
    assert 1e-4 < abs(report["change"]) < 0.1
    assert "(Q4_0, Q8_0)" in command.err
    assert 0 < report["measured_peak"]["disk"] <= report["planned_peak"]["disk"]


def test_a_batch_does_not_continue_with_other_weights(command, llama, tmp_path):
    lengths = ("--prompt-tokens", 4, "--max-new-tokens", 1)
    words = ("batch", llama, "--synthetic", 1, *lengths, "-o", "out.jsonl")
    assert command(*words, "--quantize", "int8", "--scratch", tmp_path)["completed"] == 1
    with pytest.raises(InputError, match="settings"):
        command(*words)


def test_plan_offers_it_where_weights_stream(command):
    report = command("plan", "llama-3.2-1b", "--hardware", "rtx-4060", "--vram", "2GiB")
    offers = {other["name"]: other for other in report["alternatives"]}
    assert offers["int4 weights"]["tokens_per_second"] > offers["int8 weights"]["tokens_per_second"]
    assert "--quantize int4" in offers["int4 weights"]["command"]
    assert report["formats"] == []


def test_plan_blames_the_cache_only_if_it_was_asked_for(command, llama):
    assert command("plan", llama, "--disk", "1KiB")["fits"]
    with pytest.raises(BudgetError, match="for its quantized weights"):
        command("plan", llama, "--quantize", "int4", "--disk", "1KiB")


@pytest.mark.parametrize(("model_type", "bits"), [("gpt2", 4), ("qwen3_moe", 8)])
def test_convert_holds_the_same_values_and_converts_back(model_type, bits, command, tmp_path):
    layers_key = "n_layer" if model_type == "gpt2" else "num_hidden_layers"
    model = tiny.save_tiny(model_type, tmp_path / "model", **{layers_key: 2})
    wanted = dict(model.named_parameters())
    for name, weight in wanted.items():
        is_in_block = ".h." in name or ".layers." in name
        if weight.ndim > 1 and is_in_block and not name.endswith("gate.weight"):
            wanted[name] = rounded(weight, f"Q{bits}_0", model_type == "gpt2")
    command("convert", "model", "--quantize", f"int{bits}", "--out", "packed")
    torch.testing.assert_close(parameters(tmp_path / "packed"), wanted, rtol=0, atol=0)
    for words in (("convert", "packed", "--out", "again"), ("plan", "packed")):
        with pytest.raises(InputError, match=rf"quantized already \(INT{bits}\)"):
            command(*words, "--quantize", "int4")
    tiny.edit_json(tmp_path / "packed" / "config.json", dtype="bfloat16")
    command("convert", "packed", "--out", "plain")
    assert "quantization_config" not in tiny.read_json(tmp_path / "plain" / "config.json")
    found = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "plain").named_parameters())
    torch.testing.assert_close(
        found, {name: weight.bfloat16() for name, weight in wanted.items()}, rtol=0, atol=0
    )


def test_a_gguf_file_becomes_ordinary_safetensors(command, tmp_path):
    layer_types = ["sliding_attention", "full_attention"]
    model = ggufs.model_of("gpt-oss", num_hidden_layers=2, layer_types=layer_types)
    ggufs.save(model, tmp_path / "model.gguf", "Q4_0")
    command("convert", "model.gguf", "--out", "plain", "--dtype", "float32")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_convert_merges_an_adapter_before_it_rounds(command, llama, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llama), settings).save_pretrained(
        "adapter", save_embedding_layers=False
    )
    command("convert", llama, "--adapter", "adapter", "--out", "merged")
    command("convert", llama, "--adapter", "adapter", "--out", "packed", "--quantize", "int4")
    merged = parameters(tmp_path / "merged")
    wanted = {
        name: rounded(weight, "Q4_0") if "_proj" in name else weight
        for name, weight in merged.items()
    }
    torch.testing.assert_close(parameters(tmp_path / "packed"), wanted, rtol=0, atol=0)
