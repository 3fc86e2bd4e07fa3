"""`outsize eval`: measures the perplexity of a text file, and what a lossy option costs."""

import json
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from outsize.cli.figures import describe_peaks, peak_fields
from outsize.cli.start import open_for_generation, start_model
from outsize.cli.terminal import Terminal
from outsize.errors import InputError
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.scoring_request import ScoringRequest
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.options import Options
from outsize.planner.inputs import MemoryUsage
from outsize.utils.text_files import (
    describe_encoding,
    detect_encoding,
    is_unicode,
    open_text,
    read_pieces,
)
from outsize.utils.units import MiB

_DEFAULT_WINDOW_TOKENS = 2048
_TOKENIZING_BYTES = 4 * MiB  # This is the RAM for tokenizing one piece of the file.
_MAX_MEAN_LOSS = 700  # `math.exp` overflows a little above this.


@dataclass(frozen=True)
class _ScoredText:
    """A text file, and what scoring it in windows takes."""

    path: Path
    num_windows: int
    workload: Workload


@dataclass(frozen=True, kw_only=True)
class _Score:
    """The result of one run over the text."""

    perplexity: float
    num_tokens: int
    planned_peak: MemoryUsage
    measured_peak: MemoryUsage


def evaluate(model: str, path: Path, options: Options, *, yes: bool, as_json: bool) -> None:
    """Print a text's perplexity. With a lossy option, compare it with that of an exact run."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    terminal = Terminal()
    if not is_unicode(encoding := detect_encoding(path)):
        terminal.note(describe_encoding(str(path), encoding))
    with open_for_generation(model, options, terminal) as builder:
        with terminal.spinning("Planning"):
            text = _survey(builder.setup, path)
        exact_builder = _exact_builder(builder)
        if exact_builder:  # The second run must not fail after the first has taken its time.
            exact_builder.require(exact_builder.plan(text.workload))

        score = _score(builder, text, terminal, yes=yes)
        exact_score = None
        if exact_builder:
            exact_score = _score(exact_builder, text, terminal, yes=True)
        if as_json:
            _print_json(score, exact_score)
        else:
            _print_line(score, exact_score)


def _survey(setup: Setup, path: Path) -> _ScoredText:
    """Read the whole text once, to count its windows and find the longest."""
    window_tokens = setup.options.context or min(setup.context_limit, _DEFAULT_WINDOW_TOKENS)
    windows = _read_windows(setup, path, window_tokens)
    lengths = Workload.of((len(window) - 1, 1) for window in windows)
    if not lengths.rows:
        raise InputError(f"{path} has fewer than two tokens, so there is nothing to predict.")
    workload = Workload.any_prompt(lengths.context_tokens, scores=True)
    return _ScoredText(path, lengths.rows, replace(workload, held_bytes=_TOKENIZING_BYTES))


def _exact_builder(builder: EngineBuilder) -> EngineBuilder | None:
    """Return the builder without its lossy options, or None if it has none."""
    options = builder.setup.options
    if not options.is_lossy and not options.quantizes:
        return None
    exact = replace(options, quantize="none", kv_dtype="auto", kv_evict="none", kv_keep=None)
    return replace(builder, setup=builder.setup.with_options(exact))


def _read_windows(setup: Setup, path: Path, window_tokens: int) -> Iterator[list[int]]:
    """Yield the text's tokens in windows, each of which starts with the last one's last token.

    So every token but the text's first is predicted exactly once.
    """
    tokenizer = setup.tokenizer
    with open_text(path) as file:
        token_ids = tokenizer.encode_stream(read_pieces(file, str(path)))
        window = list(islice(token_ids, 1))
        while True:
            window = window[-1:] + list(islice(token_ids, window_tokens - 1))
            if len(window) < 2:
                return
            yield tokenizer.encode(window, raw=True, max_num_tokens=window_tokens)


def _score(builder: EngineBuilder, text: _ScoredText, terminal: Terminal, *, yes: bool) -> _Score:
    """Load the model, score every window of the text, and close the model again."""
    total_logprob = 0.0
    num_tokens = 0
    with closing(start_model(builder, text.workload, terminal, yes=yes)) as model:
        with terminal.progress("Scoring", text.num_windows, "windows") as advance:
            windows = _read_windows(builder.setup, text.path, text.workload.context_tokens)
            for logprobs in _window_logprobs(model, windows):
                total_logprob += math.fsum(logprobs)
                num_tokens += len(logprobs)
                advance(1)
        planned_peak = model.plan.planned_peak
        measured_peak = model.measured_peak()
    terminal.note(describe_peaks(planned_peak, measured_peak))
    mean_loss = -total_logprob / num_tokens
    return _Score(
        perplexity=math.exp(min(_MAX_MEAN_LOSS, mean_loss)),
        num_tokens=num_tokens,
        planned_peak=planned_peak,
        measured_peak=measured_peak,
    )


def _window_logprobs(model: LoadedModel, windows: Iterator[list[int]]) -> Iterator[list[float]]:
    """Yield the log-probabilities of each window's tokens after its first, as the windows end."""
    requests = (ScoringRequest(window, 1) for window in windows)
    for outputs in model.run_all(requests):
        finished = [output.request for output in outputs if output.is_last]
        for request in finished:
            assert isinstance(request, ScoringRequest)
            if request.error:
                raise request.error
            yield request.logprobs


def _print_line(score: _Score, exact_score: _Score | None) -> None:
    line = f"Perplexity {score.perplexity:.4f} over {score.num_tokens:,} tokens"
    if exact_score:
        change = _relative_change(score, exact_score)
        line += f", {change:+.2%} from the exact {exact_score.perplexity:.4f}"
    print(line)


def _print_json(score: _Score, exact_score: _Score | None) -> None:
    report = {
        "perplexity": score.perplexity,
        "tokens": score.num_tokens,
        **peak_fields(score.planned_peak, score.measured_peak),
    }
    if exact_score:
        planned_peak = _higher_peak(score.planned_peak, exact_score.planned_peak)
        measured_peak = _higher_peak(score.measured_peak, exact_score.measured_peak)
        report |= peak_fields(planned_peak, measured_peak)
        report["exact_perplexity"] = exact_score.perplexity
        report["change"] = _relative_change(score, exact_score)
    print(json.dumps(report))


def _relative_change(score: _Score, exact_score: _Score) -> float:
    return score.perplexity / exact_score.perplexity - 1


def _higher_peak(first: MemoryUsage, second: MemoryUsage) -> MemoryUsage:
    """Return the higher of two runs' peaks in each tier."""
    return MemoryUsage(
        ram=max(first.ram, second.ram),
        vram=max(first.vram, second.vram),
        disk=max(first.disk, second.disk),
    )
