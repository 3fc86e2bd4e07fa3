"""`outsize run`: answers one prompt, or holds a chat."""

import contextlib
import json
import sys
from collections.abc import Generator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from outsize.api import Model
from outsize.cli.figures import describe_peaks, format_rate
from outsize.cli.start import open_for_generation, start_model
from outsize.cli.terminal import Terminal
from outsize.errors import BudgetError, InputError
from outsize.inference.chat.deltas import Content, Delta, Reasoning
from outsize.inference.generation_request import Result
from outsize.inference.request_factory import make_request, workload_for
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.setup import Setup
from outsize.inference.tokenizer.tokenizer import PromptTooLong
from outsize.options import Options
from outsize.planner.plan import Plan
from outsize.utils.text_files import open_text, read_pieces
from outsize.utils.units import format_seconds

_CONTROL_CODES = {*range(0x00, 0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")}
_DROP_CONTROL_CODES = dict.fromkeys(_CONTROL_CODES)  # This is a table for `str.translate`.


@dataclass(frozen=True, kw_only=True)
class RunInput:
    """What `run` is to answer. With no prompt and no file, it reads standard input."""

    prompt: str | None
    prompt_file: Path | None
    raw: bool
    settings: dict[str, Any]
    """The sampling settings that the user gave."""


def run(model: str, options: Options, run_input: RunInput, *, yes: bool, as_json: bool) -> None:
    """Print the answer to a prompt or, at a terminal and with no prompt, hold a chat."""
    SamplingParams().overridden(run_input.settings)  # This refuses bad settings early.
    has_prompt = run_input.prompt is not None
    if has_prompt and run_input.prompt_file:
        raise InputError("There is both a PROMPT and a --prompt-file. Give one.")
    is_chat = not has_prompt and not run_input.prompt_file and sys.stdin.isatty()
    if is_chat and as_json:
        raise InputError("--json prints one answer, so it needs a prompt.")

    # The file is opened first so that a missing one shows at once. Reading it takes the tokenizer.
    file = None
    if not has_prompt and not is_chat:
        file = open_text(run_input.prompt_file or Path("-"))

    terminal = Terminal()
    with open_for_generation(model, options, terminal) as builder:
        if is_chat:
            _chat(builder, run_input, terminal, yes=yes)
        else:
            prompt = _read_prompt(builder.setup, run_input, file)
            _answer(builder, prompt, run_input, terminal, yes=yes, as_json=as_json)


def _read_prompt(setup: Setup, run_input: RunInput, file: IO[bytes] | None) -> str:
    """Return the prompt, and read no more of a file than the context could hold."""
    if file is None:
        return run_input.prompt or ""
    pieces = read_pieces(file, str(run_input.prompt_file or "Standard input"))
    prompt = setup.tokenizer.gather(pieces, setup.context_limit - 1)
    if run_input.raw:
        return prompt
    return prompt.rstrip("\n")  # An editor's last newline is no part of a question.


def _answer(
    builder: EngineBuilder,
    prompt: str,
    run_input: RunInput,
    terminal: Terminal,
    *,
    yes: bool,
    as_json: bool,
) -> None:
    """Load the model on a plan for just this prompt, and print its answer."""
    setup = builder.setup
    settings = run_input.settings
    max_new_tokens = settings.get("max_new_tokens")
    prompt_tokens = _count_tokens(setup, prompt, run_input)
    workload = workload_for(setup, prompt_tokens, max_new_tokens)
    with Model(start_model(builder, workload, terminal, yes=yes)) as model:
        plan = model.plan
        stream = model.stream_deltas(prompt, raw=run_input.raw, **settings)
        result = _consume(stream, prints_text=not as_json)
        if as_json:
            print(json.dumps(asdict(result)), flush=True)
        _show_closing_line(terminal, result, plan)

        is_cut_short = result.finish_reason == "length" and len(result.token_ids) != max_new_tokens
        if is_cut_short and plan.context_tokens == setup.context_limit:
            terminal.warn("The answer filled the context.")
        elif is_cut_short:
            terminal.warn("For a longer answer, raise --max-new-tokens.")


def _count_tokens(setup: Setup, prompt: str, run_input: RunInput) -> int:
    params = setup.text.sampling.overridden(run_input.settings)
    return make_request(setup, prompt, params, raw=run_input.raw).prompt_tokens


def _consume(stream: Generator[Delta, None, Result], *, prints_text: bool) -> Result:
    """Read an answer to its end, perhaps printing it as it comes, and return its result."""
    # Control characters would let a model's output drive the terminal.
    translation = _DROP_CONTROL_CODES if sys.stdout.isatty() else {}
    try:
        while True:
            delta = next(stream)
            if prints_text and isinstance(delta, Content):
                print(delta.text.translate(translation), end="", flush=True)
            elif prints_text and isinstance(delta, Reasoning):
                text = delta.text.translate(_DROP_CONTROL_CODES)
                print(text, end="", file=sys.stderr, flush=True)
    except StopIteration as end:
        result: Result = end.value
        return result
    finally:
        if prints_text:
            print(flush=True)


def _chat(builder: EngineBuilder, run_input: RunInput, terminal: Terminal, *, yes: bool) -> None:
    """Load the model on a plan for any prompt, and chat until the user leaves."""
    with Model(start_model(builder, builder.open_workload(), terminal, yes=yes)) as model:
        uses_template = builder.setup.tokenizer.has_chat_template and not run_input.raw
        _Chat(model, run_input, terminal, uses_template=uses_template).run()


class _Chat:
    """A conversation at a terminal. It forgets its oldest turns when they no longer fit."""

    def __init__(
        self, model: Model, run_input: RunInput, terminal: Terminal, *, uses_template: bool
    ) -> None:
        self._model = model
        self._run_input = run_input
        self._terminal = terminal
        self._uses_template = uses_template
        self._messages: list[dict[str, str]] = []

    def run(self) -> None:
        """Answer each line that the user types, until /exit or the end of the input."""
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` line editing and history.)
        self._terminal.note("Type a message. /clear forgets the chat, and Ctrl-D ends it.")
        if not self._uses_template:
            self._terminal.warn("With no chat template, the model continues the text so far.")
        while True:
            try:
                line = input("\n> ").strip()
            except EOFError:
                print()
                return
            if line in ("/exit", "/quit"):
                return
            if line == "/clear":
                self._messages.clear()
            elif line:
                self._take_turn(line)

    def _take_turn(self, line: str) -> None:
        """Answer a line, after as many of the latest exchanges as the context and budget hold."""
        for num_forgotten in range(0, len(self._messages) + 1, 2):  # An exchange is two messages.
            messages = [*self._messages[num_forgotten:], {"role": "user", "content": line}]
            try:
                result = self._print_answer(messages)
            except (PromptTooLong, BudgetError) as error:
                problem = str(error)
                continue
            self._messages = [*messages, {"role": "assistant", "content": result.text}]
            _show_closing_line(self._terminal, result, self._model.plan)
            if num_forgotten:
                self._terminal.warn(
                    "The chat outgrew the context, so its oldest turns are being forgotten."
                )
            return
        self._terminal.console.print(f"error: {problem}")

    def _print_answer(self, messages: list[dict[str, str]]) -> Result:
        prompt: str | list[dict[str, str]] = messages
        if not self._uses_template:
            prompt = "".join(message["content"] for message in messages)
        stream = self._model.stream_deltas(
            prompt, raw=self._run_input.raw, **self._run_input.settings
        )
        return _consume(stream, prints_text=True)


def _show_closing_line(terminal: Terminal, result: Result, plan: Plan) -> None:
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
    if streams_weights and result.decode_bytes_read:
        bytes_per_second = result.decode_bytes_read / result.decode_seconds
        source = "streamed"
    else:
        bytes_per_second = plan.active_bytes * tokens_per_second / tokens_per_step
        source = "from memory"
    return [
        format_rate(tokens_per_second),
        f"{tokens_per_step:.1f} tokens per pass",
        f"{bytes_per_second / 1e9:.2f} GB/s {source}",
    ]
