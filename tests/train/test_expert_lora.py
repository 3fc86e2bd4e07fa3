"""Adapters on hybrids, latent attention and stacked experts, against PEFT."""

import math

import peft
import pytest
import torch
from peft.tuners.lora import ParamWrapper

from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.train.strategy import TrainBatch
from tests.cli.test_convert import assert_same_weights, convert
from tests.support import gguf_models, ggufs, parity, tiny, training
from tests.support.marks import slow
from tests.train.test_lora import save_adapter


def in_our_names(adapted, tensors):
    """Rename PEFT's factors of experts, and unflatten them as its `get_delta_weight` does."""
    tensors = dict(tensors)
    for name, module in adapted.base_model.model.named_modules():
        if isinstance(module, ParamWrapper):
            a, b = (tensors.pop(f"{name}.lora_{factor}.weight") for factor in "AB")
            owner, count = name.replace(".base_layer", ""), module.num_experts
            tensors[f"{owner}.lora_A.{module.parameter_name}"] = a.unflatten(0, (count, -1))
            b = b.unflatten(1, (-1, count)).permute(2, 0, 1)
            tensors[f"{owner}.lora_B.{module.parameter_name}"] = b
    return tensors


@pytest.mark.parametrize(
    "case",
    [
        ("qwen3_5_moe_text", "everything", training.MIXED),
        ("deepseek_v3", "everything", training.ON_DISK),
        *slow(
            ("deepseek_v3", None, training.MIXED),
            ("qwen3_moe", "down_proj", training.RESIDENT),
            ("qwen3_moe", "q_proj,gate_proj,up_proj", training.MIXED),
            ("gpt_oss", "experts", training.MIXED),  # Its stacks are transposed.
            ("nemotron_h", "experts", training.MIXED),  # Its experts have no gate.
        ),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_gradients_and_the_saved_adapter_match_peft(case, tmp_path):
    model_type, targets, placement = case
    model = training.save_tiny(model_type, tmp_path / "model")
    setup = training.prepare(tmp_path / "model", lora=4, lora_alpha=6, lora_targets=targets)
    assert bool(setup.lora.stacks) == bool(targets)
    for name in ("start", "end"):
        (tmp_path / name).mkdir()
    with training.start(setup, placement) as run:
        run.export(tmp_path / "start")
        outcome = training.train(run, setup, 3, tmp_path)
        run.export(tmp_path / "end")

    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "start", is_trainable=True)
    losses, norms, *tensors = training.reference(adapted, 3)
    renamed = [in_our_names(adapted, training.without_peft_names(each)) for each in tensors]
    expected = training.Outcome(losses, norms, *renamed)
    assert expected.start.keys() == setup.units.trained.keys()
    training.assert_matches(outcome, expected, drift=2e-3)

    ours = peft.PeftModel.from_pretrained(
        training.load(model_type, tmp_path / "model"), tmp_path / "end"
    )
    loaded = in_our_names(ours, training.without_peft_names(dict(ours.named_parameters())))
    assert all(loaded[name].equal(values) for name, values in outcome.weights.items())


@pytest.mark.parametrize("name", ["qwen3.5 moe", *slow("deepseek v3")])
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_an_adapter_on_a_quantized_gguf_matches_peft(name, tmp_path):
    model = gguf_models.model_of(name)
    path = ggufs.save(model, tmp_path / "model.gguf", "Q8_0")
    setup = training.prepare(path, lora=4, lora_targets="everything")
    with training.start(setup, training.MIXED) as run:
        run.export(tmp_path)
        outcome = training.train(run, setup, 2, tmp_path)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
    losses, norms, *tensors = training.reference(adapted, 2)
    renamed = [in_our_names(adapted, training.without_peft_names(each)) for each in tensors]
    training.assert_matches(outcome, training.Outcome(losses, norms, *renamed), drift=2e-3)


@pytest.mark.parametrize("model_type", ["qwen3_moe", *slow("gpt_oss")])
def test_pefts_adapter_on_experts_runs_and_merges(model_type, tmp_path):
    adapted = save_adapter(
        tiny.save_tiny(model_type, tmp_path / "model"),
        tmp_path / "adapter",
        target_modules=["q_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        rank_pattern={"experts.down_proj": 2},
    )
    references = [parity.reference(adapted.base_model.model, prompt) for prompt in parity.PROMPTS]
    builder = parity.prepare(tmp_path / "model", adapter=tmp_path / "adapter")
    parity.assert_parity(builder, references, (parity.RESIDENT, parity.LAYER_MAJOR))

    merged = convert(tmp_path / "model", tmp_path / "merged", adapter=tmp_path / "adapter")
    assert_same_weights(merged, adapted.merge_and_unload(), atol=1e-6)


@pytest.mark.parametrize("quantize", ["none", *slow("int8")])
def test_only_the_routed_experts_are_read(quantize, tmp_path):
    folder = tmp_path / "model"
    model = training.save_tiny("qwen3_moe", folder, num_experts=16, moe_intermediate_size=32)
    setup = training.prepare(folder, lora=4, quantize=quantize)
    input_ids = torch.tensor([[5, 9, 7]])
    router_logits = model(input_ids, output_router_logits=True).router_logits
    top_k = model.config.num_experts_per_tok
    num_routed = sum(len(logits.topk(top_k).indices.unique()) for logits in router_logits)
    assert num_routed < 16 * len(router_logits) / 2

    fetched = []
    with training.start(setup, training.ON_DISK) as run, pytest.MonkeyPatch.context() as patch:
        fetch = WeightFiles.fetch

        def record(files, extent, *args, **kwargs):
            fetched.append(extent.shape)
            return fetch(files, extent, *args, **kwargs)

        patch.setattr(WeightFiles, "fetch", record)
        step = run.step(TrainBatch(input_ids, input_ids), training.LR)
    values_read = sum(math.prod(shape) for shape in fetched if len(shape) == 3)
    expert_values = 3 * 32 * model.config.hidden_size
    tolerance = 1e-5 if quantize == "none" else 0.1
    assert values_read == pytest.approx(2 * num_routed * expert_values, rel=tolerance)
    assert step.loss == pytest.approx(model(input_ids, labels=input_ids).loss.item(), rel=tolerance)


def test_an_adapter_on_other_parameters_is_refused(tmp_path):
    model = tiny.save_tiny("qwen3_moe", tmp_path / "model")
    save_adapter(model, tmp_path / "adapter", target_modules=[], target_parameters=["gate.weight"])
    with pytest.raises(InputError, match="reads only those of experts"):
        parity.prepare(tmp_path / "model", adapter=tmp_path / "adapter")


def test_a_dense_model_has_no_experts_to_adapt(llama):
    with pytest.raises(InputError, match=r"has experts, .* q_proj, k_proj"):
        training.prepare(llama, lora=4, lora_targets="experts")
