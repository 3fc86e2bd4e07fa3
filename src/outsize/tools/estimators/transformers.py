"""Finds the settings with which plain transformers fits a job, in `generate` or in `Trainer`."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from outsize.planner.catalog.dimensions import DTYPE_BYTES
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import MemoryItem, Tier, total
from outsize.tools.estimators.estimate import EngineEstimate, EngineQuery, roofline
from outsize.tools.estimators.transformers_memory import (
    TrainerStep,
    generation_parts,
    training_parts,
)
from outsize.utils.integers import ceil_div
from outsize.utils.units import GiB, MiB, format_size

# What each process holds besides the model.
_PROCESS_RAM_BYTES = 400 * MiB
_CUDA_RAM_BYTES = 5 * GiB // 4
_CUDA_VRAM_BYTES = 600 * MiB

# A training step takes this many times as long as its forward pass.
_STEP_TO_FORWARD_RATIO = 3

_LOAD_ON_ONE_RANK = "--fsdp_config " + shlex.quote('{"cpu_ram_efficient_loading": true}')


@dataclass(frozen=True, kw_only=True)
class _Setup:
    """One way to run the job."""

    flags: tuple[str, ...]
    """The arguments of `from_pretrained` and the batch size, or the flags of a training script."""
    parts: dict[str, int]
    """The memory breakdown of each device."""
    rows_at_once: int
    """The rows that all the devices take at a time."""
    num_devices: int
    processes_per_host: int = 1
    loading_bytes: int = 0
    """The RAM that a host's processes take for weights while they load."""
    notes: tuple[str, ...] = ()


def advise(query: EngineQuery) -> EngineEstimate:
    """Try setups that take ever less memory, and return the first that fits, or else the last."""
    setups = _training_setups(query) if query.trains else _generation_setups(query)
    for setup in setups:
        result = _estimate_setup(query, setup)
        if result.fits:
            break
    return result


def _generation_setups(query: EngineQuery) -> Iterator[_Setup]:
    """Yield ever smaller batches, each on one GPU and then on all, unless ranks were asked for."""
    host_gpus = len(query.machine.cards)
    if host_gpus <= 1:
        device_counts = [1]
    elif query.ranks:
        device_counts = [min(query.ranks, host_gpus)]
    else:
        device_counts = [1, host_gpus]
    for rows in _halvings(query.rows):
        for num_devices in device_counts:
            yield _generation_setup(query, rows, num_devices)


def _generation_setup(query: EngineQuery, rows: int, num_devices: int) -> _Setup:
    model = query.model
    value_bytes = DTYPE_BYTES[query.usable_dtype]
    new_tokens = query.new_tokens
    if query.context_tokens:
        new_tokens = query.context_tokens - query.prompt_tokens
    parts = generation_parts(
        model,
        rows=rows,
        prompt_tokens=query.prompt_tokens,
        new_tokens=new_tokens,
        value_bytes=value_bytes,
    )
    if num_devices > 1:
        # Blocks are not cut, so the fullest GPU can have one more than its share.
        block_bytes = parts["weights"] // model.layers
        parts["weights"] = ceil_div(parts["weights"], num_devices) + block_bytes
        parts["KV cache"] = ceil_div(parts["KV cache"], num_devices)

    flags = [f'dtype="{query.usable_dtype}"']
    if query.machine.cards:
        flags.append('device_map="auto"' if num_devices > 1 else 'device_map="cuda"')
    if query.rows > 1:
        flags.append(f"batch_size={rows}")

    notes = []
    if rows < query.rows:
        notes.append(f"Give `generate` {rows} of the {query.rows} prompts at a time.")
    if "attention scores" in parts:
        notes.append(
            f"It builds the whole matrix of attention scores for {model.model_type} models."
        )
    logits_bytes = rows * query.prompt_tokens * model.vocabulary * value_bytes
    notes.append(
        f"Calling the model directly also keeps every token's logits: {format_size(logits_bytes)}."
    )
    return _Setup(
        flags=tuple(flags),
        parts=parts,
        rows_at_once=rows,
        num_devices=num_devices,
        notes=tuple(notes),
    )


def _training_setups(query: EngineQuery) -> Iterator[_Setup]:
    """Yield plain training, then checkpointing with ever smaller batches, then both with FSDP."""
    dtype = _training_dtype(query)
    value_bytes = DTYPE_BYTES[dtype]
    num_ranks = query.ranks or query.machine.gpus or 1
    local_ranks = min(num_ranks, len(query.machine.cards) or num_ranks)
    rows_per_rank = ceil_div(query.rows, num_ranks)
    copy_bytes = query.model.weights_bytes(value_bytes)

    notes = [f'Load it with dtype="{dtype}".']
    if local_ranks > 1:
        notes.append(
            f"Each rank loads a copy into RAM: {local_ranks} x {format_size(copy_bytes)} = "
            f"{format_size(local_ranks * copy_bytes)} on a host."
        )

    plain = TrainerStep(rows_per_rank, query.prompt_tokens, value_bytes, lora=query.lora)
    steps = [plain]
    for rows in _halvings(rows_per_rank):
        steps.append(replace(plain, rows=rows, checkpoints=True, accumulates=rows < rows_per_rank))
    if num_ranks > 1:
        steps += [replace(step, shards=num_ranks) for step in steps]

    for step in steps:
        setup = _Setup(
            flags=_trainer_flags(step, rows_per_rank),
            parts=training_parts(query.model, step),
            rows_at_once=step.rows * num_ranks,
            num_devices=num_ranks,
            processes_per_host=local_ranks,
            loading_bytes=local_ranks * copy_bytes,
            notes=tuple(notes),
        )
        yield setup
        if step.shards > 1:
            yield replace(setup, flags=(*setup.flags, _LOAD_ON_ONE_RANK), loading_bytes=copy_bytes)


