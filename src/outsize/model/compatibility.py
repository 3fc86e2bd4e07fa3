"""Which way each architecture runs. The evidence is census.json, written by `python -m tests.compatibility.generation`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from outsize.errors import InputError


class ExecutionMode(StrEnum):
    """From the one that asks most of an architecture to the one that asks least."""

    PACKED = "packed"
    """Our attention over our KV pages, with any sequences side by side in a chunk."""
    GENERAL = "general"
    """The model's own cache under our attention, with one sequence in a chunk."""
    OWN_ATTENTION = "own attention"
    """The model's own cache and attention."""
    UNCHUNKED = "unchunked"
    """The same, and the prompt goes through in one piece."""


def census(name: str = "census.json") -> dict[str, str]:
    """For each model type, its route or `refused: why`."""
    results: dict[str, str] = json.loads(Path(__file__).with_name(name).read_text())
    return results


class ParallelSupport(NamedTuple):
    """The ways in which an architecture matched transformers on several ranks, by `python -m tests.compatibility.parallel`."""

    tensor: bool
    pipeline: bool
    embeddings: bool
    """Whether every stage of a pipeline needs the tokens' own."""

    @classmethod
    def of(cls, model_type: str) -> Self:
        words = census("splits.json").get(model_type, "").split()
        return cls(*(name in words for name in cls._fields))


def training_census() -> dict[str, str]:
    """For each model type that runs, `trains` or `refused: why`."""
    return census("training.json")


def require_trainable(model_type: str) -> None:
    result = training_census().get(
        model_type, "refused: its gradients have not been compared with transformers'"
    )
    if result.startswith("refused"):
        raise InputError(
            f"outsize does not train models of type {model_type}: {result.partition(': ')[2]}."
        )


def modes_for(model_type: str) -> list[ExecutionMode]:
    """The census's route, then those to fall back on if this config does something that its tiny model did not."""
    result = census().get(model_type, ExecutionMode.UNCHUNKED)
    if result.startswith("refused"):
        raise InputError(
            f"outsize does not run models of type {model_type}: {result.partition(': ')[2]}."
        )
    modes = list(ExecutionMode)
    return modes[modes.index(ExecutionMode(result)) :]
