"""A replay gives what the function itself gives, or the recorder says why it cannot."""

import pytest
import torch

from outsize.backend.recording.recorder import Recorder


def record(function, x, max_bytes=1 << 20):
    recorder = Recorder(max_bytes)
    with torch.inference_mode(), recorder.watching():
        output = function(x)
    torch.testing.assert_close(output, function(x), rtol=0, atol=0)
    return recorder.finish(output)


def arithmetic(x):
    total = torch.tensor([1.0, 2.0, 3.0, 4.0])
    total += x[0]
    left, right = x.bfloat16().T.reshape(2, -1).float().chunk(2)
    values, indices = (left * right.sigmoid()).topk(2)
    out = torch.zeros(4)
    out[:2] = values[0] - indices[0]
    return torch.cat([out, total.softmax(0), x[indices[0] % 3, 0]])


def long_chain(x):
    for _ in range(100):
        x = (x + 1).sin()
    return x


@pytest.mark.parametrize("function", [arithmetic, long_chain])
def test_a_replay_follows_the_input(function):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    recording = record(function, x)
    assert recording.buffers.num_bytes < 20 * x.nbytes
    for _ in range(3):
        x.mul_(-1.5)
        with torch.inference_mode():
            assert torch.equal(recording.replay(), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x + 1 if x[0] > 0 else x - 1,
        lambda x: x[x > 1],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 1)[0],
        lambda x: x.repeat(1 << 20),
    ],
)
def test_what_depends_on_values_or_is_too_large_is_not_recorded(function):
    assert record(function, torch.arange(4.0)) is None
