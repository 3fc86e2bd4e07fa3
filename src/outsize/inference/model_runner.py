"""One rank's part of a loaded model: it holds the plan's memory, and runs passes."""

import gc
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.checkpoint.quantizer.on_load import UNWRITTEN_CACHE, RoundingFiles
from outsize.checkpoint.random_weights import RandomFiles
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.stored_tensor import files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.distributed.communicator import Communicator
from outsize.inference.executor import LayerMajorExecutor
from outsize.inference.hf_cache_store import HFCacheStore
from outsize.memory.kv_cache.cache_offloader import CacheOffloader
from outsize.memory.kv_cache.kv_cache import KVCache
from outsize.memory.weights.weight_ops import WeightOps
from outsize.memory.weights.weight_store import WeightStore
from outsize.model.attention.paged import PagedAttention
from outsize.model.compatibility import ExecutionMode
from outsize.model.loaded_ops import load_inference_model
from outsize.model.traced_model import TracedModel
from outsize.options import Options
from outsize.planner.plan import Plan, Tier
from outsize.utils.reporter import Reporter


@dataclass(frozen=True)
class DeviceContext:
    """What a rank runs on. `cpu_kernels` are for what lies in RAM beside a GPU."""

    kernels: Kernels
    cpu_kernels: Kernels | None
    gpu: Accelerator | None
    scratch: Path
    links: Communicator | None

    @property
    def device(self) -> torch.device:
        return self.gpu.torch_device if self.gpu else torch.device("cpu")


class ModelRunner:
    """One thread at a time may use it."""

    def __init__(
        self,
        traced_model: TracedModel,
        plan: Plan,
        options: Options,
        device_context: DeviceContext,
        reporter: Reporter,
    ) -> None:
        self.device_context, self._scratch_files = device_context, list[ScratchFile | None]()
        self.can_shed, gpu = (
            not (device_context.gpu or device_context.links or options.random_weights),
            device_context.gpu,
        )
        tiers = dict(zip(traced_model.shares, plan.layout.tiers, strict=True))
        with ExitStack() as stack:
            stack.callback(gc.collect)  # modules and their seams point at each other
            if gpu:
                stack.callback(gpu.release)
                gpu.limit(plan.budget.vram[0])
            if options.random_weights:
                files: WeightFiles = stack.enter_context(random := RandomFiles(traced_model.dtype))
                on_disk = [slab for slab, home in tiers.items() if home is Tier.DISK]
                self._scratch_files.append(
                    random.write(on_disk, device_context.scratch, reporter) if on_disk else None
                )
            elif traced_model.sources and UNWRITTEN_CACHE in files_of(traced_model.stored.values()):
                files = stack.enter_context(
                    RoundingFiles(traced_model.cached, traced_model.sources)
                )
            else:
                files = stack.enter_context(WeightFiles(files_of(traced_model.stored.values())))
            weight_store = stack.enter_context(
                closing(
                    WeightStore(
                        files, tiers, traced_model.cycle, traced_model.shares, plan.layout, gpu
                    )
                )
            )
            self.weights = WeightOps(
                weight_store, device_context.kernels, device_context.cpu_kernels
            )
            self._start_inference_model(traced_model, plan, options, device_context, stack)
            with reporter.progress(
                "Loading", sum(s.num_bytes for s in tiers if tiers[s] is not Tier.DISK)
            ) as advance:
                weight_store.load(advance)
                if isinstance(device_context.kernels, TritonKernels) and traced_model.mode in (
                    ExecutionMode.PACKED,
                    ExecutionMode.GENERAL,
                ):
                    device_context.kernels.start(device_context.device)
            self._resources = stack.pop_all()

    def _start_inference_model(
        self,
        traced_model: TracedModel,
        plan: Plan,
        options: Options,
        device_context: DeviceContext,
        stack: ExitStack,
    ) -> None:
        kv, paged, offloader = plan.layout.kv, None, None
        if traced_model.mode is ExecutionMode.PACKED:
            shapes = traced_model.kv_shapes(plan.context_tokens, options.kv_dtype == "int8")
            self._cache: KVCache | CacheOffloader
            self._cache = pages = KVCache(
                shapes, plan.layout, options.evicts, device_context.gpu, device_context.scratch
            )
            paged = PagedAttention(
                pages,
                device_context.kernels,
                device_context.cpu_kernels if kv.attends_on_cpu else None,
            )
        else:
            far = {
                n: home
                for n, home in enumerate(kv.tiers)
                if home is not (Tier.VRAM if device_context.gpu else Tier.RAM)
            }
            caches = plan.batch + kv.snapshots + bool(plan.layout.guesses)
            self._cache = offloader = CacheOffloader(
                far, kv.parked_bytes, caches, device_context.device, device_context.scratch
            )
        stack.callback(self._cache.close)
        self._scratch_files.append(self._cache.file)
        self.inference_model = load_inference_model(
            traced_model,
            self.weights,
            paged,
            device_context.kernels,
            device_context.device,
            offloader,
            device_context.links,
        )
        self.hf_caches = HFCacheStore(self.inference_model, offloader) if offloader else None
        self.scheduler = LayerMajorExecutor(
            self.inference_model, self.weights, traced_model.block_slabs, paged
        )

    def bytes_read(self) -> int:
        """Streamed from files since loading."""
        return self.weights.weight_store.disk.bytes_read + self._cache.bytes_read

    def disk_bytes(self) -> int:
        return sum(file.disk_bytes() for file in self._scratch_files if file)

    def close(self) -> None:
        del self.weights, self.inference_model, self.hf_caches, self.scheduler, self._cache
        self._resources.close()
