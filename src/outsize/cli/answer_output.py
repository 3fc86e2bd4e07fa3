"""Prints an answer as it is written, and then its figures."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing

from outsize.cli.answer_flags import AnswerFlags
from outsize.cli.figures import describe_peaks, format_rate
from outsize.cli.terminal import Terminal
from outsize.inference.chat.deltas import Content, Delta, Reasoning
from outsize.inference.generation_request import Result
from outsize.planner.plan import Plan
from outsize.utils.units import format_seconds, format_size

_CONTROL_CODES = {*range(0x00, 0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")}
_DROP_CONTROL_CODES = dict.fromkeys(_CONTROL_CODES)  # This is a table for `str.translate`.


def printable(text: str) -> str:
    """Return text without the control characters that would let it drive a terminal."""
    return text.translate(_DROP_CONTROL_CODES)


class PlainView:
    """Prints an answer's text to standard output, and its reasoning to standard error."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._is_reasoning = False

    def add(self, delta: Delta) -> None:
        """Show the next piece of the answer."""
        if isinstance(delta, Reasoning):
            self._is_reasoning = True
            self._terminal.console.print(printable(delta.text), end="", style="bright_black")
        elif isinstance(delta, Content):
            if self._is_reasoning:
                self._is_reasoning = False
                self._terminal.console.print("\n")
            self._add_content(delta.text)

    def close(self) -> None:
        """End the answer's last line."""
        print(flush=True)

    def _add_content(self, text: str) -> None:
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def read_answer(stream: Generator[Delta, None, Result], show: Callable[[Delta], None]) -> Result:
    """Give each piece of an answer to `show`, and return the answer's result."""
    with closing(stream):
        while True:
            try:
                delta = next(stream)
            except StopIteration as end:
                result: Result = end.value
                return result
            show(delta)


def warn_if_cut_short(
    terminal: Terminal, result: Result, flags: AnswerFlags, context_limit: int
) -> None:
    """Say why an answer ended early, unless it simply has the length that the user asked for."""
    if result.finish_reason != "length":
        return
    num_tokens = len(result.token_ids)
    has_asked_length = num_tokens == flags.sampling.get("max_new_tokens")
    if flags.schema is not None:
        terminal.warn("The answer was cut off before its JSON was complete.")
    elif has_asked_length:
        return
    if result.prompt_tokens + num_tokens >= context_limit and not has_asked_length:
        terminal.warn("The answer filled the context, so it was cut off.")
    else:
        terminal.warn("For a longer answer, raise --max-new-tokens.")


def show_closing_line(terminal: Terminal, result: Result, plan: Plan) -> None:
    """Print an answer's length, its speed and its peak memory."""
    figures = [
        f"{len(result.token_ids):,} tokens",
        f"first after {format_seconds(result.prefill_seconds)}",
    ]
    if result.tokens_per_second:
        figures += _describe_decoding(result, plan, result.tokens_per_second)
    figures.append(describe_peaks(result.planned_peak, result.measured_peak))
    terminal.note("\n" + ", ".join(figures))


def _describe_decoding(result: Result, plan: Plan, tokens_per_second: float) -> list[str]:
    """Return the speed of decoding in tokens, in tokens for each forward step, and in bytes."""
    tokens_per_step = max(1, len(result.token_ids) / result.passes)
    streams_weights = any(part.name == "read-ahead" for part in plan.parts)
    caches_experts = result.expert_hit_rate is not None
    if (streams_weights or caches_experts) and result.decode_bytes_read:
        bytes_per_second = result.decode_bytes_read / result.decode_seconds
        source = "streamed"
    else:
        bytes_per_second = plan.active_bytes * tokens_per_second / tokens_per_step
        source = "from memory"
    figures = [
        format_rate(tokens_per_second),
        f"{tokens_per_step:.1f} tokens per pass",
        f"{bytes_per_second / 1e9:.2f} GB/s {source}",
    ]
    if caches_experts:
        bytes_per_token = result.decode_bytes_read // (len(result.token_ids) - 1)
        figures.append(f"{result.expert_hit_rate:.0%} of experts cached")
        figures.append(f"{format_size(bytes_per_token)} read per token")
    return figures
