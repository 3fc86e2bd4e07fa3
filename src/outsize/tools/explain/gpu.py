"""What filled a GPU, from the allocator's figures, the traceback and the model's size."""

from collections.abc import Iterator

from outsize.tools.explain.factors import factor_clues
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import GpuSnapshot
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.verdict import FAIR, GUESS, PROOF, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import GiB, format_size

ADAM_BYTES = 16  # for each parameter: its weight, gradient, float32 master and two moments
_SITES = {
    SiteKind.LOAD: (Cause.WEIGHTS, STRONG),
    SiteKind.SAVE: (Cause.WEIGHTS, STRONG),
    SiteKind.OPTIMIZER: (Cause.OPTIMIZER_STATE, STRONG),
    SiteKind.KV: (Cause.KV_CACHE, STRONG),
    SiteKind.LOGITS: (Cause.LOGITS, STRONG),
    SiteKind.SCORES: (Cause.ATTENTION_SCORES, STRONG),
    SiteKind.GRAPHS: (Cause.ACTIVATIONS, FAIR),
    SiteKind.BACKWARD: (Cause.ACTIVATIONS, WEAK),
    SiteKind.FORWARD: (Cause.ACTIVATIONS, WEAK),
}


def gpu_clues(job: FailedJob) -> list[Evidence]:
    clues = [*site_clues(job), *factor_clues(job)]
    if job.card and job.request and not job.asks_for_much:
        clues = [_as_last_straw(job, clue) for clue in clues]
    clues += [*size_clues(job), *_guesses(job)]
    if job.card and job.request:
        clues += [
            *_outside(job.card, job.request.num_bytes),
            *_fragments(job, job.card, job.request.num_bytes),
        ]
    return clues


def _as_last_straw(job: FailedJob, clue: Evidence) -> Evidence:
    """Whatever small tensor comes next fails on a full GPU. Weights and optimizer state are made of small ones."""
    if clue.cause in (Cause.WEIGHTS, Cause.OPTIMIZER_STATE):
        return clue
    # In training, each block's scores are kept for the backward pass, among its other activations.
    is_kept = job.trains and clue.cause is Cause.ATTENTION_SCORES
    return Evidence(Cause.ACTIVATIONS if is_kept else clue.cause, clue.weight * 0.6, clue.evidence)


def site_clues(job: FailedJob) -> Iterator[Evidence]:
    if place := job.place:
        cause, weight = _SITES[place.site]
        if place.is_traced:
            yield Evidence(cause, weight, f"The traceback ends in {place.site.value}.")
        else:
            yield Evidence(
                cause,
                weight * 0.8,
                f"The last lines before the failure speak of {place.site.value}.",
            )


def size_clues(job: FailedJob) -> Iterator[Evidence]:
    """What the model needs whatever the batch, against the GPU."""
    if not (job.model and job.vram_bytes and job.weights_bytes):
        return
    share, vram = job.weights_bytes // job.split, format_size(job.vram_bytes)
    each = f", or {format_size(share)} on each of {job.split} GPUs" if job.split > 1 else ""
    weights = f"The weights take {format_size(job.weights_bytes)}{each}, and a GPU has {vram}"
    state_bytes = ADAM_BYTES * job.model.parameters // job.split
    # Far more than fits, in a job that got past loading, means that they are split or packed in a way the log omits.
    is_loaded = job.site not in (None, SiteKind.LOAD, SiteKind.SAVE)
    if share > 0.88 * job.vram_bytes and not (is_loaded and share > job.vram_bytes):
        yield Evidence(Cause.WEIGHTS, STRONG, f"{weights}: no batch size or context makes room.")
        if job.card and job.card.allocated_bytes < 0.9 * share:
            held = format_size(job.card.allocated_bytes)
            yield Evidence(
                Cause.WEIGHTS, WEAK, f"Only {held} had been allocated: it died while loading."
            )
    elif (
        job.trains
        and not job.has_adapter
        and state_bytes > job.vram_bytes
        and job.site is not SiteKind.LOAD
    ):
        state = f"{job.model.parameters / 1e9:.1f}B parameters x {ADAM_BYTES} B"
        state += f" / {job.split} GPUs" * (job.split > 1)
        evidence = (
            f"Training with Adam holds {state} = {format_size(state_bytes)}, and a GPU has {vram}."
        )
        yield Evidence(Cause.OPTIMIZER_STATE, FAIR, evidence)
    elif job.engine in (None, "transformers") and not (
        job.trains or is_loaded or job.settings.words("dtype")
    ):
        doubled = Evidence(
            Cause.WEIGHTS, WEAK, f"{weights}, but loaded in float32 they take twice that."
        )
        yield from [doubled] * (2 * share > job.vram_bytes)


