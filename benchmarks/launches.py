"""Counts the kernel launches and the waits of one decoded token, with no GPU.

Each model is loaded at full size on the tests' stand-in for a GPU, and takes the code path of a
real one. Its weights are never read and its Triton programs never run, so it needs little memory.
The step is counted as it runs before it is captured, and one of torch's operations counts as one.
"""

import argparse
import json
import mmap
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import hollow_models, report
from outsize.backend.kernels.gpu.launcher import Launcher
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.workload import Workload
from outsize.memory.weights.weight_store import WeightStore
from outsize.model.device_activity import DeviceActivity
from outsize.planner.planner import GPU_SLAB_BYTES
from outsize.utils.units import GiB
from tests.support import gpu_double, parity

MAX_LAUNCHES = {"dense": 500, "q4_k_m": 550, "gptq": 550, "experts": 1100, "hybrid": 1300}
MAX_WAITS = 1

_CONTEXT_TOKENS = 64
_PROMPT = [1, 2]
_MAP_NORESERVE = 0x4000


class _HollowGpu(gpu_double.GpuDouble):
    """Has room for any model, in pages that are never touched."""

    total_bytes = free_bytes = 160 * GiB

    def copy(self, target: Any, source: Any, after: Any = None) -> Any:
        raise AssertionError("Filling this GPU would take as much RAM.")

    def allocate(self, num_bytes: int) -> torch.Tensor:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        pages = torch.frombuffer(mmap.mmap(-1, max(1, num_bytes), flags), dtype=torch.uint8)
        return pages[:num_bytes].as_subclass(gpu_double.OnGpu)


class _IdleLauncher(Launcher):
    """Takes every kernel to be right, and runs none."""

    def __init__(self, gpu: object) -> None:
        super().__init__()

    def try_launch(self, kernel: str, variant: Any, launch: Callable[[], Any], trial: Any) -> bool:
        launch()
        return True

    def queue(self, program: str, grid: Any, args: Sequence[Any], constants: Any) -> None:
        if program == "pointwise.best_token":
            with torch._C.DisableTorchFunction():
                args[1].zero_()


class _WithoutProducts(TorchDispatchMode):
    """Leaves out the arithmetic of the products that cuBLAS would do."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["out"] if func is torch.ops.aten.mm.out else func(*args, **(kwargs or {}))


def count(model: Path) -> dict[str, int]:
    """Return the launches and the waits of a greedy answer's second token."""
    gpu = _HollowGpu()
    with (
        gpu_double.fixed_rates(),
        gpu_double.with_launcher(_IdleLauncher),
        mock.patch.object(WeightStore, "load_to_gpu", lambda *_: None),
    ):
        builder = parity.prepare(
            model, gpu, GPU_SLAB_BYTES, dtype="bfloat16", context=_CONTEXT_TOKENS, draft="none"
        )
        plan = builder.plan(Workload.any_prompt(_CONTEXT_TOKENS))
        with gpu, _WithoutProducts(), closing(builder.start(plan)) as engine:
            params = SamplingParams(max_new_tokens=4, temperature=0, ignore_eos=True)
            engine.add(make_request(builder.setup, _PROMPT, params))
            engine.step()
            launcher = engine.runner.device_context.kernels.launcher
            launcher.num_launches = 0
            activity = DeviceActivity()
            with activity.watching():
                engine.step()
    return {"launches": activity.launches + launcher.num_launches, "waits": activity.waits}


def main() -> None:
    """Count the cases that the command line asks for, and exit with 1 if any is over its limit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MAX_LAUNCHES, default=list(MAX_LAUNCHES))
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()

    counts = {}
    for case in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            counts[case] = count(hollow_models.WRITERS[case](Path(folder)))
    if arguments.json:
        print(json.dumps(counts))
    else:
        rows = [(case, *each.values(), MAX_LAUNCHES[case]) for case, each in counts.items()]
        report.print_table(("one token", "launches", "waits", "most launches"), rows)
    is_over = any(
        each["launches"] > MAX_LAUNCHES[case] or each["waits"] > MAX_WAITS
        for case, each in counts.items()
    )
    sys.exit(is_over)


if __name__ == "__main__":
    main()
