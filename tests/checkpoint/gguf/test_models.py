"""GGUF files: their models against transformers', the choice among them, and broken ones."""

import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import outsize
from outsize.checkpoint.resolve import open_source
from outsize.cli.convert import convert
from outsize.errors import InputError
from outsize.options import Options
from outsize.utils.reporter import Reporter
from tests.support import ggufs, parity


def open_model(model):
    return open_source(model, None, Reporter())


@pytest.fixture(scope="module")
def llama_gguf(plain_llama, tmp_path_factory):
    return ggufs.save(
        plain_llama, tmp_path_factory.mktemp("gguf") / "tiny.gguf", metadata=ggufs.BYTE_TOKENIZER
    )


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("llama", "F16", {}),
        ("qwen3 moe", "Q5_1", {}),
        ("gpt-oss", "MXFP4", {"layer_types": ["sliding_attention"]}),
    ],
)
def test_a_split_model_streams(name, kind, changes, tmp_path):
    model = ggufs.model_of(name, num_hidden_layers=1, **changes)
    ggufs.save(model, tmp_path / "tiny.gguf", kind, split_max_tensors=4, small_first_shard=True)
    builder = parity.prepare(sorted(tmp_path.iterdir())[2])
    parity.assert_parity(builder, [parity.reference(model, parity.PROMPTS[0])], [parity.CHUNKED])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("F32", "float32"), ("F16", "float16"), ("Q4_0", "bfloat16")]
)
def test_the_stated_dtype(kind, dtype, tmp_path):
    path = ggufs.save(ggufs.model_of("llama", num_hidden_layers=1), tmp_path / "tiny.gguf", kind)
    assert open_model(path).config_fields()["dtype"] == dtype


def test_a_chat_has_the_originals_tokens(llama_gguf, llama, plain_llama):
    messages = [{"role": "user", "content": "Why é?"}]
    prompt = AutoTokenizer.from_pretrained(llama).apply_chat_template(messages)["input_ids"]
    with outsize.load(llama_gguf.parent) as model:
        answer = model.generate(messages, max_new_tokens=parity.NEW_TOKENS, ignore_eos=True)
    assert answer.token_ids == parity.reference(plain_llama, prompt)[0]


def test_it_converts_to_what_transformers_loads(llama_gguf, llama, plain_llama, tmp_path):
    convert(str(llama_gguf), Options(), tmp_path / "out", yes=True, as_json=True)
    converted = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(converted.state_dict(), plain_llama.state_dict(), rtol=0, atol=0)
    ours = AutoTokenizer.from_pretrained(tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(llama)
    assert ours.encode("<user>Why é?") == theirs.encode("<user>Why é?")
    assert ours.eos_token_id == theirs.eos_token_id
    assert ours.chat_template == theirs.chat_template


FILE_NAMES = (
    "m-Q4_K_M.gguf",
    "m-Q4_K.gguf",
    "m.f16.GGUF",
    "m-BF16.gguf",
    "mmproj-F16.gguf",
    "m.imatrix.gguf",
    "config.json",
    "m-Q2_K.gguf",
    "m-UD-Q2_K.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "a-Q6_K.gguf",
    "b-Q6_K.gguf",
    "m-Q5_0-00002-of-00003.gguf",
)


@pytest.fixture
def many_ggufs(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    for name in FILE_NAMES:
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q4_K", ["m-Q4_K.gguf"]),
        ("F16", ["m.f16.GGUF"]),
        ("Q2_K", ["m-Q2_K.gguf"]),
        ("UD-Q2_K", ["m-UD-Q2_K.gguf"]),
        ("Q8_0", ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]),
        ("b-Q6_K", ["b-Q6_K.gguf"]),
    ],
)
def test_a_tag_chooses_the_files(many_ggufs, tag, chosen):
    assert open_model(f"{many_ggufs}:{tag}").weight_files() == chosen


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "has 10 GGUF models: Q8_0, a-Q6_K.gguf, b-Q6_K.gguf, BF16, Q2_K, "),
        (":Q6_K", "has 2 GGUF models: a-Q6_K.gguf, b-Q6_K.gguf. Choose one"),
        (":Q4", "has no Q4. It has: Q8_0, "),
        (":Q5_0", "lacks m-Q5_0-00001-of-00003.gguf and 1 more, of its 3 parts"),
        ("/absent.gguf", "does not exist"),
    ],
)
def test_an_unclear_choice_lists_what_there_is(many_ggufs, ending, message):
    with pytest.raises(InputError, match=message):
        open_model(f"{many_ggufs}{ending}")


