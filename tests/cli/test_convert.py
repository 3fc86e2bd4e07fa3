"""What `convert` writes is what transformers and PEFT would have, and is whole or absent."""

import errno
import json
import re
import shutil
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from outsize.checkpoint.weight_files import WeightFile
from outsize.cli.convert import convert as command
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.options import Options
from outsize.tools.convert.staged_output import StagedOutput
from tests.checkpoint.test_formats import LAYOUTS, NORM, rewrite, save_legacy, take_tensors
from tests.support import metaseq, parity, tiny


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr("outsize.tools.convert.tensor_copier._RUN_VALUES", 1500)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "place" / "out"


def convert(model, out, **options):
    command(str(model), Options(**options), out, yes=True, as_json=True)
    loaded, notes = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not notes["missing_keys"]
    return loaded.eval()


def assert_same_weights(model, expected, atol=0):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=atol)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_metaseq_parts_become_shards_with_a_tokenizer(tmp_path, out, capsys):
    opt = metaseq.tiny_opt().half()
    source = metaseq.write(opt, tmp_path / "model", "resharded", 8)
    before = contents(source)
    with mock.patch("outsize.checkpoint.safetensors_writer._SHARD_BYTES", 60_000):
        assert_same_weights(convert(source, out), opt)
    assert (out / "model.safetensors.index.json").exists()
    assert AutoTokenizer.from_pretrained(out).encode("the") == [2, 261]
    assert GenerationConfig.from_pretrained(out).eos_token_id == 2
    assert contents(source) == before
    assert list(out.parent.iterdir()) == [out]
    report = json.loads(capsys.readouterr().out)
    assert report["weights_bytes"] == 2 * opt.num_parameters()
    assert (
        report["planned_peak"]["disk"]
        >= report["measured_peak"]["disk"]
        == sum(map(len, contents(out).values()))
    )


@pytest.mark.parametrize("layout", ["sharded pickles", "legacy views"])
def test_pickles_into_a_folder_that_exists(copy_of_llama, plain_llama, out, layout):
    LAYOUTS[layout](take_tensors(copy_of_llama), copy_of_llama)
    out.mkdir(parents=True)
    assert_same_weights(convert(copy_of_llama, out), plain_llama)
    small = {
        path.name for path in copy_of_llama.iterdir() if not path.name.startswith("pytorch_model")
    }
    assert {path.name for path in out.iterdir()} == {"model.safetensors", *small}


def test_old_keys_a_tie_and_a_masks_constant_in_float16(tmp_path, out):
    model = tiny.save_tiny("gpt2", tmp_path / "model", tie_word_embeddings=True)
    tensors = {
        name.removeprefix("transformer."): tensor
        for name, tensor in take_tensors(tmp_path / "model").items()
    }
    tensors |= {"lm_head.weight": tensors["wte.weight"], "h.0.attn.masked_bias": torch.tensor(-1e9)}
    save_legacy(tensors, tmp_path / "model/pytorch_model.bin")
    assert_same_weights(convert(tmp_path / "model", out, dtype="float16"), model.half())
    assert "lm_head.weight" not in load_file(out / "model.safetensors")


def adapted(model, folder, targets, **settings):
    config = peft.LoraConfig(
        r=4, lora_alpha=12, target_modules=targets, init_lora_weights=False, **settings
    )
    tuned = peft.get_peft_model(model, config).eval()
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


