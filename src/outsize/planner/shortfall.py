"""Tells the user why a job does not fit its budget, and what would make it fit."""

from dataclasses import replace
from typing import NamedTuple

from outsize.planner.kv import PAGE_TOKENS
from outsize.planner.plan import Plan, Tier
from outsize.planner.training.plan import TrainPlan
from outsize.utils.integers import round_down
from outsize.utils.units import format_size, size_flag


class _Shortage(NamedTuple):
    """A tier of memory whose budget is less than the job's minimum."""

    tier: Tier
    needed_bytes: int
    budget_bytes: int

    @property
    def flag(self) -> str:
        """The flag that gives the job enough of this tier."""
        return f"--{self.tier} {size_flag(self.needed_bytes)}"


def describe_shortfall(model: str, plan: Plan) -> str:
    """Return the error message for an inference plan that does not fit."""
    if plan.planned_peak.ram <= plan.budget.ram:
        for rank_plan in plan.layout.members:
            own = rank_plan.plan
            if own.planned_peak.vram > own.budget.vram:
                # The host's RAM suffices, so this rank's share of it must not take the blame.
                budget = replace(own.budget, ram=plan.budget.ram)
                return describe_shortfall(model, replace(own, budget=budget))

    shortage = _find_shortage(plan)
    if shortage is None:
        return _describe_disk_shortfall(model, plan)

    sizes = {part.name: part.num_bytes for part in plan.parts if part.tier is shortage.tier}
    uses = ", ".join(_list_uses(plan, shortage, sizes))
    remedies = ", or ".join(_list_remedies(plan, shortage, sizes))
    return (
        f"{model} needs at least {format_size(shortage.needed_bytes)} of {shortage.tier.name} "
        f"({uses}); the budget is {format_size(shortage.budget_bytes)}. Use {remedies}."
    )


def describe_training_shortfall(model: str, plan: TrainPlan) -> str:
    """Return the error message for a training plan that does not fit."""
    remedies = ["a shorter --seq-len"]
    if plan.trained_parameters == plan.parameters:
        remedies.append("--lora 16")
    if plan.ranks > 1:
        remedies.append("--ranks 1, which streams what does not fit")

    shortage = _find_shortage(plan)
    if shortage is None:
        disk_bytes = plan.planned_peak.disk
        return (
            f"Training {model} needs {format_size(disk_bytes)} of scratch disk for the state that "
            f"memory cannot hold; {format_size(plan.budget.disk)} may be used. "
            f"Use --disk {size_flag(disk_bytes)}, a --scratch folder with that much free, "
            f"more --ram, or {remedies[-1]}."
        )

    parts = [part for part in plan.parts if part.tier is shortage.tier]
    uses = ", ".join(f"{format_size(part.num_bytes)} for {part.name}" for part in parts)
    where = ""
    if plan.ranks > 1:
        where = " on each GPU" if shortage.tier is Tier.VRAM else " on each host"
    return (
        f"Training {model} needs at least {format_size(shortage.needed_bytes)} of "
        f"{shortage.tier.name}{where} ({uses}); "
        f"the budget is {format_size(shortage.budget_bytes)}. "
        f"Use {shortage.flag}, or {', or '.join(remedies)}."
    )


def _find_shortage(plan: Plan | TrainPlan) -> _Shortage | None:
    """Return the tier that is over its budget, RAM first, or None if only the disk is."""
    peak = plan.planned_peak
    if peak.ram > plan.budget.ram:
        return _Shortage(Tier.RAM, plan.minimum.ram, plan.budget.ram)
    if peak.vram and peak.vram[0] > plan.budget.vram[0]:
        return _Shortage(Tier.VRAM, plan.minimum.vram[0], plan.budget.vram[0])
    return None


def _describe_disk_shortfall(model: str, plan: Plan) -> str:
    disk_bytes = plan.planned_peak.disk
    on_disk = [part for part in plan.parts if part.tier is Tier.DISK]
    kv_bytes = sum(part.num_bytes for part in on_disk if part.name == "KV cache")
    contents = "KV cache" if 2 * kv_bytes > disk_bytes else "random weights"
    return (
        f"{model} needs {format_size(disk_bytes)} of scratch disk for the {contents} that RAM "
        f"cannot hold; {format_size(plan.budget.disk)} may be used. "
        f"Give it --disk {size_flag(disk_bytes)}, a --scratch folder with that much free, "
        "or more --ram."
    )


def _list_uses(plan: Plan, shortage: _Shortage, sizes: dict[str, int]) -> list[str]:
    """List what the needed memory is for. `sizes` has the short tier's items by name."""
    runtime_bytes = sizes.get("runtime", 0)
    kv_bytes = sizes.get("KV cache", 0)
    draft_bytes = sizes.get("draft", 0)
    buffer_bytes = shortage.needed_bytes - runtime_bytes - kv_bytes - draft_bytes

    runtime = "CUDA" if shortage.tier is Tier.VRAM else "Python and torch"
    uses = [f"{format_size(runtime_bytes)} for {runtime}"]
    if kv_bytes:
        uses.append(f"{format_size(kv_bytes)} for a context of {plan.context_tokens:,} tokens")
    if draft_bytes:
        uses.append(f"{format_size(draft_bytes)} for the draft, which has to stay resident")
    uses.append(f"{format_size(buffer_bytes)} for buffers")
    return uses


def _list_remedies(plan: Plan, shortage: _Shortage, sizes: dict[str, int]) -> list[str]:
    """List the flags that could make the job fit. `sizes` has the short tier's items by name."""
    remedies = [shortage.flag]
    if sizes.get("draft"):
        remedies.append("a smaller --draft or none")

    lacking_bytes = shortage.needed_bytes - shortage.budget_bytes
    if sizes.get("KV cache", 0) > lacking_bytes and plan.kv_bytes_per_token:
        excess_tokens = lacking_bytes // plan.kv_bytes_per_token + 1
        fitting_tokens = round_down(plan.context_tokens - excess_tokens, PAGE_TOKENS)
        if fitting_tokens > 0:
            remedies.append(f"--context {fitting_tokens} if that holds the prompt and its answer")

    if plan.ranks > 1 and shortage.tier is Tier.RAM:
        remedies.append(f"fewer than {plan.ranks} --ranks")
    if plan.planned_peak.vram:
        remedies.append("--device cpu")
    return remedies
