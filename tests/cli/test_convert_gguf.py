"""`convert --format gguf`: the file is the same model, with the same tokenizer and settings."""

import json

import gguf
import numpy as np
import peft
import pytest
import tokenizers
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from outsize.checkpoint.gguf.tokenizer import build_tokenizer
from outsize.checkpoint.resolve import open_source
from outsize.cli.convert import convert
from outsize.errors import BudgetError, InputError
from outsize.options import Options
from outsize.utils.reporter import Reporter
from tests.checkpoint.gguf.test_families import RECORDINGS, load
from tests.support import gguf_models, ggufs, parity, tiny

PROMPT = torch.tensor(parity.PROMPTS[1:2])
TEXT = "It's 20245, and we'LL   see:\n\n\tthe naïve 语言 (there)! the theatre is here"
QUICK = ["llama 3", "qwen3.5 moe", "deepseek v3", "gemma 4 moe", "gpt-oss", "minimax m3"]


@pytest.fixture(autouse=True)
def _short_pieces(monkeypatch):
    monkeypatch.setattr("outsize.tools.convert.gguf_tensors._PIECE_VALUES", 1500)


def export(model, out, **options):
    convert(str(model), Options(**options), out, as_gguf=True, yes=True, as_json=True)
    return out / "model.gguf"


def saved(name, folder, **changes):
    model = gguf_models.model_of(name, **changes)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return model


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in gguf_models.MODELS
    ],
)
@torch.no_grad()
def test_each_family_has_the_converters_tensors(name, tmp_path):
    model = saved(name, tmp_path / "model")
    path = export(tmp_path / "model", tmp_path / "out")
    checksums = gguf_models.summarize(path)["checksums"]
    assert checksums == pytest.approx(RECORDINGS[name]["checksums"], abs=0.01)
    parity.assert_close(load(path)(PROMPT).logits, model(PROMPT).logits)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama 3", {"target_modules": ["q_proj", "down_proj", "lm_head"]}),
        (
            "qwen3.5 moe",
            {
                "target_modules": ["in_proj_qkv", "out_proj"],
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            },
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_an_adapter_is_merged(name, targets, tmp_path):
    base = saved(name, tmp_path / "model")
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    path = export(tmp_path / "model", tmp_path / "out", adapter=str(tmp_path / "adapter"))
    parity.assert_close(load(path)(PROMPT).logits, tuned(PROMPT).logits, 1e-3)


@pytest.mark.parametrize(("quantize", "kind"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_quantized_blocks_are_the_gguf_librarys(quantize, kind, tmp_path, capsys):
    saved("deepseek v3", tmp_path / "model")
    plain = gguf.GGUFReader(export(tmp_path / "model", tmp_path / "plain"))
    capsys.readouterr()
    path = export(tmp_path / "model", tmp_path / "out", quantize=quantize)
    report = json.loads(capsys.readouterr().out)
    reader = gguf.GGUFReader(path)
    for before, after in zip(plain.tensors, reader.tensors, strict=True):
        assert np.array_equal(after.data, gguf.quantize(before.data, after.tensor_type))
    kinds = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    assert kinds["blk.1.ffn_up_exps.weight"] == kinds["blk.0.attn_k_b.weight"] == kind
    assert (kinds["output.weight"], kinds["blk.1.ffn_gate_inp.weight"]) == ("Q8_0", "F32")
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{kind}"]
    assert report["weights_bytes"] == sum(tensor.n_bytes for tensor in reader.tensors)
    assert report["planned_peak"]["disk"] >= report["measured_peak"]["disk"]


def byte_level():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([digits, to_bytes])
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=to_bytes.alphabet(), vocab_size=290)
    backend.train_from_iterator([TEXT], trainer)
    return backend


def like_sentencepiece():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    steps = tokenizers.normalizers
    backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    all_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", *all_bytes], vocab_size=295)
    backend.train_from_iterator(["the theatre is here, and there we see"], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return backend


@pytest.mark.parametrize("make_backend", [byte_level, like_sentencepiece])
def test_the_tokenizer_template_and_sampling_go_along(make_backend, tmp_path):
    folder = tmp_path / "model"
    gguf_models.model_of("llama", vocab_size=320, num_hidden_layers=1).save_pretrained(folder)
    original = PreTrainedTokenizerFast(
        tokenizer_object=make_backend(), eos_token="<end>", chat_template=ggufs.TEMPLATE
    )
    original.add_tokens(["<user>"])
    original.save_pretrained(folder)
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "suppress_tokens": [7]}
    tiny.edit_json(folder / "generation_config.json", **settings, eos_token_id=[5, 6])

    source = open_source(export(folder, tmp_path / "out"), None, Reporter())
    tokenizer = build_tokenizer(source.metadata)
    for text in (TEXT, "the<end>"):
        assert tokenizer.encode(text) == original.encode(text)
    assert tokenizer.chat_template == ggufs.TEMPLATE
    others = {"top_k": 50, "min_p": 0, "eos_token_id": [original.eos_token_id, 5, 6]}
    assert source.generation_config() == settings | others
    assert (tmp_path / "out/Modelfile").read_text() == "FROM ./model.gguf\n"


@torch.no_grad()
def test_a_gguf_becomes_one_named_file(llama, tmp_path):
    model = gguf_models.model_of("qwen3 next", vocab_size=258)
    source = ggufs.save(model, tmp_path / "in.gguf", "Q5_1", ggufs.BYTE_TOKENIZER)
    out = tmp_path / "out.gguf"
    with pytest.raises(InputError, match="add --format gguf"):
        convert(str(source), Options(), out, yes=True, as_json=True)
    export(source, out, dtype="float32")
    assert sorted(tmp_path.iterdir()) == [source, out]
    parity.assert_close(load(out)(PROMPT).logits, model(PROMPT).logits)
    tokenizer = build_tokenizer(open_source(out, None, Reporter()).metadata)
    assert tokenizer.encode("<user>é") == AutoTokenizer.from_pretrained(llama).encode("<user>é")
    with pytest.raises(InputError, match="exists already"):
        export(source, out)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu', which a GGUF cannot state"),
        ("mistral", {"sliding_window": 7}, "sliding_window = 7"),
        ("qwen3 moe", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "cannot describe dynamic RoPE",
        ),
    ],
)
def test_what_a_gguf_cannot_state_is_refused(name, changes, message, tmp_path):
    saved(name, tmp_path / "model", **changes)
    with pytest.raises(InputError, match=message):
        export(tmp_path / "model", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_other_types_and_small_budgets_are_refused(llama, tmp_path):
    tiny.tiny_model("gpt2").save_pretrained(tmp_path / "gpt2")
    with pytest.raises(InputError, match=r"of type gpt2. As GGUF, outsize writes .*llama"):
        export(tmp_path / "gpt2", tmp_path / "out")
    with pytest.raises(BudgetError, match="Give it --ram"):
        export(llama, tmp_path / "out", ram="100MiB")
