"""A chat's messages, and the JSON file that `/save` and `/load` keep them in."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from outsize.checkpoint.atomic_io import atomic_write, writing
from outsize.checkpoint.write_back import write_through
from outsize.errors import InputError
from outsize.inference.chat.messages import Message, read_messages
from outsize.utils.json_records import read_json_file

FORMAT_VERSION = 1
"""The file is an object with `version`, and with `messages` as in OpenAI's API."""
MAX_FILE_CHARACTERS = 2_000_000


@dataclass
class Transcript:
    """All that has been said, including the turns that the model is no longer sent."""

    system: str | None = None
    messages: list[Message] = field(default_factory=list)
    first_seen: int = 0
    """The index of the first message that the model is sent."""
    path: Path | None = None
    """The file that it was last saved to or loaded from."""

    def save(self, path: Path) -> None:
        """Write the file, whole or not at all. It replaces no file but its own."""
        if path.exists() and not (self.path and path.resolve() == self.path.resolve()):
            raise InputError(f"{path} exists already. Choose another name.")
        system = [{"role": "system", "content": self.system}] if self.system else []
        content = {"version": FORMAT_VERSION, "messages": [*system, *self.messages]}
        text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
        with writing(path), atomic_write(path.resolve(), "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
            write_through(file)
        self.path = path

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a saved chat, or any JSON file with a list of messages."""
        content = read_json_file(path, MAX_FILE_CHARACTERS)
        given: Any = content.get("messages") if isinstance(content, dict) else content
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{path} was saved by a newer outsize.")
        try:
            messages = read_messages(given)
        except InputError as error:
            raise InputError(f"{path} is not a saved chat. Its {error}") from None
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        # Another program's file may hold more than messages, so it is never saved over.
        return cls(system, messages, path=path if version == FORMAT_VERSION else None)


def turn_starts(messages: list[Message]) -> list[int]:
    """Return the index of each of the user's messages."""
    return [index for index, message in enumerate(messages) if message["role"] == "user"]
