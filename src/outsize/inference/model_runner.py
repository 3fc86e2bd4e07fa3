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
from outsize.model.loaded_ops import load_network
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
        self, blueprint: TracedModel, plan: Plan, options: Options, equipment: DeviceContext, reporter: Reporter
    ) -> None:
        self.equipment, self._scratch_files = equipment, list[ScratchFile | None]()
        self.can_shed, gpu = not (equipment.gpu or equipment.links or options.random_weights), equipment.gpu
        homes = dict(zip(blueprint.shares, plan.layout.homes, strict=True))
        with ExitStack() as stack:
            stack.callback(gc.collect)  # modules and their seams point at each other
            if gpu:
                stack.callback(gpu.release)
                gpu.limit(plan.budget.vram[0])
            if options.random_weights:
                files: WeightFiles = stack.enter_context(random := RandomFiles(blueprint.dtype))
                on_disk = [slab for slab, home in homes.items() if home is Tier.DISK]
                self._scratch_files.append(random.write(on_disk, equipment.scratch, reporter) if on_disk else None)
            elif blueprint.sources and UNWRITTEN_CACHE in files_of(blueprint.stored.values()):
                files = stack.enter_context(RoundingFiles(blueprint.cached, blueprint.sources))
            else:
                files = stack.enter_context(WeightFiles(files_of(blueprint.stored.values())))
            tiers = stack.enter_context(
                closing(WeightStore(files, homes, blueprint.cycle, blueprint.shares, plan.layout, gpu))
            )
            self.weights = WeightOps(tiers, equipment.kernels, equipment.cpu_kernels)
            self._start_network(blueprint, plan, options, equipment, stack)
            with reporter.progress("Loading", sum(s.num_bytes for s in homes if homes[s] is not Tier.DISK)) as advance:
                tiers.load(advance)
                if isinstance(equipment.kernels, TritonKernels) and blueprint.route in (
                    ExecutionMode.PACKED,
                    ExecutionMode.GENERAL,
                ):
                    equipment.kernels.start(equipment.device)
            self._resources = stack.pop_all()

    def _start_network(
        self, blueprint: TracedModel, plan: Plan, options: Options, equipment: DeviceContext, stack: ExitStack
    ) -> None:
        kv, paged, parking = plan.layout.kv, None, None
        if blueprint.route is ExecutionMode.PACKED:
            shapes = blueprint.kv_shapes(plan.context_tokens, options.kv_dtype == "int8")
            self._cache: KVCache | CacheOffloader
            self._cache = pages = KVCache(shapes, plan.layout, options.evicts, equipment.gpu, equipment.scratch)
            paged = PagedAttention(pages, equipment.kernels, equipment.cpu_kernels if kv.attends_on_cpu else None)
        else:
            far = {n: home for n, home in enumerate(kv.homes) if home is not (Tier.VRAM if equipment.gpu else Tier.RAM)}
            caches = plan.batch + kv.snapshots + bool(plan.layout.guesses)
            self._cache = parking = CacheOffloader(far, kv.parked_bytes, caches, equipment.device, equipment.scratch)
        stack.callback(self._cache.close)
        self._scratch_files.append(self._cache.file)
        self.network = load_network(
            blueprint, self.weights, paged, equipment.kernels, equipment.device, parking, equipment.links
        )
        self.own_caches = HFCacheStore(self.network, parking) if parking else None
        self.scheduler = LayerMajorExecutor(self.network, self.weights, blueprint.block_slabs, paged)

    def bytes_read(self) -> int:
        """Streamed from files since loading."""
        return self.weights.tiers.disk.bytes_read + self._cache.bytes_read

    def disk_bytes(self) -> int:
        return sum(file.disk_bytes() for file in self._scratch_files if file)

    def close(self) -> None:
        del self.weights, self.network, self.own_caches, self.scheduler, self._cache
        self._resources.close()
