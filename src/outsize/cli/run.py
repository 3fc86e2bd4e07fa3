"""`outsize run`: one answer, or a chat."""

import contextlib
import json
import sys
from collections.abc import Generator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from outsize.api import Model
from outsize.cli.plan_view import describe_peaks
from outsize.cli.start import format_rate, prepared, start_model
from outsize.cli.terminal import Terminal
from outsize.errors import BudgetError, InputError
from outsize.inference.generation_request import Result
from outsize.inference.request_factory import workload_for
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.tokenizer.tokenizer import PromptTooLong
from outsize.options import Options
from outsize.planner.plan import Plan
from outsize.utils.text_files import open_text, read_pieces
from outsize.utils.units import format_seconds


@dataclass(frozen=True)
class RunInput:
    prompt: str | None
    prompt_file: Path | None
    raw: bool
    settings: dict[str, Any]


def run(model: str, options: Options, question: RunInput, *, yes: bool, as_json: bool) -> None:
    SamplingParams().overridden(question.settings)
    if question.prompt is not None and question.prompt_file:
        raise InputError("There is both a PROMPT and a --prompt-file. Give one.")
    is_chat = question.prompt is None and not question.prompt_file and sys.stdin.isatty()
    if is_chat and as_json:
        raise InputError("--json prints one answer, so it needs a prompt.")
    file = (
        None
        if is_chat or question.prompt is not None
        else open_text(question.prompt_file or Path("-"))
    )
    terminal = Terminal()
    with prepared(model, options, terminal) as builder:
        if is_chat:
            with Model(start_model(builder, builder.open_workload(), terminal, yes)) as loaded:
                _chat(
                    loaded,
                    question,
                    builder.setup.tokenizer.has_chat_template and not question.raw,
                    terminal,
                )
        else:
            _answer(builder, question, file, terminal, yes=yes, as_json=as_json)


def _answer(
    builder: EngineBuilder,
    question: RunInput,
    file: IO[bytes] | None,
    terminal: Terminal,
    *,
    yes: bool,
    as_json: bool,
) -> None:
    tokenizer, max_num_tokens, prompt = (
        builder.setup.tokenizer,
        builder.setup.context_limit - 1,
        question.prompt or "",
    )
    if file:
        prompt = tokenizer.gather(
            read_pieces(file, str(question.prompt_file or "Standard input")), max_num_tokens
        )
        prompt = (
            prompt if question.raw else prompt.rstrip("\n")
        )  # an editor's last newline is no part of a question
    num_tokens = len(
        tokenizer.encode(
            prompt,
            raw=question.raw,
            max_num_tokens=max_num_tokens,
            think=not question.settings["no_think"],
        )
    )
    workload = workload_for(builder.setup, num_tokens, question.settings["max_new_tokens"])
    with Model(start_model(builder, workload, terminal, yes)) as loaded:
        plan = loaded.plan
        result = _drain(
            loaded.stream(prompt, raw=question.raw, **question.settings), show=not as_json
        )
        if as_json:
            print(json.dumps(asdict(result)), flush=True)
        _show_closing_line(terminal, result, plan)
        if (
            result.finish_reason == "length"
            and len(result.token_ids) != question.settings["max_new_tokens"]
        ):
            at_limit = plan.context_tokens == builder.setup.context_limit
            terminal.warn(
                "The answer filled the context."
                if at_limit
                else "For a longer answer, raise --max-new-tokens."
            )


def _drain(stream: Generator[str, None, Result], show: bool) -> Result:
    """At a terminal, control characters are dropped, since they would let a model's output drive it."""
    controls = (
        dict.fromkeys({*range(32), *range(127, 160)} - {9, 10}) if sys.stdout.isatty() else {}
    )
    try:
        while True:
            piece = next(stream)
            if show:
                print(piece.translate(controls), end="", flush=True)
    except StopIteration as end:
        result: Result = end.value
        return result
    finally:
        if show:
            print(flush=True)


def _chat(model: Model, question: RunInput, with_template: bool, terminal: Terminal) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    terminal.console.print(
        "Type a message. /clear forgets the chat, and Ctrl-D ends it.", style="bright_black"
    )
    if not with_template:
        terminal.warn("With no chat template, the model continues the text so far.")
    turns: list[dict[str, str]] = []
    while True:
        try:
            line = input("\n> ").strip()
        except EOFError:
            print()
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            turns.clear()
        elif line:
            _take_turn(model, question, turns, line, with_template, terminal)


def _take_turn(
    model: Model,
    question: RunInput,
    turns: list[dict[str, str]],
    line: str,
    with_template: bool,
    terminal: Terminal,
) -> None:
    """Adds an exchange to `turns`, forgetting the oldest ones if the context or the budget cannot hold them."""
    for first in range(0, len(turns) + 1, 2):
        kept = [*turns[first:], {"role": "user", "content": line}]
        prompt = kept if with_template else "".join(turn["content"] for turn in kept)
        try:
            result = _drain(model.stream(prompt, raw=question.raw, **question.settings), show=True)
        except (PromptTooLong, BudgetError) as error:
            problem = str(error)
        else:
            turns[:] = [*kept, {"role": "assistant", "content": result.text}]
            _show_closing_line(terminal, result, model.plan)
            if first:
                terminal.warn(
                    "The chat outgrew the context, so its oldest turns are being forgotten."
                )
            return
    terminal.console.print(f"error: {problem}")


def _show_closing_line(terminal: Terminal, result: Result, plan: Plan) -> None:
    words = [
        f"{len(result.token_ids):,} tokens",
        f"first after {format_seconds(result.prefill_seconds)}",
    ]
    if rate := result.tokens_per_second:
        streamed = (
            any(part.name == "read-ahead" for part in plan.parts) and result.decode_bytes_read
        )
        per_pass = max(1, len(result.token_ids) / result.passes)
        byte_rate = (
            result.decode_bytes_read / result.decode_seconds
            if streamed
            else plan.active_bytes * rate / per_pass
        )
        words += [format_rate(rate), f"{per_pass:.1f} tokens per pass"]
        words.append(f"{byte_rate / 1e9:.2f} GB/s {'streamed' if streamed else 'from memory'}")
    words.append(describe_peaks(result.planned_peak, result.measured_peak))
    terminal.console.print("\n" + ", ".join(words), style="bright_black")
