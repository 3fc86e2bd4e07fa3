"""Finds the kinds of parallelism with which each architecture matches transformers on two ranks.

It rewrites parallel.json and the lists in docs/models.md.

python -m tests.compatibility.parallel             every type that runs
python -m tests.compatibility.parallel TYPE...     only these
"""

import contextlib
import sys
import tempfile
from unittest import mock

from transformers import CONFIG_MAPPING

from outsize.model.compatibility import ParallelSupport, parallel_results
from tests.compatibility.results import describe, markdown_section, quieten, record, runnable_types
from tests.support import parity, tiny, worker_groups

# Blocks that share keys stay in one stage, so these types need some blocks before those.
_FIVE_LAYERS = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
}
_CONFIG_CHANGES = {
    "gemma3n_text": _FIVE_LAYERS | {"activation_sparsity_pattern": [0.95] + [0.0] * 4},
    "gemma4_text": _FIVE_LAYERS,
    "gemma4": {"text_config": tiny.tiny_fields(CONFIG_MAPPING["gemma4_text"]) | _FIVE_LAYERS},
}
# By whether a type supports tensor parallelism, and pipeline parallelism.
_SECTION_TITLES = {
    (True, True): "Either way",
    (False, True): "Pipeline only",
    (True, False): "Tensor only",
    (False, False): "One rank only",
}


def allow(_, support):
    """Have this rank assume `support` of every type, whatever the matrix says."""
    ParallelSupport.of = lambda _: support


def _cutting_stages(*, earliest):
    """Return a patch that begins the second stage as early as it can, or as late."""

    def cut(block_sizes, _, last_cut):
        first_block = 1 if earliest else last_cut
        return [range(first_block), range(first_block, len(block_sizes))]

    return mock.patch("outsize.planner.parallel.cut_stages", cut)


def check(workers, folder, references, parallel, embeddings):
    """Compare one prompt and a batch with `references`, under one kind of parallelism."""
    support = ParallelSupport(tensor=True, pipeline=True, embeddings=embeddings)
    with workers.phase("starting"):
        workers.ask(allow, support)
    with mock.patch.object(ParallelSupport, "of", return_value=support):
        builder = parity.prepare(folder, workers=workers, parallel=parallel)
        with _cutting_stages(earliest=True):
            parity.assert_parity(builder, references[:1], [parity.LAYER_MAJOR])
        with _cutting_stages(earliest=parallel != "pipeline"):
            parity.assert_batches(builder, references)


class Examiner(contextlib.ExitStack):
    """Keeps a second rank between checks. A failure inside a forward step ends it."""

    workers = None

    def passes(self, folder, references, parallel, embeddings=False):
        """Return whether `check` succeeds, and print why if it does not."""
        if not self.workers or self.workers.has_ended:
            self.close()
            self.workers = self.enter_context(worker_groups.started(2))
        try:
            check(self.workers, folder, references, parallel, embeddings)
        except Exception as error:
            attempt = f"{parallel} with embeddings" if embeddings else parallel
            print(f"    {attempt}: {describe(error)}", flush=True)
            return False
        return True

    def examine(self, model_type):
        """Return the type's result: the names of its true `ParallelSupport` fields."""
        with tempfile.TemporaryDirectory() as folder:
            model = tiny.save_tiny(model_type, folder, **_CONFIG_CHANGES.get(model_type, {}))
            references = [parity.reference(model, prompt) for prompt in parity.PROMPTS]
            words = []
            if self.passes(folder, references, "tensor"):
                words.append("tensor")
            if self.passes(folder, references, "pipeline"):
                words.append("pipeline")
            elif self.passes(folder, references, "pipeline", embeddings=True):
                words += ["pipeline", "embeddings"]
        return " ".join(words)


def as_markdown(results):
    """Return the types under each combination of tensor and pipeline parallelism."""
    types_by_title = {title: [] for title in _SECTION_TITLES.values()}
    for model_type, words in results.items():
        title = _SECTION_TITLES["tensor" in words, "pipeline" in words]
        types_by_title[title].append(model_type)
    return "".join(
        markdown_section(title, model_types)
        for title, model_types in types_by_title.items()
        if model_types
    )


def main(chosen_types):
    quieten()
    results = parallel_results() if chosen_types else {}
    with Examiner() as examiner:
        for model_type in chosen_types or runnable_types():
            results[model_type] = examiner.examine(model_type)
            print(f"{model_type}: {results[model_type]}", flush=True)
    record(results, "parallel.json", as_markdown)


if __name__ == "__main__":
    from tests.compatibility import parallel  # so that the other rank can import `allow`

    parallel.main(sys.argv[1:])
