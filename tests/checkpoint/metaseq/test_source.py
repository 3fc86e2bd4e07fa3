"""metaseq's layouts give the original model's results, and every broken set of files is named."""

import os
import shutil
import sys

import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import outsize
from outsize.checkpoint.resolve import open_source
from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model.config import read_config
from outsize.utils.reporter import Reporter
from tests.checkpoint.test_formats import POINTER, Payload
from tests.support import metaseq, parity, quantized, tiny

PART = "reshard-model_part-{}.pt".format
TEXT = "the naïve  theory\n\n"


@pytest.fixture(scope="module")
def opt():
    return metaseq.tiny_opt()


@pytest.fixture(scope="module")
def references(opt):
    return [parity.reference(opt, parity.PROMPTS[0])]


@pytest.fixture
def halves(opt, tmp_path):
    return metaseq.write(opt, tmp_path / "model", parts=2)


def assert_same(path, references):
    with parity.start(parity.prepare(path), parity.CHUNKED) as engine:
        parity.assert_matches(parity.run(engine, parity.Recorder(parity.PROMPTS[0])), references[0])


@torch.no_grad()
def assert_makes_the_original(path, original):
    """Check every value, and the logits that transformers gets from the config and those values."""
    source = open_source(path, None, Reporter())
    model = AutoModelForCausalLM.from_config(read_config(source), dtype=torch.float32).eval()
    index = source.index()
    assert index.keys() == dict(original.named_parameters()).keys()
    for key, parameter in model.named_parameters():
        parameter.copy_(quantized.load(index[key]))
        assert torch.equal(parameter, original.get_parameter(key)), key
    prompt = torch.tensor(parity.PROMPTS[:1])
    parity.assert_close(model(prompt).logits, original(prompt).logits)


@pytest.mark.parametrize("parts", [1, 2, 8])
@pytest.mark.parametrize("kind", metaseq.KINDS)
def test_every_layout_makes_the_original_model(opt, tmp_path, kind, parts):
    assert_makes_the_original(metaseq.write(opt, tmp_path, kind, parts, legacy=parts == 2), opt)
    assert not {"metaseq", "omegaconf"} & set(sys.modules)


@pytest.mark.parametrize(
    ("kind", "parts"),
    [("resharded", 8), ("consolidated", 1), ("model_parallel", 2), ("restored", 2)],
)
def test_every_kind_streams(opt, references, tmp_path, kind, parts):
    assert_same(metaseq.write(opt, tmp_path, kind, parts, legacy=parts == 2), references)
    assert not {"metaseq", "omegaconf"} & set(sys.modules)


@pytest.mark.parametrize(
    ("parts", "changes"),
    [
        # As in OPT-350M.
        (1, {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
        # Part 10 comes after part 9.
        (16, {"num_attention_heads": 16, "tie_word_embeddings": False}),
    ],
)
def test_other_shapes(tmp_path, parts, changes):
    model = metaseq.tiny_opt(num_hidden_layers=1, **changes)
    path = metaseq.write(model, tmp_path, parts=parts)
    assert_same(path, [parity.reference(model, parity.PROMPTS[0])])


def files_of(path):
    return open_source(path, None, Reporter()).weight_files()


def test_what_may_name_a_checkpoint(opt, halves, caplog):
    for path in (halves, halves / PART(1), halves / "reshard.pt"):
        assert files_of(path) == [PART(0), PART(1)]
    metaseq.write(opt, halves, "consolidated")
    assert files_of(halves / PART(0)) == [PART(0), PART(1)]
    assert files_of(halves) == ["consolidated.pt"]
    assert "Reading consolidated.pt" in caplog.text


def tokenizer_of(model, folder=None):
    source = open_source(model, None, Reporter())
    files = open_source(folder, None, Reporter()) if folder else source
    return Tokenizer(files, read_config(source), own=not folder, random_weights=False)


@pytest.mark.parametrize("form", ["beside", "renamed", "unified", "elsewhere"])
def test_the_tokenizer_is_metaseqs_and_a_prompt_starts_with_token_2(halves, tmp_path, form):
    vocabulary = halves / "gpt2-vocab.json"
    merges = halves / "gpt2-merges.txt"
    plain = tokenizers.ByteLevelBPETokenizer(str(vocabulary), str(merges))
    if form == "unified":
        plain.save(str(halves / "gpt2-unified.json"))
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b" \r\n") + b"\r\n")
    for path in (vocabulary, merges):
        if form == "renamed":
            path.rename(halves / path.name.removeprefix("gpt2-"))
        elif form != "beside":
            path.rename(tmp_path / path.name)
    tokenizer = tokenizer_of(halves, tmp_path / vocabulary.name if form == "elsewhere" else None)
    token_ids = tokenizer.encode(TEXT, raw=False, max_num_tokens=99)
    assert token_ids == [2, *plain.encode(TEXT).ids]
    assert tokenizer.decode([*token_ids, 1, 271]) == TEXT
    assert tokenizer.special_ids() == {"bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}


def test_a_tokenizer_that_is_absent_or_half_there(halves):
    (halves / "gpt2-merges.txt").unlink()
    with pytest.raises(InputError, match=r"lacks gpt2-merges\.txt"):
        tokenizer_of(halves)
    (halves / "gpt2-vocab.json").unlink()
    with pytest.raises(InputError, match=r"gpt2-vocab\.json .* --tokenizer facebook/opt-125m"):
        tokenizer_of(halves).encode(TEXT, raw=True, max_num_tokens=99)


def test_mpt_names_a_tokenizer_class_that_has_no_slow_form(tmp_path):
    tiny.tiny_model("mpt", vocab_size=260).config.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "GPTNeoXTokenizer", "add_prefix_space": false, "bos_token": "<end>", '
        '"eos_token": "<end>", "unk_token": "<end>", "model_max_length": 8192}'
    )
    plain = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer = tokenizer_of(tmp_path)
    assert tokenizer.encode(TEXT, raw=True, max_num_tokens=99) == plain.encode(TEXT).ids
    assert tokenizer.eos_id == plain.token_to_id("<end>")


