"""One rank's shard of a loaded model. It allocates the plan's memory, and runs forward steps."""

import gc
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.checkpoint.random_weights import RandomFiles
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.stored_tensor import Extent, files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.distributed.communicator import Communicator
from outsize.inference.executor import LayerMajorExecutor
from outsize.inference.kv_cache.hf_cache_store import HFCacheStore
from outsize.memory.experts.store import ExpertStore
from outsize.memory.kv_cache.cache_contents import CacheContents
from outsize.memory.kv_cache.cache_offloader import CacheOffloader
from outsize.memory.kv_cache.kv_cache import KVCache
from outsize.memory.kv_cache.slot_cache import SlotCache
from outsize.memory.weights.weight_ops import WeightOps
from outsize.memory.weights.weight_store import WeightStore
from outsize.model.attention.paged import PagedAttention
from outsize.model.compatibility import ExecutionMode
from outsize.model.loaded_ops import load_inference_model
from outsize.model.traced_model import TracedModel
from outsize.options import Options
from outsize.planner.plan import ExecutionLayout, Plan, Tier, runtime_vram_bytes
from outsize.utils.reporter import Reporter


@dataclass(frozen=True)
class DeviceContext:
    """What a rank runs on."""

    kernels: Kernels
    cpu_kernels: Kernels | None
    """For the weights and keys that the plan leaves in RAM beside a GPU."""
    gpu: Accelerator | None
    scratch: Path
    communicator: Communicator | None

    @property
    def device(self) -> torch.device:
        """Return the device that holds the activations."""
        return self.gpu.torch_device if self.gpu else torch.device("cpu")


