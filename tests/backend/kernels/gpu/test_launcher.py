"""What happens when a Triton kernel is wrong or does not compile. These tests need no Triton."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch

from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.gpu.launcher import Launcher
from outsize.cli import doctor
from outsize.inference.parallel.remote_worker import report_progress_of
from outsize.planner.plan import Tier
from tests.support import gpu_double, parity
from tests.support.gpu_double import GpuDouble


class ScriptedLauncher(Launcher):
    """Has only a norm. That is right at a width of 8, wrong at 16, and does not compile at 32."""

    def queue(self, program, grid, args, constants):
        if program == "pointwise.touch":
            return
        if program != "pointwise.rms_norm" or constants["WIDTH"] == 32:
            raise RuntimeError("out of resource: shared memory")
        x, weight, _, out, *_ = args
        out.copy_(norm(x, weight).view(out.shape) * (1 if constants["WIDTH"] == 8 else 1.1))


class LauncherWithoutCompiler(Launcher):
    def queue(self, *_):
        raise RuntimeError("Failed to find C compiler.")


def norm(x, weight):
    return x / x.square().mean(-1, keepdim=True).add(1e-6).sqrt() * weight


def count_launches(launcher, width, scale=1.0):
    """Return the launches of one norm, whose result must be right whatever the kernel does."""
    x, weight = scale * torch.randn(2, width), torch.randn(width)
    launcher.num_launches = 0
    out = TritonKernels(launcher).pointwise.rms_norm(x, weight, 1e-6)
    torch.testing.assert_close(out, norm(x, weight))
    return launcher.num_launches


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_kernel_is_compared_once_for_each_card():
    gpu = GpuDouble()
    launcher = ScriptedLauncher(gpu)
    assert [count_launches(launcher, 8) for _ in "ab"] == [2, 1]
    assert count_launches(ScriptedLauncher(gpu), 8) == 1
    gpu.name = "another GPU"
    assert count_launches(ScriptedLauncher(gpu), 8) == 2


def test_agreeing_on_zeros_is_not_remembered():
    count_launches(ScriptedLauncher(GpuDouble()), 8, scale=0)
    assert count_launches(ScriptedLauncher(GpuDouble()), 8) == 2


def test_a_wrong_kernel_stays_unused_and_other_shapes_do_not_suffer():
    for expected_launches in (1, 0):
        launcher = ScriptedLauncher(GpuDouble())
        with pytest.warns(UserWarning, match="norm, which takes the slower path: its results"):
            assert count_launches(launcher, 16) == expected_launches
        assert count_launches(launcher, 16) == 0
        assert count_launches(launcher, 8) > 0


def test_a_failure_to_compile_is_tried_again_by_the_next_run():
    for _ in "ab":
        launcher = ScriptedLauncher(GpuDouble())
        with pytest.warns(UserWarning, match="slower path: out of resource"):
            assert [count_launches(launcher, 32) for _ in "ab"] == [1, 0]


def test_without_a_compiler_a_model_warns_once_and_is_right(llama, llama_references):
    gpu = GpuDouble()
    with gpu_double.fixed_rates(), gpu_double.with_launcher(LauncherWithoutCompiler):
        builder = parity.prepare(llama, gpu=gpu, slab_bytes=1 << 20)
        with gpu, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            parity.assert_parity(builder, llama_references, [parity.Placement((Tier.VRAM,))])
    assert [str(each.message) for each in caught] == [
        "Triton cannot be used, so the GPU takes the slower path: Failed to find C compiler."
    ]


def test_each_compiled_kernel_shows_the_watchdog_progress():
    kernels = TritonKernels(ScriptedLauncher())
    context = SimpleNamespace(kernels=kernels, gpu=GpuDouble())
    runner = SimpleNamespace(device_context=context, weights=SimpleNamespace(products=7))
    rank = SimpleNamespace(activity=SimpleNamespace())
    report_progress_of(runner, rank)
    kernels.pointwise.rms_norm(torch.randn(2, 8), torch.randn(8), 1e-6)
    assert rank.activity.work_done() == 7 + 2


def test_doctor_shows_each_verdict(monkeypatch, capsys):
    count_launches(ScriptedLauncher(GpuDouble()), 8)
    gpu = GpuDouble()
    monkeypatch.setattr(doctor, "choose_accelerator", lambda *_: gpu)
    monkeypatch.setattr(doctor, "other_cards", list)
    monkeypatch.setattr("outsize.backend.kernels.gpu.samples._WIDTH", 256)
    with gpu_double.fixed_rates(), gpu_double.with_launcher(ScriptedLauncher), gpu:
        doctor.doctor(None, as_json=True)
    verdicts = json.loads(capsys.readouterr().out)["triton"]
    assert verdicts["norm"] == "its results differ from PyTorch's"
    assert verdicts["matmul Q4_K"] == verdicts["attention"] == "out of resource: shared memory"
    assert "FAILED, so on the slower path: norm (its" in doctor._describe_triton(verdicts)
