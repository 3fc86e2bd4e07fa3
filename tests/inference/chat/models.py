"""Tokenizers of small chat models, one for each format: a token a byte, and some markers."""

import json
from collections import defaultdict
from itertools import groupby

import tokenizers
from transformers import AutoTokenizer, LlamaConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.chat.deltas import CallArguments, CallStart, Content, Reasoning
from outsize.inference.tokenizer.tokenizer import Tokenizer

END = 257
VOCABULARY_SIZE = 270

_TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<user>{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}<end>{% endfor %}"
)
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


class ChatModel:
    """Our tokenizer and renderer for one template, and transformers' tokenizer as `reference`."""

    def __init__(self, name, source, folder):
        template, markers = TEMPLATES[name]
        self.reference = AutoTokenizer.from_pretrained(source)
        special = name not in ("xml", "hermes added")  # Qwen's markers are not special.
        self.reference.add_tokens(
            [tokenizers.AddedToken(marker, special=special) for marker in markers]
        )
        self.reference.chat_template = template or self.reference.chat_template
        self.reference.save_pretrained(folder)
        config = LlamaConfig(vocab_size=VOCABULARY_SIZE)
        self.tokenizer = Tokenizer(
            CheckpointSource(name, folder), config, own=False, random_weights=False
        )
        self.renderer = ChatRenderer(self.tokenizer, VOCABULARY_SIZE, [END])


def tool(name, parameters=None, **more):
    function = {
        "name": name,
        "description": "Does it.",
        "parameters": parameters or {"type": "object"},
    }
    return {"type": "function", "function": function | more}


def parse_deltas(prompt, pieces):
    """Parse an answer, and return the type and the joined text or name of each run of deltas."""
    parser = prompt.reader()
    deltas = [delta for piece in pieces for delta in parser.feed(piece)]
    deltas += parser.finish()
    runs = groupby(deltas, lambda delta: (type(delta), getattr(delta, "index", None)))
    return [(kind, "".join(map(_text_of, run))) for (kind, _), run in runs]


def parse_answer(prompt, pieces):
    """Parse an answer, and return its reasoning, content, and each call's name and arguments."""
    texts = defaultdict(list)
    for kind, text in parse_deltas(prompt, pieces):
        texts[kind].append(text)
    arguments = map(json.loads, texts[CallArguments])
    calls = list(zip(texts[CallStart], arguments, strict=True))
    return "".join(texts[Reasoning]), "".join(texts[Content]), calls


def _text_of(delta):
    return delta.name if isinstance(delta, CallStart) else delta.text
