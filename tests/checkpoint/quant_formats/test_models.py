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
from outsize.model.meta_model import MetaModel
from outsize.model.weight_mapping import match_tensors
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
    index = CheckpointSource("model", tmp_path).index()
    stacks = {name: value for name, value in model.named_parameters() if ".experts." in name}
    assert stacks and not stacks.keys() & index.keys()
    matched = match_tensors(MetaModel(model.config, torch.float32), index, stacks, "model")
    for name, stack in stacks.items():
        assert torch.equal(quantized.load(matched[name]), stack)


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


_IGNORING_ATTENTION = {"ignore": ["lm_head", "model.language_model.layers.0.self_attn*"]}
_MIXED_LAYERS = {
    "model.layers.0.mlp.experts": {"quant_algo": "NVFP4"},
    "model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"},
}


@pytest.mark.parametrize(
    ("experts", "others", "more_settings"),
    [
        ("deepseek-fp8", {"_proj": "deepseek-fp8"}, {}),
        ("deepseek-fp4", {"_proj": "deepseek-fp8"}, {"expert_dtype": "fp4"}),
        ("modelopt-nvfp4", {}, _IGNORING_ATTENTION),
        ("pack", {"q_proj": "pack"}, {"ignore": ["re:.*self_attn\\.[kvo]"]}),
        (
            "modelopt-nvfp4",
            {"o_proj": "fp8-tensor"},
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED_LAYERS},
        ),
    ],
)
def test_a_config_alone_is_planned_as_its_weights_are(experts, others, more_settings, tmp_path):
    def replace(key, tensor):
        stem = key.removesuffix(".weight")
        formats = [format for ending, format in others.items() if stem.endswith(ending)]
        if ".experts." in key or formats:
            values, tensors = FORMATS[experts if ".experts." in key else formats[0]].make(
                *tensor.shape
            )
            return values, named(stem, tensors)

    original = tiny.tiny_model("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=256)
    original.save_pretrained(tmp_path / "plain")
    folder = tmp_path / "quantized"
    settings = FORMATS[experts].settings | more_settings
    quantized.quantize(tmp_path / "plain", folder, settings, replace)
    with_weights = outsize.plan(folder)
    for file in folder.glob("*.safetensors"):
        file.unlink()
    without = outsize.plan(folder)
    assert without.weights_bytes == pytest.approx(with_weights.weights_bytes, rel=0.01)
    assert without.active_bytes == pytest.approx(with_weights.active_bytes, rel=0.01)


def test_a_quantized_config_that_states_no_dtype_is_planned_in_bfloat16(tmp_path):
    config = tiny.tiny_model("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"]).config
    quantized.write(tmp_path, {"quant_method": "mxfp4"}, {}, config.to_dict() | {"dtype": None})
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    plan = outsize.plan(tmp_path)
    in_experts = 8 * 3 * 64 * 96
    assert plan.weights_bytes == in_experts * 17 // 32 + 2 * (plan.parameters - in_experts)


def test_on_a_gpu(plain, tmp_path):
    model = quantized.quantize_projections(plain, tmp_path, "gptq-act-order")
    references = [parity.reference(model, parity.PROMPTS[0])]
    gpu = GpuDouble()
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        builder = parity.prepare(tmp_path, gpu, SLAB_BYTES)
        with gpu:
            parity.assert_parity(builder, references, [Placement((Tier.DISK, Tier.RAM, Tier.VRAM))])
