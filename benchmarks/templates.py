"""Checks tool calls against every chat template that llama.cpp ships.

    python -m benchmarks.templates [PART_OF_A_NAME]

Each template renders some calls. That text must parse back to the same calls, whole and a character
at a time, and the grammar of `parallel_tool_calls: false` must allow it. Random logits under the
grammar of `tool_choice: "required"` must give a call too. The tokenizer has a token for each byte,
and a special one for each `<|marker|>` in the template.
"""

import json
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from itertools import product, takewhile
from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import LlamaConfig, PreTrainedTokenizerFast

from benchmarks import peers
from outsize.checkpoint.source import CheckpointSource
from outsize.errors import OutsizeError
from outsize.inference.chat.chat_prompt import ChatPrompt, ChatRenderer
from outsize.inference.chat.deltas import Answer
from outsize.inference.chat.patterns import common_start
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.tokenizer.tokenizer import Tokenizer

Call = tuple[str, dict[str, Any]]

_CONTEXT_TOKENS = 100_000
_MAX_ANSWER_TOKENS = 3000
_MARKER = re.compile(r"<[|｜][^<>\s'\"]+[|｜]>|\[[A-Z_]{4,}\]")  # noqa: RUF001
_END_TOKENS = (
    "</s>",
    "<|im_end|>",
    "<|call|>",
    "<|return|>",
    "<|END_OF_TURN_TOKEN|>",
    "<|tool_response>",
)
_QUESTION = [{"role": "user", "content": "Go on."}]
_PROPERTIES = {
    "text": {"type": "string"},
    "digits": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {
        "type": "object",
        "properties": {"floor": {"type": "integer"}, "room": {"type": "string"}},
        "additionalProperties": {"type": "string"},
    },
}
_EDIT: Call = (
    "edit_file",
    {
        "text": 'if a < b:\n    print("é}", \'\\n\')  # 雪 & {"c": [1]}',
        "digits": "007",
        "count": -12,
        "ratio": 0.5,
        "force": False,
        "tags": ["a, b", "c"],
        "place": {"floor": 3, "room": "12"},
    },
)
_SIMPLE: Call = ("edit_file", {"text": "a\nb", "count": 1, "tags": ["c"]})
_EMPTY: Call = ("edit", {})
_SAMPLES: list[list[Call]] = [[_EDIT], [_SIMPLE], [_EMPTY], [("edit", {"digits": "12"}), _EDIT]]


