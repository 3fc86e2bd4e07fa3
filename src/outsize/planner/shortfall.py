"""Says why a job does not fit, and what would make it."""

from dataclasses import replace

from outsize.planner.plan import Plan, Tier
from outsize.planner.training.plan import TrainPlan
from outsize.utils.units import format_size, size_flag


def describe_shortfall(model: str, plan: Plan) -> str:
    peak, budget, least = plan.planned_peak, plan.budget, plan.minimum
    if peak.ram > budget.ram:
        tier, needed_bytes, budget_bytes = Tier.RAM, least.ram, budget.ram
    elif short := [
        own for _, _, own in plan.layout.members if own.planned_peak.vram > own.budget.vram
    ]:
        return describe_shortfall(
            model, replace(short[0], budget=replace(short[0].budget, ram=budget.ram))
        )
    elif peak.vram and peak.vram[0] > budget.vram[0]:
        tier, needed_bytes, budget_bytes = Tier.VRAM, least.vram[0], budget.vram[0]
    else:
        kv_bytes = sum(part.num_bytes for part in plan.parts if part[:2] == (Tier.DISK, "KV cache"))
        spilled = "KV cache" if 2 * kv_bytes > peak.disk else "random weights"
        return (
            f"{model} needs {format_size(peak.disk)} of scratch disk for the {spilled} that RAM cannot hold; "
            f"{format_size(budget.disk)} may be used. Give it --disk {size_flag(peak.disk)}, "
            "a --scratch folder with that much free, or more --ram."
        )
    sizes = {part.name: part.num_bytes for part in plan.parts if part.tier is tier}
    runtime_bytes, kv_bytes = sizes.get("runtime", 0), sizes.get("KV cache", 0)
    shares = [
        f"{format_size(runtime_bytes)} for {'CUDA' if tier is Tier.VRAM else 'Python and torch'}"
    ]
    if kv_bytes:
        shares.append(f"{format_size(kv_bytes)} for a context of {plan.context_tokens:,} tokens")
    if draft_bytes := sizes.get("draft", 0):
        shares.append(f"{format_size(draft_bytes)} for the draft, which has to stay resident")
    shares.append(
        f"{format_size(needed_bytes - runtime_bytes - kv_bytes - draft_bytes)} for buffers"
    )
    ways = [
        f"--{tier} {size_flag(needed_bytes)}",
        *["a smaller --draft or none"] * bool(draft_bytes),
    ]
    if kv_bytes > needed_bytes - budget_bytes and plan.kv_bytes_per_token:
        num_tokens = (
            (plan.context_tokens - (needed_bytes - budget_bytes) // plan.kv_bytes_per_token - 1)
            // 32
            * 32
        )
        if num_tokens > 0:
            ways.append(f"--context {num_tokens} if that holds the prompt and its answer")
    if plan.ranks > 1 and tier is Tier.RAM:
        ways.append(f"fewer than {plan.ranks} --ranks")
    if peak.vram:
        ways.append("--device cpu")
    return (
        f"{model} needs at least {format_size(needed_bytes)} of {tier.name} ({', '.join(shares)}); "
        f"the budget is {format_size(budget_bytes)}. Use {', or '.join(ways)}."
    )


def describe_training_shortfall(model: str, plan: TrainPlan) -> str:
    peak, budget, least = plan.planned_peak, plan.budget, plan.minimum
    ways = ["a shorter --seq-len", *["--lora 16"] * (plan.trained_parameters == plan.parameters)]
    ways += ["--ranks 1, which streams what does not fit"] * (plan.ranks > 1)
    if peak.ram > budget.ram:
        tier, needed_bytes, budget_bytes = Tier.RAM, least.ram, budget.ram
    elif peak.vram and peak.vram[0] > budget.vram[0]:
        tier, needed_bytes, budget_bytes = Tier.VRAM, least.vram[0], budget.vram[0]
    else:
        return (
            f"Training {model} needs {format_size(peak.disk)} of scratch disk for the state that memory cannot hold; "
            f"{format_size(budget.disk)} may be used. Use --disk {size_flag(peak.disk)}, "
            f"a --scratch folder with that much free, more --ram, or {ways[-1]}."
        )
    shares = ", ".join(
        f"{format_size(part.num_bytes)} for {part.name}" for part in plan.parts if part.tier is tier
    )
    where = f" on each {'GPU' if tier is Tier.VRAM else 'host'}" if plan.ranks > 1 else ""
    return (
        f"Training {model} needs at least {format_size(needed_bytes)} of {tier.name}{where} ({shares}); "
        f"the budget is {format_size(budget_bytes)}. Use --{tier} {size_flag(needed_bytes)}, or {', or '.join(ways)}."
    )
