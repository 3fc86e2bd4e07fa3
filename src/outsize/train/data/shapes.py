"""Turns a record into a document, in the shapes that TRL, Axolotl and LLaMA-Factory define."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from outsize.errors import InputError
from outsize.inference.chat.messages import Message, read_messages
from outsize.train.data import columns
from outsize.train.data.documents import (
    MAX_RECORD_CHARACTERS,
    Completion,
    Conversation,
    Document,
    InvalidRecord,
    Location,
    PreferencePair,
    TextDocument,
    estimate_bytes,
)
from outsize.train.data.turns import normalize_fields, parse_json, read_turns
from outsize.utils.json_records import JsonRecord, key_of

DATA_VERSION = 2
"""The version of the rules that turn data into rows. A checkpoint stores it, and resumes by it.

Version 1 takes every file of a folder, reads only Unicode, orders rows by their bytes in the files,
takes any role, and gives no loss to the whitespace after a turn.
"""

_VERSION_1_COLUMNS = ("text", "messages", "tools")
_MAX_LISTED_CHARACTERS = 200
_FIELDS_ADVICE = "Say which to use, as in --fields instruction=COLUMN,output=COLUMN."


@dataclass(frozen=True, kw_only=True)
class DataRules:
    """How the records of one dataset are read."""

    fields: Mapping[str, str] = field(default_factory=dict)
    """The column that stands for each usual name, from `--fields`."""
    takes_pairs: bool = False
    has_chat_template: bool = True
    version: int = DATA_VERSION

    def is_used_column(self, name: str) -> bool:
        """Return whether training reads a table's column of this name."""
        usual_names = _VERSION_1_COLUMNS if self.version == 1 else columns.ALL
        return key_of(name) in (*usual_names, *self.fields.values())

    def has_data_columns(self, names: Collection[str]) -> bool:
        """Return whether a table with these columns holds examples."""
        keys = set(map(key_of, names))
        if not keys.issuperset(self.fields.values()):
            return False
        return columns.has_an_example(self._rename(dict.fromkeys(keys)))

    @property
    def wanted_columns(self) -> str:
        """Return words for what a table needs, to follow "It has no"."""
        if self.fields:
            named = " and ".join(self.fields.values())
            return f"columns named {named} that, by --fields, make up an example"
        return (
            "column named text or messages, nor a pair such as prompt and completion "
            "(--fields maps other names)"
        )

    def require_data_columns(self, names: Sequence[str], table: str) -> None:
        """Raise `InputError` unless the columns of `table` hold examples."""
        if not self.has_data_columns(names):
            raise InputError(f"{table} has no {self.wanted_columns}. It has: {_listed(names)}.")

    def to_document(self, record: JsonRecord, location: Location) -> Document:
        """Return the document in a record: an object, or a bare text or list of messages."""
        if record.problem:
            return InvalidRecord(record.problem, location)
        value = record.value
        if isinstance(value, list):
            value = {"messages": value}
        elif not isinstance(value, Mapping):
            value = {"text": value}
        try:
            document = _Record(self._rename(normalize_fields(value)), self, location).read()
        except InputError as error:
            return InvalidRecord(str(error), location)
        if document is None:
            problem = f"It has no example to learn. Its fields are: {_listed(value) or 'none'}."
            return InvalidRecord(f"{problem} {_FIELDS_ADVICE}", location)
        if estimate_bytes(document) > MAX_RECORD_CHARACTERS:
            return InvalidRecord(
                f"It has more than {MAX_RECORD_CHARACTERS:,} characters.", location
            )
        return document

    def _rename(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Apply `--fields`. The columns that it names take the place of any rival ones."""
        mapped = self.fields.keys()
        dropped = {*mapped, *self.fields.values()}
        for group in (columns.MESSAGES, columns.QUESTION, columns.ANSWER, ("text",)):
            if mapped & set(group):
                dropped.update(group, ["text"])
        if "text" in mapped or mapped & set(columns.QUESTION):
            dropped.update(columns.MESSAGES)
        if "text" in mapped:
            dropped.update(columns.ANSWER)
        kept = {name: value for name, value in given.items() if name not in dropped}
        return kept | {name: given[key] for name, key in self.fields.items() if key in given}


class _Record:
    """Reads one record's fields. A mistake in them raises `InputError`."""

    def __init__(self, fields: Mapping[str, Any], rules: DataRules, location: Location) -> None:
        self._fields = fields
        self._rules = rules
        self._location = location

    def read(self) -> Document | None:
        """Return the record's document, or None if its fields have no known shape."""
        is_pair = all(name in self._fields for name in columns.PAIR)
        if self._rules.takes_pairs:
            if not is_pair:
                raise InputError(
                    "--objective dpo needs the fields chosen and rejected, or --fields to name "
                    f"them. Its fields are: {_listed(self._fields)}."
                )
            return self._pair()

        answer_name = self._name_among(columns.ANSWER)
        has_answer = answer_name and self._name_among(columns.QUESTION + columns.INPUT)
        if messages := self._given_messages():
            if answer_name and not _ends_with_answer(messages):
                return self._with_answer(messages, answer_name)
            return self._conversation(messages)
        if "text" in self._fields and not (has_answer and self._is_answer_preferred()):
            return TextDocument(self._text(("text",), takes_numbers=False), self._location)
        if answer_name and has_answer:
            if self._is_plain_text(answer_name):
                return self._completion(self._question(), answer_name)
            return self._with_answer(self._prompt_messages(), answer_name)
        if is_pair:
            raise InputError(
                "It is a preference pair. Add --objective dpo, "
                "or learn only the better answers with --fields completion=chosen."
            )
        return None

    def _is_answer_preferred(self) -> bool:
        """Return whether a `text` beside an answer is only the same example, already formatted."""
        if self._rules.version == 1:
            return False
        is_alpaca = "instruction" in self._fields and self._rules.has_chat_template
        return is_alpaca or "completion" in self._fields

    def _pair(self) -> PreferencePair:
        if self._fields["chosen"] == self._fields["rejected"]:
            raise InputError("Its chosen and rejected answers are the same.")
        answers = [self._turns(name) for name in columns.PAIR]
        chosen: Conversation | Completion
        rejected: Conversation | Completion
        if all(turns and len(turns) > 1 and turns[0]["role"] != "assistant" for turns in answers):
            # Each answer is a whole conversation, and the prompt is what the two start with.
            chosen, rejected = self._split_whole_conversations(answers[0] or [], answers[1] or [])
        elif prompt := self._given_messages():
            chosen, rejected = (self._with_answer(prompt, name) for name in columns.PAIR)
        elif not self._name_among(columns.QUESTION + columns.INPUT):
            chosen, rejected = self._split_whole_texts()
        elif self._is_plain_text("chosen"):
            chosen, rejected = (self._completion(self._question(), name) for name in columns.PAIR)
        else:
            prompt = self._prompt_messages()
            chosen, rejected = (self._with_answer(prompt, name) for name in columns.PAIR)
        return PreferencePair(chosen, rejected, self._location)

    def _split_whole_conversations(
        self, chosen: list[Message], rejected: list[Message]
    ) -> list[Conversation]:
        num_shared = 0
        while num_shared < min(len(chosen), len(rejected)) - 1:
            if chosen[num_shared] != rejected[num_shared]:
                break
            num_shared += 1
        if not num_shared:
            raise InputError("Its chosen and rejected conversations start with different prompts.")
        prompt = _without_loss(chosen[:num_shared])
        return [self._conversation(prompt + turns[num_shared:]) for turns in (chosen, rejected)]

    def _split_whole_texts(self) -> list[Completion]:
        texts = [self._text((name,)) for name in columns.PAIR]
        prompt = os.path.commonprefix(texts).removesuffix(" ")  # noqa: RUF071
        if not prompt:
            raise InputError(f"It has answers and no prompt. {_FIELDS_ADVICE}")
        return [Completion(prompt, text.removeprefix(prompt), self._location) for text in texts]

    def _is_plain_text(self, answer_name: str) -> bool:
        """Return whether this is TRL's prompt and completion as text, which takes no template."""
        extras = (*columns.SYSTEM, *columns.TOOLS, *columns.REASONING, "history")
        return (
            "prompt" in self._fields
            and answer_name in ("completion", "chosen")
            and self._turns("prompt") is None
            and self._turns(answer_name) is None
            and not any(self._fields.get(name) for name in extras)
        )

    def _completion(self, prompt: str, answer_name: str) -> Completion:
        self._require_learnable()
        return Completion(prompt, self._answer_text(answer_name), self._location)

    def _with_answer(self, prompt: list[Message], answer_name: str) -> Conversation:
        """Return the conversation in which the field `answer_name` follows a prompt."""
        answer = self._turns(answer_name)
        if answer is None:
            answer = [{"role": "assistant", "content": self._answer_text(answer_name)}]
        if answer_name != "output":  # LLaMA-Factory learns the answers in an Alpaca history too.
            prompt = _without_loss(prompt)
        if answer and prompt and answer[0] == prompt[0]:  # The answer repeats the prompt.
            answer = answer[len(prompt) :]
        return self._conversation(prompt + answer)

    def _conversation(self, turns: list[Message]) -> Conversation:
        self._require_learnable()
        messages = read_messages(turns)
        is_first_version = self._rules.version == 1
        system = "" if is_first_version else self._text(columns.SYSTEM)
        if system.strip() and messages[0] != {"role": "system", "content": system}:
            messages.insert(0, {"role": "system", "content": system})

        answers = [each for each in messages if each["role"] == "assistant"]
        learned = [answer for answer in answers if answer.get("weight") != 0]
        if not learned:
            kind = "a weight of 1" if answers else "the role assistant"
            raise InputError(f"It has no message with {kind}, so nothing to learn.")
        if not is_first_version and not any(map(_says_something, learned)):
            raise InputError("Its answer is empty.")
        if reasoning := self._text(columns.REASONING):
            learned[-1].setdefault("reasoning_content", reasoning)

        tools = self._json(columns.TOOLS) or []
        options = self._json(("chat_template_kwargs",)) or {}
        if not isinstance(tools, list) or not isinstance(options, Mapping):
            raise InputError("Its tools must be a list, and its chat_template_kwargs an object.")
        return Conversation(messages, tools, options, self._location)

    def _require_learnable(self) -> None:
        if self._rules.version == 1:
            return
        for name in columns.VERDICT:
            if str(self._fields.get(name)).lower() == "false":
                raise InputError(
                    f"Its {name} is false, which marks a bad answer. Filter those out."
                )
        if any(self._fields.get(name) for name in columns.MEDIA):
            raise InputError("It has images, audio or video, which are not read.")

    def _given_messages(self) -> list[Message]:
        name = self._name_among(columns.MESSAGES)
        if not name or not self._fields[name]:
            return []
        return read_turns(self._fields[name], name, takes_any_role=self._rules.version == 1)

    def _prompt_messages(self) -> list[Message]:
        """Return the messages before the answer: any history, and then the question."""
        history = self._json(("history",)) or []
        if not isinstance(history, list):
            raise InputError("Its history must be a list of [question, answer] pairs.")
        messages: list[Message] = []
        for exchange in history:
            match exchange:
                case [question, answer]:
                    messages.append({"role": "user", "content": question})
                    messages.append({"role": "assistant", "content": answer})
                case _:
                    messages += read_turns([exchange], "history")
        turns = self._turns(self._name_among(columns.QUESTION + columns.INPUT) or "")
        return messages + (turns or [{"role": "user", "content": self._question()}])

    def _question(self) -> str:
        parts = [self._text(columns.QUESTION), self._text(columns.INPUT)]
        question = "\n".join(part for part in parts if part.strip())
        if not question:
            raise InputError("Its prompt is empty.")
        return question

    def _answer_text(self, name: str) -> str:
        answer = self._text((name,))
        if not answer.strip():
            raise InputError(f"Its {name} is empty.")
        return answer

    def _turns(self, name: str) -> list[Message] | None:
        """Return the messages in a field, or None if it holds text."""
        value = self._fields.get(name)
        if isinstance(value, str) and value.startswith("["):  # A table has messages as JSON.
            with suppress(InputError):
                turns = read_turns(value, name)
                return turns if turns and all("role" in turn for turn in turns) else None
        return read_turns(value, name) if isinstance(value, list | Mapping) else None

    def _name_among(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if name in self._fields), None)

    def _json(self, names: Sequence[str]) -> Any:
        name = self._name_among(names)
        return parse_json(self._fields[name], name) if name else None

    def _text(self, names: Sequence[str], *, takes_numbers: bool = True) -> str:
        """Return the first of these fields that the record has, or else an empty string."""
        name = self._name_among(names)
        value = self._fields[name] if name else ""
        if isinstance(value, str) or (takes_numbers and type(value) in (int, float)):
            return str(value)
        raise InputError(f"Its {name} is {type(value).__name__}, and must be a string.")


def _ends_with_answer(messages: Sequence[Message]) -> bool:
    return messages[-1].get("role") not in ("user", "system")


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})


def _without_loss(messages: Sequence[Message]) -> list[Message]:
    return [each | {"weight": 0} if each.get("role") == "assistant" else each for each in messages]


def _listed(names: Collection[Any]) -> str:
    return ", ".join(map(str, names))[:_MAX_LISTED_CHARACTERS]