def _training_dtype(query: EngineQuery) -> str:
    """Return the dtype to train in. It is float16 only if the user asks for that."""
    if query.dtype == "auto" and query.usable_dtype == "float16":
        return "bfloat16" if query.supports_bfloat16 else "float32"
    return query.usable_dtype


def _trainer_flags(step: TrainerStep, rows_per_rank: int) -> tuple[str, ...]:
    flags = [f"--per_device_train_batch_size {step.rows}"]
    if step.accumulates:
        flags.append(f"--gradient_accumulation_steps {ceil_div(rows_per_rank, step.rows)}")
    if step.checkpoints:
        flags.append("--gradient_checkpointing")
    if step.shards > 1:
        flags.append("--fsdp")
    return tuple(flags)


def _halvings(rows: int) -> list[int]:
    """Return `rows`, half of it rounded up, and so on down to 1."""
    sizes = [rows]
    while sizes[-1] > 1:
        sizes.append(ceil_div(sizes[-1], 2))
    return sizes


def _estimate_setup(query: EngineQuery, setup: _Setup) -> EngineEstimate:
    value_bytes = DTYPE_BYTES[query.usable_dtype]
    weights_bytes = query.model.weights_bytes(value_bytes)
    parts = _memory_items(query, setup)
    num_gpus = setup.num_devices if query.machine.cards else 0
    peak = MemoryUsage(total(parts, Tier.RAM), (total(parts, Tier.VRAM),) * num_gpus)
    budget = MemoryUsage(query.ram_budget_bytes, (_vram_budget_bytes(query),) * num_gpus)

    if query.trains:
        flags = " ".join(setup.flags)
        command = _torchrun_command(setup)
        sequence_tokens = query.prompt_tokens
        speed = roofline(query, weights_bytes, setup.num_devices)
        step_seconds = _STEP_TO_FORWARD_RATIO * speed.first_token_seconds
        tokens_per_second = query.rows * query.prompt_tokens / step_seconds
    else:
        flags = ", ".join(setup.flags)
        command = _loading_call(query, setup)
        sequence_tokens = query.prompt_tokens + query.new_tokens
        # With a device map, the GPUs take turns.
        speed = roofline(query, weights_bytes, num_devices=1)
        tokens_per_second = speed.tokens_per_second

    return EngineEstimate(
        fits=peak.within(budget),
        flags=flags,
        command=command,
        weights_bytes=weights_bytes,
        kv_bytes_per_token=query.model.kv_bytes(1, value_bytes),
        context_tokens=query.context_tokens or sequence_tokens,
        rows_at_once=setup.rows_at_once,
        budget=budget,
        planned_peak=peak,
        minimum=peak,
        parts=tuple(part for part in parts if part.num_bytes),
        first_token_seconds=speed.first_token_seconds,
        tokens_per_second=tokens_per_second,
        bottleneck="arithmetic" if query.trains else "memory bandwidth",
        notes=setup.notes,
    )


def _memory_items(query: EngineQuery, setup: _Setup) -> list[MemoryItem]:
    """Return the breakdown of a host's RAM, and of one GPU if there is any."""
    num_processes = setup.processes_per_host
    if not query.machine.cards:
        sizes = {"runtime": _PROCESS_RAM_BYTES} | setup.parts
        return [MemoryItem(Tier.RAM, name, size * num_processes) for name, size in sizes.items()]
    return [
        MemoryItem(Tier.VRAM, "runtime", _CUDA_VRAM_BYTES),
        *(MemoryItem(Tier.VRAM, name, size) for name, size in setup.parts.items()),
        MemoryItem(Tier.RAM, "runtime", num_processes * (_PROCESS_RAM_BYTES + _CUDA_RAM_BYTES)),
        MemoryItem(Tier.RAM, "weights", setup.loading_bytes),
    ]


def _vram_budget_bytes(query: EngineQuery) -> int:
    if query.vram_bytes is not None:
        return query.vram_bytes
    return min((gpu.free_bytes for gpu in query.machine.cards), default=0)


def _torchrun_command(setup: _Setup) -> str:
    words = ["torchrun"]
    if setup.num_devices > setup.processes_per_host:
        words.append(f"--nnodes {setup.num_devices // setup.processes_per_host}")
    words += [f"--nproc-per-node {setup.processes_per_host}", "train.py", *setup.flags]
    return " ".join(words)


def _loading_call(query: EngineQuery, setup: _Setup) -> str:
    keywords = [flag for flag in setup.flags if not flag.startswith("batch_size")]
    arguments = ", ".join([repr(query.model.name), *keywords])
    return f"AutoModelForCausalLM.from_pretrained({arguments})"
