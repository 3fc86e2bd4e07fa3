"""Which tensor the failed allocation was, by factoring its size."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import product
from math import isqrt, prod
from typing import NamedTuple

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.models import find_model, known_names
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import FailedAllocation
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.verdict import FAIR, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import GiB, MiB, format_size

_TYPICAL_ROWS, _TYPICAL_LENGTHS = [1 << n for n in range(8)], [1 << n for n in range(8, 18)]
_MIN_BYTES = 21 * MiB  # PyTorch reports every request of 1 to 10 MiB as 20 MiB
_FUSED = {r"\.[qkv]_proj": ".qkv_proj", r"\.(gate|up)_proj": ".gate_up_proj"}


class _Shape(NamedTuple):
    cause: Cause
    name: str
    factors: tuple[tuple[int, str], ...]
    """Each with its unit."""
    weight: float


def factor_clues(job: FailedJob) -> list[Evidence]:
    """The likeliest shape for each cause. A size that fits several says less about each."""
    if not (request := job.request) or request.num_bytes < _MIN_BYTES:
        return []
    shapes = (
        [*_matrices(job, job.model), *_stated(job, job.model), *_supposed(job, job.model, request)]
        if job.model
        else list(_of_any_model(job, request))
    )
    clues: dict[Cause, Evidence] = {}
    for shape, size in product(shapes, (job.value_bytes, 6 - job.value_bytes)):
        if shape.cause not in clues and request.could_be(prod(n for n, _ in shape.factors) * size):
            factors = " x ".join(f"{n}{unit}" for n, unit in shape.factors)
            evidence = f"{format_size(request.num_bytes)} = {factors} x {size} B, {shape.name}."
            clues[shape.cause] = Evidence(shape.cause, shape.weight, evidence)
    best = max((clue.weight for clue in clues.values()), default=0)
    likeliest = [clue for clue in clues.values() if clue.weight == best]
    return [clue._replace(weight=best / len(likeliest)) for clue in likeliest]


def _matrices(job: FailedJob, model: Dimensions) -> Iterator[_Shape]:
    """Each weight matrix, whole or shared among GPUs, and as engines fuse it with its neighbours."""
    shapes = {tensor.name: tensor.shape for tensor in model.tensors if len(tensor.shape) > 1}
    for pattern, joined in _FUSED.items():
        parts = {
            name: shape
            for name, shape in shapes.items()
            if re.search(pattern, name) and len(shape) == 2
        }
        if len(parts) > 1:
            name, shape = next(iter(parts.items()))
            shapes[re.sub(pattern, joined, name)] = (
                sum(each[0] for each in parts.values()),
                shape[1],
            )
    is_state = job.site is SiteKind.OPTIMIZER
    # In a pass, a tensor of a few thousand tokens has the size of a matrix by chance.
    weight = (
        WEAK
        if job.site
        in (SiteKind.FORWARD, SiteKind.BACKWARD, SiteKind.SCORES, SiteKind.LOGITS, SiteKind.KV)
        else FAIR
    )
    for shares, (name, shape) in product(dict.fromkeys((1, job.split)), shapes.items()):
        what = f"one {name.removesuffix('.weight').rpartition('.')[2]} matrix"
        what = f"a GPU's share of {what}" if shares > 1 else what
        factors = tuple((n, "") for n in (shape[0] // shares, *shape[1:]))
        if is_state:
            yield _Shape(
                Cause.OPTIMIZER_STATE, f"the optimizer's state for {what}", factors, weight
            )
        else:
            yield _Shape(Cause.WEIGHTS, what, factors, weight)
    block = sum(tensor.values for tensor in model.tensors if "*" in tensor.name) // job.split
    what = "a GPU's share of one block" if job.split > 1 else "one block"
    yield _Shape(
        Cause.OPTIMIZER_STATE if is_state else Cause.WEIGHTS,
        what,
        ((block, " parameters"),),
        weight,
    )
    if job.trains:
        flat = ((model.parameters // job.split, " parameters"),)
        yield _Shape(
            Cause.OPTIMIZER_STATE, "a flat buffer of gradients or optimizer state", flat, STRONG
        )


def _stated(job: FailedJob, model: Dimensions) -> Iterator[_Shape]:
    """For the batch and lengths that the log gives."""
    rows, length = job.settings.count("rows") or 1, job.settings.count("seq_len")
    if length:
        yield from _of_a_pass(job, model, rows, length, STRONG)
        yield from _caches(
            job, model, rows, length + (job.settings.count("new_tokens") or 0), STRONG
        )
    if step_tokens := job.settings.count("step_tokens"):
        yield from _of_a_pass(job, model, 1, step_tokens, STRONG)
    if sequences := job.settings.count("sequences"):
        yield _Shape(
            Cause.LOGITS,
            "the logits",
            ((sequences, " sequences"), (model.vocabulary, " words")),
            STRONG,
        )


def _supposed(job: FailedJob, model: Dimensions, request: FailedAllocation) -> Iterator[_Shape]:
    """For the usual batches and lengths, and where the traceback names the tensor, for the length that it implies."""
    if not job.asks_for_much:  # too many shapes have a small size
        return
    stated_rows = job.settings.count("rows")
    usual = [length for length in reversed(_TYPICAL_LENGTHS) if length <= (model.context or length)]
    batches = product([stated_rows] if stated_rows else _TYPICAL_ROWS, usual)
    shapes = [
        shape for rows, length in batches for shape in _of_a_pass(job, model, rows, length, WEAK)
    ]
    rows, size = (
        stated_rows or 1,
        4 if job.mentions(r"float32\)|\.float\(|cross_entropy") else job.value_bytes,
    )
    values = request.num_bytes // rows // size
    lengths = {
        SiteKind.SCORES: isqrt(values // max(1, model.heads)),
        SiteKind.LOGITS: values // model.vocabulary,
    }
    if job.site in lengths:
        cause = Cause.LOGITS if job.site is SiteKind.LOGITS else Cause.ATTENTION_SCORES
        shapes += _of_a_pass(job, model, rows, lengths[job.site], WEAK)
        shapes = [shape for shape in shapes if shape.cause is cause]
    yield from (shape._replace(name=f"which would be {shape.name}") for shape in shapes)


def _of_a_pass(
    job: FailedJob, model: Dimensions, rows: int, length: int, weight: float
) -> Iterator[_Shape]:
    shares, tokens = job.settings.count("split") or 1, ((rows, ""), (length, " tokens"))
    scores = (rows, ""), (model.heads // shares, " heads"), (length, ""), (length, "")
    yield _Shape(Cause.ATTENTION_SCORES, "the attention scores", scores, weight)
    yield _Shape(Cause.LOGITS, "the logits", (*tokens, (model.vocabulary, " words")), weight)
    for width in (model.ffn, *[2 * model.ffn] * model.is_gated):
        yield _Shape(
            Cause.ACTIVATIONS, "an MLP's activations", (*tokens, (width // shares, " wide")), weight
        )
    yield _Shape(Cause.ACTIVATIONS, "the hidden states", (*tokens, (model.hidden, " wide")), weight)


def _caches(
    job: FailedJob, model: Dimensions, rows: int, length: int, weight: float
) -> Iterator[_Shape]:
    if not job.trains:
        keys = (rows, ""), (length, " tokens"), (model.kv_heads, " heads"), (model.head_dim, "")
        yield _Shape(Cause.KV_CACHE, "one layer's keys", keys, weight)
        yield _Shape(
            Cause.KV_CACHE, "the KV cache", ((model.layers, " layers"), (2, ""), *keys), weight
        )


def _of_any_model(job: FailedJob, request: FailedAllocation) -> Iterator[_Shape]:
    """Vocabularies are few and odd, so logits can be told with no model."""
    if request.num_bytes < GiB // 2:
        return
    vocabularies = Counter(
        known.dimensions().vocabulary for name in known_names() if (known := find_model(name))
    )
    rows, length = job.settings.count("rows") or 1, job.settings.count("seq_len")
    for tokens, (vocabulary, _) in product(
        [rows * length] if length else _TYPICAL_LENGTHS, vocabularies.most_common()
    ):
        factors = (tokens, " tokens"), (vocabulary, " words")
        yield _Shape(
            Cause.LOGITS, "which would be the logits for a common vocabulary", factors, WEAK
        )