def _make_tool(name: str, properties: dict[str, Any]) -> dict[str, Any]:
    described = {key: schema | {"description": "A value."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": []}
    function = {"name": name, "description": "Edits.", "parameters": parameters}
    return {"type": "function", "function": function}


_TOOLS = [_make_tool(name, _PROPERTIES) for name in ("edit", "edit_file")]


class TemplateCheck:
    """One template, with a tokenizer that has its markers."""

    def __init__(self, path: Path, folder: Path) -> None:
        source = path.read_text()
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {byte: index for index, byte in enumerate(alphabet)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(sorted({*_END_TOKENS, *_MARKER.findall(source)}))
        self._reference = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
        )
        self._reference.save_pretrained(folder)
        self._size = len(self._reference)
        self._end_ids = [backend.token_to_id(token) for token in _END_TOKENS]
        checkpoint = CheckpointSource(path.stem, folder)
        config = LlamaConfig(vocab_size=self._size)
        tokenizer = Tokenizer(checkpoint, config, own=False, random_weights=False)
        self._renderer = ChatRenderer(tokenizer, self._size, self._end_ids)

    def run(self) -> str:
        """Return the outcome, as words that the templates are grouped by."""
        renders_calls = "007" in self._render([_EDIT])
        try:
            prompt = self._prompt()
        except OutsizeError:
            return "FAILS: it refuses tools" if renders_calls else "takes no plain chat"
        if not self._grammar_gives_calls():
            return "FAILS: its grammar gives no valid call"
        if not renders_calls:
            return "renders no calls, and gets the generic convention"
        for calls in _SAMPLES:
            for content in ("", "On it."):
                if problem := self._check_round_trip(prompt, calls, content):
                    return f"FAILS: {problem}"
        return "parses back"

    def _prompt(self, **settings: Any) -> ChatPrompt:
        chat = ChatSettings(tools=_TOOLS, **settings)
        return self._renderer.turn(_QUESTION, chat, _CONTEXT_TOKENS)

    def _render(self, calls: list[Call], content: str = "") -> str:
        """Return transformers' text for a turn with these calls, or "" if the template fails."""
        for tools, write_arguments in product((_TOOLS, None), (dict, json.dumps)):
            tool_calls = [
                {
                    "id": f"abcdefgh{index}",
                    "type": "function",
                    "function": {"name": name, "arguments": write_arguments(arguments)},
                }
                for index, (name, arguments) in enumerate(calls)
            ]
            answer = {"role": "assistant", "content": content, "reasoning_content": ""}
            messages = [*_QUESTION, answer | {"tool_calls": tool_calls}]
            try:
                text = self._reference.apply_chat_template(messages, tools=tools, tokenize=False)
            except Exception:
                continue
            if calls[0][0] in text.rpartition("Go on.")[2]:
                return str(text)
        return ""

    def _check_round_trip(self, prompt: ChatPrompt, calls: list[Call], content: str) -> str:
        """Return what is wrong with the parsed calls, if anything is."""
        rendered = self._render(calls, content).rpartition("Go on.")[2]
        if (content and not rendered) or (len(calls) > 1 and "007" not in rendered):
            return ""  # The template has one call a turn, or no text beside it.
        token_ids = self._as_written(prompt, rendered)
        has_indented_json = "{\n " in rendered  # The grammar keeps JSON on one line.
        is_plain = calls in ([_SIMPLE], [_EMPTY]) and not content and not has_indented_json
        if is_plain and not self._grammar_allows(token_ids):
            return f"the grammar for one call refuses {self._reference.decode(token_ids)!r}"
        text = prompt.decode(token_ids)
        answers = [_parse(prompt, [text]), _parse(prompt, text)]
        for answer in answers:
            has_stray_text = answer.content.strip() and not content
            if _calls_of(answer) != calls or has_stray_text:
                return f"{text!r} gives {answer}"
        return ""

    def _as_written(self, prompt: ChatPrompt, rendered: str) -> list[int]:
        """Return the tokens that a model would write after the prompt, for a rendered turn."""
        prompt_end = self._reference.decode(prompt.token_ids).rpartition("Go on.")[2]
        written = rendered.removeprefix(common_start(rendered, prompt_end))
        written = written.removeprefix("<|CHATBOT_TOKEN|>")
        written = written.partition("<|START_OF_TURN_TOKEN|>")[0]  # Command R's adds a turn.
        tags = prompt.output_format.reasoning_tags
        if tags and prompt.output_format.starts_in_reasoning and tags.closer not in written:
            written = tags.closer + written
        token_ids = self._reference.encode(written.rstrip())
        return list(takewhile(lambda token: token not in self._end_ids, token_ids))

    def _grammar_allows(self, token_ids: list[int]) -> bool:
        grammar = self._prompt(parallel_tool_calls=False).grammar()
        assert grammar
        try:
            for token in token_ids:
                grammar.accept(token)
        except OutsizeError:
            return False
        return True

    def _grammar_gives_calls(self) -> bool:
        properties = {"size": {"type": "string", "enum": ["7", "big"]}, "on": {"type": "boolean"}}
        tool = _make_tool("choose", properties)
        tool["function"]["parameters"] |= {"required": ["on"], "additionalProperties": False}
        settings = ChatSettings(tools=[tool], tool_choice="required", think="off")
        prompt = self._renderer.turn(_QUESTION, settings, _CONTEXT_TOKENS)
        for seed in range(3):
            answer = _parse(prompt, prompt.decode(self._babble(prompt, seed)))
            calls = _calls_of(answer)
            is_valid = all(
                type(arguments.get("on")) is bool and arguments.get("size", "7") in ("7", "big")
                for _, arguments in calls
            )
            if not calls or not is_valid or answer.content.strip():
                return False
        return True

    def _babble(self, prompt: ChatPrompt, seed: int) -> list[int]:
        grammar = prompt.grammar()
        assert grammar
        generator = torch.Generator().manual_seed(seed)
        token_ids: list[int] = []
        for _ in range(_MAX_ANSWER_TOKENS):
            logits = torch.randn(self._size, generator=generator)
            logits[self._end_ids] += 1
            grammar.mask(logits)
            token = int(logits.argmax())
            if token in self._end_ids:
                break
            grammar.accept(token)
            token_ids.append(token)
        return token_ids


def _parse(prompt: ChatPrompt, pieces: Iterable[str]) -> Answer:
    parser = prompt.reader()
    deltas = [delta for piece in pieces for delta in parser.feed(piece)]
    return Answer.join(deltas + parser.finish())


def _calls_of(answer: Answer) -> list[Call]:
    try:
        functions = [call["function"] for call in answer.tool_calls]
        return [(function["name"], json.loads(function["arguments"])) for function in functions]
    except ValueError:
        return []


def main(part_of_name: str = "") -> None:
    """Print the templates' names by outcome, and fail if any of them does."""
    names_by_outcome = defaultdict(list)
    templates = sorted(peers.llama_cpp_templates().glob("*.jinja"))
    for path in (each for each in templates if part_of_name in each.name):
        with tempfile.TemporaryDirectory() as folder:
            names_by_outcome[TemplateCheck(path, Path(folder)).run()].append(path.stem)
    for outcome, names in sorted(names_by_outcome.items()):
        print(f"{len(names)} {outcome}\n    {', '.join(names)}")
    sys.exit(any(outcome.startswith("FAILS") for outcome in names_by_outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
