"""What plain transformers holds at its peak, in `generate` and in its Trainer. Parts are bytes by name."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from outsize.planner.catalog.dimensions import DTYPE_BYTES, Dimensions
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import MemoryItem, Tier, total
from outsize.tools.estimators.estimate import EngineEstimate, EngineQuery, roofline
from outsize.utils.units import GiB, MiB, format_size

_PROCESS_BYTES, _CUDA_RAM_BYTES, _CUDA_VRAM_BYTES = 400 * MiB, 5 * GiB // 4, 600 * MiB
_LOSS_BYTES = 12  # for each logit: a float32 copy, its log-softmax, and their gradient


def generation_parts(
    model: Dimensions, rows: int, prompt_tokens: int, new_tokens: int, size: int
) -> dict[str, int]:
    """The prompts go through in one piece. `size` is the bytes of a value."""
    tokens, context = rows * prompt_tokens, prompt_tokens + new_tokens
    # A sliding layer keeps a view of all the prompt's keys until the next step.
    prompt_kv_bytes = rows * replace(model, window=prompt_tokens).kv_bytes(prompt_tokens, size)
    mlp_bytes = tokens * size * ((3 if model.is_gated else 2) * model.ffn + 4 * model.hidden)
    # Its softmax is in float32, and the last block's scores are still held.
    score_bytes = (
        0
        if model.has_sdpa
        else tokens * model.heads * prompt_tokens * (2 * size + 8 - 4 * (size == 4))
    )
    working = (
        {"attention scores": score_bytes} if score_bytes > mlp_bytes else {"activations": mlp_bytes}
    )
    at_start = {"KV cache": prompt_kv_bytes} | working
    kv_bytes = rows * model.kv_bytes(context, size)
    at_end = {
        "KV cache": kv_bytes + kv_bytes // model.layers,
        "logits": rows * model.vocabulary * (size + 8),
    }
    return {"weights": model.weights_bytes(size)} | max(
        at_start, at_end, key=lambda parts: sum(parts.values())
    )


@dataclass(frozen=True)
class TrainerStep:
    rows: int
    """That one device takes at a time."""
    seq_len: int
    size: int
    lora: int | None = None
    checkpoints: bool = False
    accumulates: bool = False
    shards: int = 1


def training_parts(model: Dimensions, step: TrainerStep) -> dict[str, int]:
    """With AdamW, whose moments have the weights' dtype. Gradients appear as activations go, unless they accumulate."""
    size, tokens = step.size, step.rows * step.seq_len
    trained_bytes = model.parameters * size // step.shards
    if step.lora:
        matrices = (
            tensor for tensor in model.tensors if tensor.is_block_matrix and len(tensor.shape) == 2
        )
        trained_bytes = sum(
            4 * step.lora * sum(tensor.shape) * tensor.copies for tensor in matrices
        )
    attention = 2 * (model.heads + model.kv_heads) * model.head_dim
    token_bytes = (
        size * (4 * model.hidden + attention + (4 if model.is_gated else 2) * model.ffn)
        + 8 * model.hidden
    )
    block_bytes = tokens * (
        token_bytes + (0 if model.has_sdpa else model.heads * step.seq_len * (size + 4))
    )
    kept_bytes = tokens * model.hidden * size if step.checkpoints else block_bytes
    state = {"weights": model.weights_bytes(size) // step.shards, "moments": 2 * trained_bytes}
    if step.shards > 1:
        state["gathered weights"] = (
            4 * model.weights_bytes(size) // model.layers
            + 2 * model.vocabulary * model.hidden * size
        )
    at_loss = {
        "gradients": trained_bytes * step.accumulates,
        "activations": kept_bytes * model.layers,
        "logits": tokens * model.vocabulary * (_LOSS_BYTES + size),
    }
    at_end = {"gradients": trained_bytes, "activations": block_bytes}
    return state | max(at_loss, at_end, key=lambda parts: sum(parts.values()))


@dataclass(frozen=True)
class _Way:
    flags: tuple[str, ...]
    parts: dict[str, int]
    """On each device."""
    rows: int
    """At a time, on all of them."""
    devices: int = 1
    processes: int = 1
    loaded_bytes: int = 0
    """Of RAM on a host, while they load."""
    notes: tuple[str, ...] = ()


def _ways_to_generate(question: EngineQuery) -> Iterator[_Way]:
    model, machine, size = question.model, question.machine, DTYPE_BYTES[question.usable_dtype]
    new_tokens = (
        question.context_tokens - question.prompt_tokens
        if question.context_tokens
        else question.new_tokens
    )
    most = min(question.ranks or len(machine.cards), len(machine.cards)) or 1
    for rows in _halves(question.rows):
        parts = generation_parts(model, rows, question.prompt_tokens, new_tokens, size)
        for gpus in dict.fromkeys(((question.ranks and most) or 1, most)):
            shared = {name: -(-parts[name] // gpus) for name in ("weights", "KV cache")}
            shared["weights"] += (gpus > 1) * parts["weights"] // model.layers  # blocks are not cut
            flags = [f'dtype="{question.usable_dtype}"']
            flags += [f'device_map="{"auto" if gpus > 1 else "cuda"}"'] * bool(machine.cards)
            notes = [f"Give `generate` {rows} of the {question.rows} prompts at a time."] * (
                rows < question.rows
            )
            if "attention scores" in parts:
                notes.append(
                    f"It builds the whole matrix of attention scores for {model.model_type} models."
                )
            logits_bytes = rows * question.prompt_tokens * model.vocabulary * size
            notes.append(
                f"Calling the model directly also keeps every token's logits: {format_size(logits_bytes)}."
            )
            yield _Way(
                (*flags, *[f"batch_size={rows}"] * (question.rows > 1)),
                parts | shared,
                rows,
                gpus,
                notes=tuple(notes),
            )


def _ways_to_train(question: EngineQuery) -> Iterator[_Way]:
    model, machine = question.model, question.machine
    dtype = (
        "float32"
        if question.usable_dtype == "float16" and question.dtype == "auto"
        else question.usable_dtype
    )
    dtype = (
        "bfloat16"
        if dtype != question.usable_dtype and all(c.supports_bfloat16 for c in machine.cards)
        else dtype
    )
    ranks, size = question.ranks or machine.gpus or 1, DTYPE_BYTES[dtype]
    local, own_rows = min(ranks, len(machine.cards) or ranks), -(-question.rows // ranks)
    copy_bytes = model.weights_bytes(size)
    notes = [f'Load it with dtype="{dtype}".']
    if local > 1:
        notes.append(
            f"Each rank loads a copy into RAM: {local} x {format_size(copy_bytes)} = {format_size(local * copy_bytes)}"
            " on a host."
        )
    for shards in dict.fromkeys((1, ranks)):
        for checkpoints, rows in [(False, own_rows), *((True, rows) for rows in _halves(own_rows))]:
            step = TrainerStep(
                rows,
                question.prompt_tokens,
                size,
                question.lora,
                checkpoints,
                rows < own_rows,
                shards,
            )
            flags = [f"--per_device_train_batch_size {rows}"]
            flags += [f"--gradient_accumulation_steps {-(-own_rows // rows)}"] * step.accumulates
            flags += ["--gradient_checkpointing"] * checkpoints + ["--fsdp"] * (shards > 1)
            way = _Way(
                tuple(flags),
                training_parts(model, step),
                rows * ranks,
                ranks,
                local,
                local * copy_bytes,
                tuple(notes),
            )
            yield way
            if shards > 1:
                once = "--fsdp_config " + shlex.quote('{"cpu_ram_efficient_loading": true}')
                yield replace(way, flags=(*flags, once), loaded_bytes=copy_bytes)


def _halves(rows: int) -> list[int]:
    return [rows] + (_halves(-(-rows // 2)) if rows > 1 else [])


def advise(question: EngineQuery) -> EngineEstimate:
    """The first way that fits, of ever more thrifty ones."""
    for way in _ways_to_train(question) if question.trains else _ways_to_generate(question):
        if (advice := _advice(question, way)).fits:
            break
    return advice


def _advice(question: EngineQuery, way: _Way) -> EngineEstimate:
    model, cards = question.model, question.machine.cards
    if cards:
        parts = [
            MemoryItem(Tier.VRAM, name, n)
            for name, n in ({"runtime": _CUDA_VRAM_BYTES} | way.parts).items()
        ]
        parts.append(
            MemoryItem(Tier.RAM, "runtime", way.processes * (_PROCESS_BYTES + _CUDA_RAM_BYTES))
        )
        parts.append(MemoryItem(Tier.RAM, "weights", way.loaded_bytes))
    else:
        parts = [
            MemoryItem(Tier.RAM, name, n * way.processes)
            for name, n in ({"runtime": _PROCESS_BYTES} | way.parts).items()
        ]
    gpus, size = way.devices if cards else 0, DTYPE_BYTES[question.usable_dtype]
    vram_bytes = (
        min((card.free_bytes for card in cards), default=0)
        if question.vram_bytes is None
        else question.vram_bytes
    )
    peak = MemoryUsage(total(parts, Tier.RAM), (total(parts, Tier.VRAM),) * gpus)
    budget, flags = (
        MemoryUsage(question.ram_budget, (vram_bytes,) * gpus),
        (" " if question.trains else ", ").join(way.flags),
    )
    first_seconds, rate = roofline(
        question, model.weights_bytes(size), way.devices if question.trains else 1
    )
    loading = ", ".join(
        [repr(model.name), *(flag for flag in way.flags if not flag.startswith("batch_size"))]
    )
    hosts = f"--nnodes {way.devices // way.processes} " * (way.devices > way.processes)
    training = f"torchrun {hosts}--nproc-per-node {way.processes} train.py {flags}"
    return EngineEstimate(
        fits=peak.within(budget),
        flags=flags,
        command=training if question.trains else f"AutoModelForCausalLM.from_pretrained({loading})",
        weights_bytes=model.weights_bytes(size),
        kv_bytes_per_token=model.kv_bytes(1, size),
        context_tokens=question.context_tokens
        or question.prompt_tokens + question.new_tokens * (not question.trains),
        rows_at_once=way.rows,
        budget=budget,
        planned_peak=peak,
        minimum=peak,
        parts=tuple(part for part in parts if part.num_bytes),
        first_token_seconds=first_seconds,
        tokens_per_second=question.rows * question.prompt_tokens / (3 * first_seconds)
        if question.trains
        else rate,
        bottleneck="arithmetic" if question.trains else "memory bandwidth",
        notes=way.notes,
    )
