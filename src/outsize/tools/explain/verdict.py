"""The causes of a failure, the evidence for them, and how it adds up to a ranking."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal, NamedTuple

# The weights of evidence. One proof makes a cause certain, as do two strong pieces of evidence. A
# guess only puts causes in order when nothing better is known.
PROOF = 7.0
STRONG = 4.0
FAIR = 3.0
WEAK = 1.5
GUESS = 0.5

_MAX_CAUSES = 3

Confidence = Literal["high", "medium", "low"]


class Cause(StrEnum):
    """What ran out of memory, or what else ended the job. See docs/troubleshooting.md."""

    WEIGHTS = auto()
    KV_CACHE = auto()
    ATTENTION_SCORES = auto()
    LOGITS = auto()
    ACTIVATIONS = auto()
    OPTIMIZER_STATE = auto()
    HOST_RAM = auto()
    HOST_RAM_DUPLICATE_LOAD = auto()
    OTHER_PROCESS = auto()
    FRAGMENTATION = auto()
    PEER_ACCESS = auto()
    SHARED_MEMORY = auto()
    NOT_MEMORY = auto()
    UNKNOWN = auto()


# The causes that grow with the batch, those that do not, and those that are in the host's RAM.
BATCH_CAUSES = (Cause.ACTIVATIONS, Cause.ATTENTION_SCORES, Cause.LOGITS, Cause.KV_CACHE)
MODEL_CAUSES = (Cause.WEIGHTS, Cause.OPTIMIZER_STATE)
HOST_CAUSES = (Cause.HOST_RAM, Cause.HOST_RAM_DUPLICATE_LOAD)


class Evidence(NamedTuple):
    """One observation that points to a cause."""

    cause: Cause
    weight: float
    text: str
    """The observation, as sentences for the user."""


@dataclass(frozen=True)
class Finding:
    """A likely cause, with the case for it and what to do about it."""

    cause: Cause
    confidence: Confidence
    evidence: tuple[str, ...]
    fixes: tuple[str, ...] = ()


def rank_causes(evidence: Iterable[Evidence]) -> list[Finding]:
    """Add up the evidence for each cause, and return the likeliest causes in order."""
    by_cause: dict[Cause, list[Evidence]] = defaultdict(list)
    scores: dict[Cause, float] = defaultdict(float)
    for item in sorted(evidence, key=lambda item: -item.weight):
        by_cause[item.cause].append(item)
        scores[item.cause] += item.weight
    ranked = sorted(scores, key=lambda cause: -scores[cause])

    best_score = scores[ranked[0]]
    has_rival = any(scores[cause] >= FAIR for cause in ranked[1:])
    findings = []
    for cause in ranked[:_MAX_CAUSES]:
        if scores[cause] < _min_reported_score(best_score):
            break
        confidence: Confidence = "low"
        if scores[cause] >= PROOF and cause is ranked[0] and not has_rival:
            confidence = "high"
        elif scores[cause] >= max(FAIR, best_score / 2):
            confidence = "medium"
        findings.append(Finding(cause, confidence, _texts_to_show(by_cause[cause])))
    return findings


def _min_reported_score(best_score: float) -> float:
    """Return the score that a cause needs to be shown. It rises as the best one gets surer."""
    if best_score >= PROOF:
        return FAIR
    return WEAK if best_score >= FAIR else 0


def _texts_to_show(items: Sequence[Evidence]) -> tuple[str, ...]:
    """Return one cause's evidence, without its guesses if something better is known."""
    if any(item.weight >= FAIR for item in items):
        items = [item for item in items if item.weight > GUESS]
    return tuple(item.text for item in items)
