"""Runs a chat: reads a message or a command, answers, and lets Ctrl-C stop only the answer."""

import re
import signal
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from outsize.api import Model
from outsize.cli.answer_flags import AnswerFlags
from outsize.cli.answer_output import (
    PlainView,
    printable,
    read_answer,
    show_closing_line,
    warn_if_cut_short,
)
from outsize.cli.chat.editor import Editor
from outsize.cli.chat.markdown_view import MarkdownView
from outsize.cli.chat.transcript import Transcript, turn_starts
from outsize.cli.start import open_for_generation, start_model
from outsize.cli.streams import OutputError
from outsize.cli.terminal import Terminal
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.inference.chat.deltas import Content, Delta
from outsize.inference.chat.grammar import COMPILE_BYTES
from outsize.inference.chat.messages import Message
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.generation_request import Result
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.request_factory import DEFAULT_NEW_TOKENS, make_request
from outsize.inference.tokenizer.tokenizer import PromptTooLong
from outsize.options import Options
from outsize.utils.markdown_limits import MARKDOWN_BYTES
from outsize.utils.reporter import Advance
from outsize.utils.units import MiB

_EDITOR_BYTES = 24 * MiB  # for the history and the transcript, and the longest paste or file
_COMMAND = re.compile(r"(/[A-Za-z?]+)(?: +(.*))?")
_ALIASES = {"/quit": "/exit", "/bye": "/exit", "/?": "/help"}
_HELP = """\
/retry        Answer the last message again.
/clear        Start a new chat.
/save [FILE]  Save the chat as JSON.
/load FILE    Go on with a saved chat.
/help         Show this.
/exit         Leave, as Ctrl-D does.

Ctrl-C stops an answer, Alt-Enter adds a line, and Up and Ctrl-R find earlier messages.
To send a message that looks like a command, start it with a space."""


def chat(model_name: str, options: Options, flags: AnswerFlags, *, yes: bool) -> None:
    """Load the model on a plan for any prompt, and chat until the user leaves."""
    terminal = _ChatTerminal()
    with open_for_generation(model_name, options, terminal) as builder:
        setup = builder.setup
        reserved_bytes = MARKDOWN_BYTES + _EDITOR_BYTES
        grammar_bytes = 0
        if flags.system or flags.schema is not None:  # A bad one is refused before loading.
            probe = make_request(setup, "Hi", setup.text.sampling, raw=flags.raw, chat=flags.chat)
            grammar_bytes = probe.grammar_bytes and probe.grammar_bytes + COMPILE_BYTES
        workload = builder.open_workload(held_bytes=reserved_bytes + grammar_bytes)
        loaded = start_model(builder, workload, terminal, yes=yes)
        with Model(loaded, reserved_bytes=reserved_bytes) as model:
            _ChatSession(model, loaded, flags, terminal).run()


class _PrefillStopped(Exception):
    """Ends a forward step between two blocks, since reading a prompt may take minutes."""


class _ChatTerminal(Terminal):
    """Calls `on_prefill` each time that the bar for reading a prompt advances."""

    def __init__(self) -> None:
        super().__init__()
        self.on_prefill: Callable[[], None] = lambda: None

    @contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        with super().progress(label, total, unit) as advance:

            def advance_prefill(amount: float) -> None:
                advance(amount)
                self.on_prefill()

            yield advance_prefill if unit == "tokens" else advance


