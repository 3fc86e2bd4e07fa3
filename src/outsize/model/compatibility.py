"""The compatibility matrix: what each architecture was found to do correctly under outsize.

The results are the JSON files in compatibility_matrix/. The scripts of the same names in
tests/compatibility write them, by comparing a tiny model of each type with plain transformers.
"""

import json
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from outsize.errors import InputError

MATRIX_FOLDER = Path(__file__).with_name("compatibility_matrix")
_REFUSED = "refused: "  # begins a result, and is followed by the reason


class ExecutionMode(StrEnum):
    """The ways to run a model, from the one that asks most of its code to the least."""

    PACKED = "packed"
    """Our attention over our KV pages, with any sequences side by side in a chunk."""
    GENERAL = "general"
    """The model's own cache under our attention, with one sequence in each forward."""
    OWN_ATTENTION = "own attention"
    """The model's own cache and attention."""
    UNCHUNKED = "unchunked"
    """The model's own cache and attention, with the prompt in one piece."""


class ParallelSupport(NamedTuple):
    """The kinds of parallelism with which an architecture matched transformers."""

    tensor: bool
    pipeline: bool
    embeddings: bool
    """Whether every stage of a pipeline needs the tokens' embeddings."""

    @classmethod
    def of(cls, model_type: str) -> Self:
        """Look up a model type. One that is not listed supports nothing."""
        words = parallel_results().get(model_type, "").split()
        return cls(
            tensor="tensor" in words,
            pipeline="pipeline" in words,
            embeddings="embeddings" in words,
        )


def census() -> dict[str, str]:
    """Return each model type's best execution mode, or `refused: ` and the reason."""
    return _read_results("generation.json")


def parallel_results() -> dict[str, str]:
    """Return, for each model type that runs, the names of its true `ParallelSupport` fields."""
    return _read_results("parallel.json")


def training_census() -> dict[str, str]:
    """Return, for each model type that runs, `trains`, or `refused: ` and the reason."""
    return _read_results("training.json")


def _read_results(file_name: str) -> dict[str, str]:
    results: dict[str, str] = json.loads((MATRIX_FOLDER / file_name).read_text())
    return results


def is_listed(model_type: str) -> bool:
    """Return whether generation has been tried with this model type, whatever the result."""
    return model_type in census()


def is_refusal(result: str) -> bool:
    """Return whether a result for generation or training says that the type is refused."""
    return result.startswith(_REFUSED)


def modes_for(model_type: str) -> list[ExecutionMode]:
    """Return the type's best execution mode, and then those to fall back on.

    A fallback is needed when a config does something that the type's tiny model did not.
    """
    result = census().get(model_type, ExecutionMode.UNCHUNKED)
    if is_refusal(result):
        reason = result.removeprefix(_REFUSED)
        raise InputError(f"outsize does not run models of type {model_type}: {reason}.")
    modes = list(ExecutionMode)
    return modes[modes.index(ExecutionMode(result)) :]


def require_trainable(model_type: str) -> None:
    """Raise `InputError` unless this type's gradients were found to match transformers'."""
    untested = f"{_REFUSED}its gradients have not been compared with transformers'"
    result = training_census().get(model_type, untested)
    if is_refusal(result):
        reason = result.removeprefix(_REFUSED)
        raise InputError(f"outsize does not train models of type {model_type}: {reason}.")