def _outside(card: GpuSnapshot, request_bytes: int) -> Iterator[Evidence]:
    """Memory that this process could not have, though the GPU has it."""
    others, total, free = map(format_size, (card.others_bytes, card.total_bytes, card.free_bytes))
    share = card.others_bytes / card.total_bytes
    if share > 0.15 and card.others_bytes > max(GiB, request_bytes - card.free_bytes):
        if card.names_others:
            weight = PROOF + FAIR if share > 0.5 else STRONG + WEAK if share > 0.25 else FAIR
            yield Evidence(
                Cause.OTHER_PROCESS, weight, f"Other processes hold {others} of the GPU's {total}."
            )
        else:
            own = format_size(card.allocated_bytes + card.idle_bytes)
            evidence = f"{total} - {free} free - {own} reserved leaves about {others} that PyTorch does not hold."
            yield Evidence(
                Cause.OTHER_PROCESS, STRONG + 2 * WEAK * share if share > 0.3 else FAIR, evidence
            )
    if card.free_bytes > 1.1 * request_bytes + GiB // 4 and not card.allowed_bytes:
        evidence = f"The driver refused {format_size(request_bytes)} with {free} free."
        yield Evidence(
            Cause.HOST_RAM,
            WEAK + GUESS,
            f"{evidence} Windows and WSL do so when the host's memory is short.",
        )


def _fragments(job: FailedJob, card: GpuSnapshot, request_bytes: int) -> Iterator[Evidence]:
    """A few percent always lie idle. They could save one large tensor, but not the next of many small ones."""
    lacking_bytes, share = request_bytes - card.free_bytes, card.idle_bytes / card.total_bytes
    if card.idle_bytes < 2 * lacking_bytes or card.idle_bytes < card.total_bytes / 50:
        return
    if share > 0.1 and card.idle_bytes > request_bytes:
        weight = (
            STRONG if job.asks_for_much else STRONG + WEAK
        )  # never proof: only a second run can give that
    elif job.asks_for_much:
        weight = FAIR + GUESS
    else:
        return
    idle, request, free = map(format_size, (card.idle_bytes, request_bytes, card.free_bytes))
    evidence = f"PyTorch holds {idle} in no tensor. With the {free} free, that would cover the {request} it asked for."
    yield Evidence(Cause.FRAGMENTATION, weight, evidence)


def _guesses(job: FailedJob) -> Iterator[Evidence]:
    """What the size of the request suggests by itself, from the likeliest."""
    card, request = job.card, job.request
    if not request:
        evidence = "The GPU had no memory left, and the message gives no sizes."
        causes = [Cause.ACTIVATIONS if job.trains else Cause.WEIGHTS, Cause.OTHER_PROCESS]
    elif request.num_bytes >= GiB and job.asks_for_much:
        evidence = f"One tensor of {format_size(request.num_bytes)} is most often one that grows with the tokens."
        causes = [Cause.LOGITS, Cause.ATTENTION_SCORES, Cause.ACTIVATIONS]
        # Heads and lengths are often powers of two, and vocabularies are not. Only a square outgrows the whole GPU.
        if request.num_bytes.bit_count() <= 2 or request.num_bytes > (job.vram_bytes or 80 * GiB):
            causes[:2] = causes[1::-1]
    else:
        evidence = f"It asked for only {format_size(request.num_bytes)}"
        if card:
            evidence += f", when tensors held {format_size(card.allocated_bytes)} of {format_size(card.total_bytes)}"
        evidence += ": what came before had filled the GPU."
        causes = [Cause.WEIGHTS, Cause.ACTIVATIONS, Cause.KV_CACHE]
        if job.trains:
            causes = [
                Cause.ACTIVATIONS,
                *[Cause.OPTIMIZER_STATE] * (not job.has_adapter),
                Cause.WEIGHTS,
            ]
        elif (
            card and card.idle_bytes > card.total_bytes / 100
        ):  # loading frees nothing, so it leaves no gaps
            causes[:2] = causes[1::-1]
    for order, cause in enumerate(causes):
        yield Evidence(cause, GUESS - order / 100, evidence)
