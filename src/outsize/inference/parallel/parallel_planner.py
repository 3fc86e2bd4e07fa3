"""Chooses how many ranks share a model, and whether by pipeline or by tensor parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from outsize.distributed.rank_info import RankInfo
from outsize.errors import InputError, first_line
from outsize.inference.startup.budget import plan_within_free_memory
from outsize.inference.startup.environment import vram_budget
from outsize.inference.startup.rank_loader import RankResources, rank_resources, shard_shapes
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.model.compatibility import ExecutionMode, ParallelSupport
from outsize.planner.batch_size import first_fast_enough
from outsize.planner.catalog.machines import NETWORK
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.hardware import Link
from outsize.planner.inputs import InferenceJob, MemoryUsage, ModelShapes, ShardSpec
from outsize.planner.parallel import ParallelSplit, stage_shards
from outsize.planner.plan import Plan, Tier

_WEIGHTS_SHARE_OF_VRAM = 0.85  # that the weights can expect to get
_SPEEDUP_WORTH_MORE_RANKS = 1.1
_LOOPBACK = Link(3e-4, 1e9)
_GPU_LATENCY_SECONDS = 5e-5


class RankSource(Protocol):
    """Ranks to plan for, real or simulated. Its lists are by rank."""

    num_ranks: int
    link: Link

    def resources(self, workload: Workload) -> list[RankResources]:
        """Return what each rank has."""

    def shapes(self, shard_specs: Sequence[ShardSpec], workload: Workload) -> list[ModelShapes]:
        """Return the sizes of each rank's shard."""


class SimulatedRanks:
    """Implements `RankSource` for ranks like this process, which have not been started."""

    def __init__(self, setup: Setup, num_ranks: int, other_gpus: Sequence[GpuInfo]) -> None:
        self.num_ranks = num_ranks
        self._setup = setup
        self._other_gpus = other_gpus[: num_ranks - 1]
        self._ranks_per_host = setup.environment.ranks_per_host(num_ranks)
        hardware = setup.environment.hardware
        if num_ranks > self._ranks_per_host:
            self.link = NETWORK
        elif hardware.link:
            self.link = hardware.link
        elif hardware.gpu:
            self.link = Link(_GPU_LATENCY_SECONDS, hardware.gpu.feed_rate / 2)
        else:
            self.link = _LOOPBACK

    def resources(self, workload: Workload) -> list[RankResources]:
        """Return what each rank would have, judging by this process."""
        first = rank_resources(self._setup, RankInfo(0, local_rank=0), workload)
        later = self._later_rank(workload)
        if not self._setup.environment.gpu_info:
            return [first] + [later] * (self.num_ranks - 1)
        resources = [first]
        for rank, gpu in enumerate(self._other_gpus, start=1):
            host, local_rank = divmod(rank, self._ranks_per_host)
            resources.append(self._moved_to(later if local_rank else first, host, gpu))
        return resources

    def _later_rank(self, workload: Workload) -> RankResources:
        """Describe a rank that is not its host's first, and so holds less than this process."""
        resources = rank_resources(self._setup, RankInfo(1, local_rank=1), workload)
        overheads = resources.slot.overheads
        runtime_bytes = overheads.runtime_bytes - self._setup.unshared_bytes
        overheads = replace(overheads, runtime_bytes=runtime_bytes, startup_peak_bytes=0)
        return resources._replace(slot=replace(resources.slot, overheads=overheads))

    def _moved_to(self, resources: RankResources, host: int, gpu: GpuInfo) -> RankResources:
        hardware = resources.slot.hardware
        assert hardware.gpu
        processor = replace(
            hardware.gpu, name=gpu.name, total_bytes=gpu.total_bytes, free_bytes=gpu.free_bytes
        )
        return RankResources(
            slot=replace(resources.slot, host=host, hardware=replace(hardware, gpu=processor)),
            budget=replace(resources.budget, vram=(vram_budget(self._setup.options, gpu),)),
            free=replace(resources.free, vram=(gpu.free_bytes,)),
        )

    def shapes(self, shard_specs: Sequence[ShardSpec], workload: Workload) -> list[ModelShapes]:
        """Return the sizes of each rank's shard."""
        if shard_specs[0].is_slice:  # No tensor shard is larger than the first.
            return [shard_shapes(self._setup, shard_specs[0], workload)] * len(shard_specs)
        return [shard_shapes(self._setup, shard_spec, workload) for shard_spec in shard_specs]


