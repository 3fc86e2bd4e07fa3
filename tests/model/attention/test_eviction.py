"""Eviction over many sequences at once, against a plain H2O that takes each alone."""

import os
import random
from importlib.util import find_spec
from unittest import mock

import pytest

from outsize.backend.device import cuda
from outsize.backend.kernels.gpu import TritonKernels
from outsize.planner.plan import Tier
from tests.model.attention.test_lossy import CONTEXT, logits_of, plain_h2o, with_attention
from tests.support import parity
from tests.support.parity import Placement, Recorder

# Their last steps are of unequal but like sizes, so that they are padded to one shape.
PROMPTS = [
    random.Random(length).choices(range(3, 250), k=length)
    for length in (300, 170, 190, 40, 50, 129, 3)
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kv_keep", "chunks_per_pass"), [(0.3, 1), (0.9, 2), (7, 3)])
def test_prompts_side_by_side_evict_as_each_does_alone(llama, device, kv_keep, chunks_per_pass):
    gpu = cuda.Cuda() if device == "cuda" else None
    builder = parity.prepare(llama, gpu=gpu, context=CONTEXT, kv_keep=kv_keep)
    tiers = (Tier.VRAM if gpu else Tier.RAM, Tier.DISK)
    with parity.start(
        builder, Placement((Tier.RAM,), 600, chunks_per_pass, kv_tiers=tiers), 7
    ) as engine:
        recorders = parity.run(engine, *(Recorder(prompt, 8) for prompt in PROMPTS))
        assert (
            engine.runner.executor.num_steps <= 11
        )  # three steps of the longest prompt, and its answer
    for recorder in recorders:
        plain = plain_h2o(
            recorder.prompt_tokens, builder.setup.options.kept_tokens(recorder.prompt_tokens)
        )
        parity.assert_close(recorder.logits, logits_of(with_attention(llama, plain), recorder))


@pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"),
    reason="Triton's interpreter",
)
@pytest.mark.filterwarnings("error:Triton cannot be used")
def test_the_triton_kernels_evict_alike(llama):
    builder = parity.prepare(llama, context=CONTEXT, kv_keep=33)
    with (
        mock.patch(
            "outsize.inference.startup.rank_loader.cpu_kernels", return_value=TritonKernels()
        ),
        parity.start(
            builder, Placement((Tier.RAM,), 600, kv_tiers=(Tier.RAM, Tier.DISK)), 3
        ) as engine,
    ):
        recorders = parity.run(engine, *(Recorder(prompt, 3) for prompt in PROMPTS[-3:]))
    for recorder in recorders:
        plain = plain_h2o(recorder.prompt_tokens, 33)
        parity.assert_close(recorder.logits, logits_of(with_attention(llama, plain), recorder))
