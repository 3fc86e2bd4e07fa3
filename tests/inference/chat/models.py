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


def _template(calls, prompt_end="", start="", end="<end>"):
    """Return a template that writes a turn's calls with `calls`, in which `f` is each function."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<user>{{ m.role }}:{% if m.role == 'assistant' %}" + start + "{% endif %}"
        "{{ m.content }}{{ m.tool_call_id }}"
        "{% if m.tool_calls %}{% set fs = m.tool_calls | map(attribute='function') | list %}"
        + calls
        + "{% endif %}"
        + end
        + "{% endfor %}"
        "{% if add_generation_prompt %}<user>assistant:" + prompt_end + "{% endif %}"
    )


def _each(call, separator=""):
    return "{% for f in fs %}" + call + "{{ '' if loop.last else '" + separator + "' }}{% endfor %}"


def _each_argument(argument, separator=""):
    loop_end = "{{ '' if loop.last else '" + separator + "' }}{% endfor %}"
    return "{% for k, v in f.arguments.items() %}" + argument + loop_end


_NAME = "{{ f.name }}"
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _JSON + "}"
_HERMES = _each(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n")
_XML = _each(
    f"<tool_call>\n<function={_NAME}>\n"
    + _each_argument("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
    + "</function>\n</tool_call>",
    "\n",
)
_TYPED = _each_argument('<arg name="{{ k }}" text="{{ v is string | lower }}">' + _VALUE + "</arg>")
_PYTHON = _each_argument("""{{ k }}={{ "'" + v + "'" if v is string else v | tojson }}""", ", ")
_QUOTED = _each_argument("{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}", ",")
_SHORT_IDS = "{% if m.tool_calls[0].id | length != 9 %}{{ raise_exception('No.') }}{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
_OWN_THOUGHT = "{% if m.thinking %}<|hm|>{{ m.thinking }}<|so|>{% endif %}<|say|>"
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
_SECTION = ["<|calls|>", "<|call|>", "<|args|>", "<|hm|>", "<|so|>", "<|say|>", "<|said|>"]

TEMPLATES = {
    "plain": (None, []),
    "hermes": (_template(_HERMES, _SWITCH, _THOUGHT), []),
    "hermes tokens": (_template(_HERMES, _SWITCH, _THOUGHT), _TAGS),
    "hermes added": (_template(_HERMES, _SWITCH, _THOUGHT), _TAGS),
    "opened": (_template(_HERMES, "<think>\n\n"), []),
    "xml": (_template(_XML), _TAGS),
    "typed": (_template("<calls>" + _each(f'<fn name="{_NAME}">{_TYPED}</fn>') + "</calls>"), []),
    "python": (_template("<|py|>[" + _each(f"{_NAME}({_PYTHON})", ", ") + "]"), ["<|py|>"]),
    "quoted": (
        _template(_each(f"<|fn|>call:{_NAME}{{{{ '{{' }}}}{_QUOTED}}}")),
        ["<|fn|>", "<|q|>"],
    ),
    "section": (
        _template(
            "<|said|><|calls|>" + _each(f"<|call|>{_NAME}:{{{{ loop.index0 }}}}<|args|>{_JSON}"),
            start=_OWN_THOUGHT,
            end="{{ '<|said|>' if m.role == 'assistant' and not m.tool_calls }}<end>",
        ),
        _SECTION,
    ),
    "mistral list": (
        _template(f"{_SHORT_IDS}[TOOL_CALLS][{_each(_OBJECT, ', ')}]"),
        ["[TOOL_CALLS]"],
    ),
    "mistral named": (
        _template(_each(f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ m.tool_calls[0].id }}}}[ARGS]{_JSON}")),
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
    "llama": (_template("{% set f = fs[0] %}" + _OBJECT.replace('"arguments', '"parameters')), []),
    "harmony": (
        _template(_each(_JSON), "<|start|>assistant", "<|channel|>final<|message|>"),
        _HARMONY,
    ),
    "unknown": (_template("<invoke>"), []),
}


class ChatModel:
    """Our tokenizer and renderer for one template, and transformers' tokenizer as `reference`."""

    def __init__(self, name, source, folder, template=None, response_template=None):
        template, markers = (template, []) if template else TEMPLATES[name]
        self.reference = AutoTokenizer.from_pretrained(source)
        special = name not in ("xml", "hermes added")  # Qwen's markers are not special.
        self.reference.add_tokens(
            [tokenizers.AddedToken(marker, special=special) for marker in markers]
        )
        self.reference.chat_template = template or self.reference.chat_template
        self.reference.response_template = response_template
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
