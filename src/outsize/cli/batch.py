"""`outsize batch`: answers a file of prompts into a file of results."""

import json
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from outsize.backend.device import host
from outsize.cli.figures import describe_peaks, format_rate, peak_fields
from outsize.cli.start import open_for_generation, start_model
from outsize.cli.terminal import Terminal
from outsize.errors import InputError, OutsizeError
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.request_factory import workload_for
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.options import Options, require_positive
from outsize.planner.inputs import MemoryUsage
from outsize.tools.batch.job import BatchJob, InputChangedError
from outsize.tools.batch.records import read_records
from outsize.tools.batch.results import ResultsFile
from outsize.tools.batch.rows import BatchRow, make_row, synthetic_rows
from outsize.utils.text_files import open_text
from outsize.utils.units import KiB, MiB, format_seconds

_MAX_CHARACTERS_PER_TOKEN = 16  # A prompt with more is too long for any tokenizer.
_OTHER_FIELDS_CHARACTERS = 64 * KiB  # A record may have these beside its prompt.
_MAX_RECORD_CHARACTERS = 4 * MiB


@dataclass(frozen=True, kw_only=True)
class BatchInput:
    """What `batch` is to answer: a file of prompts, or rows of random tokens."""

    path: Path | None
    num_synthetic_rows: int | None
    prompt_tokens: int | None
    """The length of a synthetic row."""
    raw: bool
    settings: dict[str, Any]
    """The sampling settings that the user gave. A row's own come before them."""

    def __post_init__(self) -> None:
        require_positive("synthetic", self.num_synthetic_rows)
        if (self.path is None) == (self.num_synthetic_rows is None):
            raise InputError("Give either a file of prompts or --synthetic N.")
        if self.path and self.prompt_tokens is not None:
            raise InputError("--prompt-tokens goes with --synthetic, not with a file.")
        if self.path and not self.path.exists():
            open_text(self.path).close()  # This raises with the system's reason.
        SamplingParams().overridden(self.settings)  # This refuses bad settings early.

    def read_rows(self, setup: Setup) -> Iterable[BatchRow]:
        """Return the rows, lazily and from the first."""
        if self.path:
            prompt_characters = _MAX_CHARACTERS_PER_TOKEN * setup.context_limit
            record_characters = prompt_characters + _OTHER_FIELDS_CHARACTERS
            records = read_records(self.path, min(record_characters, _MAX_RECORD_CHARACTERS))
            return map(make_row, records)
        prompt_tokens = workload_for(setup, self.prompt_tokens, 1).longest_prompt
        vocabulary_size = setup.traced_model.vocabulary_size
        return synthetic_rows(self.num_synthetic_rows or 0, prompt_tokens, vocabulary_size)


@dataclass(frozen=True)
class _Measurements:
    """The time and the memory that answering took."""

    seconds: float
    planned_peak: MemoryUsage
    measured_peak: MemoryUsage


def batch(
    model: str, options: Options, batch_input: BatchInput, out: Path, *, yes: bool, as_json: bool
) -> None:
    """Answer the rows that `out` has no result for yet, and print a summary."""
    terminal = Terminal()
    with ResultsFile(out) as results, open_for_generation(model, options, terminal) as builder:
        with terminal.spinning("Planning"):
            job = BatchJob(
                builder.setup,
                results,
                read_rows=partial(batch_input.read_rows, builder.setup),
                input_name=str(batch_input.path or "The input"),
                raw=batch_input.raw,
                settings=batch_input.settings,
            )
            workload = job.survey()
        if not job.num_rows:
            raise InputError(f"{batch_input.path} has no prompts.")
        num_resumed = results.num_rows
        if num_resumed:
            terminal.console.print(
                f"{out} has {num_resumed:,} of the {job.num_rows:,} rows already."
            )
        measurements = _load_and_answer(builder, job, workload, terminal, yes=yes)

    if as_json:
        summary = {
            "completed": results.num_completed,
            "failed": results.num_failed,
            "resumed": num_resumed,
            "new_tokens": job.num_new_tokens,
            "seconds": measurements.seconds,
            **peak_fields(measurements.planned_peak, measurements.measured_peak),
        }
        print(json.dumps(summary))
    _show_closing_line(terminal, job, measurements)


def _load_and_answer(
    builder: EngineBuilder, job: BatchJob, workload: Workload, terminal: Terminal, *, yes: bool
) -> _Measurements:
    """Write the results that are missing. The model is loaded only if a row needs it."""
    # Beginning refuses the results of another model, which is best known before loading.
    begins_early = job.results.num_rows > 0 or not workload.rows
    if begins_early:
        builder.setup.traces.download(quantize="none")
        job.begin()

    if not workload.rows:
        seconds = _answer(job, None, workload, terminal)
        peak = MemoryUsage(host.peak_resident_bytes())
        return _Measurements(seconds, planned_peak=peak, measured_peak=peak)

    with closing(start_model(builder, workload, terminal, yes=yes)) as model:
        if not begins_early:
            job.begin()
        seconds = _answer(job, model, workload, terminal)
        return _Measurements(seconds, model.plan.planned_peak, model.measured_peak())


def _answer(
    job: BatchJob, model: LoadedModel | None, workload: Workload, terminal: Terminal
) -> float:
    """Run the job behind a progress bar, and return the seconds that it took."""
    started_at = time.perf_counter()
    try:
        with terminal.progress("Answering", workload.rows, "rows") as advance:
            job.run(model, advance)
    except InputChangedError:
        raise  # The same command would not continue.
    except OutsizeError as error:
        raise OutsizeError(
            f"{error} {job.results.num_rows:,} rows are safe in {job.results.path}, "
            "and the same command continues."
        ) from None
    return time.perf_counter() - started_at


def _show_closing_line(terminal: Terminal, job: BatchJob, measurements: _Measurements) -> None:
    results = job.results
    figures = [f"{results.num_completed:,} rows answered", f"{results.num_failed:,} failed"]
    if job.num_new_tokens:
        figures += [
            f"{job.num_new_tokens:,} tokens in {format_seconds(measurements.seconds)}",
            format_rate(job.num_new_tokens / measurements.seconds),
            describe_peaks(measurements.planned_peak, measurements.measured_peak),
        ]
    terminal.note(", ".join(figures))
    if results.num_failed:
        terminal.warn(
            f'The lines of {results.path} that have an "error" say why their rows failed.'
        )