@pytest.mark.parametrize(
    ("model_type", "targets", "settings"),
    [
        (
            "llama",
            "all-linear",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
        ),
        ("gpt2", ["c_attn", "c_fc"], {"fan_in_fan_out": True}),
        ("mixtral", ["q_proj", "o_proj"], {}),
        ("opt", ["q_proj", "fc2"], {}),
    ],
)
def test_an_adapter_merges_as_in_peft(tmp_path, out, model_type, targets, settings):
    if model_type == "opt":
        metaseq.write(model := metaseq.tiny_opt(), tmp_path / "model", parts=2)
    else:
        model = tiny.save_tiny(model_type, tmp_path / "model")
    expected = adapted(model, tmp_path / "lora", targets, **settings).merge_and_unload()
    assert_same_weights(
        convert(tmp_path / "model", out, adapter=tmp_path / "lora"), expected, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tmp_path, out):
    model = tiny.save_tiny("llama", tmp_path / "model", tie_word_embeddings=True)
    tuned, ids = adapted(model, tmp_path / "lora", ["lm_head"]), torch.tensor(parity.PROMPTS[:1])
    with torch.no_grad():
        parity.assert_close(
            convert(tmp_path / "model", out, adapter=tmp_path / "lora")(ids).logits,
            tuned(ids).logits,
        )


def test_an_adapter_of_another_model_is_refused(llama, tmp_path, out):
    adapted(tiny.tiny_model("llama", intermediate_size=48), tmp_path / "lora", ["up_proj"])
    with pytest.raises(InputError, match=r"up_proj\.lora_B\.weight has shape \[48, 4\]"):
        convert(llama, out, adapter=tmp_path / "lora")


def test_an_overflow_is_refused_and_auto_keeps_each_type(copy_of_llama, out):
    rewrite(
        copy_of_llama, lambda t: t | {NORM: t[NORM].index_fill(0, torch.tensor(5), -7e4).bfloat16()}
    )
    with pytest.raises(
        InputError, match=r"model\.norm\.weight holds -70144, and float16 ends at 65504"
    ):
        convert(copy_of_llama, out, dtype="float16")
    assert not list(out.parent.iterdir())
    convert(copy_of_llama, out)
    torch.testing.assert_close(
        *(load_file(f / "model.safetensors") for f in (out, copy_of_llama)), rtol=0, atol=0
    )


@pytest.mark.parametrize("short", ["ram", "disk", "free"])
def test_too_little_is_said_before_any_weight_is_read(llama, out, monkeypatch, short):
    with monkeypatch.context() as patch:
        patch.setattr(WeightFile, "read", None)
        if short == "free":
            patch.setattr(
                shutil,
                "disk_usage",
                lambda path, real=shutil.disk_usage: real(path)._replace(free=1000),
            )
        with pytest.raises(
            BudgetError, match="is free at --out" if short == "free" else f"Give it --{short}"
        ) as error:
            convert(llama, out, **{} if short == "free" else {short: "1MiB"})
    assert not list(out.parent.iterdir())
    if short != "free":
        convert(llama, out, **{short: re.search(r"(\w+)\.$", str(error.value))[1]})


def test_a_folder_that_holds_something_is_left_alone(llama, tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "mine")
    before = contents(llama) | contents(tmp_path)
    for out in (llama, tmp_path, tmp_path / "mine", tmp_path / "mine/below"):
        with pytest.raises(InputError, match="Choose an empty or new folder"):
            convert(llama, out)
    assert contents(llama) | contents(tmp_path) == before


def test_a_full_disk_leaves_nothing(llama, out):
    with (
        mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")),
        pytest.raises(OutsizeError, match="No space left"),
    ):
        convert(llama, out)
    assert not list(out.parent.iterdir())


def test_a_second_process_is_refused_and_a_killed_ones_draft_is_cleared(
    llama, plain_llama, out, tmp_path
):
    draft = StagedOutput(out)
    with draft.claimed():
        (draft.folder / "model-00001-of-00002.safetensors").write_text("half")
        with pytest.raises(InputError, match="Another process"):
            convert(llama, out)
        shutil.copytree(out.parent, tmp_path / "as killed")
    assert not (tmp_path / "as killed/out").exists()
    assert_same_weights(convert(llama, tmp_path / "as killed/out"), plain_llama)
    assert [path.name for path in (tmp_path / "as killed").rglob("*.safetensors")] == [
        "model.safetensors"
    ]
