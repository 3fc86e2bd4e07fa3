"""`outsize batch`: a file of prompts to a file of results."""

import json
import time
from collections.abc import Iterable
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from outsize.backend.device import host
from outsize.cli.plan_view import describe_peaks
from outsize.cli.start import format_rate, prepared, start_model
from outsize.cli.terminal import Terminal
from outsize.errors import InputError, OutsizeError
from outsize.inference.request_factory import workload_for
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.setup import Setup
from outsize.options import Options, require_positive
from outsize.planner.inputs import MemoryUsage
from outsize.tools.batch.job import BatchJob
from outsize.tools.batch.records import read_records
from outsize.tools.batch.results import ResultsFile
from outsize.tools.batch.rows import BatchRow, make_row, synthetic_rows
from outsize.utils.text_files import open_text
from outsize.utils.units import MiB, format_seconds

_CHARACTERS_PER_TOKEN = 16  # a row with more is too long for any tokenizer


@dataclass(frozen=True)
class BatchInput:
    path: Path | None
    synthetic: int | None
    prompt_tokens: int | None

    def __post_init__(self) -> None:
        require_positive("synthetic", self.synthetic)
        if (self.path is None) == (self.synthetic is None):
            raise InputError("Give either a file of prompts or --synthetic N.")
        if self.path and self.prompt_tokens is not None:
            raise InputError("--prompt-tokens goes with --synthetic, not with a file.")
        if self.path and not self.path.exists():
            open_text(self.path).close()

    def rows(self, setup: Setup) -> Iterable[BatchRow]:
        if self.path:
            max_characters = min(_CHARACTERS_PER_TOKEN * setup.context_limit + 65536, 4 * MiB)
            return map(make_row, read_records(self.path, max_characters))
        prompt_tokens = workload_for(setup, self.prompt_tokens, 1).longest_prompt
        return synthetic_rows(
            self.synthetic or 0, prompt_tokens, setup.traced_model.vocabulary_size
        )


def batch(
    model: str,
    options: Options,
    source: BatchInput,
    out: Path,
    raw: bool,
    settings: dict[str, Any],
    *,
    yes: bool,
    as_json: bool,
) -> None:
    SamplingParams().overridden(settings)
    terminal = Terminal()
    with ResultsFile(out) as results, prepared(model, options, terminal) as builder:
        setup = builder.setup
        with terminal.spinning("Planning"):
            job = BatchJob(setup, lambda: source.rows(setup), results, raw, settings)
            workload, earlier = job.survey(), results.completed + results.failed
        if not job.num_rows:
            raise InputError(f"{source.path} has no prompts.")
        if earlier:
            terminal.console.print(f"{out} has {earlier:,} of the {job.num_rows:,} rows already.")
        begins_early = (
            earlier or not workload.rows
        )  # so that another model's results are refused before loading
        if begins_early:
            setup.traces.download(quantize="none")
            job.begin()
        with (
            closing(start_model(builder, workload, terminal, yes))
            if workload.rows
            else nullcontext() as loaded
        ):
            if not begins_early:
                job.begin()
            start = time.perf_counter()
            try:
                with terminal.progress("Answering", workload.rows, "rows") as advance:
                    job.run(loaded, advance)
            except OutsizeError as error:
                saved = f"{results.completed + results.failed:,} rows are safe in {out}, and the same command continues."
                raise OutsizeError(f"{error} {saved}") from None
            seconds = time.perf_counter() - start
            measured = loaded.measured_peak() if loaded else MemoryUsage(host.peak_resident_bytes())
            planned = loaded.plan.planned_peak if loaded else measured
    if as_json:
        counts = {"completed": results.completed, "failed": results.failed, "resumed": earlier}
        peaks = {"planned_peak": asdict(planned), "measured_peak": asdict(measured)}
        print(json.dumps(counts | {"new_tokens": job.new_tokens, "seconds": seconds} | peaks))
    words = [f"{results.completed:,} rows answered", f"{results.failed:,} failed"]
    if job.new_tokens:
        words += [
            f"{job.new_tokens:,} tokens in {format_seconds(seconds)}",
            format_rate(job.new_tokens / seconds),
        ]
        words.append(describe_peaks(planned, measured))
    terminal.console.print(", ".join(words), style="bright_black")
    if results.failed:
        terminal.warn(f'The lines of {out} that have an "error" say why their rows failed.')
