"""What differs on a GPU in loading, closing, measuring and transformers' own code."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

from outsize.backend import rates
from outsize.backend.kernels.portable import PortableKernels
from outsize.checkpoint.weight_files import WeightFiles
from outsize.model import patches
from outsize.model.loaded_ops import load_whole_tensors
from outsize.model.meta_model import MetaModel
from outsize.planner.plan import Tier
from outsize.utils.units import MiB
from tests.support import parity, tiny
from tests.support.gpu_double import DEVICE, GpuDouble, OnGpu, fixed_rates


def test_nothing_is_held_by_the_time_that_the_cache_is_emptied(llama):
    gpu = GpuDouble()
    with fixed_rates():
        builder = parity.prepare(llama, gpu=gpu)
    held_bytes = []
    gpu.release = lambda: held_bytes.append(gpu.allocated_bytes)
    with gpu, parity.start(builder, parity.Placement((Tier.VRAM, Tier.RAM))) as engine:
        parity.run(engine, parity.Recorder(parity.PROMPTS[2], 2))
        assert gpu.allocated_bytes
    assert held_bytes == [0]


def test_chunked_attention_keeps_its_rule_on_the_cpu(tmp_path):
    expected = parity.reference(tiny.save_tiny("llama4_text", tmp_path), parity.PROMPTS[0])
    gpu = GpuDouble()
    with fixed_rates():
        builder = parity.prepare(tmp_path, gpu=gpu)
    with gpu:
        parity.assert_parity(builder, [expected], [parity.Placement((Tier.VRAM,))])


def test_the_initializer_never_draws_on_the_gpu():
    devices = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("normal_", "uniform_"):
                devices.append((args[0] if args else kwargs["tensor"]).device.type)
            return function(*args, **kwargs or {})

    meta_model = MetaModel(tiny.tiny_model("llama").config, torch.float32)
    with GpuDouble(), Watch():
        load_whole_tensors(meta_model, ["lm_head.weight"], {}, None, DEVICE)
    assert "cpu" in devices
    assert "cuda" not in devices
    assert meta_model.model.lm_head.weight.is_cuda


def test_an_installed_kernel_package_is_not_used(monkeypatch):
    def theirs(x):
        raise AssertionError("the trace has not counted this")

    monkeypatch.setitem(sys.modules, "mamba_ssm", SimpleNamespace(scan=theirs))
    scan = use_kernel_func_from_hub_with_fallback("scan", "mamba_ssm")(lambda x: x + 1)
    model = tiny.tiny_model("llama")
    monkeypatch.setattr(sys.modules[type(model).__module__], "scan", scan, raising=False)
    x = torch.ones(1).as_subclass(OnGpu)
    with pytest.raises(AssertionError, match="not counted"):
        scan(x)
    MetaModel(model.config, torch.float32)
    assert scan(x).item() == 2


@pytest.mark.parametrize(("capability", "is_grouped"), [((7, 5), False), ((8, 6), True)])
def test_only_flash_attention_gets_grouped_heads(capability, is_grouped, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    model = tiny.tiny_model("llama").half()
    model.set_attn_implementation("sdpa")
    ids = torch.tensor([parity.PROMPTS[2]])
    expected = model(ids).logits
    patches.repeat_keys_for_sdpa(model)
    with mock.patch.object(
        F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention
    ) as sdpa:
        torch.testing.assert_close(model(ids).logits, expected)
    queries, keys, _ = sdpa.call_args.args
    assert (keys.shape[1] < queries.shape[1]) == is_grouped


def test_bandwidth_is_measured_on_more_than_the_cache_holds():
    gpu = mock.Mock(cache_bytes=96 * MiB)
    gpu.allocate.side_effect = InterruptedError
    with pytest.raises(InterruptedError):
        rates.gpu_rates(gpu, PortableKernels())
    gpu.allocate.assert_called_once_with(384 * MiB)


def test_the_page_cache_is_probed_under_a_python_from_conda(monkeypatch, tmp_path):
    """Such a Python, which many GPU machines have, was built without `os.RWF_NOWAIT`."""
    monkeypatch.delattr("os.RWF_NOWAIT", raising=False)
    path = tmp_path / "weights"
    path.write_bytes(bytes(4096))
    with WeightFiles([str(path)]) as files:
        assert files[str(path)].is_cached(100)