@dataclass(frozen=True)
class ParallelPlanner:
    """Plans one job on several ranks."""

    setup: Setup
    workload: Workload
    job: InferenceJob

    def plan(self, ranks: RankSource) -> Plan:
        """Return the faster plan of the kinds of parallelism that fit. One must be usable."""
        workload = self.workload
        kinds = _usable_kinds(self.setup, ranks.num_ranks)
        whole = shard_shapes(self.setup, ShardSpec(), workload)
        tensor_specs = [ShardSpec(rank, ranks.num_ranks) for rank in range(ranks.num_ranks)]
        tensor_shapes = ranks.shapes(tensor_specs, workload) if "tensor" in kinds else []
        # This comes after tracing, which leaves a process a little larger.
        resources = ranks.resources(workload)
        slots = [
            replace(each.slot, hardware=replace(each.slot.hardware, link=ranks.link))
            for each in resources
        ]

        def plan_for(kind: str, budget: MemoryUsage) -> Plan:
            if kind == "tensor":
                specs, shapes = tensor_specs, tensor_shapes
            else:
                last_cut = self.setup.traced_model.usage.last_cut
                specs = list(stage_shards(whole, self.job, slots, budget, last_cut))
                shapes = ranks.shapes(specs, workload)
            return ParallelSplit(whole, specs, shapes, slots, budget).plan(self.job)

        hosts = [each.slot.host for each in resources]
        budget = _for_the_whole_job([each.budget for each in resources], hosts)
        free = _for_the_whole_job([each.free for each in resources], hosts)
        plans = [
            plan_within_free_memory(self.setup, partial(plan_for, kind), budget, free)
            for kind in kinds
        ]
        return first_fast_enough(plans, 1)

    def choose_num_ranks(self, alone: Plan, other_gpus: Sequence[GpuInfo]) -> Plan:
        """Return the plan with the fewest GPUs that is about as fast as any."""
        plans = [alone]
        for num_ranks in self._candidate_counts(alone, other_gpus):
            crosses_hosts = num_ranks > self.setup.environment.ranks_per_host(num_ranks)
            if crosses_hosts and self.job.rows == 1 and _is_in_vram(plans[-1]):
                break  # A network would only slow one answer down.
            plans.append(self.plan(SimulatedRanks(self.setup, num_ranks, other_gpus)))
        return first_fast_enough(plans, _SPEEDUP_WORTH_MORE_RANKS)

    def _candidate_counts(self, alone: Plan, other_gpus: Sequence[GpuInfo]) -> list[int]:
        """Return the numbers of GPUs that are worth the seconds that planning each takes."""
        vram_bytes = [sum(alone.budget.vram), *(gpu.free_bytes for gpu in other_gpus)]
        num_gpus = len(vram_bytes)
        counts = [count for count in (2, 4, 8) if count < num_gpus]
        host_vram_bytes = sum(vram_bytes[: self.setup.environment.ranks_per_host(num_gpus)])
        if alone.weights_bytes < _WEIGHTS_SHARE_OF_VRAM * host_vram_bytes:
            # Fewer GPUs would stream the weights that all of a host's can hold.
            counts = [count for count in counts if sum(vram_bytes[:count]) >= alone.weights_bytes]
        return [count for count in (*counts, num_gpus) if _usable_kinds(self.setup, count)]


def require_splittable(setup: Setup, num_ranks: int) -> None:
    """Raise unless the model can be split over so many ranks in a way that --parallel allows."""
    obstacles = _obstacles(setup, num_ranks)
    if not all(obstacles.values()):
        return
    reasons = [f"--parallel {kind} cannot be used since {why}" for kind, why in obstacles.items()]
    advice = "fewer --ranks" if len(obstacles) > 1 else "--parallel auto"
    raise InputError(
        f"{setup.bundle.source.name} does not split over {num_ranks} ranks: "
        f"{', and '.join(reasons)}. Use {advice}."
    )


def _usable_kinds(setup: Setup, num_ranks: int) -> list[str]:
    return [kind for kind, obstacle in _obstacles(setup, num_ranks).items() if not obstacle]


def _obstacles(setup: Setup, num_ranks: int) -> dict[str, str | None]:
    """Return why each kind of parallelism that the options allow cannot be used, or None."""
    checks = {"pipeline": _pipeline_obstacle, "tensor": _tensor_obstacle}
    allowed = checks if setup.options.parallel == "auto" else [setup.options.parallel]
    return {kind: checks[kind](setup, num_ranks) for kind in allowed}


def _pipeline_obstacle(setup: Setup, num_ranks: int) -> str | None:
    model_type = setup.bundle.config.model_type
    if not ParallelSupport.of(model_type).pipeline:
        return f"{model_type} models are not known to give the same results that way"
    max_stages = setup.traced_model.usage.last_cut + 1
    if num_ranks > max_stages:
        return f"its blocks make at most {max_stages} {'stages' if max_stages > 1 else 'stage'}"
    return None


def _tensor_obstacle(setup: Setup, num_ranks: int) -> str | None:
    model_type = setup.bundle.config.model_type
    uses_our_attention = setup.traced_model.mode in (ExecutionMode.PACKED, ExecutionMode.GENERAL)
    if not (ParallelSupport.of(model_type).tensor and uses_our_attention):
        return f"there is no tested plan to slice {model_type} models"
    try:
        setup.shard(ShardSpec(0, num_ranks))
    except Exception as error:  # The model's own code can fail anywhere on an unexpected shard.
        return first_line(error).rstrip(".")
    return None


def _is_in_vram(plan: Plan) -> bool:
    weights = [item for item in plan.parts if item.name == "weights"]
    return plan.fits and all(item.tier is Tier.VRAM for item in weights)


def _for_the_whole_job(amounts: Sequence[MemoryUsage], hosts: Sequence[int]) -> MemoryUsage:
    """Join the ranks' amounts: the poorest host's as its first rank saw them, and every GPU's."""
    of_hosts = [amounts[hosts.index(host)] for host in set(hosts)]
    return MemoryUsage(
        ram=min(amount.ram for amount in of_hosts),
        vram=tuple(num_bytes for amount in amounts for num_bytes in amount.vram),
        disk=min(amount.disk for amount in of_hosts),
    )