def test_training_starts_from_parts_and_saves_what_transformers_loads(tmp_path):
    model = metaseq.tiny_opt(dropout=0.0)
    ids = torch.tensor(parity.PROMPTS[:1])
    path = metaseq.write(model, tmp_path / "model", parts=2)
    with outsize.Trainer(path, lr=1e-3, device="cpu") as trainer:
        assert trainer.step(ids).loss == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
        trainer.save(tmp_path / "out")
        loss = trainer.step(ids).loss
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loss == pytest.approx(saved(ids, labels=ids).loss.item(), abs=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("the") == [2, 261]


class Harmless:
    """Writes a file if it is ever unpickled, by a call that is not refused outright."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return torch.save, (1, str(self.path))


@pytest.mark.parametrize("legacy", [False, True])
def test_nothing_that_a_pickle_names_is_called(opt, tmp_path, legacy):
    ran = tmp_path / "ran"
    metaseq.write(
        opt, tmp_path, legacy=legacy, edit=lambda state: state.update(extra_state=Harmless(ran))
    )
    assert open_source(tmp_path, None, Reporter()).index()
    metaseq.write(
        opt, tmp_path, legacy=legacy, edit=lambda state: state.update(extra_state=Payload(ran))
    )
    with pytest.raises(InputError, match="mkdir"):
        outsize.load(tmp_path)
    assert not ran.exists()


def edited(edit):
    return lambda folder, opt: metaseq.write(opt, folder, parts=2, edit=edit)


def setting(**changes):
    return edited(lambda state: vars(state["cfg"]["model"]).update(changes))


def stranger(parts=2, edit=None, **changes):
    """Return damage that replaces part 1 with that of another checkpoint."""

    def swap(folder, opt):
        other = metaseq.write(
            metaseq.tiny_opt(**changes), folder.parent / "other", parts=parts, edit=edit
        )
        (other / PART(1)).replace(folder / PART(1))

    return swap


def copied(source, name):
    return lambda folder, opt: shutil.copy(folder / source, folder / name)


def removed(name):
    return lambda folder, opt: (folder / name).unlink()


def raw_shards(folder, opt):
    for part in range(2):
        (folder / PART(part)).unlink()
        for shard in range(2):
            state = {
                "model": {"flat_param_0": torch.ones(9)},
                "shard_metadata": {"param_metadata": []},
            }
            torch.save(state, folder / f"checkpoint_last-model_part-{part}-shard{shard}.pt")


DAMAGE = {
    r"lacks reshard-model_part-1\.pt, of the model's 2 parts": removed(PART(1)),
    r"lacks reshard-model_part-0\.pt": removed(PART(0)),
    r"part-1\.pt is a copy of reshard-model_part-0": copied(PART(0), PART(1)),
    r"part-01\.pt and .*part-1\.pt .* both part 1": copied(PART(1), PART("01")),
    r"has reshard-model_part-2\.pt, and the model's last part is 1": copied(PART(1), PART(2)),
    r"both other\.pt and reshard-model_part-\*\.pt": copied(PART(1), "other.pt"),
    r"same checkpoint: decoder_layers is 2 in one and 1": stranger(num_hidden_layers=1),
    r"same checkpoint: decoder\.embed_tokens\.weight is \[136, 64\].*\[68, 64\]": stranger(parts=4),
    r"same checkpoint: the training step": stranger(
        edit=lambda state: state["optimizer_history"][0].update(num_updates=1)
    ),
    r"same checkpoint: their copies": stranger(
        edit=lambda state: state["model"]["decoder.embed_positions.weight"].normal_()
    ),
    r"sets no_scale_embedding to False": setting(no_scale_embedding=False),
    r"sets decoder_learned_pos to False": setting(decoder_learned_pos=False),
    r"sets activation_fn to swiglu": setting(activation_fn="swiglu"),
    r"its cfg has only 1 layers": setting(decoder_layers=1),
    r"does not state decoder_layers": edited(lambda state: state.pop("cfg")),
    r"holds decoder\.layers\.0\.ffn_layernorm": edited(
        lambda state: state["model"].update(
            {"decoder.layers.0.ffn_layernorm.weight": torch.ones(4)}
        )
    ),
    r"lacks the tensor model\.decoder\.layers\.1\.fc2\.bias": edited(
        lambda state: state["model"].pop("decoder.layers.1.fc2.bias")
    ),
    r"flat FSDP.*reshard_fsdp --input '.*part-0-shard\*\.pt' "
    r"--output \S*reshard-model_part-0\.pt": raw_shards,
    r"flat FSDP.*convert_to_singleton": edited(
        lambda state: state.update(model={"flat_param_0": torch.ones(9)})
    ),
    r"raw PyTorch format, and not from metaseq": edited(
        lambda state: state.update(model={"wte": torch.ones(9)})
    ),
    r"part-1\.pt is truncated": lambda folder, opt: os.truncate(folder / PART(1), 50_000),
    r"part-1\.pt is a Git LFS pointer": lambda folder, opt: (folder / PART(1)).write_bytes(POINTER),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_broken_checkpoint_is_refused_with_its_cause(opt, halves, message):
    DAMAGE[message](halves, opt)
    with pytest.raises(InputError, match=message):
        outsize.load(halves)
