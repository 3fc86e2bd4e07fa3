"""Training and loading adapters, against PEFT."""

import peft
import pytest
import torch
from safetensors.torch import load_file

import outsize
from outsize.errors import InputError
from tests.support import parity, tiny, training


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("llama", None), ("gpt2", None), ("opt", "q_proj,fc2"), ("mixtral", None)],
)
def test_lora_matches_peft(model_type, targets, tmp_path):
    model, adapter = training.save_tiny(model_type, tmp_path / "model"), tmp_path / "adapter"
    setup = training.prepare(
        tmp_path / "model", lora=4, lora_alpha=6, lora_targets=targets, max_grad_norm=0.1
    )
    adapter.mkdir()
    with training.start(setup) as run:
        run.export(adapter)
    expected = training.peft_reference(model, adapter, 10)
    assert expected.start.keys() == setup.units.trained.keys()
    for name, start in expected.start.items():  # as PEFT initialises them
        bound = 0 if "lora_B" in name else start.shape[1] ** -0.5
        assert 0.9 * bound <= start.abs().max() <= bound
    for placement in (training.RESIDENT, training.ON_DISK, training.MIXED):
        with training.start(setup, placement) as run:
            training.assert_matches(outcome := training.train(run, setup, 10, tmp_path), expected)
            run.export(adapter)
    saved = training.without_peft_names(load_file(adapter / "adapter_model.safetensors"))
    assert all(saved[name].equal(values) for name, values in outcome.weights.items())


def save_adapter(model, folder, **settings):
    torch.manual_seed(1)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | settings)
    )
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        (
            "llama",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {"up_proj": 3},
            },
        ),
        ("gpt2", {"use_rslora": True, "fan_in_fan_out": True}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "o_proj"]}),
    ],
)
def test_generation_with_an_adapter_matches_peft(model_type, settings, tmp_path):
    adapted = save_adapter(
        tiny.save_tiny(model_type, tmp_path / "model"), tmp_path / "adapter", **settings
    )
    references = [parity.reference(adapted.base_model.model, prompt) for prompt in parity.PROMPTS]
    builder = parity.prepare(tmp_path / "model", adapter=tmp_path / "adapter")
    parity.assert_parity(builder, references, (parity.RESIDENT, parity.LAYER_MAJOR))
    parity.assert_batches(builder, references)
    plain = parity.prepare(tmp_path / "model")
    assert builder.setup.bundle.identity() != plain.setup.bundle.identity()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["lm_head"]}, "holds lm_head.weight")],
)
def test_other_kinds_of_adapter_are_refused(settings, cause, llama, tmp_path):
    save_adapter(training.load("llama", llama), tmp_path, **settings)
    with pytest.raises(InputError, match=cause):
        outsize.load(llama, adapter=tmp_path)


def test_an_adapter_for_another_model_is_refused(llama, tmp_path):
    save_adapter(tiny.tiny_model("gpt2"), tmp_path / "gpt2", fan_in_fan_out=True)
    save_adapter(tiny.tiny_model("llama", hidden_size=32), tmp_path / "narrow")
    for name, cause in (
        ("gpt2", "Is it for this model"),
        ("narrow", "lora_A.weight has shape"),
        (".", "not a PEFT"),
    ):
        with pytest.raises(InputError, match=cause):
            outsize.load(llama, adapter=tmp_path / name)


def test_an_unknown_target_lists_the_known_ones(llama):
    with pytest.raises(InputError, match=r"has query, .* q_proj, k_proj"):
        outsize.Trainer(llama, lora=4, lora_targets="query")
