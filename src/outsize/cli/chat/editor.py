"""Reads the user's messages, with editing, history, and pastes of several lines."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from outsize.cli.chat.history import open_history

MAX_MESSAGE_CHARACTERS = 100_000


class Editor:
    """The prompt of a chat. With no terminal to draw on, it reads plain lines."""

    def __init__(self, commands: Sequence[str], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._session: PromptSession[str] | None = None
        if not sys.stdout.isatty() and not sys.stderr.isatty():
            return
        # Nothing is drawn below the prompt, so there is no need to ask where the cursor is.
        os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
        bindings = KeyBindings()
        for key in (Keys.Enter, Keys.ControlJ):
            bindings.add(key, filter=has_focus(DEFAULT_BUFFER))(_on_enter)
        bindings.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        bindings.add(Keys.BracketedPaste)(self._on_paste)
        self._session = PromptSession(
            "> ",
            prompt_continuation="  ",
            multiline=True,
            history=open_history(warn),
            key_bindings=bindings,
            completer=WordCompleter(list(commands), sentence=True),
            complete_style=CompleteStyle.READLINE_LIKE,
            output=create_output(always_prefer_tty=True),
        )

    def read(self) -> str:
        """Return the next message. Ctrl-D raises `EOFError`, and Ctrl-C `KeyboardInterrupt`."""
        if self._session is None:
            return input("\n> ")
        self._session.output.write("\n")
        return self._session.prompt()

    @contextmanager
    def holding_keys(self) -> Iterator[None]:
        """Keep what is typed or pasted during the block for the next prompt, and do not echo it."""
        if self._session is None or sys.platform == "win32":
            yield
            return
        import termios
        import tty

        output = self._session.output
        modes = termios.tcgetattr(sys.stdin)
        held_modes = termios.tcgetattr(sys.stdin)
        held_modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
        termios.tcsetattr(sys.stdin, termios.TCSANOW, held_modes)
        output.enable_bracketed_paste()
        output.flush()
        try:
            yield
        finally:
            with suppress(termios.error):  # The terminal may be gone.
                termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
                output.disable_bracketed_paste()
                output.flush()

    def _on_paste(self, event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if len(buffer.text) + len(event.data) <= MAX_MESSAGE_CHARACTERS:
            buffer.insert_text(event.data.replace("\r\n", "\n").replace("\r", "\n"))
            return
        warning = (
            f"That paste has {len(event.data):,} characters, and a message may have "
            f"{MAX_MESSAGE_CHARACTERS:,}. Give a longer one to outsize run with --prompt-file."
        )
        run_in_terminal(lambda: self._warn(warning))


def _on_enter(event: KeyPressEvent) -> None:
    """Send the message, unless this is a line break within a paste that the terminal did not mark.

    More keys arrive along with such a break. Keys that were typed ahead end in a line feed instead.
    """
    buffer = event.current_buffer
    later_keys = event.key_processor.input_queue
    is_typed_ahead = event.data == "\n"
    if not is_typed_ahead and later_keys and later_keys[0].key == Keys.ControlJ:
        later_keys.popleft()
    if later_keys and not is_typed_ahead and not buffer.text.startswith("/"):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()
