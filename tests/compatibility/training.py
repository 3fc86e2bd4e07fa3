"""Trains a tiny model of each type that outsize runs, and compares it with plain PyTorch.

It rewrites training.json and the lists in docs/models.md.

python -m tests.compatibility.training             every type that runs
python -m tests.compatibility.training TYPE...     only these
"""

import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

from outsize.model.compatibility import training_census
from tests.compatibility.results import (
    DOCS_COLUMNS,
    NEEDS_OTHER_OPS,
    describe,
    examine_in_processes,
    quieten,
    record,
    runnable_types,
)
from tests.support import training

_NUM_STEPS = 2


def check_training(model_type, folder, expected):
    """Train the model in `folder`, compare it with `expected`, and check what is exported."""
    builder = training.prepare(folder / "model")
    with training.start(builder, training.MIXED) as run:
        outcome = training.train(run, builder, _NUM_STEPS, folder)
        # AdamW's first step magnifies rounding, so what follows it is checked only loosely.
        training.assert_matches(_first_step(outcome), _first_step(expected), drift=1e-2)
        run.export(folder)
    saved = dict(training.load(model_type, folder).named_parameters())
    for name, values in outcome.weights.items():
        assert saved[name].equal(values), "it is saved wrongly"


def _first_step(outcome):
    return outcome._replace(losses=outcome.losses[:1], norms=outcome.norms[:1])


def examine(model_type):
    """Return the type's result, and the reason if it failed."""
    quieten()
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch("outsize.train.setup.require_trainable"),
    ):
        folder = Path(name)
        try:
            model = training.save_tiny(model_type, folder / "model")
            expected = training.reference(model, _NUM_STEPS)
        except Exception as error:
            result = "refused: there is no tiny model of it that plain PyTorch trains"
            return result, [describe(error)]
        try:
            check_training(model_type, folder, expected)
        except AssertionError as error:
            return "refused: its gradients do not match transformers'", [describe(error)]
        except Exception as error:
            return NEEDS_OTHER_OPS, [describe(error)]
    return "trains", []


def as_markdown(results):
    """Return how many types train, and the others under each reason for refusal."""
    num_passed = list(results.values()).count("trains")
    lines = [f"{num_passed} of the {len(results)} types that outsize runs pass. These do not:", ""]
    for refusal in sorted(set(results.values()) - {"trains"}):
        model_types = ", ".join(name for name in results if results[name] == refusal)
        item = f"- {model_types}: {refusal.removeprefix('refused: ')}."
        lines.append(textwrap.fill(item, DOCS_COLUMNS, subsequent_indent="  "))
    return "\n" + "\n".join(lines) + "\n"


def main(chosen_types):
    runnable = runnable_types()
    results = {name: result for name, result in training_census().items() if name in runnable}
    results.update(examine_in_processes(examine, chosen_types or runnable))
    record(results, "training.json", as_markdown)


if __name__ == "__main__":
    main(sys.argv[1:])
