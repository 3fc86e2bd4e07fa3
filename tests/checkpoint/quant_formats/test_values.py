"""Each format's values, whole and in any part."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from outsize.checkpoint.slabs import cut
from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model.config import read_config
from tests.peers.makers_check import KEPT, SAMPLE_STEP, SAMPLES
from tests.support import quantized, tiny
from tests.support.quantized import FORMATS, load, named, write


def index(folder):
    return CheckpointSource("model", Path(folder)).index()


def assert_reads(folder, settings, matrices):
    tensors = {}
    for stem, matrix in matrices.items():
        tensors |= named(stem, matrix.tensors)
    stored = index(write(folder, settings, tensors))
    for stem, matrix in matrices.items():
        assert torch.equal(load(stored[f"{stem}.weight"]), matrix.values)


@pytest.mark.parametrize("name", KEPT)
def test_a_makers_own_file_has_the_values_that_it_decodes(name, tmp_path):
    path = SAMPLES / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        notes = json.loads(file.metadata()["notes"])
    tensors = load_file(path)
    expected = tensors.pop("decoded").float()
    stored = index(write(tmp_path, notes["settings"], tensors))["layer.weight"]
    values = load(stored).flatten()[::SAMPLE_STEP]
    # One library decodes in bfloat16, and the other multiplies its two scales first.
    rounding = {"nvfp4": 2**-7, "modelopt-nvfp4": 2**-22}.get(name, 0)
    torch.testing.assert_close(
        values, expected, rtol=rounding, atol=0, msg=f"differs from {notes['maker']}"
    )


@pytest.mark.parametrize("format", FORMATS)
def test_any_part_has_the_values_of_the_whole(format, tmp_path):
    settings, make = FORMATS[format]
    torch.manual_seed(0)
    values, tensors = make(96, 160)
    stored = index(write(tmp_path, settings, named("m", tensors)))["m.weight"]
    assert torch.equal(load(stored), values)
    rng = random.Random(0)
    num_rows, num_columns = values.shape
    for _ in range(12):
        top, bottom = sorted(rng.sample(range(num_rows + 1), 2))
        left, right = sorted(rng.sample(range(num_columns + 1), 2))
        part = stored.narrow(0, top, bottom - top).narrow(1, left, right - left)
        assert torch.equal(load(part), values[top:bottom, left:right])

    slabs = list(cut(stored.extents[0], 3000))
    assert len(slabs) > 1
    for slab in slabs:
        levels, _ = slab.reads[0]
        assert not levels.pitch, "each slab is one run of the file"
    assert torch.equal(load(StoredTensor(stored.shape, tuple(slabs))), values)


def test_gptq_modules_may_have_bits_and_groups_of_their_own(tmp_path):
    settings = quantized.gptq_settings(dynamic={"+:b": {"bits": 8, "group_size": 64}, "-:c": {}})
    assert_reads(
        tmp_path,
        settings,
        {"a": quantized.gptq(32, 128), "b": quantized.gptq(32, 128, bits=8, group=64)},
    )


@pytest.mark.parametrize(("packing", "less"), [("auto_round:auto_gptq", 1), ("auto_round", 0)])
def test_auto_round_layers_may_have_bits_of_their_own(packing, less, tmp_path):
    extra_config = {"b": {"bits": 8, "group_size": 64}, "c": {"bits": 16, "data_type": "fp"}}
    settings = FORMATS["auto-round"].settings
    settings = settings | {"packing_format": packing, "extra_config": extra_config}
    matrices = {
        "a": quantized.gptq(32, 128, less=less),
        "b": quantized.gptq(32, 128, bits=8, group=64, less=less),
    }
    assert_reads(tmp_path, settings, matrices)


def test_modelopt_layers_may_mix_fp8_and_nvfp4(tmp_path):
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    matrices = {"a": FORMATS["fp8-tensor"].make(32, 64), "b": quantized.modelopt_nvfp4(32, 64)}
    assert_reads(tmp_path, settings, matrices)


def test_each_module_has_the_scheme_that_names_it_most_closely(tmp_path):
    """The shapes of these two do not tell them apart."""
    settings = quantized.compressed_settings("pack-quantized", num_bits=4, group_size=64)
    settings["config_groups"]["wider"] = {
        "targets": ["re:.*down"],
        "weights": {"num_bits": 8, "group_size": 32},
    }
    matrices = {
        "a.up": quantized.packed_integers(8, 128, 4, 64),
        "a.down": quantized.packed_integers(8, 64, 8, 32),
    }
    assert_reads(tmp_path, settings, matrices)


def test_awq_scales_of_an_activation_divide_the_next_matrix(tmp_path):
    values, tensors = quantized.awq(32, 64)
    divisors = (1 + torch.rand(64)).half()
    tensors = named("ffn.down_proj", tensors) | {"ffn.act.scales": divisors}
    stored = index(write(tmp_path, FORMATS["awq"].settings, tensors))
    assert torch.equal(load(stored["ffn.down_proj.weight"]), values / divisors)


def test_stacked_fp8_experts_each_have_their_own_blocks(tmp_path):
    settings, make = FORMATS["fp8-blocks"]
    experts = [make(40, 64) for _ in range(3)]
    tensors = {
        "up": torch.stack([expert.tensors["weight"] for expert in experts]),
        "up_scale_inv": torch.stack([expert.tensors["weight_scale_inv"] for expert in experts]),
    }
    stored = index(write(tmp_path, settings, tensors))["up"]
    assert torch.equal(load(stored), torch.stack([expert.values for expert in experts]))


@pytest.mark.parametrize(
    ("format", "file", "fields"),
    [
        (
            "gptq-act-order",
            "quantize_config.json",
            {"bits": 4, "group_size": 32, "desc_act": True, "sym": True},
        ),
        (
            "awq",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
        ),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_an_old_repo_has_its_settings_in_a_file_of_their_own(format, file, fields, tmp_path):
    (tmp_path / file).write_text(json.dumps(fields))
    assert_reads(tmp_path, None, {"m": FORMATS[format].make(32, 64)})


def test_transformers_is_told_of_no_quantization(tmp_path):
    settings = FORMATS["fbgemm"].settings
    write(tmp_path, None, {}, {"model_type": "gemma3"})
    tiny.edit_json(tmp_path / "config.json", text_config={"quantization_config": settings})
    source = CheckpointSource("model", tmp_path)
    assert source.config_fields()["quantization_config"] == settings
    assert "quant" not in read_config(source).to_json_string()
