"""Plans a training job: gathers the planner's inputs, and chooses streaming or sharding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from outsize.inference.startup.budget import budget_of, plan_within_free_memory, require_feasible
from outsize.planner.shortfall import describe_training_shortfall
from outsize.planner.training.plan import TrainJob, TrainPlan
from outsize.planner.training.sharded import plan_sharded
from outsize.planner.training.streamed import plan_streamed
from outsize.train.host_memory import HostMemory, measure_overheads
from outsize.train.ranks import SingleProcess
from outsize.train.setup import TrainSetup
from outsize.utils import host_limits


def plan_training(
    setup: TrainSetup,
    data_bytes: int = 0,
    split: Sequence[int] | None = None,
    hosts: tuple[int, int] | None = None,
) -> TrainPlan:
    """Decide where every byte of training goes. Every rank calls it.

    `data_bytes` is the RAM for reading data. `split` is a checkpoint's rows in a micro-batch and
    in a forward step, to keep if they fit. `hosts` simulates so many hosts of so many ranks.
    """
    rank_info = setup.ranks.place
    num_ranks = hosts[0] * hosts[1] if hosts else rank_info.world_size
    ranks_per_host = hosts[1] if hosts else rank_info.local_size
    preferred_split = (split[0], split[1]) if split else None
    train_config = setup.train_config
    job = TrainJob(
        rows=train_config.batch * train_config.rows_per_example,
        seq_len=setup.seq_len,
        ranks=num_ranks,
        local_ranks=ranks_per_host,
        split=preferred_split,
        is_dpo=train_config.is_dpo,
    )

    shapes = setup.trace(setup.seq_len).shapes
    host_memory = HostMemory.of(setup.ranks, ranks_per_host)
    overheads = measure_overheads(
        host_memory,
        shapes,
        job,
        setup.environment.hardware,
        setup.environment.gpu_info,
        data_bytes,
        setup.startup_peak_bytes,
    )
    if rank_info.world_size > 1:  # What the host's other ranks hold is this job's too.
        _, available_bytes = host_limits.ram_total_and_available()
        setup = _with_free_ram(setup, available_bytes + host_memory.private_bytes)

    is_alone = isinstance(setup.ranks, SingleProcess) and num_ranks == 1
    planner = plan_streamed if is_alone or shapes.is_packed else plan_sharded
    plan_for = partial(planner, shapes, job, setup.environment.hardware, overheads)
    free = setup.environment.free_memory()
    plan = plan_within_free_memory(setup, plan_for, budget_of(setup), free)
    # Each rank keeps to its own host's and GPU's plan, but none goes on if one cannot.
    plan = next((other for other in setup.ranks.gather(plan) if not other.fits), plan)
    return replace(plan, download_bytes=setup.bundle.download_bytes())


def require_trainable_plan(setup: TrainSetup, plan: TrainPlan) -> None:
    """Raise unless the plan can be carried out."""
    require_feasible(setup, plan, describe_training_shortfall)


def _with_free_ram(setup: TrainSetup, free_bytes: int) -> TrainSetup:
    hardware = setup.environment.hardware
    hardware = replace(hardware, cpu=replace(hardware.cpu, free_bytes=free_bytes))
    return replace(setup, environment=replace(setup.environment, hardware=hardware))
