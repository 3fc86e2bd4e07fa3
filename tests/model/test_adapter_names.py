"""An adapter applies to a model whose layers have other names than it was trained with."""

import peft
import pytest
import torch

import outsize
from outsize.errors import InputError
from tests.support import ggufs, parity, tiny


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A multimodal Qwen3.5, its text model's GGUF, an adapter, and PEFT's answer with it."""
    folder = tmp_path_factory.mktemp("tuned")
    text_model = tiny.tiny_model("qwen3_5_text")
    config = tiny.CONFIG_MAPPING["qwen3_5"](**tiny.tiny_fields(tiny.CONFIG_MAPPING["qwen3_5"]))
    model = tiny.auto_class("llava").from_config(config).eval()
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(folder / "model")
    ggufs.save(text_model, folder / "model.gguf")
    targets = ["q_proj", "out_proj", "qkv"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    model.save_pretrained(folder / "adapter")
    with torch.no_grad():
        return folder, model(torch.tensor(parity.PROMPTS[:1])).logits[0]


@pytest.mark.parametrize("name", ["model", "model.gguf"])
def test_an_adapter_of_the_multimodal_model(tuned, name):
    folder, expected = tuned
    builder = parity.prepare(folder / name, adapter=str(folder / "adapter"))
    with parity.start(builder, parity.RESIDENT) as engine:
        recorder = parity.run(engine, parity.Recorder(parity.PROMPTS[0], new_tokens=1))
    parity.assert_close(recorder.logits, expected)


@pytest.mark.parametrize("init", ["astra", "pissa_niter_4", "something new"])
def test_an_initialization_that_may_change_the_base_is_refused(init, llama, tuned, tmp_path):
    adapter = tuned[0] / "adapter"
    (tmp_path / "adapter_model.safetensors").symlink_to(adapter / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(f'{{"init_lora_weights": "{init}"}}')
    with pytest.raises(InputError, match=f"sets init_lora_weights to {init}"):
        outsize.plan(llama, adapter=str(tmp_path))
