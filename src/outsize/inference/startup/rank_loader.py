"""What each rank does at start-up: it says what its shard would take, and then loads it."""

from dataclasses import replace
from typing import NamedTuple

from outsize.backend.device import host
from outsize.backend.kernels.factory import gpu_kernels
from outsize.backend.probe import cpu_kernels
from outsize.distributed.communicator import Communicator
from outsize.distributed.rank_info import RankInfo, launcher_bytes
from outsize.inference.model_runner import DeviceContext, ModelRunner
from outsize.inference.startup.budget import budget_of
from outsize.inference.startup.overheads import measure_overheads
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.model.compatibility import ExecutionMode
from outsize.model.model_shapes import model_shapes
from outsize.planner.inputs import MemoryUsage, ModelShapes, ShardSpec
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.parallel import RankSlot
from outsize.planner.plan import Plan
from outsize.planner.speculation import MAX_TOKENS, MAX_UNDRAFTED_TOKENS
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

_MIN_CHUNK_TOKENS = 64
_MAX_CPU_CHUNK_TOKENS = 1024
_MAX_GPU_CHUNK_TOKENS = 2048
_GLOO_BYTES = 6 * MiB  # for its threads and our messages
_NCCL_RAM_BYTES = 512 * MiB  # an estimate
_NCCL_VRAM_BYTES = 512 * MiB  # an estimate


class RankResources(NamedTuple):
    """One of several ranks as the planner sees it, with its budget and what is free."""

    slot: RankSlot
    budget: MemoryUsage
    free: MemoryUsage


def shard_shapes(setup: Setup, shard_spec: ShardSpec, workload: Workload) -> ModelShapes:
    """Return the sizes of a shard's weights, cache and activations under a workload."""
    return model_shapes(
        setup.shard(shard_spec),
        workload.context_tokens,
        _chunk_sizes(setup, workload),
        setup.options,
        batched=workload.rows > 1,
        scores=workload.scores,
    )


def _chunk_sizes(setup: Setup, workload: Workload) -> range:
    """Return the numbers of tokens in a chunk that the planner may choose from."""
    options = setup.options
    mode = setup.traced_model.mode
    if mode is ExecutionMode.UNCHUNKED:
        return range(workload.longest_prompt, workload.longest_prompt + 1)

    largest = _MAX_GPU_CHUNK_TOKENS if setup.environment.gpu_info else _MAX_CPU_CHUNK_TOKENS
    if workload.rows == 1:
        verified_tokens = min(_max_verified_tokens(setup), workload.context_tokens)
        needed_tokens = max(workload.longest_prompt, verified_tokens)
        largest = min(needed_tokens, EVICTION_STEP if options.evicts else largest)
    elif mode is not ExecutionMode.PACKED:
        largest = min(workload.context_tokens, largest)
    smallest = EVICTION_STEP if options.evicts else _MIN_CHUNK_TOKENS
    return range(min(smallest, largest), largest + 1)


def _max_verified_tokens(setup: Setup) -> int:
    if setup.options.has_draft:
        return MAX_TOKENS
    return MAX_UNDRAFTED_TOKENS if setup.options.draft in ("auto", "mtp") else 1


def rank_resources(setup: Setup, rank_info: RankInfo, workload: Workload) -> RankResources:
    """Describe this process as one of several ranks.

    The first rank on a host answers for the libraries that they all map, and for the launcher.
    """
    if rank_info.rank:  # Only rank 0 holds text and a draft model.
        workload = replace(workload, held_bytes=0, row_bytes=0, is_open=False, draft=None)
    overheads = measure_overheads(setup, workload)

    shared_bytes = 0
    if rank_info.local_rank:
        shared_bytes -= host.resident_bytes() - host.private_bytes()
    elif rank_info.launcher_is_apart:
        shared_bytes += launcher_bytes()
    has_gpu = setup.environment.gpu_info is not None
    link_ram_bytes = _NCCL_RAM_BYTES if has_gpu else _GLOO_BYTES
    link_vram_bytes = _NCCL_VRAM_BYTES if has_gpu else 0
    overheads = replace(
        overheads,
        runtime_bytes=overheads.runtime_bytes + shared_bytes + link_ram_bytes,
        startup_peak_bytes=overheads.startup_peak_bytes + shared_bytes,
        gpu_context_bytes=overheads.gpu_context_bytes + link_vram_bytes,
    )
    slot = RankSlot(rank_info.node, setup.environment.hardware, overheads)
    return RankResources(slot, budget_of(setup), setup.environment.free_memory())


def load_shard(
    setup: Setup,
    shard_spec: ShardSpec,
    plan: Plan,
    reporter: Reporter,
    communicator: Communicator | None = None,
) -> ModelRunner:
    """Allocate the memory of this rank's `plan`, and load its resident weights."""
    environment = setup.environment
    threads = environment.hardware.threads
    if environment.gpu:
        kernels = gpu_kernels(environment.gpu)
        layout = plan.layout
        has_experts_only_in_ram = layout.ram_experts and not layout.vram_experts
        uses_cpu_too = layout.kv.attends_on_cpu or layout.cpu_tokens or has_experts_only_in_ram
        kernels_beside_gpu = cpu_kernels(threads) if uses_cpu_too else None
    else:
        kernels = cpu_kernels(threads)
        kernels_beside_gpu = None
    device_context = DeviceContext(
        kernels, kernels_beside_gpu, environment.gpu, environment.scratch, communicator
    )
    return ModelRunner(setup.shard(shard_spec), plan, setup.options, device_context, reporter)
