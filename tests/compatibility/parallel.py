"""Finds the ways in which each architecture that runs matches transformers on two ranks, and records them.

python -m tests.compatibility.parallel             every type: rewrites splits.json and the lists in docs/ranks.md
python -m tests.compatibility.parallel TYPE...     only these
"""

import contextlib
import json
import sys
import tempfile
import textwrap
from unittest import mock

from transformers import CONFIG_MAPPING

from outsize.model.compatibility import ParallelSupport, census
from tests.compatibility.generation import LISTS_MARK, ROOT, describe, quieten
from tests.support import parity, tiny, worker_groups

# Blocks that share keys stay in one stage, so these need some blocks before those.
_FIVE = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
}
_DEEPER = {
    "gemma3n_text": _FIVE | {"activation_sparsity_pattern": [0.95] + [0.0] * 4},
    "gemma4_text": _FIVE,
    "gemma4": {"text_config": tiny.tiny_fields(CONFIG_MAPPING["gemma4_text"]) | _FIVE},
}


def allow(_, splits):
    """On every rank, in place of what the last census found."""
    ParallelSupport.of = lambda _: splits


def check(workers, folder, references, parallel, embeddings=False):
    splits = ParallelSupport(True, True, embeddings)
    with workers.phase("starting"):
        workers.ask(allow, splits)
    with mock.patch.object(ParallelSupport, "of", return_value=splits):
        builder = parity.prepare(folder, workers=workers, parallel=parallel)
        for latest in (False, True) if parallel == "pipeline" else (False,):

            def cut(sizes, _, last_cut, latest=latest):
                return [range(at := last_cut if latest else 1), range(at, len(sizes))]

            with mock.patch("outsize.planner.parallel.cut_stages", cut):
                if not latest:
                    parity.assert_parity(builder, references[:1], [parity.LAYER_MAJOR])
                if latest or parallel == "tensor":
                    parity.assert_batches(builder, references)


class Examiner(contextlib.ExitStack):
    """A failure inside a pass ends the other rank, so the next check starts a new one."""

    workers = None

    def passes(self, *arguments):
        if not self.workers or self.workers.has_ended:
            self.close()
            self.workers = self.enter_context(worker_groups.started(2))
        try:
            check(self.workers, *arguments)
        except Exception as error:
            print(f"    {' '.join(map(str, arguments[2:]))}: {describe(error)}", flush=True)
            return False
        return True

    def examine(self, model_type):
        with tempfile.TemporaryDirectory() as folder:
            model = tiny.save_tiny(model_type, folder, **_DEEPER.get(model_type, {}))
            given = folder, [parity.reference(model, prompt) for prompt in parity.PROMPTS]
            words = ["tensor"] if self.passes(*given, "tensor") else []
            if self.passes(*given, "pipeline"):
                words += ["pipeline"]
            elif self.passes(*given, "pipeline", True):
                words += ["pipeline", "embeddings"]
        return " ".join(words)


def as_markdown(results):
    kinds = {
        "Either way": (1, 1),
        "Pipeline only": (0, 1),
        "Tensor only": (1, 0),
        "One rank only": (0, 0),
    }
    text = ""
    for title, kind in kinds.items():
        if names := [
            name
            for name, words in results.items()
            if ("tensor" in words, "pipeline" in words) == kind
        ]:
            text += f"\n### {title} ({len(names)})\n\n{textwrap.fill(', '.join(names), 120, break_on_hyphens=False)}\n"
    return text


def main(chosen):
    quieten()
    results = census("splits.json") if chosen else {}
    with Examiner() as examiner:
        for model_type in chosen or [
            name for name, mode in census().items() if not mode.startswith("refused")
        ]:
            results[model_type] = examiner.examine(model_type)
            print(f"{model_type}: {results[model_type]}", flush=True)
    results = dict(sorted(results.items()))
    (ROOT / "src/outsize/model/splits.json").write_text(json.dumps(results, indent=0) + "\n")
    page = ROOT / "docs/ranks.md"
    page.write_text(
        page.read_text().partition(LISTS_MARK)[0] + LISTS_MARK + "\n" + as_markdown(results)
    )


if __name__ == "__main__":
    from tests.compatibility import parallel  # so that the other rank can import `allow`

    parallel.main(sys.argv[1:])
