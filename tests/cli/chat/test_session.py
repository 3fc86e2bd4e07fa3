"""The chat, typed into through a pseudo-terminal and read off an emulated screen."""

import json
import os
import pty
import re
import select
import subprocess
import sys
import termios
import time
from types import SimpleNamespace

import pyte
import pytest

import outsize

LEFT, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[D", "\x03", "\x04", "\x1b\r"
SETTINGS = {"max_new_tokens": 40, "ignore_eos": True, "system": "Hi."}
# While the file `slow` exists, each step and each block of a prompt takes the seconds in it.
MAIN = """if True:
    import fcntl, pathlib, termios, time
    from outsize.cli.main import main
    from outsize.inference.executor import LayerMajorExecutor

    def wait():
        slow = pathlib.Path("slow")
        time.sleep(float(slow.read_text()) if slow.exists() else 0)

    def slowed(self, chunks, on_logits, on_block=None, run=LayerMajorExecutor.run):
        wait()
        run(self, chunks, on_logits, on_block and (lambda: (wait(), on_block())))

    LayerMajorExecutor.run = slowed
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    main()"""


class Chat:
    def __init__(self, model, folder):
        self.folder = folder
        self.screen = pyte.Screen(120, 200)
        self.stream = pyte.ByteStream(self.screen)
        self.keyboard, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (200, 120))
        flags = "--context 256 --max-new-tokens 40 --ignore-eos --system Hi."
        self.process = subprocess.Popen(
            [sys.executable, "-c", MAIN, "run", model, *flags.split()],
            **dict.fromkeys(["stdin", "stdout", "stderr"], terminal),
            cwd=folder,
            env=os.environ | {"TERM": "xterm", "OUTSIZE_HISTORY": str(folder / "history")},
            start_new_session=True,
        )
        os.close(terminal)

    def type(self, keys):
        self.screen.reset()
        os.write(self.keyboard, keys.encode())

    def wait_for(self, pattern):
        deadline = time.monotonic() + 180
        while True:
            text = "\n".join(line.rstrip() for line in self.screen.display).strip()
            if re.search(pattern, text, re.DOTALL):
                return text
            assert time.monotonic() < deadline and "Traceback" not in text, text
            if select.select([self.keyboard], [], [], 1)[0]:
                self.stream.feed(os.read(self.keyboard, 65536))

    def enter(self, keys, reply="per pass"):
        """Type keys and Enter, and return the screen once it has the reply and a new prompt."""
        self.type(keys + "\r")
        return self.wait_for(reply + r".*\n>$")

    def saved(self):
        """Return the text of each message after the system's."""
        (self.folder / "saved.json").unlink(missing_ok=True)
        self.enter("/save saved.json", "Saved")
        messages = json.loads((self.folder / "saved.json").read_bytes())["messages"]
        return [message["content"] for message in messages[1:]]


@pytest.fixture(scope="module")
def shared(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "history").write_text('"from\\nlast week"\n{damaged\n')
    chat = Chat(llama, folder)
    with chat.process, outsize.load(llama) as model:
        try:
            chat.wait_for(r"\n>$")
            yield SimpleNamespace(chat=chat, model=model)
            chat.type(CTRL_D)
            assert chat.process.wait(300) == 0
        finally:
            chat.process.kill()
            os.close(chat.keyboard)


@pytest.fixture
def chat(shared):
    (shared.chat.folder / "slow").unlink(missing_ok=True)
    shared.chat.enter("/clear", "cleared")
    return shared.chat


@pytest.fixture
def answer(shared):
    def generate(*texts):
        roles = ["user", "assistant"] * len(texts)
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        return shared.model.generate(messages, **SETTINGS).text

    return generate


