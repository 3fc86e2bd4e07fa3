"""`outsize batch`: answers a file of prompts into a file of results."""

import json
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Self

from outsize.backend.device import host
from outsize.cli.answer_flags import AnswerFlags
from outsize.cli.figures import describe_peaks, format_rate, peak_fields
from outsize.cli.start import open_for_generation, start_model
from outsize.cli.terminal import Terminal
from outsize.errors import InputError, OutsizeError
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.request_factory import workload_for
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.options import Options, require_positive
from outsize.planner.inputs import MemoryUsage
from outsize.tools.batch.export import TableExport
from outsize.tools.batch.job import BatchJob, InputChangedError
from outsize.tools.batch.prompt_template import PromptTemplate
from outsize.tools.batch.records import InputFile
from outsize.tools.batch.results import ResultsChangedError, ResultsFile, holds_results
from outsize.tools.batch.rows import BatchRow, make_row, synthetic_rows
from outsize.utils.tables import TABLE_SUFFIXES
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
    template: PromptTemplate | None
    flags: AnswerFlags
    """A row's own settings come before these."""

    def __post_init__(self) -> None:
        require_positive("synthetic", self.num_synthetic_rows)
        if (self.path is None) == (self.num_synthetic_rows is None):
            raise InputError("Give either a file of prompts or --synthetic N.")
        if self.path and self.prompt_tokens is not None:
            raise InputError("--prompt-tokens goes with --synthetic, not with a file.")
        if not self.path and (self.template or self.flags.system):
            raise InputError("--prompt-template and --system go with a file, not with --synthetic.")
        if self.path and not self.path.exists():
            open_text(self.path).close()  # This raises with the system's reason.


@dataclass(frozen=True, kw_only=True)
class BatchOutput:
    """Where the results go, and any table that is made from them."""

    results_path: Path
    export: TableExport | None
    keeps_columns: bool

    @classmethod
    def from_flags(
        cls, batch_input: BatchInput, out: Path | None, export: Path | None, *, keeps_columns: bool
    ) -> Self:
        """Check `--out` and `--export`. If only a table is named, the results go beside it."""
        # Version 0.1 wrote JSON Lines under any name, and such a file still continues.
        if out and not export and out.suffix.lower() in TABLE_SUFFIXES and not holds_results(out):
            if out.is_file() and out.stat().st_size and not holds_results(_results_beside(out)):
                raise InputError(f"{out} exists already. Give -o another name, or remove it.")
            out, export = None, out
        table = TableExport(export, batch_input.flags.schema) if export else None
        out = out or (export and _results_beside(export))
        if out is None:
            raise InputError("Give -o OUT.jsonl for the results, or --export FILE.csv for a table.")
        for other, role in ((batch_input.path, "input"), (out, "results")):
            if export and other and _is_same_file(export, other):
                raise InputError(f"The table would replace the {role}, {other}. Choose a new name.")
        return cls(results_path=out, export=table, keeps_columns=keeps_columns)


def _results_beside(table_path: Path) -> Path:
    return table_path.with_name(f"{table_path.name}.jsonl")


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()


@dataclass(frozen=True)
class _Measurements:
    """The time and the memory that answering took."""

    seconds: float
    planned_peak: MemoryUsage
    measured_peak: MemoryUsage


def batch(
    model: str,
    options: Options,
    batch_input: BatchInput,
    output: BatchOutput,
    *,
    yes: bool,
    as_json: bool,
) -> None:
    """Answer the rows that have no result yet, write any table, and print a summary."""
    terminal = Terminal()
    with (
        ResultsFile(output.results_path, terminal.warn) as results,
        open_for_generation(model, options, terminal) as builder,
    ):
        file = _input_file(batch_input, builder.setup, results, terminal)
        job = BatchJob(
            builder.setup,
            results,
            read_rows=partial(_read_rows, batch_input, file, builder.setup),
            input_name=str(batch_input.path or "The input"),
            raw=batch_input.flags.raw,
            settings=batch_input.flags.sampling,
            chat=batch_input.flags.chat,
            keeps_columns=output.keeps_columns,
        )
        with terminal.spinning("Planning"):
            workload = job.survey()
        num_resumed = results.num_rows
        _show_survey(terminal, job, batch_input)
        measurements = _load_and_answer(builder, job, workload, terminal, yes=yes)
        if output.export:
            delimiter = file.delimiter if file else ","
            rows = job.columns_with_results()
            output.export.write(rows, list(job.kept_names), delimiter, terminal.warn)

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
    _show_closing_line(terminal, job, measurements, has_table=bool(output.export))
    if output.export:
        terminal.note(f"The table is in {output.export.path}, and the results in {results.path}.")


def _input_file(
    batch_input: BatchInput, setup: Setup, results: ResultsFile, terminal: Terminal
) -> InputFile | None:
    if batch_input.path is None:
        return None
    record_characters = _MAX_CHARACTERS_PER_TOKEN * setup.context_limit + _OTHER_FIELDS_CHARACTERS
    return InputFile(
        batch_input.path,
        min(record_characters, _MAX_RECORD_CHARACTERS),
        template_keys=batch_input.template.keys if batch_input.template else (),
        notify=cache(terminal.note),  # The file is read several times.
        is_version_1=results.version == 1,
    )


def _read_rows(batch_input: BatchInput, file: InputFile | None, setup: Setup) -> Iterable[BatchRow]:
    """Return the rows, lazily and from the first."""
    if file:
        read = partial(make_row, template=batch_input.template, is_version_1=file.is_version_1)
        return map(read, file.records())
    prompt_tokens = workload_for(setup, batch_input.prompt_tokens, 1).longest_prompt
    vocabulary_size = setup.traced_model.vocabulary_size
    return synthetic_rows(batch_input.num_synthetic_rows or 0, prompt_tokens, vocabulary_size)


def _show_survey(terminal: Terminal, job: BatchJob, batch_input: BatchInput) -> None:
    """Say what the first reading of the input found, or refuse it if it found nothing to do."""
    results = job.results
    if not job.num_rows:
        raise InputError(f"{batch_input.path} has no prompts.")
    if batch_input.template and not job.num_prompts:
        raise InputError(f"No row of {batch_input.path} fills the template. {job.first_problem}")
    if names := job.describe_unused_fields():
        reason = "These fields are no settings"
        if batch_input.template:
            reason = "With --prompt-template, columns are only data"
        elif results.version == 1:
            reason = f"Version 0.1 began {results.path} without reading these fields"
        terminal.warn(f"{reason}, so they do not change any answer: {names}.")
    if results.num_rows:
        terminal.console.print(
            f"{results.path} has {results.num_rows:,} of the {job.num_rows:,} rows already."
        )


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
    except (InputChangedError, ResultsChangedError):
        raise  # These say how to go on.
    except OutsizeError as error:
        raise OutsizeError(
            f"{error} {job.results.num_rows:,} rows are safe in {job.results.path}, "
            "and the same command continues."
        ) from None
    return time.perf_counter() - started_at


def _show_closing_line(
    terminal: Terminal, job: BatchJob, measurements: _Measurements, *, has_table: bool
) -> None:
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
    if job.num_broken_answers:
        terminal.warn(
            f"{job.num_broken_answers:,} answers reached the length limit before their JSON was "
            "complete. Raise --max-new-tokens, or give the schema's strings a maxLength."
        )
    elif job.num_cut_answers and has_table:
        terminal.warn(f"{job.num_cut_answers:,} answers end at the length limit.")