class _ChatSession:
    """A conversation at a terminal. No mistake or failed answer ends it."""

    def __init__(
        self, model: Model, loaded: LoadedModel, flags: AnswerFlags, terminal: _ChatTerminal
    ) -> None:
        self._model = model
        self._loaded = loaded
        self._setup = loaded.builder.setup
        self._flags = flags
        self._terminal = terminal
        self._uses_template = self._setup.tokenizer.has_chat_template and not flags.raw
        self._commands: dict[str, Callable[[str], None]] = {
            "/retry": self._retry,
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            "/help": lambda _: terminal.console.print(_HELP),
        }
        self._editor = Editor([*self._commands, "/exit"], terminal.warn)
        self._transcript = Transcript(flags.system)
        self._unanswered: list[Message] = []  # the chat up to a message that got no answer
        self._is_reading = False
        self._is_stopping = False
        terminal.on_prefill = self._stop_prefill_if_asked

    def run(self) -> None:
        """Answer each message, until /exit or the end of the input."""
        self._terminal.note("Type a message, or /help. Ctrl-C stops an answer, and Ctrl-D leaves.")
        if not self._uses_template:
            self._terminal.warn("With no chat template, the model continues the text so far.")
        earlier_handler = signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            while True:
                self._respond(self._read())
        except EOFError:
            return
        finally:
            signal.signal(signal.SIGINT, earlier_handler)

    def _read(self) -> str:
        try:
            self._is_reading = True
            text = self._editor.read()
            self._is_reading = False
        except KeyboardInterrupt:
            self._is_reading = False
            self._terminal.note("To leave, press Ctrl-D or type /exit.")
            return ""
        return text.lstrip("\n").rstrip()

    def _on_interrupt(self, *_: object) -> None:
        if self._is_reading:
            self._is_reading = False
            raise KeyboardInterrupt
        self._is_stopping = True
        self._loaded.abort_all()

    def _stop_prefill_if_asked(self) -> None:
        if self._is_stopping:
            self._loaded.abort_all()
            if self._model.plan.ranks == 1:  # Several ranks have to finish a step together.
                raise _PrefillStopped

    def _respond(self, text: str) -> None:
        try:
            if command := _COMMAND.fullmatch(text):
                self._run_command(command[1].lower(), command[2] or "")
            elif text:
                self._answer([*self._transcript.messages, {"role": "user", "content": text}])
        except OutputError:
            raise
        except OutsizeError as error:
            self._terminal.console.print(f"error: {printable(str(error))}", style="red")

    def _run_command(self, name: str, argument: str) -> None:
        name = _ALIASES.get(name, name)
        if name != "/exit" and name not in self._commands:
            raise InputError(
                f"Unknown command {name}. Try /help, or start with a space to send it as a message."
            )
        if argument and name not in ("/save", "/load", "/help"):
            raise InputError(f"{name} takes nothing after it.")
        if name == "/exit":
            raise EOFError
        try:
            self._commands[name](argument)
        except OSError as error:
            raise InputError(f"Cannot use {argument or 'this folder'}: {error.strerror}.") from None

    def _retry(self, _: str) -> None:
        messages = self._unanswered or self._transcript.messages
        if not (starts := turn_starts(messages)):
            raise InputError("There is no message to answer again.")
        self._answer(messages[: starts[-1] + 1])

    def _clear(self, _: str) -> None:
        self._transcript = Transcript(self._flags.system)
        self._unanswered = []
        self._terminal.note("The chat is cleared.")

    def _save(self, name: str) -> None:
        if not self._transcript.messages:
            raise InputError("There is nothing to save yet.")
        default_path = self._transcript.path or Path(time.strftime("chat-%Y%m%d-%H%M%S.json"))
        path = _typed_path(name) if name else default_path
        self._transcript.save(path)
        self._terminal.note(f"Saved {len(self._transcript.messages):,} messages to {path}.")

    def _load(self, name: str) -> None:
        if not name:
            raise InputError("Name the file, as in /load chat.json.")
        transcript = Transcript.load(_typed_path(name))
        if transcript.system and not self._uses_template:
            raise InputError(f"{name} has a system message, which needs a chat template.")
        if self._flags.system and transcript.system not in (None, self._flags.system):
            self._terminal.warn(f"--system takes the place of the system message in {name}.")
        transcript.system = self._flags.system or transcript.system
        self._transcript = transcript
        self._unanswered = []
        self._terminal.note(f"Loaded {len(transcript.messages):,} messages from {name}.")
        for message in transcript.messages[-2:]:
            if message["role"] == "user":
                self._terminal.console.print(f"\n> {printable(message['content'])}")
                continue
            with closing(self._new_view()) as view:
                view.add(Content(message["content"]))

    def _answer(self, messages: list[Message]) -> None:
        """Answer the last of `messages`. They become the transcript once there is an answer."""
        self._terminal.forget_warnings()
        self._unanswered = messages
        self._is_stopping = False
        transcript = self._transcript
        starts = turn_starts(messages)
        starts = [transcript.first_seen, *(each for each in starts if each > transcript.first_seen)]
        del starts[: self._count_turns_to_forget(messages, starts)]
        result = None
        while result is None:
            try:
                result = self._print_answer(messages[starts[0] :])
            except _PrefillStopped:
                break
            except BudgetError:  # The budget holds less than the context.
                if len(starts) == 1:
                    raise
                del starts[: max(1, len(starts) // 4)]

        if result is None or (self._is_stopping and not result.text):
            self._terminal.note("Stopped before the answer began. /retry sends the message again.")
            return
        if self._is_stopping:
            self._terminal.note("\nStopped. The answer so far stays in the chat.")
        else:
            show_closing_line(self._terminal, result, self._model.plan)
            warn_if_cut_short(self._terminal, result, self._flags, self._setup.context_limit)
        if starts[0] > transcript.first_seen:
            self._terminal.warn(
                "The chat outgrew the context, so its oldest turns are being forgotten. "
                "/save still keeps them."
            )
        transcript.first_seen = starts[0]
        transcript.messages = [*messages, result.message]
        self._unanswered = []

    def _count_turns_to_forget(self, messages: list[Message], starts: list[int]) -> int:
        """Return how many of the turns at `starts` have to go, for the answer to have room."""
        context_tokens = self._setup.context_limit
        asked_tokens = self._flags.sampling.get("max_new_tokens")
        room_tokens = min(DEFAULT_NEW_TOKENS, context_tokens // 4)
        if asked_tokens:
            room_tokens = min(asked_tokens, context_tokens // 2)
        max_tokens = context_tokens - room_tokens
        if len(starts) == 1 or self._fits(messages[starts[0] :], max_tokens):
            return 0
        # The model reads the whole chat again whenever its start changes, so that should be rare.
        max_tokens = max_tokens * 3 // 4
        return bisect_left(starts[:-1], True, key=lambda at: self._fits(messages[at:], max_tokens))

    def _fits(self, messages: list[Message], max_tokens: int) -> bool:
        try:
            make_request(
                self._setup,
                self._prompt(messages),
                self._setup.text.sampling.overridden(self._flags.sampling),
                raw=self._flags.raw,
                chat=ChatSettings(system=self._transcript.system),
                context_tokens=max_tokens + 1,
            )
        except PromptTooLong:
            return False
        return True

    def _prompt(self, messages: list[Message]) -> str | list[Message]:
        if self._uses_template:
            return messages
        return "".join(message["content"] for message in messages)

    def _print_answer(self, messages: list[Message]) -> Result:
        keywords = replace(self._flags, system=self._transcript.system).keywords
        stream = self._model.stream_deltas(self._prompt(messages), **keywords)
        with self._editor.holding_keys(), closing(self._new_view()) as view:

            def show(delta: Delta) -> None:
                view.add(delta)
                if self._is_stopping:  # Ctrl-C may have come before the request had started.
                    self._loaded.abort_all()

            return read_answer(stream, show)

    def _new_view(self) -> PlainView:
        is_markdown = self._uses_template and self._flags.schema is None
        can_redraw = sys.stdout.isatty() and not self._terminal.console.is_dumb_terminal
        return (MarkdownView if is_markdown and can_redraw else PlainView)(self._terminal)


def _typed_path(name: str) -> Path:
    """Return a path as it was typed, or as a file manager drops it, in quotes."""
    if name == "-":
        raise InputError("Name a file, such as chat.json.")
    path = Path(name.strip("'\""))
    return path.expanduser() if path.parts[:1] == ("~",) else path
