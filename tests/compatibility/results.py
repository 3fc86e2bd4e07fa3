"""What the three scripts that write the compatibility matrix have in common."""

import gc
import json
import os
import textwrap
import traceback
import warnings
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

from outsize.errors import first_line
from outsize.model.compatibility import census, is_refusal

ROOT = Path(__file__).parents[2]
MODELS_PAGE = ROOT / "docs/models.md"
# The text of these marks and of the results is stored in the docs and the JSON files.
START_MARK = "<!-- Generated from {file_name} by `make census`. -->"
END_MARK = "<!-- End of {file_name}. -->"
NEEDS_OTHER_OPS = "refused: its code needs an operation that outsize does not provide"
DOCS_COLUMNS = 120
_MAX_PROCESSES = 8
_TYPES_PER_PROCESS = 40


def quieten():
    """Silence transformers, and make this process cheap to run beside others."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    gc.collect()
    gc.freeze()  # Otherwise each engine's closing collection walks all of torch and transformers.


def describe(error):
    """Return an error in one line, with where it began."""
    frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
    location = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"{type(error).__name__} at {location}: {first_line(error)}"


def runnable_types():
    """Return the model types that generate correctly."""
    return [name for name, result in census().items() if not is_refusal(result)]


def examine_in_processes(examine, model_types):
    """Yield each type with its result from `examine`, printing that and any reasons for it."""
    num_processes = min(os.cpu_count(), _MAX_PROCESSES)
    with get_context("spawn").Pool(num_processes, maxtasksperchild=_TYPES_PER_PROCESS) as pool:
        outcomes = pool.imap(examine, model_types)
        for model_type, (result, reasons) in zip(model_types, outcomes, strict=True):
            print(f"{model_type}: {result}", *reasons, sep="\n    ", flush=True)
            yield model_type, result


def markdown_section(title, model_types):
    """Return a heading with a count, and the types below it."""
    listed = textwrap.fill(", ".join(model_types), DOCS_COLUMNS, break_on_hyphens=False)
    return f"\n### {title} ({len(model_types)})\n\n{listed}\n"


def record(results, file_name, as_markdown):
    """Write the results to their JSON file, and their lists between their marks in the docs."""
    results = dict(sorted(results.items()))
    json_path = ROOT / "src/outsize/model/compatibility_matrix" / file_name
    json_path.write_text(json.dumps(results, indent=0) + "\n")
    start_mark = START_MARK.format(file_name=file_name)
    end_mark = END_MARK.format(file_name=file_name)
    before, rest = MODELS_PAGE.read_text().split(start_mark)
    _, after = rest.split(end_mark)
    MODELS_PAGE.write_text(f"{before}{start_mark}\n{as_markdown(results)}\n{end_mark}{after}")
