"""Training beside a GPU: on a second pool of CPU memory everywhere, and on a real card where there
is one.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from outsize.backend.device import cuda
from outsize.distributed.rank_info import RankInfo
from outsize.distributed.train_group import TrainGroup
from outsize.planner.plan import Tier
from outsize.train.engine import TrainEngine
from outsize.train.planning import plan_training
from tests.support import training
from tests.support.gpu_double import GpuDouble
from tests.support.training import NAMED, Placement

PLACEMENTS = (
    Placement((Tier.VRAM,)),
    Placement((Tier.RAM,), chunk_rows=3, bays=1, workers=1),
    Placement((Tier.DISK, Tier.VRAM, Tier.RAM, Tier.DISK), chunk_rows=2, pass_rows=3),
)


class SecondPool(GpuDouble):
    """Autograd makes plain tensors, so these are plain too.

    They start poisoned, and count against the limit.
    """

    torch_device = torch.device("cpu")

    def allocate(self, num_bytes):
        return super().allocate(num_bytes).as_subclass(torch.Tensor)


@pytest.fixture(params=["double", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        yield SecondPool() if request.param == "double" else cuda.Cuda()


@pytest.mark.parametrize("model_type", NAMED)
def test_every_placement_matches(gpu, model_type, tmp_path):
    if isinstance(gpu, SecondPool) and model_type != "gpt2":
        pytest.skip("the double adds nothing that depends on the model")
    expected = training.reference(training.save_tiny(model_type, tmp_path / "model"), 10)
    setup = training.prepare(tmp_path / "model", gpu)
    for placement in PLACEMENTS:
        with training.start(setup, placement) as run:
            training.assert_matches(training.train(run, setup, 10, tmp_path), expected)
            assert gpu.peak_bytes() <= run.plan.planned_peak.vram[0]


def test_lora_gives_what_it_does_on_the_cpu(gpu, llama, tmp_path):
    with training.start(setup := training.prepare(llama, lora=4)) as run:
        start = training.weights_of(run, setup)
        expected = training.train(run, setup, 3, tmp_path)._replace(start=start)
    setup = training.prepare(llama, gpu, lora=4)
    for placement in PLACEMENTS:
        with training.start(setup, placement) as run:
            training.assert_matches(training.train(run, setup, 3, tmp_path), expected)


@pytest.mark.parametrize(
    ("has_bfloat16", "dtype", "tolerance"),
    [(True, torch.bfloat16, 0.06), (False, torch.float16, 0.06)],
)
def test_a_card_without_bfloat16_scales_its_loss(gpu, has_bfloat16, dtype, tolerance, tmp_path):
    training.save_tiny("llama", tmp_path / "model").to(torch.bfloat16).save_pretrained(
        tmp_path / "model"
    )
    expected, gpu.supports_bfloat16 = (
        training.reference(training.load("llama", tmp_path / "model"), 3),
        has_bfloat16,
    )
    setup = training.prepare(tmp_path / "model", gpu, dtype="auto")
    assert setup.traced_model.dtype is dtype
    with training.start(setup, PLACEMENTS[-1]) as run:
        training.assert_matches(
            training.train(run, setup, 3, tmp_path), expected, tolerance, drift=0.3
        )


@pytest.mark.gpu
def test_recomputation_drops_the_same_values(tmp_path):
    """A finite difference along the gradient gives its norm only if both trips through a block are
    the same.
    """
    training.save_tiny("gpt2", tmp_path / "model", resid_pdrop=0.3, attn_pdrop=0.3)
    setup, batch = (
        training.prepare(tmp_path / "model", cuda.Cuda(), weight_decay=0, eps=1e3, max_grad_norm=0),
        next(training.batches(1)),
    )
    with training.start(setup, PLACEMENTS[-1]) as run:
        first = run.step(batch, 1.0)  # with such an eps, a step of -gradient / 1000
        run.progress.step = 0
        assert first.loss - run.step(batch, 1.0).loss == pytest.approx(
            first.grad_norm**2 / 1000, rel=0.05
        )


@pytest.mark.gpu
@pytest.mark.parametrize("offloaded", [slice(0), slice(-2, None), slice(None)])
def test_fsdp2_on_one_card(offloaded, tmp_path):
    expected = training.reference(training.save_tiny("gpt2", tmp_path / "model"), 10)
    with TrainGroup(RankInfo(), torch.device("cuda", 0)) as group:
        setup = training.prepare(tmp_path / "model", cuda.Cuda(), group)
        plan = plan_training(setup)
        units = frozenset(range(len(setup.units.all))[offloaded])
        run = TrainEngine(
            setup,
            replace(plan, layout=replace(plan.layout, chunk_rows=2, offloaded_units=units)),
            None,
        )
        training.assert_matches(training.train(run, setup, 10, tmp_path), expected)
        run.close()
