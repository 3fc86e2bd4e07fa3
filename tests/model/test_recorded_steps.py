"""Decode steps are replayed, and give the very logits of the model's own forward."""

import pytest
import torch

from tests.support import parity
from tests.support.parity import PROMPTS, Recorder

_NEW_TOKENS = 30  # The sequences cross into a new page.


def decode(builder, placement, rows, *, replays):
    with parity.start(builder, placement, rows=rows) as engine:
        model = engine.runner.inference_model
        steps = model.recorded_steps
        if not replays:
            model.recorded_steps = None
        recorders = [Recorder(prompt, _NEW_TOKENS, first_logit=-1) for prompt in PROMPTS]
        parity.run(engine, *recorders)
        return torch.cat([recorder.logits for recorder in recorders]), steps


@pytest.mark.parametrize(
    ("model_type", "rows", "placement"),
    [
        ("llama", 1, parity.RESIDENT),
        ("llama", 3, parity.Placement(kv_tiers=(parity.Tier.DISK, parity.Tier.RAM))),
        ("gemma2", 1, parity.RESIDENT),
    ],
)
def test_a_replay_equals_the_forward(model_type, rows, placement, tiny_checkpoint):
    builder = parity.prepare(tiny_checkpoint(model_type).folder, draft="none")
    replayed, steps = decode(builder, placement, rows, replays=True)
    assert not steps.obstacles
    assert steps.num_replays > 10
    assert torch.equal(replayed, decode(builder, placement, rows, replays=False)[0])
