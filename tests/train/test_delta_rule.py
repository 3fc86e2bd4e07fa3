"""The chunked delta rule, against transformers' rule that takes a token at a time."""

import pytest
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from outsize.train.delta_rule import chunked_delta_rule


@pytest.mark.parametrize(("num_tokens", "num_key_heads"), [(1, 4), (150, 2)])
def test_outputs_and_gradients_match_from_slow_to_instant_decay(num_tokens, num_key_heads):
    torch.manual_seed(0)
    query, key = torch.randn(2, 2, num_tokens, num_key_heads, 8)
    value, output_gradient = torch.randn(2, 2, num_tokens, 4, 6)
    g = -torch.rand(2, num_tokens, 4) * torch.tensor([0.001, 0.1, 3, 60])
    beta = 2 * torch.rand(2, num_tokens, 4)
    inputs = [tensor.clone().requires_grad_() for tensor in (query, key, value, g, beta)]

    def results(rule, heads_per_key):
        shared = [tensor.repeat_interleave(heads_per_key, 2) for tensor in inputs[:2]]
        output, _ = rule(*shared, *inputs[2:], use_qk_l2norm_in_kernel=True)
        return output, *torch.autograd.grad(output, inputs, output_gradient)

    expected = results(torch_recurrent_gated_delta_rule, 4 // num_key_heads)
    torch.testing.assert_close(results(chunked_delta_rule, 1), expected, atol=1e-4, rtol=1e-4)
