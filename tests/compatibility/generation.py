"""Finds the best route on which each of transformers' causal LMs matches it, and records the results.

python -m tests.compatibility.generation             every type: rewrites census.json and the lists in docs/models.md
python -m tests.compatibility.generation TYPE...     only these, showing why each better route failed
"""

import gc
import json
import os
import sys
import tempfile
import textwrap
import traceback
import warnings
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outsize.errors import first_line
from outsize.model.compatibility import ExecutionMode, census
from tests.support import parity, tiny

ROOT = Path(__file__).parents[2]
LISTS_MARK = "<!-- The census writes what follows. -->"
# Multimodal types that transformers does not list as causal LMs, but whose text half is one.
MULTIMODAL = ["llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe"]


def check_route(folder, references):
    builder = parity.prepare(folder)
    parity.assert_parity(builder, references)
    parity.assert_batches(builder, references)
    return builder.setup.traced_model.mode


def quieten():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    gc.collect()
    gc.freeze()  # or each engine's closing collection walks all of torch and transformers


def examine(model_type):
    """The type's entry, and the reason for each route that failed."""
    quieten()
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny.save_tiny(model_type, folder)
            references = [parity.reference(model, prompt) for prompt in parity.PROMPTS]
        except Exception as error:
            return "refused: the census has no tiny model of it that transformers runs", [
                describe(error)
            ]
        reasons = []
        for mode in ExecutionMode:
            with (
                mock.patch("outsize.inference.startup.bundle.modes_for", return_value=[mode]),
                mock.patch("outsize.model.config.census", return_value=MULTIMODAL),
            ):
                try:
                    return str(check_route(folder, references)), reasons
                except Exception as error:
                    reasons.append(f"{mode}: {describe(error)}")
                    wrong = isinstance(error, AssertionError)
    if wrong:
        return "refused: its results do not match transformers'", reasons
    return "refused: its code needs something that outsize's seams do not give", reasons


def describe(error):
    frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
    return (
        f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {first_line(error)}"
    )


def as_markdown(results):
    sections = []
    for result in sorted(
        set(results.values()),
        key=lambda r: (list(ExecutionMode).index(r), r) if r in list(ExecutionMode) else (9, r),
    ):
        names = [name for name in results if results[name] == result]
        listed = textwrap.fill(", ".join(names), 120, break_on_hyphens=False)
        sections.append(f"### {result[0].upper()}{result[1:]} ({len(names)})\n\n{listed}\n")
    return "\n" + "\n".join(sections)


def main(chosen):
    types = chosen or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL})
    results = census() if chosen else {}
    with get_context("spawn").Pool(min(os.cpu_count(), 8), maxtasksperchild=40) as pool:
        for model_type, (result, reasons) in zip(types, pool.imap(examine, types), strict=True):
            results[model_type] = result
            print(f"{model_type}: {result}", *reasons, sep="\n    ", flush=True)
    results = dict(sorted(results.items()))
    (ROOT / "src/outsize/model/census.json").write_text(json.dumps(results, indent=0) + "\n")
    page = ROOT / "docs/models.md"
    page.write_text(
        page.read_text().partition(LISTS_MARK)[0] + LISTS_MARK + "\n" + as_markdown(results)
    )
    print(
        f"{sum(not result.startswith('refused') for result in results.values())} of {len(results)} pass"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
