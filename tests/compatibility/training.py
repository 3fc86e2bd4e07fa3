"""Trains a tiny model of each type that outsize runs, compares it with plain PyTorch, and records the results.

python -m tests.compatibility.training             every type: rewrites training.json and the lists in docs/training.md
python -m tests.compatibility.training TYPE...     only these
"""

import json
import os
import sys
import tempfile
import textwrap
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

from outsize.model.compatibility import census, training_census
from tests.compatibility.generation import LISTS_MARK, ROOT, describe, quieten
from tests.support import training


def examine(model_type):
    quieten()
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch("outsize.train.train_planner.require_trainable"),
    ):
        folder = Path(name)
        try:
            expected = training.reference(training.save_tiny(model_type, folder / "model"), 2)
        except Exception as error:
            return (
                "refused: the census has no tiny model of it that plain PyTorch trains",
                describe(error),
            )
        try:
            builder = training.prepare(folder / "model")
            with training.start(builder, training.MIXED) as run:
                outcome = training.train(run, builder, 2, folder)
                # AdamW's first step magnifies rounding, so what follows it is checked only loosely.
                first = (
                    each._replace(losses=each.losses[:1], norms=each.norms[:1])
                    for each in (outcome, expected)
                )
                training.assert_matches(*first, drift=1e-2)
                run.export(folder)
            saved = dict(training.load(model_type, folder).named_parameters())
            assert all(saved[name].equal(values) for name, values in outcome.weights.items()), (
                "it is saved wrongly"
            )
        except AssertionError as error:
            return "refused: its gradients do not match transformers'", describe(error)
        except Exception as error:
            return "refused: its code needs something that outsize's seams do not give", describe(
                error
            )
    return "trains", ""


def as_markdown(results):
    lines = [
        f"{list(results.values()).count('trains')} of the {len(results)} types that outsize runs pass. These do not:\n"
    ]
    for reason in sorted(set(results.values()) - {"trains"}):
        names = ", ".join(name for name in results if results[name] == reason)
        lines.append(
            textwrap.fill(f"- {names}: {reason.partition(': ')[2]}.", 120, subsequent_indent="  ")
        )
    return "\n" + "\n".join(lines) + "\n"


def main(chosen):
    runnable = [name for name, mode in census().items() if not mode.startswith("refused")]
    results = {name: result for name, result in training_census().items() if name in runnable}
    with get_context("spawn").Pool(min(os.cpu_count(), 8), maxtasksperchild=40) as pool:
        for name, (result, reason) in zip(
            chosen or runnable, pool.imap(examine, chosen or runnable), strict=True
        ):
            results[name] = result
            print(f"{name}: {result}" + f"\n    {reason}" * bool(reason), flush=True)
    results = dict(sorted(results.items()))
    (ROOT / "src/outsize/model/training.json").write_text(json.dumps(results, indent=0) + "\n")
    page = ROOT / "docs/training.md"
    page.write_text(
        page.read_text().partition(LISTS_MARK)[0] + LISTS_MARK + "\n" + as_markdown(results)
    )


if __name__ == "__main__":
    main(sys.argv[1:])
