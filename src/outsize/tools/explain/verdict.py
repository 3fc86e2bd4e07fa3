"""Clues, and how they add up to a ranking."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal, NamedTuple

# What a clue weighs. One proof makes a cause certain, as do two strong clues; a guess only orders the unknown.
PROOF, STRONG, FAIR, WEAK, GUESS = 7.0, 4.0, 3.0, 1.5, 0.5
_MAX_CAUSES = 3

Confidence = Literal["high", "medium", "low"]


class Cause(StrEnum):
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


class Evidence(NamedTuple):
    cause: Cause
    weight: float
    evidence: str


@dataclass(frozen=True)
class Finding:
    cause: Cause
    confidence: Confidence
    evidence: tuple[str, ...]
    fixes: tuple[str, ...] = ()


def rank(clues: Iterable[Evidence]) -> list[Finding]:
    """Confidence is high only when nothing else has a fair case. Guesses are dropped once something better is known."""
    ordered = sorted(clues, key=lambda clue: -clue.weight)
    scores = defaultdict[Cause, float](float)
    for clue in ordered:
        scores[clue.cause] += clue.weight
    causes = sorted(scores, key=lambda cause: -scores[cause])
    best, second = scores[causes[0]], scores[causes[1]] if len(causes) > 1 else 0

    def confidence(cause: Cause) -> Confidence:
        if cause is causes[0] and best >= PROOF and second < FAIR:
            return "high"
        return "medium" if scores[cause] >= max(FAIR, best / 2) else "low"

    def evidence(cause: Cause) -> tuple[str, ...]:
        own = [clue for clue in ordered if clue.cause is cause]
        return tuple(clue.evidence for clue in own if clue.weight > GUESS or own[0].weight < FAIR)

    least = 0 if best < FAIR else WEAK if best < PROOF else FAIR
    return [
        Finding(cause, confidence(cause), evidence(cause))
        for cause in causes
        if scores[cause] >= least
    ][:_MAX_CAUSES]
