"""Which of transformers' modules the kernels stand in for, and that the values stay the same."""

import pytest
import torch
from torch import nn
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from outsize.backend.probe import cpu_kernels
from outsize.model import fused_ops, op_matching
from outsize.model.ops import WeightProxy


@pytest.fixture(scope="module")
def kernels():
    return cpu_kernels(2)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(1)


def _randomized(module):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data.normal_(0, 0.3)
    return module.requires_grad_(False)


@pytest.mark.parametrize(
    ("norm_class", "num_inputs"),
    [
        (deepseek.DeepseekV3RMSNorm, 1),
        (qwen.Qwen3_5MoeRMSNorm, 1),
        (qwen.Qwen3_5MoeRMSNormGated, 2),
    ],
)
def test_norms_are_fused_for_any_strides(kernels, norm_class, num_inputs):
    norm = _randomized(norm_class(44))
    inputs = torch.randn(1, 5, 3, 88).chunk(2, -1)[:num_inputs]
    expected = norm(*inputs)
    fused_ops.fuse(norm, kernels, torch.float32)
    assert "forward" in vars(norm)
    torch.testing.assert_close(norm(*inputs), expected)
    torch.testing.assert_close(norm(*(x.transpose(1, 2) for x in inputs)), expected.transpose(1, 2))


def test_a_layer_norm_is_left_alone(kernels):
    assert op_matching.match_norm(nn.LayerNorm(4096, bias=False)) is None


@pytest.mark.parametrize(
    ("apply_rope", "num_angles"),
    [
        (deepseek.apply_rotary_pos_emb, 44),
        (deepseek.apply_rotary_pos_emb_interleave, 44),
        (qwen.apply_rotary_pos_emb, 20),
        (gpt_oss.apply_rotary_pos_emb, 22),
    ],
)
def test_each_kind_of_rope_is_matched(kernels, apply_rope, num_angles):
    queries = torch.randn(1, 7, 3, 60).transpose(1, 2)[..., 16:]
    cos, sin = torch.randn(2, 1, 7, num_angles)
    rotation = op_matching.match_rope(apply_rope, 44, num_angles)
    expected, _ = apply_rope(queries, queries, cos, sin)
    torch.testing.assert_close(kernels.rotate(queries, cos, sin, rotation), expected)


class _PlainMatmul:
    def __init__(self, weight):
        self._weight = weight

    def linear(self, x, weight, bias):
        return nn.functional.linear(x, self._weight, bias)


@pytest.mark.parametrize(
    ("router_class", "config"),
    [
        (qwen.Qwen3_5MoeTopKRouter, qwen.Qwen3_5MoeTextConfig(hidden_size=32, num_experts=30)),
        (deepseek.DeepseekV3TopkRouter, deepseek.DeepseekV3Config(hidden_size=32)),
        (gpt_oss.GptOssTopKRouter, gpt_oss.GptOssConfig(hidden_size=32)),
    ],
)
def test_routers_choose_the_same_experts(kernels, router_class, config):
    router = _randomized(router_class(config))
    x = torch.randn(200, 32)
    logits, weights, choices = router(x)
    weight = router.weight
    router._parameters["weight"] = WeightProxy(
        _PlainMatmul(weight), "weight", weight.shape, weight.dtype, weight.device
    )
    fused_ops.fuse(router, kernels, torch.float32)
    assert isinstance(router.forward, fused_ops.FusedRouter)
    our_logits, our_weights, our_choices = router(x)
    assert our_logits.equal(logits)
    ours, theirs = our_choices.sort(), choices.sort()
    assert ours.values.equal(theirs.values)
    torch.testing.assert_close(
        our_weights.gather(1, ours.indices), weights.gather(1, theirs.indices)
    )
