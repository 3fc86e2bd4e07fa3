"""The budget that a job's options come to, and whether a plan can be carried out inside it."""

import os
from collections.abc import Callable
from dataclasses import replace

from outsize.checkpoint.prompt_cache_dir import PromptCacheDir
from outsize.checkpoint.quantizer.cache_budget import (
    AnyPlan,
    beside_cache,
    describe_cache_shortfall,
)
from outsize.errors import BudgetError, InputError
from outsize.inference.startup.environment import nearest_folder, ram_budget, vram_budget
from outsize.inference.startup.setup import Setup
from outsize.planner.inputs import MemoryUsage
from outsize.utils import host_limits
from outsize.utils.units import format_size, parse_size


def budget_of(setup: Setup) -> MemoryUsage:
    """Return --ram, --vram and --disk in bytes, for this rank."""
    options = setup.options
    cpu = setup.environment.hardware.cpu
    gpu = setup.environment.gpu_info
    return MemoryUsage(
        ram=ram_budget(options, cpu.total_bytes, cpu.free_bytes),
        vram=(vram_budget(options, gpu),) if gpu else (),
        disk=_disk_budget(setup),
    )


def _disk_budget(setup: Setup) -> int:
    total_bytes, free_bytes = setup.environment.disk_total_and_free()
    if not setup.environment.machine:
        if _downloads_to_the_scratch_disk(setup):
            free_bytes = max(0, free_bytes - setup.bundle.download_bytes())
        free_bytes += _reused_cache_bytes(setup)
        if setup.prompt_cache_bytes:
            free_bytes += PromptCacheDir(setup.environment.scratch).disk_bytes()
    if setup.options.disk is None:
        return free_bytes
    return min(free_bytes, parse_size(setup.options.disk, option="--disk", total_bytes=total_bytes))


def _downloads_to_the_scratch_disk(setup: Setup) -> bool:
    if not setup.bundle.has_weights:
        return False
    scratch = nearest_folder(setup.environment.scratch)
    return scratch.stat().st_dev == setup.bundle.source.path.stat().st_dev


def _reused_cache_bytes(setup: Setup) -> int:
    """Return the planned size of a quantized cache that exists, and so needs no new space."""
    return setup.quant_cache_bytes if setup.made_quant_cache_bytes else 0


def plan_within_free_memory(
    setup: Setup,
    plan_for: Callable[[MemoryUsage], AnyPlan],
    budget: MemoryUsage,
    free: MemoryUsage,
) -> AnyPlan:
    """Return `plan_for(budget)`, or a smaller plan if that one takes more than is free."""
    cache_bytes = setup.quant_cache_bytes + setup.prompt_cache_bytes
    plan = beside_cache(plan_for, budget, cache_bytes)
    if not plan.fits or plan.planned_peak.within(replace(free, disk=budget.disk)):
        return plan

    machine = setup.environment.machine
    where = f"on {machine.name}" if machine else "here"
    amounts = [f"{format_size(free.ram)} of RAM"]
    amounts += [f"{format_size(num_bytes)} of VRAM" for num_bytes in free.vram]
    setup.reporter.warn(
        f"The budget is more than is free {where} ({' and '.join(amounts)}), "
        "and a run keeps to what is."
    )
    if setup.planning_only:
        return plan
    vram = tuple(map(_at_most_free, budget.vram, free.vram))
    smaller = MemoryUsage(_at_most_free(budget.ram, free.ram), vram, budget.disk)
    return beside_cache(plan_for, smaller, cache_bytes)


def _at_most_free(asked_bytes: int, free_bytes: int) -> int:
    return min(asked_bytes, free_bytes * 15 // 16)


def require_feasible(
    setup: Setup, plan: AnyPlan, describe_shortfall: Callable[[str, AnyPlan], str]
) -> None:
    """Raise unless the plan fits, and there is room for its download and its scratch files."""
    if not plan.fits:
        raise BudgetError(
            _disk_shortfall(setup, plan) or describe_shortfall(setup.bundle.source.name, plan)
        )
    if setup.environment.machine:
        return
    if plan.download_bytes:
        setup.bundle.source.check_space()
    scratch = setup.environment.scratch
    writes_to_scratch = plan.planned_peak.disk > _reused_cache_bytes(setup)
    if writes_to_scratch and not os.access(nearest_folder(scratch), os.W_OK):
        raise InputError(f"Cannot write to {scratch}. Choose another --scratch.")


def _disk_shortfall(setup: Setup, plan: AnyPlan) -> str | None:
    """Explain a plan that lacks only disk, if there is a more telling cause than the budget."""
    if not replace(plan.planned_peak, disk=0).within(plan.budget):
        return None
    scratch = setup.environment.scratch
    if not setup.environment.machine and host_limits.is_in_ram(nearest_folder(scratch)):
        return f"Files in {scratch} are kept in RAM. Give --scratch a folder on a disk."
    if plan.budget.disk < setup.prompt_cache_bytes:
        return (
            f"--prompt-cache is {format_size(setup.prompt_cache_bytes)}, and only "
            f"{format_size(plan.budget.disk)} of scratch disk may be used. "
            "Make it smaller, or give a larger --disk and a --scratch folder with that much free."
        )
    if plan.budget.disk < setup.quant_cache_bytes:
        return describe_cache_shortfall(setup.bundle.source.name, plan, setup.quant_cache_bytes)
    return None
