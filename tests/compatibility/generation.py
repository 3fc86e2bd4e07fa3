"""Finds the best execution mode in which each of transformers' causal LMs matches transformers.

It rewrites generation.json and the lists in docs/models.md, and prints why each better mode failed.

python -m tests.compatibility.generation             every type
python -m tests.compatibility.generation TYPE...     only these
"""

import contextlib
import sys
import tempfile
from unittest import mock

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outsize.inference.startup.workload import Workload
from outsize.model.compatibility import ExecutionMode, census, is_refusal
from outsize.model.model_classes import generating_types
from tests.compatibility.results import (
    NEEDS_OTHER_OPS,
    describe,
    examine_in_processes,
    markdown_section,
    quieten,
    record,
)
from tests.support import parity, tiny


def multimodal_types():
    """Return the types that are no causal LMs to transformers, but generate text as one does."""
    found = []
    for model_type in sorted(generating_types() - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()):
        with contextlib.suppress(Exception):  # Some have no default config.
            if not CONFIG_MAPPING[model_type]().is_encoder_decoder:
                found.append(model_type)
    return found


def check_generation(folder, references):
    """Compare prompts, a batch and draft tokens with `references`. Return their mode."""
    builder = parity.prepare(folder)
    parity.assert_parity(builder, references)
    parity.assert_batches(builder, references)
    mode = builder.setup.traced_model.mode
    if mode is not ExecutionMode.UNCHUNKED:
        parity.assert_rejected_drafts(builder, references[0])
    assert_plan_is_sound(builder)
    return mode


def assert_plan_is_sound(builder):
    """No part of a plan is negative, and its cache has room for a whole context."""
    plan = builder.plan(Workload.any_prompt(parity.CONTEXT))
    assert all(part.num_bytes > 0 for part in plan.parts) and plan.tokens_per_second > 0
    cache_bytes = sum(part.num_bytes for part in plan.parts if part.name == "KV cache")
    assert 0 <= plan.kv_bytes_per_token <= cache_bytes > 0, "the plan's cache makes no sense"


def examine(model_type):
    """Return the type's result, and the reason for each mode that failed."""
    quieten()
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny.save_tiny(model_type, folder)
            references = [parity.reference(model, prompt) for prompt in parity.PROMPTS]
        except Exception as error:
            result = "refused: there is no tiny model of it to compare with transformers"
            return result, [describe(error)]
        reasons = []
        for mode in ExecutionMode:
            with (
                mock.patch("outsize.inference.startup.bundle.modes_for", return_value=[mode]),
                mock.patch("outsize.model.config.is_listed", return_value=True),
            ):
                try:
                    return str(check_generation(folder, references)), reasons
                except Exception as error:
                    reasons.append(f"{mode}: {describe(error)}")
                    gave_wrong_results = isinstance(error, AssertionError)
    if gave_wrong_results:
        return "refused: its results do not match transformers'", reasons
    return NEEDS_OTHER_OPS, reasons


def as_markdown(results):
    """Return the types under each execution mode, and then under each reason for refusal."""
    modes = [mode.value for mode in ExecutionMode if mode in results.values()]
    refusals = sorted(set(results.values()) - set(modes))
    sections = []
    for result in modes + refusals:
        model_types = [name for name in results if results[name] == result]
        sections.append(markdown_section(result[0].upper() + result[1:], model_types))
    return "".join(sections)


def main(chosen_types):
    model_types = chosen_types or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *multimodal_types()})
    results = census() if chosen_types else {}
    results.update(examine_in_processes(examine, model_types))
    record(results, "generation.json", as_markdown)
    num_passed = sum(not is_refusal(result) for result in results.values())
    print(f"{num_passed} of {len(results)} pass")


if __name__ == "__main__":
    main(sys.argv[1:])
