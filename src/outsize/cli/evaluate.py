"""`outsize eval`: the perplexity of a text file, and what a lossy option costs."""

import json
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from outsize.cli.plan_view import describe_peaks
from outsize.cli.start import prepared, start_model
from outsize.cli.terminal import Terminal
from outsize.errors import InputError
from outsize.inference.scoring_request import ScoringRequest
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.workload import Workload
from outsize.options import Options
from outsize.utils.text_files import open_text, read_pieces
from outsize.utils.units import MiB

_TYPICAL_CONTEXT = 2048
_TEXT_BYTES = 4 * MiB  # to tokenize a piece of the file


def evaluate(model: str, path: Path, options: Options, *, yes: bool, as_json: bool) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    terminal = Terminal()
    with prepared(model, options, terminal) as builder:
        _evaluate(builder, path, terminal, yes=yes, as_json=as_json)


def _evaluate(
    builder: EngineBuilder, path: Path, terminal: Terminal, *, yes: bool, as_json: bool
) -> None:
    options = builder.setup.options
    with terminal.spinning("Planning"):
        size = options.context or min(builder.setup.context_limit, _TYPICAL_CONTEXT)
        lengths = Workload.of((len(window) - 1, 1) for window in _windows(builder, path, size))
    if not lengths.rows:
        raise InputError(f"{path} has fewer than two tokens, so there is nothing to predict.")
    workload = replace(
        Workload.any_prompt(lengths.context_tokens, scores=True), held_bytes=_TEXT_BYTES
    )
    exact_options = replace(
        options, quantize="none", kv_dtype="auto", kv_evict="none", kv_keep=None
    )
    is_lossy = options.is_lossy or options.quantizes
    if is_lossy:  # The second run must not fail after the first has taken its time.
        exact_builder = replace(builder, setup=builder.setup.with_options(exact_options))
        exact_builder.require(exact_builder.plan(workload))
    report = _measure(builder, workload, path, lengths.rows, terminal, yes)
    line = f"Perplexity {report['perplexity']:.4f} over {report['tokens']:,} tokens"
    if is_lossy:
        exact = _measure(exact_builder, workload, path, lengths.rows, terminal, yes=True)
        for peak in ("planned_peak", "measured_peak"):
            report[peak] = {
                tier: max(report[peak][tier], size) for tier, size in exact[peak].items()
            }
        report |= {
            "exact_perplexity": exact["perplexity"],
            "change": report["perplexity"] / exact["perplexity"] - 1,
        }
        line += f", {report['change']:+.2%} from the exact {exact['perplexity']:.4f}"
    print(json.dumps(report) if as_json else line)


def _windows(builder: EngineBuilder, path: Path, size: int) -> Iterator[list[int]]:
    """Each starts with the last token of the one before, so that every token but the text's first is predicted once."""
    with open_text(path) as file:
        tokens = builder.setup.tokenizer.encode_stream(read_pieces(file, str(path)))
        window = list(islice(tokens, 1))
        while len(window := window[-1:] + list(islice(tokens, size - 1))) > 1:
            yield builder.setup.tokenizer.encode(window, raw=True, max_num_tokens=size)


def _measure(
    builder: EngineBuilder,
    workload: Workload,
    path: Path,
    count: int,
    terminal: Terminal,
    yes: bool,
) -> dict[str, Any]:
    total, num_tokens = 0.0, 0
    with closing(start_model(builder, workload, terminal, yes)) as model:
        with terminal.progress("Scoring", count, "windows") as advance:
            windows = _windows(builder, path, workload.context_tokens)
            for outputs in model.run_all(ScoringRequest(ids, 1) for ids in windows):
                for done in (output.request for output in outputs if output.is_last):
                    assert isinstance(done, ScoringRequest)
                    if done.error:
                        raise done.error
                    total += math.fsum(done.logprobs)
                    num_tokens += len(done.logprobs)
                    advance(1)
        planned, measured = model.plan.planned_peak, model.measured_peak()
    terminal.console.print(describe_peaks(planned, measured), style="bright_black")
    peaks = {"planned_peak": asdict(planned), "measured_peak": asdict(measured)}
    return {"perplexity": math.exp(min(700, -total / num_tokens)), "tokens": num_tokens} | peaks