class ModelRunner:
    """Holds the weights, the KV cache and the executor. One thread at a time may use it.

    It takes over `files`, which are those that the traced model names unless others are given.
    """

    def __init__(
        self,
        traced_model: TracedModel,
        plan: Plan,
        options: Options,
        device_context: DeviceContext,
        reporter: Reporter,
        files: WeightFiles | None = None,
    ) -> None:
        self.device_context = device_context
        gpu = device_context.gpu
        self.can_shed = not (gpu or device_context.communicator or options.random_weights)
        """Whether resident weights can be given up, and streamed from their files instead."""
        self.has_state_slots = traced_model.has_state_slots
        self.verifies_trees = traced_model.verifies_trees
        self._scratch_files: list[ScratchFile] = []
        tiers = dict(zip(traced_model.shares, plan.layout.tiers, strict=True))

        with ExitStack() as stack, ExitStack() as loading:
            if gpu:
                stack.callback(gpu.release)
                gpu.limit(plan.budget.vram[0], runtime_vram_bytes(plan.parts))
                loading.enter_context(gpu.computing())
            stack.callback(gc.collect)  # The modules and their ops refer to each other.
            if options.random_weights:
                files = stack.enter_context(RandomFiles(traced_model.dtype))
                self._write_streamed_weights(files, traced_model, plan.layout, reporter)
            else:
                files = files or WeightFiles(files_of(traced_model.stored.values()))
                stack.enter_context(files)
            store = WeightStore(files, tiers, traced_model.cycle, plan.layout, gpu)
            stack.enter_context(closing(store))
            self.experts = ExpertStore(traced_model.expert_layers, plan.layout, store, gpu)
            stack.enter_context(closing(self.experts))
            self.weights = WeightOps(store, device_context.kernels, device_context.cpu_kernels)

            self._cache = _allocate_cache(traced_model, plan, options, device_context)
            stack.callback(self._cache.close)
            self._slot_cache = SlotCache(
                traced_model.usage.slot_arrays, plan.layout.kv, gpu, device_context.scratch
            )
            stack.callback(self._slot_cache.close)
            self._scratch_files += filter(None, [self._cache.file, self._slot_cache.file])
            self._build_model(traced_model, plan)
            self._load_resident_weights(tiers, reporter)
            self._resources = stack.pop_all()

    def _write_streamed_weights(
        self,
        files: RandomFiles,
        traced_model: TracedModel,
        layout: ExecutionLayout,
        reporter: Reporter,
    ) -> None:
        """Put the random weights that may have to be read in a file, so that they really are."""
        tiers = zip(traced_model.shares, layout.tiers, strict=True)
        on_disk = [slab for slab, tier in tiers if tier is Tier.DISK]
        if not any(pool.is_complete for pool in (*layout.ram_experts, *layout.vram_experts)):
            on_disk += [extent for layer in traced_model.expert_layers for extent in layer.extents]
        if on_disk:
            self._scratch_files.append(files.write(on_disk, self.device_context.scratch, reporter))

    def _build_model(self, traced_model: TracedModel, plan: Plan) -> None:
        context = self.device_context
        paged_attention = None
        offloader = None
        if isinstance(self._cache, KVCache):
            cpu_kernels = context.cpu_kernels if plan.layout.kv.attends_on_cpu else None
            paged_attention = PagedAttention(self._cache, context.kernels, cpu_kernels)
        else:
            offloader = self._cache
        self.inference_model = load_inference_model(
            traced_model,
            self.weights,
            self.experts,
            paged_attention,
            context.kernels,
            context.device,
            offloader,
            context.communicator,
            self._slot_cache,
        )
        self.hf_caches = HFCacheStore(self.inference_model, offloader) if offloader else None
        self.executor = LayerMajorExecutor(
            self.inference_model,
            self.weights,
            self.experts,
            traced_model.block_slabs,
            paged_attention,
            context.gpu,
        )

    def _load_resident_weights(self, tiers: Mapping[Extent, Tier], reporter: Reporter) -> None:
        kernels = self.device_context.kernels
        total_bytes = sum(slab.num_bytes for slab, tier in tiers.items() if tier is not Tier.DISK)
        with reporter.progress("Loading", total_bytes + self.experts.loaded_bytes) as advance:
            self.weights.weight_store.load(advance)
            self.experts.load(advance)
            if isinstance(kernels, TritonKernels):
                kernels.launcher.start(self.device_context.device)

    def shed(self, num_bytes: int) -> int:
        """Give back about `num_bytes` of RAM by streaming more weights. Return the bytes freed."""
        self.inference_model.recorded_steps = None
        return self.experts.shed(num_bytes) or self.weights.shed(num_bytes)

    @property
    def is_warm(self) -> bool:
        """Whether what streams was in the page cache when the last forward step began."""
        if self.experts.reads_disk:
            return self.experts.is_warm
        return self.weights.weight_store.disk.is_warm

    def cache_contents(self) -> CacheContents | None:
        """Return what copies pages and states out of the cache and back, in packed mode."""
        if isinstance(self._cache, KVCache):
            return CacheContents(self._cache, self._slot_cache)
        return None

    def bytes_read(self) -> int:
        """Return what has been streamed from files since loading."""
        cache_bytes = self._cache.bytes_read + self._slot_cache.bytes_read
        return self.weights.weight_store.disk.bytes_read + cache_bytes

    def disk_bytes(self) -> int:
        """Return the scratch space in use."""
        return sum(file.disk_bytes() for file in self._scratch_files)

    def close(self) -> None:
        """Free the memory, and remove the scratch files."""
        del self.weights, self.inference_model, self.hf_caches, self.executor
        del self.experts, self._cache, self._slot_cache
        self._resources.close()


def _allocate_cache(
    traced_model: TracedModel, plan: Plan, options: Options, context: DeviceContext
) -> KVCache | CacheOffloader:
    """Allocate our pages or, for a model on transformers' caches, the room to offload those."""
    layout = plan.layout
    if traced_model.mode is ExecutionMode.PACKED:
        shapes = traced_model.kv_shapes(plan.context_tokens, options.kv_dtype == "int8")
        return KVCache(shapes, layout, options.evicts, context.gpu, context.scratch)
    device_tier = Tier.VRAM if context.gpu else Tier.RAM
    offloaded = {
        layer: tier for layer, tier in enumerate(layout.kv.tiers) if tier is not device_tier
    }
    num_caches = layout.kv.num_sequence_caches
    return CacheOffloader(
        offloaded, layout.kv.parked_bytes, num_caches, context.device, context.scratch
    )
