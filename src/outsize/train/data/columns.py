"""The names of the fields that training reads, and `--fields`, which maps other names to them."""

from collections.abc import Collection

from outsize.errors import InputError
from outsize.utils.json_records import key_of

# Each group has several names for one thing. If a record has more than one, the first counts.
MESSAGES = ("messages", "conversations", "conversation")
QUESTION = ("prompt", "instruction", "question")
INPUT = ("input", "context")
ANSWER = ("completion", "output", "response", "answer")
SYSTEM = ("system", "system_prompt")
REASONING = ("reasoning", "reasoning_content", "thinking")
TOOLS = ("tools", "functions")
PAIR = ("chosen", "rejected")
VERDICT = ("label", "kto_tag")
MEDIA = ("images", "image", "videos", "audios")

ALL = (
    *("text", "history", "chat_template_kwargs"),
    *(*MESSAGES, *QUESTION, *INPUT, *ANSWER, *SYSTEM, *REASONING, *TOOLS, *PAIR, *VERDICT, *MEDIA),
)

_MAIN_NAMES = (
    "text, messages, prompt, completion, instruction, input, output, system, reasoning, tools, "
    "chosen and rejected"
)


def parse_fields(text: str | None) -> dict[str, str]:
    """Return the column for each name, from the `NAME=COLUMN,...` of `--fields`."""
    columns: dict[str, str] = {}
    for item in filter(str.strip, (text or "").split(",")):
        name, _, column = map(key_of, item.partition("="))
        if not column:
            raise InputError(
                f"--fields has {item.strip()!r}, and takes pairs such as "
                "instruction=question,output=answer."
            )
        if name not in ALL:
            raise InputError(f"--fields has {name!r} before an =, and takes {_MAIN_NAMES} there.")
        if name in columns:
            raise InputError(f"--fields names {name} twice.")
        columns[name] = column
    return columns


def has_an_example(names: Collection[str]) -> bool:
    """Return whether fields of these names are enough for one of the shapes."""
    given = set(names)
    has_answer = given.intersection(ANSWER) and given.intersection(QUESTION + INPUT + MESSAGES)
    return bool(has_answer or given.intersection(("text", *MESSAGES)) or given.issuperset(PAIR))
