"""Identifies the tensor whose allocation failed, by finding a shape that has its size."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from math import isqrt, prod
from typing import NamedTuple

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.models import find_model, known_names
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import FailedAllocation
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.verdict import FAIR, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import GiB, MiB, format_size

_TYPICAL_BATCH_SIZES = [2**power for power in range(8)]
_TYPICAL_LENGTHS = [2**power for power in range(8, 18)]

# PyTorch reports every allocation of 1 to 10 MiB as 20 MiB, so only larger ones tell anything.
_MIN_TELLING_BYTES = 21 * MiB

# Without a model, too many shapes have a smaller size than this.
_MIN_TELLING_BYTES_WITHOUT_MODEL = GiB // 2

# The matrices that engines fuse, and the name of each fused one.
_FUSED_NAMES = {r"\.[qkv]_proj": ".qkv_proj", r"\.(gate|up)_proj": ".gate_up_proj"}

_COMPUTING_SITES = (
    SiteKind.FORWARD,
    SiteKind.BACKWARD,
    SiteKind.SCORES,
    SiteKind.LOGITS,
    SiteKind.KV,
)


class _Axis(NamedTuple):
    """One dimension of a tensor."""

    size: int
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.size} {self.unit}" if self.unit else str(self.size)


class _CandidateTensor(NamedTuple):
    """A tensor that the job may have allocated, and the evidence that a match would be."""

    cause: Cause
    description: str
    axes: Sequence[_Axis]
    weight: float


def shape_evidence(job: FailedJob) -> list[Evidence]:
    """Return the likeliest tensors that have the failed allocation's size, one for each cause.

    A size that fits several causes says less about each.
    """
    allocation = job.allocation
    if allocation is None or allocation.num_bytes < _MIN_TELLING_BYTES:
        return []

    # A job in 16 bits makes some float32 tensors, and the other way round.
    value_sizes = (4, 2) if job.value_bytes == 4 else (2, 4)
    matches: dict[Cause, Evidence] = {}
    for candidate in _candidates(job, allocation):
        num_values = prod(axis.size for axis in candidate.axes)
        for value_bytes in value_sizes:
            if candidate.cause not in matches and allocation.could_be(num_values * value_bytes):
                shape = " x ".join(map(str, candidate.axes))
                text = (
                    f"{format_size(allocation.num_bytes)} = {shape} x {value_bytes} B, "
                    f"{candidate.description}."
                )
                matches[candidate.cause] = Evidence(candidate.cause, candidate.weight, text)

    best_weight = max((match.weight for match in matches.values()), default=0)
    likeliest = [match for match in matches.values() if match.weight == best_weight]
    return [match._replace(weight=best_weight / len(likeliest)) for match in likeliest]


def _candidates(job: FailedJob, allocation: FailedAllocation) -> Iterator[_CandidateTensor]:
    """Yield tensors to compare with the allocation. For each cause, the first match counts."""
    if job.model is None:
        yield from _logits_of_any_model(job, allocation)
        return
    yield from _weight_tensors(job, job.model)
    yield from _tensors_of_stated_batch(job, job.model)
    if job.allocation_is_large:  # Too many shapes have a small size.
        for candidate in _tensors_of_likely_batches(job, job.model, allocation):
            yield candidate._replace(description=f"which would be {candidate.description}")


def _weight_tensors(job: FailedJob, model: Dimensions) -> Iterator[_CandidateTensor]:
    """Yield each weight matrix and a flattened block, whole or shared among the GPUs."""
    in_optimizer = job.site is SiteKind.OPTIMIZER
    cause = Cause.OPTIMIZER_STATE if in_optimizer else Cause.WEIGHTS
    # While the model computes, a tensor of a few thousand tokens has a matrix's size by chance.
    weight = WEAK if job.site in _COMPUTING_SITES else FAIR

    shapes = _matrix_shapes(model)
    for num_shards in sorted({1, job.num_shards}):
        for name, (num_rows, *other_sizes) in shapes.items():
            short_name = name.removesuffix(".weight").rpartition(".")[2]
            description = _share_of(f"one {short_name} matrix", num_shards)
            if in_optimizer:
                description = f"the optimizer's state for {description}"
            axes = [_Axis(size) for size in (num_rows // num_shards, *other_sizes)]
            yield _CandidateTensor(cause, description, axes, weight)

    block_parameters = sum(tensor.numel for tensor in model.tensors if tensor.is_in_block)
    flat_block = _Axis(block_parameters // job.num_shards, "parameters")
    yield _CandidateTensor(cause, _share_of("one block", job.num_shards), [flat_block], weight)
    if job.trains:
        flat_model = _Axis(model.parameters // job.num_shards, "parameters")
        description = "a flat buffer of gradients or optimizer state"
        yield _CandidateTensor(Cause.OPTIMIZER_STATE, description, [flat_model], STRONG)


def _share_of(description: str, num_shards: int) -> str:
    return f"a GPU's share of {description}" if num_shards > 1 else description


def _matrix_shapes(model: Dimensions) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight matrix by name, and of those that engines fuse them into."""
    shapes = {tensor.name: tensor.shape for tensor in model.tensors if len(tensor.shape) > 1}
    for pattern, fused_name in _FUSED_NAMES.items():
        names = [name for name in shapes if re.search(pattern, name) and len(shapes[name]) == 2]
        if len(names) > 1:
            num_rows = sum(shapes[name][0] for name in names)
            num_columns = shapes[names[0]][1]
            shapes[re.sub(pattern, fused_name, names[0])] = (num_rows, num_columns)
    return shapes


