"""--quantize rounds each matrix as the gguf library does, and random weights can be quantized."""

import math

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import outsize
from outsize.checkpoint.ggml_blocks import FORMATS
from outsize.checkpoint.quantizer import encode
from outsize.checkpoint.quantizer.layout import PlacedTensor
from outsize.checkpoint.random_weights import RandomFiles, random_file
from outsize.checkpoint.stored_tensor import Extent, StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.inference.startup.engine_builder import open_builder
from outsize.options import Options
from outsize.utils.reporter import Reporter
from tests.support import tiny


def rounded(matrix, format, transposed=False):
    """Return the values that the gguf library's quantizing leaves of a matrix."""
    kind = gguf.GGMLQuantizationType[format]
    rows = matrix.detach().float()
    rows = (rows.mT if transposed else rows).contiguous().numpy()
    values = torch.from_numpy(gguf.dequantize(gguf.quantize(rows, kind), kind))
    return values.mT if transposed else values


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_bytes_are_those_of_the_gguf_library(format, transposed, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "_TILE_VALUES", 2048)
    monkeypatch.setattr(encode, "_BAND_BYTES", 5000)
    torch.manual_seed(0)
    values = torch.randn(3, 101, 160)
    values[0] = values[0].mul(4).round()  # ties for the largest, of either sign
    values[1, :6] = torch.tensor([0.0, -0.0, 1e-42, 1e-38, 1e-7, 1e4])[:, None] * values[1, :6]
    values[1, 6, :32] = torch.tensor([127, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 126.5] * 4)
    stored = values.mT.contiguous() if transposed else values
    path = tmp_path / "values"
    path.write_bytes(stored.numpy().tobytes())
    source = StoredTensor.of(Extent.dense(str(path), 0, torch.float32, stored.shape))
    with WeightFiles([str(path)]) as files:
        rows = source.transpose(1, 2) if transposed else source
        bands = encode.encode_bands(files, "w", rows, format)
        ours = b"".join(band.numpy().tobytes() for band in bands)
    with np.errstate(all="ignore"):
        assert ours == gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[format]).tobytes()


@pytest.mark.parametrize(
    ("model_type", "quantize", "changes"),
    [
        ("gpt2", "int8", {}),
        ("gpt_oss", "int4", {}),
        ("qwen3_moe", "int4", {"moe_intermediate_size": 48}),
    ],
)
def test_each_matrix_takes_its_format_along_its_inputs(model_type, quantize, changes, tmp_path):
    plain = tiny.save_tiny(model_type, tmp_path / "model", **changes)
    options = Options(quantize=quantize, scratch=tmp_path, device="cpu")
    with open_builder(tmp_path / "model", options, Reporter()) as builder:
        planned = builder.setup.traced_model.stored, [*map(str, builder.setup.traced_model.cached)]
        offsets = [placed.offset for placed in builder.setup.traced_model.cached.values()]
        builder.setup.download()
        stored = builder.setup.traced_model.stored
    assert [t.extents[0].reads for t in planned[0].values()] == [
        t.extents[0].reads for t in stored.values()
    ]
    assert not any(offset % 4096 for offset in offsets)
    assert offsets[:-1] == sorted(offsets[:-1])
    with WeightFiles(files_of(stored.values())) as files:
        for name, wanted in plain.named_parameters():
            is_inner = ".h." in name or ".layers." in name
            transposed = is_inner and (
                model_type == "gpt2" or (model_type == "gpt_oss" and wanted.ndim == 3)
            )
            is_matrix = wanted.ndim > 1 and not name.endswith(
                ("bias", "gate.weight", "router.weight")
            )
            inputs_dim = -2 if transposed else -1
            if is_matrix and wanted.shape[inputs_dim] % 32 == 0:
                format = "Q4_0" if is_inner and quantize == "int4" else "Q8_0"
                wanted = rounded(wanted, format, transposed)
            found = torch.empty(wanted.shape)
            files.load(stored[name], found)
            assert found.equal(wanted), name


def test_a_quantized_model_scores_as_transformers_does_with_the_same_weights(tmp_path):
    plain = tiny.save_tiny("llama", tmp_path / "model")
    ids = list(range(5, 25))
    with torch.no_grad():
        for name, weight in plain.named_parameters():
            if weight.ndim == 2:
                weight.copy_(rounded(weight, "Q4_0" if ".layers." in name else "Q8_0"))
        wanted = plain(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(19), ids[1:]]
    with outsize.load(tmp_path / "model", quantize="int4", scratch=tmp_path, context=64) as model:
        assert model.score(ids[:1], ids[1:]) == pytest.approx(wanted.tolist(), abs=0.1)
        assert 0 < model._loaded.measured_peak().disk <= model.plan.planned_peak.disk


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e9])
def test_a_weight_that_no_scale_can_hold_is_refused_by_name(value, copy_of_llama, tmp_path):
    tensors = load_file(copy_of_llama / "model.safetensors")
    name = "model.layers.2.mlp.up_proj.weight"
    tensors[name][7, 9] = value
    save_file(tensors, copy_of_llama / "new.safetensors")
    with pytest.raises(InputError, match=f"{name} holds {value:g}".replace("+", r"\+")):
        outsize.load(
            copy_of_llama / "new.safetensors", quantize="int4", scratch=tmp_path, context=64
        )
    assert not list(tmp_path.glob("quantized/[!.]*"))


def test_gpt_oss_120b_fits_a_24_gib_card_and_64_gib_with_nothing_on_disk():
    plan = outsize.plan("gpt-oss-120b", hardware="rtx-4090", ram="64GiB", max_new_tokens=512)
    assert plan.fits
    assert not [part for part in plan.parts if part.tier == "disk"]
    assert plan.weights_bytes == pytest.approx(65.25e9, rel=0.01)  # its published files


def test_a_config_alone_is_planned_and_run_in_its_own_quantization(copy_of_llama):
    (copy_of_llama / "model.safetensors").unlink()
    tiny.edit_json(
        copy_of_llama / "config.json",
        quantization_config={"quant_method": "awq", "bits": 4, "group_size": 64},
    )
    with pytest.raises(InputError, match=r"is quantized already \(awq\)"):
        outsize.plan(copy_of_llama, quantize="int8")
    with outsize.load(copy_of_llama, random_weights=True, context=64) as model:
        inner = 4 * 64 * (2 * 64 + 2 * 32 + 3 * 96)
        assert model.plan.weights_bytes == inner * 18 // 32 + 4 * (model.plan.parameters - inner)
        assert all(-10 < logprob < 0 for logprob in model.score([1], [2, 3, 4]))


@pytest.mark.parametrize("format", ["Q2_K", "Q3_K", "MXFP4", "Q4_0", "Q5_0", "Q6_K", "Q8_0"])
def test_random_blocks_have_the_usual_spread_and_are_the_same_on_disk(format, tmp_path):
    placed = PlacedTensor(format, (64, 512), False, 16_380 * FORMATS[format].num_bytes)
    (extent,) = placed.tensor(random_file(format)).extents
    with RandomFiles(torch.float32) as files:
        data = torch.empty(extent.num_bytes, dtype=torch.uint8)
        files.read(extent, data)
        files.write([extent], tmp_path, Reporter())
        assert files.fetch(extent, torch.empty_like(data), direct=False).equal(data)
    values = gguf.dequantize(data.view(64, -1).numpy(), gguf.GGMLQuantizationType[format])
    assert 0.015 < values.std() < 0.025
    assert abs(values.mean()) < 0.005
