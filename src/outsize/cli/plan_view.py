"""Draws the memory of a plan, with a bar for each tier. Every job shows that before it starts."""

from rich.console import Console
from rich.text import Text

from outsize.inference.startup.setup import Setup
from outsize.planner.hardware import Hardware
from outsize.planner.plan import Plan, Tier
from outsize.planner.training.plan import TrainPlan
from outsize.tools.advice.plan_request import AnyPlan
from outsize.utils.units import format_size, size_flag

_BAR_COLUMNS = 40
_LABEL_COLUMNS = 7
# The symbol and the colour of each part of a plan, in the order in which a bar shows them.
_PART_STYLES = {
    "runtime": ("▒", "bright_black"),
    "weights": ("█", "cyan"),
    "draft": ("▉", "blue"),
    "frozen weights": ("▉", "blue"),
    "moments": ("▓", "magenta"),
    "gradients": ("▞", "red"),
    "block inputs": ("▄", "bright_yellow"),
    "KV cache": ("▓", "magenta"),
    "working": ("▚", "yellow"),
    "activations": ("▚", "yellow"),
    "attention scores": ("▞", "red"),
    "logits": ("▄", "bright_yellow"),
    "gathered weights": ("░", "green"),
    "read-ahead": ("░", "green"),
}


def show_memory(console: Console, setup: Setup, plan: Plan | TrainPlan) -> None:
    """Print the model, the processors that it will run on, and where its bytes go."""
    weights = describe_weights(plan.parameters, plan.weights_bytes)
    if setup.quant_formats:
        weights += f" ({', '.join(setup.quant_formats)})"
    dtype = str(setup.traced_model.dtype).removeprefix("torch.")
    processors = _describe_processors(setup.environment.hardware, plan.ranks)
    console.print(setup.bundle.source.name, style="bold")
    console.print(f"{weights}, {dtype} on {processors}\n")
    show_tiers(console, plan)
    if setup.quant_cache_bytes:
        is_made = setup.made_quant_cache_bytes and not setup.environment.machine
        state = "made earlier" if is_made else "to make first"
        size = format_size(setup.quant_cache_bytes)
        console.print(f"Cache  {size} of {setup.options.quantize} weights on disk, {state}")


def _describe_processors(hardware: Hardware, num_ranks: int) -> str:
    if hardware.gpu and num_ranks > 1:
        return f"{num_ranks} x {hardware.gpu.name}"
    if hardware.gpu:
        return hardware.gpu.name
    if num_ranks > 1:
        return f"{num_ranks} CPU ranks"
    return f"{hardware.threads} CPU threads ({hardware.kernels or 'PyTorch'})"


def describe_weights(num_parameters: int, weights_bytes: int) -> str:
    """Return words such as "8.0B parameters, 14.96 GiB of weights"."""
    if num_parameters >= 1e9:
        count = f"{num_parameters / 1e9:.1f}B"
    else:
        count = f"{round(num_parameters / 1e6, 2):.3g}M"
    return f"{count} parameters, {format_size(weights_bytes)} of weights"


def minimum_budget_flags(plan: Plan | TrainPlan) -> str:
    """Return the flags for the smallest budget that the job fits in."""
    flags = f"--ram {size_flag(plan.minimum.ram)}"
    if plan.minimum.vram:
        flags += f" --vram {size_flag(max(plan.minimum.vram))}"
    return flags


def show_download(console: Console, plan: Plan | TrainPlan) -> None:
    """Print how much has to be downloaded, if anything does."""
    if plan.download_bytes:
        console.print(f"Fetch  {format_size(plan.download_bytes)} to download first")


def show_tiers(console: Console, plan: AnyPlan) -> None:
    """Print a bar for each tier that is used. GPUs that are used alike share one."""
    for gpu_plan in _distinct_gpu_plans(plan):
        _show_budgeted_tier(
            console,
            gpu_plan,
            Tier.VRAM,
            planned_bytes=gpu_plan.planned_peak.vram[0],
            budget_bytes=gpu_plan.budget.vram[0],
        )
    _show_budgeted_tier(
        console, plan, Tier.RAM, planned_bytes=plan.planned_peak.ram, budget_bytes=plan.budget.ram
    )
    _show_disk(console, plan)


def _distinct_gpu_plans(plan: AnyPlan) -> list[AnyPlan]:
    """Return one rank's plan for each different peak and budget of VRAM."""
    rank_plans: list[AnyPlan] = [plan]
    if isinstance(plan, Plan) and plan.layout.members:
        rank_plans = [member.plan for member in plan.layout.members]
    distinct = {(each.planned_peak.vram, each.budget.vram): each for each in rank_plans}
    return [each for each in distinct.values() if each.planned_peak.vram]


def _show_budgeted_tier(
    console: Console, plan: AnyPlan, tier: Tier, *, planned_bytes: int, budget_bytes: int
) -> None:
    """Print a bar whose whole width is the tier's budget, and its legend."""
    bytes_by_part = _bytes_by_part(plan, tier)
    bar = _draw_bar(bytes_by_part, budget_bytes)
    caption = f"{format_size(planned_bytes)} of {format_size(budget_bytes)}"
    console.print(Text.assemble(tier.name.ljust(_LABEL_COLUMNS), bar, f"  {caption}"))
    console.print(_draw_legend(bytes_by_part))


def _show_disk(console: Console, plan: AnyPlan) -> None:
    """Print a bar that shows how much of the parts that are streamed from disk lies there."""
    bytes_by_part = _bytes_by_part(plan, Tier.DISK)
    if not bytes_by_part:
        return
    all_tiers_bytes = sum(part.num_bytes for part in plan.parts if part.name in bytes_by_part)
    bar = _draw_bar(bytes_by_part, all_tiers_bytes)
    amounts = [f"{format_size(num_bytes)} of {name}" for name, num_bytes in bytes_by_part.items()]
    caption = f"{', '.join(amounts)}, streamed"
    console.print(Text.assemble("Disk".ljust(_LABEL_COLUMNS), bar, f"  {caption}"))


def _bytes_by_part(plan: AnyPlan, tier: Tier) -> dict[str, int]:
    return {part.name: part.num_bytes for part in plan.parts if part.tier is tier}


def _draw_bar(bytes_by_part: dict[str, int], full_width_bytes: int) -> Text:
    bar = Text()
    drawn_bytes = 0
    for name, (symbol, style) in _PART_STYLES.items():
        if name in bytes_by_part:
            # Rounding the running total keeps the errors of the parts from adding up.
            drawn_bytes += bytes_by_part[name]
            end_column = min(_BAR_COLUMNS, round(_BAR_COLUMNS * drawn_bytes / full_width_bytes))
            bar.append(symbol * (end_column - len(bar)), style)
    bar.append("·" * (_BAR_COLUMNS - len(bar)), "bright_black")
    return bar


def _draw_legend(bytes_by_part: dict[str, int]) -> Text:
    legend = Text(" " * _LABEL_COLUMNS)
    for name, (symbol, style) in _PART_STYLES.items():
        if name in bytes_by_part:
            legend.append(symbol, style)
            legend.append(f" {name} {format_size(bytes_by_part[name])}  ")
    legend.rstrip()
    return legend