def test_messages_can_be_edited_and_found_again(chat, answer):
    chat.enter(f"oe{LEFT}n")
    chat.type("\x12last w")  # Ctrl-R
    chat.wait_for("last week")
    chat.enter("\r")  # The first Enter ends the search.
    said = ["one", answer("one"), "from\nlast week"]
    assert chat.saved() == [*said, answer(*said)]
    assert '"one"' in (chat.folder / "history").read_text()


@pytest.mark.parametrize(
    "keys",
    ["\x1b[200~  a\r/clear\r\rb\x1b[201~", "  a\r/clear\r\rb", f"  a{ALT_ENTER}/clear\r\n\r\nb"],
    ids=["bracketed", "unmarked", "typed"],
)
def test_several_lines_are_one_message(chat, answer, keys):
    chat.enter(keys)
    assert chat.saved() == ["  a\n/clear\n\nb", answer("  a\n/clear\n\nb")]


def test_ctrl_c_stops_only_the_answer(chat, answer):
    (chat.folder / "slow").write_text("0.5")
    chat.type("A question\r")
    chat.wait_for("Reading the prompt")
    chat.type(CTRL_C)
    chat.wait_for(r"Stopped before the answer began.*\n>$")

    (chat.folder / "slow").write_text("0.1")
    chat.type("/retry\r")
    chat.wait_for(r"retry\s+(?!Reading)\S")
    chat.type(CTRL_C)
    chat.wait_for(r"Stopped\. .*\n>$")
    chat.type("never mind" + CTRL_C)
    chat.wait_for(r"To leave.*\n>$")
    question, start = chat.saved()
    whole = answer(question)
    assert 0 < len(start) < len(whole) and whole.startswith(start)

    chat.type("/retry\r")
    chat.wait_for(r"retry\s+(?!Reading)\S")
    chat.type("\x1b[200~a\rb\x1b[201~")  # A paste during an answer waits at the next prompt.
    (chat.folder / "slow").write_text("0")
    chat.wait_for(r"per pass.*\n> a\n  b$")
    chat.enter("")
    assert chat.saved()[:3] == ["A question", whole, "a\nb"]


def test_old_turns_make_room_and_a_cut_answer_is_called_so(chat, answer):
    assert "warning" not in chat.enter("a" * 100)
    screen = chat.enter("b" * 100)
    assert "40 tokens" in screen and "oldest turns are being forgotten" in screen
    chat.enter("c" * 300, "error: The prompt has")
    for letter in "de":
        chat.enter(letter * 230, "filled the context")
    assert chat.saved()[:4] == ["a" * 100, answer("a" * 100), "b" * 100, answer("b" * 100)]


def test_a_saved_chat_goes_on(chat, answer):
    said = ["one", "**Bold** and `code`"]
    messages = [{"role": "user", "content": said[0]}, {"role": "assistant", "content": said[1]}]
    (chat.folder / "my chat.json").write_text(json.dumps(messages), encoding="utf-16")
    assert "Bold and code" in chat.enter("/load 'my chat.json'", "Loaded 2")
    chat.enter("two")
    chat.enter("/save my chat.json", "exists already")
    chat.enter("/save absent/chat.json", "Cannot write")
    expected = [*said, "two", answer(*said, "two")]
    assert chat.saved() == expected
    chat.enter("/clear", "cleared")
    chat.enter("/load saved.json", "Loaded 4")
    assert chat.saved() == expected


def test_no_command_reaches_the_model(chat):
    (chat.folder / "newer.json").write_text('{"version": 2}')
    for line, reply in [
        ("/help", "/retry.*/load FILE"),
        ("/hlep", "Unknown command /hlep"),
        ("/clear all", "takes nothing"),
        ("/retry", "no message"),
        ("/load absent.json", "No such file"),
        ("/load history", "not valid JSON"),
        ("/load newer.json", "newer outsize"),
        ("/save", "nothing to save"),
    ]:
        chat.enter(line, reply)
    chat.enter("/etc/hosts is what?")
    assert chat.saved()[0] == "/etc/hosts is what?"
