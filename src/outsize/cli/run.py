"""`outsize run`: answers one prompt, or holds a chat."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO

from outsize.api import Model
from outsize.cli.answer_flags import AnswerFlags
from outsize.cli.answer_output import PlainView, read_answer, show_closing_line, warn_if_cut_short
from outsize.cli.start import open_for_generation, start_model
from outsize.cli.streams import has_waiting_input, is_interactive
from outsize.cli.terminal import Terminal
from outsize.errors import InputError
from outsize.inference.chat.grammar import COMPILE_BYTES
from outsize.inference.request_factory import make_request, workload_for
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.setup import Setup
from outsize.options import Options
from outsize.utils.text_files import open_text, read_pieces

_STANDARD_INPUT = Path("-")


@dataclass(frozen=True, kw_only=True)
class RunInput:
    """What `run` is to answer. With no prompt and no file, it reads standard input."""

    prompt: str | None
    prompt_file: Path | None
    """Its text follows the prompt, if there are both."""
    flags: AnswerFlags


def run(model: str, options: Options, run_input: RunInput, *, yes: bool, as_json: bool) -> None:
    """Print the answer to a prompt or, at a terminal and with no prompt, hold a chat."""
    path = run_input.prompt_file
    if run_input.prompt is None and path is None:
        if is_interactive():
            _chat(model, options, run_input.flags, yes=yes, as_json=as_json)
            return
        path = _STANDARD_INPUT

    # The file is opened first so that a missing one shows at once. Reading it takes the tokenizer.
    file = open_text(path) if path else None
    terminal = Terminal()
    with open_for_generation(model, options, terminal) as builder:
        prompt = _read_prompt(builder.setup, run_input, file, terminal)
        reads_input = path in (_STANDARD_INPUT, Path("/dev/stdin"))
        if not reads_input:
            _warn_of_unread_input(terminal)
        _answer(builder, prompt, run_input.flags, terminal, yes=yes, as_json=as_json)
        if not reads_input:
            _warn_of_unread_input(terminal)  # A slow program may have written only now.


def _chat(model: str, options: Options, flags: AnswerFlags, *, yes: bool, as_json: bool) -> None:
    if as_json:
        raise InputError("--json prints one answer, so it needs a prompt.")
    # Only a chat needs the editor. It is imported before the plan measures what the process holds.
    from outsize.cli.chat.session import chat

    chat(model, options, flags, yes=yes)


def _warn_of_unread_input(terminal: Terminal) -> None:
    if has_waiting_input():
        terminal.warn("Standard input is not read. To add it to the prompt, give --prompt-file -.")


def _read_prompt(
    setup: Setup, run_input: RunInput, file: IO[bytes] | None, terminal: Terminal
) -> str:
    """Return the prompt, and read no more of a file than the context could hold."""
    if file is None:
        return run_input.prompt or ""
    path = run_input.prompt_file or _STANDARD_INPUT
    name = "Standard input" if path == _STANDARD_INPUT else str(path)
    pieces = read_pieces(file, name, notify=terminal.note)
    text = setup.tokenizer.gather(pieces, setup.context_limit - 1)
    if run_input.prompt and not text.strip():
        raise InputError(f"{name} is empty, so there is nothing to add to the prompt.")
    if not run_input.flags.raw:
        text = text.rstrip("\n")  # An editor's last newline is no part of a question.
    return f"{run_input.prompt}\n\n{text}" if run_input.prompt else text


def _answer(
    builder: EngineBuilder,
    prompt: str,
    flags: AnswerFlags,
    terminal: Terminal,
    *,
    yes: bool,
    as_json: bool,
) -> None:
    """Load the model on a plan for just this prompt, and print its answer."""
    setup = builder.setup
    params = setup.text.sampling.overridden(flags.sampling)
    request = make_request(setup, prompt, params, raw=flags.raw, chat=flags.chat)
    workload = workload_for(setup, request.prompt_tokens, flags.sampling.get("max_new_tokens"))
    if request.grammar_bytes:
        workload = replace(workload, held_bytes=request.grammar_bytes + COMPILE_BYTES)

    with Model(start_model(builder, workload, terminal, yes=yes)) as model:
        stream = model.stream_deltas(prompt, **flags.keywords)
        if as_json:
            result = read_answer(stream, lambda delta: None)
            print(json.dumps(asdict(result)), flush=True)
        else:
            with closing(PlainView(terminal)) as view:
                result = read_answer(stream, view.add)
        show_closing_line(terminal, result, model.plan)
        warn_if_cut_short(terminal, result, flags, setup.context_limit)
