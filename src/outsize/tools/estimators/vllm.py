"""vLLM loads the weights, measures its largest step, and gives the rest of its share of each GPU to a KV pool."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from outsize.errors import InputError
from outsize.planner.catalog.dimensions import DTYPE_BYTES, Dimensions, TensorDimensions
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import MemoryItem, Tier
from outsize.tools.estimators.allocator import allocated_bytes
from outsize.tools.estimators.estimate import EngineEstimate, EngineQuery, roofline
from outsize.utils.units import GiB, MiB, format_size

TYPICAL_UTILIZATION, _MAX_UTILIZATION = 0.9, 0.95
_BLOCK_TOKENS = 16
_SURE_SHARE = 0.93
_FEW_SEQUENCES = 16
_SHORTEST_USEFUL_CONTEXT = 2048
_RANK_RAM_BYTES = 3 * GiB
# From the figures that vLLM prints as it starts. docs/plan.md has the errors.
_V1, _LEAN_SAMPLER = (0, 8), (0, 11)
_SAMPLER_BYTES, _LEAN_SAMPLER_BYTES = 39, 15.3  # for each sequence and entry of the vocabulary
_OLD_OTHER_BYTES, _OTHER_BYTES, _NCCL_BYTES, _EXPERTS_BYTES = (
    358 * MiB,
    256 * MiB,
    1880 * MiB,
    480 * MiB,
)


@dataclass(frozen=True)
class VllmSettings:
    context_tokens: int
    tensor_ranks: int = 1
    stages: int = 1
    utilization: float = TYPICAL_UTILIZATION
    sequences: int | None = None
    value_bytes: int = 2
    kv_value_bytes: int = 2
    version: tuple[int, ...] | None = None
    """With none, the larger needs of the old engine and the current one."""


@dataclass(frozen=True)
class VllmAllocation:
    """On the fullest GPU."""

    weights_bytes: int
    activation_bytes: int
    other_bytes: int
    """Outside PyTorch's allocator, such as NCCL's buffers."""
    pool_bytes: int
    """Negative when the rest is too much already."""
    token_bytes: int
    request_bytes: int
    """Of the pool, for one sequence of the whole context."""

    @property
    def kv_cache_tokens(self) -> int:
        return max(0, self.pool_bytes) // max(1, self.token_bytes) // _BLOCK_TOKENS * _BLOCK_TOKENS

    @property
    def min_bytes(self) -> int:
        return self.weights_bytes + self.activation_bytes + self.other_bytes + self.request_bytes

    @property
    def fits(self) -> bool:
        return self.pool_bytes >= self.request_bytes


def allocate(model: Dimensions, card_bytes: int, settings: VllmSettings) -> VllmAllocation:
    weights_bytes = _weights_bytes(model, settings)
    versions = [settings.version] if settings.version else [(0, 6), _LEAN_SAMPLER]
    activation_bytes, other_bytes = max(
        (_profiled(model, card_bytes, settings, v) for v in versions), key=sum
    )
    values = model.latent or 2 * max(1, model.kv_heads // settings.tensor_ranks) * model.head_dim
    full, sliding = (-(-n // settings.stages) for n in (model.full_layers, model.sliding_layers))
    context = -(-settings.context_tokens // _BLOCK_TOKENS) * _BLOCK_TOKENS
    kept = full * context + sliding * min(context, model.window + _step_tokens(card_bytes))
    return VllmAllocation(
        weights_bytes,
        activation_bytes,
        other_bytes,
        pool_bytes=int(card_bytes * settings.utilization)
        - weights_bytes
        - activation_bytes
        - other_bytes,
        token_bytes=(full + sliding) * values * settings.kv_value_bytes,
        request_bytes=kept * values * settings.kv_value_bytes,
    )


def _weights_bytes(model: Dimensions, settings: VllmSettings) -> int:
    """It fuses each block's queries, keys and values, and its gate with its up."""

    def own_bytes(tensor: TensorDimensions) -> int:
        shares = (
            min(settings.tensor_ranks, model.kv_heads)
            if re.search(r"\.[kv]_proj", tensor.name)
            else None
        )
        shares = 1 if len(tensor.shape) == 1 else shares or settings.tensor_ranks
        return model.tensor_bytes(tensor, settings.value_bytes) // shares

    fused = Counter[tuple[str, int]]()
    for tensor in model.tensors:
        if settings.stages == 1 or not tensor.name.startswith(
            "lm_head"
        ):  # the first stage has the embeddings instead
            name = re.sub(
                r"\.[qkv]_proj", ".qkv", re.sub(r"\.(gate|up)_proj", ".gate_up", tensor.name)
            )
            fused[name, -(-tensor.copies // settings.stages)] += own_bytes(tensor)
    most = max(copies for _, copies in fused)
    sizes = [size for block in range(most) for (_, copies), size in fused.items() if block < copies]
    rope_bytes = model.has_rope * (model.context or 0) * model.head_dim * settings.value_bytes
    return allocated_bytes([*sizes, rope_bytes])


def _step_tokens(card_bytes: int) -> int:
    return 8192 if card_bytes >= 70 * GiB else 2048


def _profiled(
    model: Dimensions, card_bytes: int, settings: VllmSettings, version: tuple[int, ...]
) -> tuple[int, int]:
    """Its largest step is in a block's MLP or in the sampler. The old engine took a whole context in one."""
    is_old, context = version < _V1, settings.context_tokens
    tokens = (
        (max(context, 2048) if context <= 32768 else 512) if is_old else _step_tokens(card_bytes)
    )
    sequences = settings.sequences or (1024 if card_bytes >= 70 * GiB and not is_old else 256)
    block_bytes = (
        tokens * settings.value_bytes * 3 * (model.ffn // settings.tensor_ranks + model.hidden)
    )
    sampler_bytes = (
        sequences
        * model.vocabulary
        * (_SAMPLER_BYTES if version < _LEAN_SAMPLER else _LEAN_SAMPLER_BYTES)
    )
    activation_bytes = max(block_bytes, int(sampler_bytes)) + bool(model.experts) * _EXPERTS_BYTES
    uses_nccl = settings.tensor_ranks > 1 and version >= _LEAN_SAMPLER
    return activation_bytes, (
        _OLD_OTHER_BYTES if is_old else _OTHER_BYTES
    ) + uses_nccl * _NCCL_BYTES


def longest_context(model: Dimensions, card_bytes: int, settings: VllmSettings) -> int:
    """Up to the one in `settings`, in steps of 256, with room for the estimate's error."""

    def fits(num_tokens: int) -> bool:
        own = allocate(model, card_bytes, replace(settings, context_tokens=num_tokens))
        return own.pool_bytes * _SURE_SHARE >= own.request_bytes

    # Not by bisection: the old engine's needs do not grow steadily with the context.
    lengths = settings.context_tokens, *range(settings.context_tokens // 256 * 256, 0, -256)
    pool_tokens = allocate(model, card_bytes, replace(settings, context_tokens=256)).kv_cache_tokens
    hopeful = (length for length in lengths if length <= pool_tokens or model.sliding_layers)
    return next(filter(fits, hopeful), 0)


def _split(question: EngineQuery) -> tuple[int, int]:
    """Tensor ranks within a host, as many as divide the heads, and stages for the rest."""
    model, gpus = question.model, question.ranks or question.machine.gpus
    if question.parallel == "pipeline":
        return 1, gpus
    sizes = [n for n in range(1, gpus + 1) if gpus % n == 0 and model.heads % n == 0]
    sizes = [n for n in sizes if model.kv_heads % n == 0 or n % model.kv_heads == 0]
    if question.parallel == "tensor" and gpus not in sizes:
        raise InputError(
            f"vLLM cannot split {model.heads} heads over {gpus} GPUs. Use --parallel auto."
        )
    tensor_ranks = (
        gpus
        if question.parallel == "tensor"
        else max(n for n in sizes if n <= len(question.machine.cards))
    )
    return tensor_ranks, gpus // tensor_ranks


def _choices(question: EngineQuery, card_bytes: int, first: VllmSettings) -> Iterator[VllmSettings]:
    """From the fewest changes to the most. A context that was not asked for gives way first."""
    steps = [first]
    if question.vram_bytes is None:
        steps.append(replace(first, utilization=_MAX_UTILIZATION))
    steps.append(replace(steps[-1], sequences=max(_FEW_SEQUENCES, question.rows)))
    needed = min(first.context_tokens, question.prompt_tokens + question.new_tokens)
    for settings in steps:
        longest = (
            first.context_tokens
            if question.context_tokens
            else longest_context(question.model, card_bytes, settings)
        )
        least = (
            needed
            if settings is steps[-1]
            else max(needed, min(first.context_tokens, _SHORTEST_USEFUL_CONTEXT))
        )
        yield replace(settings, context_tokens=max(longest, least))


def advise(question: EngineQuery) -> EngineEstimate:
    model, machine = question.model, question.machine
    if not machine.cards or question.trains:
        raise InputError(
            "vLLM does not train."
            if question.trains
            else "--engine vllm needs a GPU: give --hardware."
        )
    card_bytes, value_bytes = (
        min(card.total_bytes for card in machine.cards),
        DTYPE_BYTES[question.usable_dtype],
    )
    value_bytes = (
        2 if question.dtype == "auto" else value_bytes
    )  # it halves a float32 model unasked
    asked = question.vram_bytes and min(1.0, round(question.vram_bytes / card_bytes, 3))
    free_share = int(100 * min(card.free_bytes for card in machine.cards) / card_bytes) / 100
    if asked is None and free_share < TYPICAL_UTILIZATION:
        asked, question = free_share, replace(question, vram_bytes=int(free_share * card_bytes))
    first = VllmSettings(
        question.context_tokens or model.context or _SHORTEST_USEFUL_CONTEXT,
        *_split(question),
        TYPICAL_UTILIZATION if asked is None else asked,
        None,
        value_bytes,
        1 if question.packs_kv else value_bytes,
        question.version,
    )
    for settings in _choices(question, card_bytes, first):
        if (allocation := allocate(model, card_bytes, settings)).fits:
            break
    return _advice(question, card_bytes, settings, allocation)


def _flags(question: EngineQuery, settings: VllmSettings) -> str:
    dtype = question.usable_dtype
    values = {
        "--tensor-parallel-size": settings.tensor_ranks > 1 and settings.tensor_ranks,
        "--pipeline-parallel-size": settings.stages > 1 and settings.stages,
        "--dtype": (question.dtype != "auto" or dtype != question.model.dtype) and dtype,
        "--max-model-len": settings.context_tokens,
        "--gpu-memory-utilization": settings.utilization != TYPICAL_UTILIZATION
        and settings.utilization,
        "--max-num-seqs": settings.sequences,
        "--kv-cache-dtype": question.packs_kv and "fp8",
    }
    return " ".join(f"{flag} {value}" for flag, value in values.items() if value)


def _advice(
    question: EngineQuery, card_bytes: int, settings: VllmSettings, own: VllmAllocation
) -> EngineEstimate:
    model, machine, gpus = question.model, question.machine, settings.tensor_ranks * settings.stages
    ram_bytes, share_bytes = (
        min(gpus, len(machine.cards)) * _RANK_RAM_BYTES,
        int(card_bytes * settings.utilization),
    )
    parts = (
        MemoryItem(Tier.VRAM, "runtime", own.other_bytes),
        MemoryItem(Tier.VRAM, "weights", own.weights_bytes),
        MemoryItem(Tier.VRAM, "KV cache", max(own.pool_bytes, own.request_bytes)),
        MemoryItem(Tier.VRAM, "working", own.activation_bytes),
        MemoryItem(Tier.RAM, "runtime", ram_bytes),
    )
    notes = []
    if own.fits:
        count = own.pool_bytes / max(1, own.request_bytes)
        notes.append(
            f"Its pool holds {own.kv_cache_tokens:,} tokens: {count:.1f} requests of {settings.context_tokens:,}."
        )
    if gpus > 1 and own.weights_bytes * gpus > card_bytes * TYPICAL_UTILIZATION:
        size = format_size(model.weights_bytes(settings.value_bytes))
        notes.append(f"By default it uses one GPU, and would put all {size} of weights there.")
    if gpus > 1 and not machine.has_peer_access:
        notes.append(
            "These GPUs have no peer access. If start-up fails or hangs, set NCCL_P2P_DISABLE=1."
        )
    weights_bytes = (
        own.weights_bytes * gpus
        if settings.stages == 1
        else model.weights_bytes(settings.value_bytes)
    )
    first_seconds, rate = roofline(question, weights_bytes, settings.tensor_ranks)
    return EngineEstimate(
        fits=own.fits and ram_bytes <= question.ram_budget,
        flags=_flags(question, settings),
        command=f"vllm serve {shlex.quote(model.name)} {_flags(question, settings)}",
        weights_bytes=weights_bytes,
        kv_bytes_per_token=own.token_bytes * gpus,
        context_tokens=settings.context_tokens,
        rows_at_once=own.kv_cache_tokens
        // (question.context_tokens or question.prompt_tokens + question.new_tokens),
        budget=MemoryUsage(question.ram_budget, (share_bytes,) * gpus),
        planned_peak=MemoryUsage(ram_bytes, (max(share_bytes, own.min_bytes),) * gpus),
        minimum=MemoryUsage(ram_bytes, (own.min_bytes,) * gpus),
        parts=parts,
        first_token_seconds=first_seconds,
        tokens_per_second=rate,
        bottleneck="memory bandwidth",
        notes=tuple(notes),
        kv_cache_tokens=own.kv_cache_tokens,
    )
