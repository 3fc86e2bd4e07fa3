"""Keys and tensors beyond the usual ones are applied, or refused by name."""

import math
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

import outsize
from outsize.checkpoint.resolve import open_source
from outsize.errors import InputError
from outsize.utils.reporter import Reporter
from tests.checkpoint.gguf.test_families import load
from tests.support import gguf_models, ggufs, parity

PROMPT = torch.tensor(parity.PROMPTS[1:2])


def rewritten(path, change, keys=None):
    """Copy a float32 GGUF, having `change` edit its tensors, and adding `keys`."""
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    architecture = fields["general.architecture"]
    stated = {key: value for key, value in fields.items() if key.startswith(architecture)}
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    change(tensors)
    entries = [(name, data, None) for name, data in tensors.items()]
    return ggufs.write(path.with_name("changed.gguf"), architecture, stated | (keys or {}), entries)


def one_layer(name, folder, **keys):
    model = gguf_models.model_of(name, num_hidden_layers=1)
    return ggufs.save(model, folder / "tiny.gguf", metadata=keys)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.block_size", 32),
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.logit_scale", 0.5),
        ("llama.attention.value_length", 8),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.attn_factor", 1.5),
        ("llama.rope.global.freq_base", 1e6),
    ],
)
def test_a_key_that_is_not_applied_is_refused(key, value, tmp_path):
    with pytest.raises(InputError, match=key):
        outsize.plan(one_layer("llama", tmp_path, **{key: value}))


def test_harmless_keys_pass_and_unknown_ones_are_named(tmp_path):
    keys = {"llama.logit_scale": 0.0, "llama.vision.block_count": 2, "llama.colour": "red"}
    reporter = mock.Mock(Reporter)
    open_source(one_layer("llama", tmp_path, **keys), None, reporter).index()
    [(warning,), _] = reporter.warn.call_args
    assert warning.endswith("['llama.colour'].")


@pytest.mark.parametrize("name", ["blk.0.attn_norm.bias", "blk.0.ffn_down.bias", "cls.weight"])
def test_a_tensor_that_is_not_applied_is_refused(name, tmp_path):
    extra = {name: np.ones(64, np.float32)}
    path = rewritten(one_layer("llama", tmp_path), lambda tensors: tensors.update(extra))
    with pytest.raises(InputError, match=f"has a tensor {name}, for which .* has no place"):
        outsize.plan(path)


@torch.no_grad()
def test_attn_factor_multiplies_yarns_own_scale(tmp_path):
    rope = gguf_models.MODELS["qwen3 with yarn"][1]["rope_parameters"]
    scaled = rope | {"attention_factor": 1.5 * (1 + 0.1 * math.log(8))}
    model = gguf_models.model_of("qwen3 with yarn", rope_parameters=scaled)
    keys = {"qwen3.rope.scaling.attn_factor": 1.5, "qwen3.rope.scaling.yarn_attn_factor": 0.3}
    path = ggufs.save(model, tmp_path / "tiny.gguf", metadata=keys)
    parity.assert_close(load(path)(PROMPT).logits, model(PROMPT).logits)


@torch.no_grad()
def test_merged_and_scaled_tensors_give_the_same_model(tmp_path):
    model = gguf_models.model_of("qwen3.5 moe")

    def change(tensors):
        def merge(layer, name, parts, axis=0):
            values = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{name}.weight"] = np.concatenate(values, axis)

        merge(0, "attn_qkv_gate", ["attn_qkv", "attn_gate"])
        merge(0, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
        merge(1, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
        merge(1, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], axis=1)
        scales = np.arange(1, 9, dtype=np.float32)
        tensors["blk.2.ffn_down_exps.weight"] /= scales[:, None, None]
        tensors["blk.2.ffn_down_exps.scale"] = scales
        tensors["blk.2.ssm_out.weight"] /= 4
        tensors["blk.2.ssm_out.scale"] = np.float32([4])
        tensors["blk.2.ssm_out.input_scale"] = np.float32([3])
        tensors["v.blk.0.attn_q.weight"] = np.ones(4, np.float32)

    path = rewritten(ggufs.save(model, tmp_path / "tiny.gguf"), change)
    parity.assert_close(load(path)(PROMPT).logits, model(PROMPT).logits)


def test_a_block_for_multi_token_prediction_has_its_original_names(tmp_path):
    def add_block(tensors):
        last_layer = {name: data for name, data in tensors.items() if name.startswith("blk.3.")}
        tensors |= {name.replace(".3.", ".4."): data for name, data in last_layer.items()}
        tensors["blk.4.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)

    path = ggufs.save(gguf_models.model_of("qwen3.5"), tmp_path / "tiny.gguf")
    keys = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    for change, num_blocks in [(add_block, 1), (lambda tensors: None, 0)]:
        source = open_source(rewritten(path, change, keys), None, Reporter())
        fields = source.config_fields()
        assert (fields["num_hidden_layers"], fields["mtp_num_hidden_layers"]) == (4, num_blocks)
        names = {"mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight"}
        assert len(names & source.index().keys()) == 2 * num_blocks
        source.check_tensors_used(gguf_models.model_of("qwen3.5").state_dict().keys())
