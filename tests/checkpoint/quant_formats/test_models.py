"""Whole quantized models, against transformers on the decoded weights."""

import itertools
import json
import re
from unittest import mock

import pytest
import torch

import outsize
from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.planner.inputs import ShardSpec
from outsize.planner.plan import Tier
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.support import parity, quantized, tiny
from tests.support.gpu_double import GpuDouble
from tests.support.parity import Placement
from tests.support.quantized import FORMATS, named

MIXED = Placement((Tier.DISK, Tier.RAM), io="cached")
SLAB_BYTES = 2500


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    tiny.tiny_model("llama", num_hidden_layers=1).save_pretrained(folder)
    return folder


def assert_matches(folder, model, placements=(parity.RESIDENT, parity.STREAMED)):
    builder = parity.prepare(folder, slab_bytes=SLAB_BYTES)
    parity.assert_parity(builder, [parity.reference(model, parity.PROMPTS[0])], placements)


@pytest.mark.parametrize("format", FORMATS)
def test_llama(plain, format, tmp_path):
    assert_matches(tmp_path, quantized.quantize_projections(plain, tmp_path, format))


def test_experts_stored_one_by_one(tmp_path):
    tiny.tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path / "plain")
    model = quantized.quantize_projections(tmp_path / "plain", tmp_path, "gptq")
    assert_matches(tmp_path, model, [MIXED])


@pytest.mark.parametrize("model_type", ["gemma4_text", "llama4_text"])
def test_experts_that_transformers_has_no_rule_to_stack(model_type, tmp_path):
    settings, make = FORMATS["modelopt-nvfp4"]
    is_transposed = model_type == "llama4_text"

    def replace(key, stack):
        module, _, name = key.rpartition(".")
        if not module.endswith("experts") or stack.ndim != 3:
            return None
        num_experts, outputs, inputs = (stack.mT if is_transposed else stack).shape
        names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        values, tensors = [], {}
        for expert, part in itertools.product(range(num_experts), names):
            matrix = make(outputs // len(names), inputs)
            values.append(matrix.values)
            tensors |= named(f"{module}.{expert}.{part}", matrix.tensors)
        values = torch.cat(values).view(num_experts, outputs, inputs)
        return values.mT if is_transposed else values, tensors

    tiny.tiny_model(model_type).save_pretrained(tmp_path / "plain")
    model = quantized.quantize(tmp_path / "plain", tmp_path, settings, replace)
    assert any(".experts.1.up_proj" in key for key in CheckpointSource("", tmp_path).index())
    assert_matches(tmp_path, model, [MIXED])


def test_deepseek_v4_with_fp4_experts(tmp_path):
    def replace(key, tensor):
        if ".experts." in key:
            values, tensors = quantized.deepseek_fp4(*tensor.shape)
        elif re.search(r"(wq_.|wo_.|_proj)\.weight$", key) and tensor.ndim == 2:
            values, tensors = FORMATS["deepseek-fp8"].make(*tensor.shape)
        else:
            return None
        return values, named(key.removesuffix(".weight"), tensors)

    tiny.tiny_model("deepseek_v4").save_pretrained(tmp_path / "plain")
    settings = FORMATS["deepseek-fp8"].settings
    model = quantized.quantize(tmp_path / "plain", tmp_path, settings, replace)
    assert outsize.plan(tmp_path).weights_bytes < outsize.plan(tmp_path / "plain").weights_bytes / 2
    assert_matches(tmp_path, model, [MIXED])


def test_gpt_oss(tmp_path):
    def replace(key, tensor):
        if key.endswith("_proj"):
            experts, inputs, outputs = tensor.shape
            values, tensors = quantized.fp4(experts * outputs, inputs)
            blocks = tensors["weight_packed"].view(experts, outputs, -1, 16)
            scales = tensors["weight_scale"].view(blocks.shape[:3])
            stored = {f"{key}_blocks": blocks, f"{key}_scales": scales}
            return values.view(experts, outputs, inputs).mT, stored

    original = tiny.tiny_model("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])
    original.save_pretrained(tmp_path / "plain")
    model = quantized.quantize(tmp_path / "plain", tmp_path, {"quant_method": "mxfp4"}, replace)
    assert_matches(tmp_path, model)


def test_gpt2_whose_matrices_are_transposed(tmp_path):
    def replace(key, tensor):
        if ".c_" in key and tensor.ndim == 2:
            values, tensors = quantized.gptq(*tensor.T.shape)
            return values.T, named(key.removesuffix(".weight"), tensors)

    tiny.tiny_model("gpt2", n_layer=1).save_pretrained(tmp_path / "plain")
    model = quantized.quantize(tmp_path / "plain", tmp_path, FORMATS["gptq"].settings, replace)
    assert_matches(tmp_path, model, [MIXED])


def test_each_rank_reads_its_slice(plain, tmp_path):
    """With 48 inputs each, the ranks share a group."""
    model = quantized.quantize_projections(plain, tmp_path, "gptq")
    whole = parity.prepare(tmp_path, slab_bytes=SLAB_BYTES).setup.traced_model
    for rank in range(2):
        part = whole.for_shard(ShardSpec(rank=rank, ranks=2))
        for name, dim in (("self_attn.q_proj", 0), ("mlp.up_proj", 0), ("mlp.down_proj", 1)):
            key = f"model.layers.0.{name}.weight"
            (matrix,) = part.matrices[key]
            values = quantized.load(StoredTensor(matrix.shape, matrix.slabs))
            assert torch.equal(values, model.get_parameter(key).chunk(2, dim)[rank])
        assert part.weights_bytes < 0.6 * whole.weights_bytes


def test_an_old_repo_on_the_hub_is_planned_from_its_headers(hub, plain, tmp_path):  # noqa: F811
    hub.folder = tmp_path / "repo"
    quantized.quantize_projections(plain, hub.folder, "gptq-act-order")
    settings = FORMATS["gptq-act-order"].settings
    (hub.folder / "quantize_config.json").write_text(json.dumps(settings))
    tiny.edit_json(hub.folder / "config.json", quantization_config=None)
    plan = outsize.plan("org/model", **hub.options)
    assert plan.download_bytes == sum(
        path.stat().st_size for path in hub.folder.glob("*.safetensors")
    )
    assert plan.weights_bytes == outsize.plan(hub.folder).weights_bytes < plan.download_bytes


def test_bitsandbytes_on_the_hub_is_planned_without_its_weights(hub, llama, tmp_path):  # noqa: F811
    hub.folder = tmp_path / "repo"
    quantized.quantize_projections(llama, hub.folder, "nf4-nested")
    plan = outsize.plan("org/model", **hub.options)
    assert plan.weights_bytes == outsize.plan(hub.folder).weights_bytes < plan.download_bytes


def test_on_a_gpu(plain, tmp_path):
    model = quantized.quantize_projections(plain, tmp_path, "gptq-act-order")
    references = [parity.reference(model, parity.PROMPTS[0])]
    gpu = GpuDouble()
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        builder = parity.prepare(tmp_path, gpu, SLAB_BYTES)
        with gpu:
            parity.assert_parity(builder, references, [Placement((Tier.DISK, Tier.RAM, Tier.VRAM))])
