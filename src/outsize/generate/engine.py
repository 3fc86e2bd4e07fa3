"""A loaded model: it holds the plan's memory, and runs requests."""

import gc
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from outsize.checkpoint.files import Files
from outsize.checkpoint.random import RandomFiles
from outsize.checkpoint.scratch import ScratchFile
from outsize.device.base import Accelerator
from outsize.generate.batcher import Batcher
from outsize.generate.histories import Histories, OwnHistories, PagedHistories
from outsize.generate.request import Request
from outsize.hardware import limits
from outsize.kernels.base import Kernels
from outsize.kernels.gpu import TritonKernels
from outsize.memory.kv import KVCache
from outsize.memory.pages import PagePool
from outsize.memory.parking import Parking
from outsize.memory.tiers import Tiers
from outsize.memory.weights import Weights
from outsize.model.blueprint import Blueprint
from outsize.model.loaded import load_network, park_between_blocks
from outsize.model.paged import PagedAttention
from outsize.model.routes import Route
from outsize.options import Options
from outsize.planner.plan import Plan, Tier
from outsize.reporter import Reporter
from outsize.schedule.passes import Scheduler
from outsize.units import MiB, format_size

_LOW_HEADROOM_BYTES = 64 * MiB
_SHED_BYTES = 256 * MiB


@dataclass(frozen=True)
class Machine:
    """What an engine runs on. `cpu_kernels` are for attention in RAM beside a GPU."""

    kernels: Kernels
    cpu_kernels: Kernels | None
    gpu: Accelerator | None
    scratch: Path

    @property
    def device(self) -> torch.device:
        return self.gpu.torch_device if self.gpu else torch.device("cpu")


class Engine:
    """One thread at a time may use it."""

    def __init__(
        self, blueprint: Blueprint, plan: Plan, options: Options, machine: Machine, reporter: Reporter
    ) -> None:
        self._options, self._reporter, gpu = options, reporter, machine.gpu
        self._can_shed, self._checked_at = gpu is None and not options.random_weights, time.monotonic()
        self._scratch_files: list[ScratchFile | None] = []
        homes = dict(zip(blueprint.shares, plan.layout.homes, strict=True))
        with ExitStack() as stack:
            stack.callback(gc.collect)  # modules and their seams point at each other
            if gpu:
                stack.callback(gpu.release)
                gpu.limit(plan.budget.vram[0])
            if options.random_weights:
                files: Files = stack.enter_context(random := RandomFiles(blueprint.dtype))
                on_disk = [slab for slab, home in homes.items() if home is Tier.DISK]
                self._scratch_files.append(random.write(on_disk, machine.scratch, reporter) if on_disk else None)
            else:
                paths = {extent.file for tensor in blueprint.stored.values() for extent in tensor.extents}
                files = stack.enter_context(Files(paths))
            tiers = stack.enter_context(closing(Tiers(files, homes, blueprint.cycle, plan.layout, gpu)))
            self._weights = Weights(tiers, machine.kernels)
            self._start_batcher(blueprint, plan, machine, stack)
            with reporter.progress("Loading", sum(s.num_bytes for s in homes if homes[s] is not Tier.DISK)) as advance:
                tiers.load(advance)
                if isinstance(machine.kernels, TritonKernels) and blueprint.route in (Route.PACKED, Route.GENERAL):
                    machine.kernels.start(machine.device)
            self._resources = stack.pop_all()

    def _start_batcher(self, blueprint: Blueprint, plan: Plan, machine: Machine, stack: ExitStack) -> None:
        options, kv, weights, paged = self._options, plan.layout.kv, self._weights, None
        cache: KVCache | Parking
        if blueprint.route is Route.PACKED:
            shapes = blueprint.kv_shapes(plan.context_tokens, options.kv_dtype == "int8")
            cache = KVCache(shapes, plan.layout, options.evicts, machine.gpu, machine.scratch)
            paged = PagedAttention(cache, machine.kernels, machine.cpu_kernels)
        else:
            far = {n: home for n, home in enumerate(kv.homes) if home is not (Tier.VRAM if machine.gpu else Tier.RAM)}
            cache = Parking(far, kv.parked_bytes, plan.batch + kv.snapshots, machine.device, machine.scratch)
        stack.callback(cache.close)
        self._scratch_files.append(cache.file)
        network = load_network(blueprint, weights, paged, machine.kernels, machine.device)
        may_reuse = not (network.depends_on_length or options.evicts or network.route is Route.UNCHUNKED)
        if isinstance(cache, Parking):
            park_between_blocks(network, cache)
            histories: Histories = OwnHistories(network, cache, may_reuse, kv.snapshots)
        else:
            histories = PagedHistories(PagePool(kv.pools), may_reuse)
        self.scheduler = Scheduler(network, weights, blueprint.block_slabs, paged)
        self.bytes_read = lambda: weights.tiers.disk.bytes_read + cache.bytes_read
        """Streamed from files since loading."""
        self.batcher = Batcher(plan, network, self.scheduler, histories, self.bytes_read, self._reporter)

    def submit(self, request: Request) -> None:
        request.history.kept_tokens = self._options.kept_tokens(request.prompt_tokens)
        self.batcher.waiting.append(request)

    def step(self) -> list[Request]:
        """`Batcher.step`."""
        self._make_room_for_others()
        return self.batcher.step()

    def disk_bytes(self) -> int:
        return sum(file.disk_bytes() for file in self._scratch_files if file)

    def _make_room_for_others(self) -> None:
        """When the machine runs short, streaming more is better than being killed."""
        if self._can_shed and time.monotonic() - self._checked_at > 1:
            self._checked_at = time.monotonic()
            if limits.ram_total_and_available()[1] < _LOW_HEADROOM_BYTES and (freed := self._weights.shed(_SHED_BYTES)):
                # The ring may now be too small to hold a block.
                self.batcher.layout = replace(self.batcher.layout, chunks_per_pass=1)
                self._reporter.warn(f"RAM is running out, so {format_size(freed)} more of the weights now stream.")

    def close(self) -> None:
        del self._weights, self.batcher, self.scheduler, self.bytes_read
        self._resources.close()