def test_safetensors_come_first_unless_a_tag_is_given(copy_of_llama, llama_gguf):
    shutil.copy(llama_gguf, copy_of_llama / "tiny-F32.gguf")
    assert open_model(copy_of_llama).weight_files() == ["model.safetensors"]
    assert open_model(f"{copy_of_llama}:F32").weight_files() == ["tiny-F32.gguf"]


def patch(after, skip_bytes, struct_format, value):
    """Return damage that overwrites a field, some bytes after the first occurrence of `after`."""

    def damage(data):
        start = data.index(after) + len(after) + skip_bytes
        field = struct.pack(struct_format, value)
        return data[:start] + field + data[start + len(field) :]

    return damage


def rename(old, new):
    return lambda data: data.replace(old, new)


EMBEDDING = b"token_embd.weight"
DAMAGE = {
    r"not a GGUF file": rename(b"GGUF", b"ggjt"),
    r"Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    r"version 1 of GGUF": patch(b"GGUF", 0, "<I", 1),
    r"big-endian": patch(b"GGUF", 0, ">I", 3),
    r"counts 1,099,511,627,776 tensors": patch(b"GGUF", 4, "<Q", 2**40),
    r"counts 1,099,511,627,776 keys": patch(b"GGUF", 12, "<Q", 2**40),
    r"counts 1,099,511,627,776 bytes in one string": patch(b"GGUF", 20, "<Q", 2**40),
    r"counts 1,099,511,627,776 items in 'tokenizer.ggml.tokens'": patch(
        b"ggml.tokens", 8, "<Q", 2**40
    ),
    r"longer than 48": patch(b"ggml.tokens", 16, "<Q", 2**40),
    r"has values of type 9": patch(b"ggml.tokens", 4, "<I", 9),
    r"counts 9 dimensions": patch(EMBEDDING, 0, "<I", 9),
    r"truncated: it has 0 bytes": lambda data: b"",
    r"truncated: it has 2,000 bytes, and its header goes on": lambda data: data[:2000],
    r"truncated: it has 99,000 bytes, and its header needs": lambda data: data[:99_000],
    r"stores token_embd.weight as Q8_K": patch(EMBEDDING, 20, "<I", gguf.GGMLQuantizationType.Q8_K),
    r"as type 999": patch(EMBEDDING, 20, "<I", 999),
    r"is Q4_K of shape \[260, 64\]": patch(EMBEDDING, 20, "<I", gguf.GGMLQuantizationType.Q4_K),
    r"architecture 'mamba'": rename(b"llama", b"mamba"),
    r"1000000 as its llama.block_count": patch(b"block_count", 4, "<I", 10**6),
    r"0 as its llama.attention.head_count": patch(b"head_count", 4, "<I", 0),
    r"nan as its llama.rope.freq_base": patch(b"freq_base", 4, "<f", float("nan")),
    r"lacks llama.context_length": rename(b"context_length", b"context_height"),
    r"tensor blk.1.ffn_ux.weight, for which llama has no place": rename(
        b"blk.1.ffn_up", b"blk.1.ffn_ux"
    ),
    r"blk.0.ffn_up.weight twice": rename(b"blk.1.ffn_up", b"blk.0.ffn_up"),
    r"lacks the tensor model.layers.4": patch(b"block_count", 4, "<I", 5),
    r"pre-tokenizer 'gpt-9'.*--tokenizer": rename(b"gpt-2", b"gpt-9"),
    r"tokenizer of the kind 'rwkv'": rename(b"gpt2", b"rwkv"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_broken_file_is_refused_with_its_cause(llama_gguf, tmp_path, message):
    (tmp_path / "broken.gguf").write_bytes(DAMAGE[message](llama_gguf.read_bytes()))
    with pytest.raises(InputError, match=message):
        outsize.plan(tmp_path / "broken.gguf")


def test_no_change_to_a_header_raises_anything_else(llama_gguf, tmp_path):
    data = llama_gguf.read_bytes()
    rng = np.random.default_rng(0)
    path = shutil.copy(llama_gguf, tmp_path / "changed.gguf")
    offsets = [
        *range(data.index(b"ggml.tokens")),
        *range(data.index(EMBEDDING), data.index(b"blk.1.")),
    ]
    for offset in rng.choice(offsets, 300):
        with path.open("r+b") as file:
            file.write(data[:offset] + rng.bytes(1) + data[offset + 1 : offsets[-1] + 1])
        try:
            open_model(path).index()
        except InputError as error:
            assert "\n" not in str(error)


def test_a_renamed_part_is_noticed(plain_llama, tmp_path):
    ggufs.save(plain_llama, tmp_path / "tiny.gguf", split_max_tensors=20)
    with pytest.raises(InputError, match="is part 1 of 2, which its name does not say"):
        open_model(min(tmp_path.iterdir()).rename(tmp_path / "alone.gguf")).index()
