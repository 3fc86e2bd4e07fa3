"""Eviction over many sequences at once, against a plain H2O that takes each alone."""

import random
from unittest import mock

import pytest

from outsize.backend.device import cuda
from outsize.backend.kernels.gpu import TritonKernels
from outsize.planner.plan import Tier
from tests.model.attention.references import CONTEXT, logits_with_attention, plain_h2o
from tests.support import parity
from tests.support.parity import Placement, Recorder

# Their last steps are of unequal but like sizes, so that they are padded to one shape.
PROMPTS = [
    random.Random(length).choices(range(3, 250), k=length)
    for length in (300, 170, 190, 40, 50, 129, 3)
]


def assert_evicts_as_plain_h2o(folder, recorder, kept_tokens):
    attention = plain_h2o(recorder.prompt_tokens, kept_tokens)
    parity.assert_close(recorder.logits, logits_with_attention(folder, attention, recorder))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kv_keep", "chunks_per_step"), [(0.3, 1), (0.9, 2), (7, 3)])
def test_prompts_side_by_side_evict_as_each_does_alone(llama, device, kv_keep, chunks_per_step):
    gpu = cuda.Cuda() if device == "cuda" else None
    builder = parity.prepare(llama, gpu=gpu, context=CONTEXT, kv_keep=kv_keep)
    kv_tiers = (Tier.VRAM if gpu else Tier.RAM, Tier.DISK)
    placement = Placement((Tier.RAM,), 600, chunks_per_step, kv_tiers=kv_tiers)
    with parity.start(builder, placement, 7) as engine:
        recorders = parity.run(engine, *(Recorder(prompt, 8) for prompt in PROMPTS))
        # The longest prompt takes three steps, and then its answer.
        assert engine.runner.executor.num_steps <= 11
    for recorder in recorders:
        kept_tokens = builder.setup.options.kept_tokens(recorder.prompt_tokens)
        assert_evicts_as_plain_h2o(llama, recorder, kept_tokens)


@pytest.mark.interpreted
def test_the_triton_kernels_evict_alike(llama):
    builder = parity.prepare(llama, context=CONTEXT, kv_keep=33)
    placement = Placement((Tier.RAM,), 600, kv_tiers=(Tier.RAM, Tier.DISK))
    with (
        mock.patch(
            "outsize.inference.startup.rank_loader.cpu_kernels", return_value=TritonKernels()
        ),
        parity.start(builder, placement, 3) as engine,
    ):
        recorders = parity.run(engine, *(Recorder(prompt, 3) for prompt in PROMPTS[-3:]))
    for recorder in recorders:
        assert_evicts_as_plain_h2o(llama, recorder, kept_tokens=33)