def _tensors_of_stated_batch(job: FailedJob, model: Dimensions) -> Iterator[_CandidateTensor]:
    """Yield the tensors for the batch size and the lengths that the log gives."""
    settings = job.settings
    batch_size = settings.count("batch_size") or 1
    if length := settings.count("seq_len"):
        yield from _forward_tensors(job, model, batch_size, length, weight=STRONG)
        if not job.trains:
            final_length = length + (settings.count("new_tokens") or 0)
            yield from _kv_tensors(model, batch_size, final_length)
    if step_tokens := settings.count("step_tokens"):
        yield from _forward_tensors(job, model, 1, step_tokens, weight=STRONG)
    if num_sequences := settings.count("sequences"):
        axes = [_Axis(num_sequences, "sequences"), _Axis(model.vocabulary, "words")]
        yield _CandidateTensor(Cause.LOGITS, "the logits", axes, STRONG)


def _tensors_of_likely_batches(
    job: FailedJob, model: Dimensions, allocation: FailedAllocation
) -> list[_CandidateTensor]:
    """Return the tensors for typical batch sizes and lengths.

    Where the traceback names the tensor, it returns only that one, and also tries the length that
    the allocation's size implies.
    """
    stated_batch_size = job.settings.count("batch_size")
    batch_sizes = [stated_batch_size] if stated_batch_size else _TYPICAL_BATCH_SIZES
    lengths = sorted(_TYPICAL_LENGTHS, reverse=True)
    if model.context:
        lengths = [length for length in lengths if length <= model.context]
    candidates: list[_CandidateTensor] = []
    for batch_size in batch_sizes:
        for length in lengths:
            candidates += _forward_tensors(job, model, batch_size, length, weight=WEAK)

    batch_size = stated_batch_size or 1
    is_upcast = job.mentions(r"float32\)|\.float\(|cross_entropy")
    value_bytes = 4 if is_upcast else job.value_bytes
    values_per_row = allocation.num_bytes // batch_size // value_bytes
    if job.site is SiteKind.SCORES:
        cause = Cause.ATTENTION_SCORES
        implied_length = isqrt(values_per_row // max(1, model.heads))
    elif job.site is SiteKind.LOGITS:
        cause = Cause.LOGITS
        implied_length = values_per_row // model.vocabulary
    else:
        return candidates
    candidates += _forward_tensors(job, model, batch_size, implied_length, weight=WEAK)
    return [candidate for candidate in candidates if candidate.cause is cause]


def _forward_tensors(
    job: FailedJob, model: Dimensions, batch_size: int, length: int, *, weight: float
) -> Iterator[_CandidateTensor]:
    """Yield the large tensors that a forward step makes on one GPU."""
    tensor_ranks = job.settings.count("tensor_ranks") or 1
    batch = _Axis(batch_size)
    tokens = _Axis(length, "tokens")

    scores = [batch, _Axis(model.heads // tensor_ranks, "heads"), _Axis(length), _Axis(length)]
    yield _CandidateTensor(Cause.ATTENTION_SCORES, "the attention scores", scores, weight)
    logits = [batch, tokens, _Axis(model.vocabulary, "words")]
    yield _CandidateTensor(Cause.LOGITS, "the logits", logits, weight)

    mlp_widths = [model.ffn]
    if model.is_gated:  # The gate and the up projection may be computed together.
        mlp_widths.append(2 * model.ffn)
    for width in mlp_widths:
        activations = [batch, tokens, _Axis(width // tensor_ranks, "wide")]
        yield _CandidateTensor(Cause.ACTIVATIONS, "an MLP's activations", activations, weight)
    hidden_states = [batch, tokens, _Axis(model.hidden, "wide")]
    yield _CandidateTensor(Cause.ACTIVATIONS, "the hidden states", hidden_states, weight)


def _kv_tensors(model: Dimensions, batch_size: int, length: int) -> Iterator[_CandidateTensor]:
    keys = [
        _Axis(batch_size),
        _Axis(length, "tokens"),
        _Axis(model.kv_heads, "heads"),
        _Axis(model.head_dim),
    ]
    yield _CandidateTensor(Cause.KV_CACHE, "one layer's keys", keys, STRONG)
    whole_cache = [_Axis(model.layers, "layers"), _Axis(2), *keys]
    yield _CandidateTensor(Cause.KV_CACHE, "the KV cache", whole_cache, STRONG)


def _logits_of_any_model(
    job: FailedJob, allocation: FailedAllocation
) -> Iterator[_CandidateTensor]:
    """Yield logits for each known vocabulary. Those are few and odd, so they need no model."""
    if allocation.num_bytes < _MIN_TELLING_BYTES_WITHOUT_MODEL:
        return
    token_counts = _TYPICAL_LENGTHS
    if length := job.settings.count("seq_len"):
        token_counts = [(job.settings.count("batch_size") or 1) * length]

    vocabularies = _known_vocabularies()
    description = "which would be the logits for a common vocabulary"
    for num_tokens in token_counts:
        for vocabulary in vocabularies:
            axes = [_Axis(num_tokens, "tokens"), _Axis(vocabulary, "words")]
            yield _CandidateTensor(Cause.LOGITS, description, axes, WEAK)


def _known_vocabularies() -> list[int]:
    """Return the sizes of the catalog's vocabularies, from the most common."""
    models = filter(None, map(find_model, known_names()))
    counts = Counter(model.dimensions().vocabulary for model in models)
    return [vocabulary for vocabulary, _ in counts.most_common()]
