"""Small chat models' tokenizers, one for each format. Each has a token a byte, and some markers."""

import json
from itertools import groupby

import tokenizers
from transformers import AutoTokenizer, LlamaConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.chat.deltas import CallArguments, CallStart, Content, Reasoning
from outsize.inference.tokenizer.tokenizer import Tokenizer

END, VOCABULARY_SIZE = 257, 270

_TURNS = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<user>{{ m.role }}:{{ m.content }}\
{{ m.tool_call_id }}{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}<end>{% endfor %}"""
_HERMES = _TURNS.replace(
    "CALL", '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
)
_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
_XML = "<tool_call><function={{ f.name }}>{% for k in f.arguments %}<parameter={{ k }}>{% endfor %}"
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]

TEMPLATES = {
    "plain": (None, []),
    "hermes": (_HERMES + _SWITCH, []),
    "hermes tokens": (_HERMES + _SWITCH, _TAGS),
    "hermes added": (_HERMES + _SWITCH, _TAGS),
    "opened": (_HERMES + "<think>\n\n", []),
    "xml": (_TURNS.replace("CALL", _XML), _TAGS),
    "mistral list": (_TURNS.replace("CALL", "[TOOL_CALLS]{{ c.id }}"), ["[TOOL_CALLS]"]),
    "mistral named": (
        _TURNS.replace("CALL", "[TOOL_CALLS]{{ f.name }}[ARGS]"),
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
    "llama": (_TURNS.replace("CALL", '<|start_header_id|>"parameters"'), []),
    "harmony": (_TURNS.replace("CALL", "<|channel|><|message|>") + "<|start|>assistant", _HARMONY),
    "unknown": (_TURNS.replace("CALL", "<invoke>"), []),
}


class Model:
    def __init__(self, name, source, folder):
        template, markers = TEMPLATES[name]
        self.reference = AutoTokenizer.from_pretrained(source)
        special = name not in ("xml", "hermes added")  # as Qwen has them
        self.reference.add_tokens(
            [tokenizers.AddedToken(marker, special=special) for marker in markers]
        )
        self.reference.chat_template = template or self.reference.chat_template
        self.reference.save_pretrained(folder)
        config = LlamaConfig(vocab_size=VOCABULARY_SIZE)
        self.tokenizer = Tokenizer(
            CheckpointSource(name, folder), config, own=False, random_weights=False
        )
        self.chat = ChatRenderer(self.tokenizer, VOCABULARY_SIZE, [END])


def tool(name, parameters=None, **more):
    function = {
        "name": name,
        "description": "Does it.",
        "parameters": parameters or {"type": "object"},
    }
    return {"type": "function", "function": function | more}


def read(turn, pieces):
    """The joined deltas, each as its kind and its text or name."""
    reader = turn.reader()
    deltas = [delta for piece in pieces for delta in reader.feed(piece)] + reader.finish()
    groups = groupby(deltas, lambda delta: (type(delta), getattr(delta, "index", None)))
    return [
        (kind, "".join(getattr(d, "name", None) or d.text for d in group))
        for (kind, _), group in groups
    ]


def answer(turn, pieces):
    """Reasoning, content, and each call's name and arguments."""
    parts = read(turn, pieces)
    reasoning, content, names, arguments = (
        [text for found, text in parts if found is kind]
        for kind in (Reasoning, Content, CallStart, CallArguments)
    )
    return (
        "".join(reasoning),
        "".join(content),
        list(zip(names, map(json.loads, arguments), strict=True)),
    )
