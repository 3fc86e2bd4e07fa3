import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outsize.inference.chat.deltas import CallArguments, Content
from outsize.inference.chat.settings import ChatSettings
from tests.inference.chat.models import TEMPLATES, parse_answer, parse_deltas, tool

PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}}
TOOLS = [tool("f", {"properties": PROPERTIES}), tool("g")]
F = '{"name": "f", "arguments": {"s": "}\\"</tool_call>"}}'
G = '{"name":"g","arguments":{}}'
CALLS = [("f", {"s": '}"</tool_call>'}), ("g", {})]
XML = "<tool_call>\n<function=f>\n{}</function>\n</tool_call>"
PARAMETER = "<parameter={}>\n{}\n</parameter>\n"
VALUES = (("s", ' a "b"\n'), ("n", 12), ("o", 12), ("other", True))
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# Each has the model's name, its text, and the reasoning, content and calls in that text.
ANSWERS = [
    ("harmony", ANALYSIS + "<|channel|>final<|message|>Yes.", "Hm.", "Yes.", []),
    (
        "harmony",
        ANALYSIS + " to=functions.g<|channel|>commentary json<|message|>{}",
        "Hm.",
        "",
        CALLS[1:],
    ),
    (
        "hermes",
        f"<think>\nHm.\n</think>\n\nSo:\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}\n",
        "Hm.",
        "So:",
        CALLS,
    ),
    ("plain", f"<tool_call>[{F}, {G}]</tool_call> Done.", "", " Done.", CALLS),
    (
        "hermes",
        '<tool_call>{"arguments": "{\\"n\\": 1}", "name": "f"}</tool_call>',
        "",
        "",
        [("f", {"n": 1})],
    ),
    ("opened", f"Not <tool_call>{G}</think>Yes <think>", f"Not <tool_call>{G}", "Yes <think>", []),
    ("mistral list", f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', "", "", CALLS),
    (
        "mistral named",
        "So[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}",
        "",
        "So",
        [("g", {})] * 2,
    ),
    ("opened", f"Hm.\n<tool_call>{G}</tool_call>\n", "Hm.", "", CALLS[1:]),
    ("xml", "So:\n<function=g>\n</function>\n</tool_call>", "", "So:", CALLS[1:]),
    ("xml", "<think>Hm.\n" + XML.format("") + "</think>", "Hm.", "", [("f", {})]),
    ("section", "<|hm|>Hm.<|so|><|say|>Yes.<|said|>", "Hm.", "Yes.", []),
    ("section", "<|say|>So<|said|><|calls|><|call|>g:0<|args|>{}", "", "So", CALLS[1:]),
    (
        "typed",
        '<calls><fn name="f"><arg name="x" text="true">1</arg>'
        '<arg name="y" text="false">[1]</arg></fn></calls>',
        "",
        "",
        [("f", {"x": "1", "y": [1]})],
    ),
    (
        "python",
        "<|py|>[f(s=\"it's \"so\", (a)\", x={'k': [None, True, 'a\\n']}), g()]",
        "",
        "",
        [("f", {"s": 'it\'s "so", (a)', "x": {"k": [None, True, "a\n"]}}), ("g", {})],
    ),
    (
        "quoted",
        '<|fn|>call:f{s:<|q|>",}<|q|>,x:{k:[<|q|>a<|q|>,-1.5]}}',
        "",
        "",
        [("f", {"s": '",}', "x": {"k": ["a", -1.5]}})],
    ),
    ("llama", F.replace("arguments", "parameters"), "", "", CALLS[:1]),
    (
        "xml",
        XML.format("".join(PARAMETER.format(*pair) for pair in VALUES)),
        "",
        "",
        [("f", dict(VALUES, o="12"))],
    ),
]


@pytest.mark.parametrize(("name", "text", "reasoning", "content", "calls"), ANSWERS)
def test_each_format_is_read_whole_or_by_the_character(
    prompt_of, name, text, reasoning, content, calls
):
    prompt = prompt_of(name, tools=TOOLS)
    assert parse_answer(prompt, [text]) == parse_answer(prompt, text) == (reasoning, content, calls)


RENDERED = [
    ("f", {"s": 'if a < b:\n  print("é}", 1)\n', "n": -3, "o": "12", "x": {"k": [1.5, None]}}),
    ("g", {}),
]


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"plain", "unknown", "harmony"}))
def test_calls_that_a_template_renders_parse_back(model_of, prompt_of, name):
    calls = RENDERED[:1] if name == "llama" else RENDERED
    tool_calls = [
        {"id": "abcdefghi", "function": {"name": called, "arguments": arguments}}
        for called, arguments in calls
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    rendered = model_of(name).reference.apply_chat_template([turn], tokenize=False)
    text = rendered.partition("assistant:")[2].removesuffix("<end>")
    prompt = prompt_of(name, tools=TOOLS, think="off")
    assert parse_answer(prompt, [text]) == parse_answer(prompt, text) == ("", "", calls)


DECLARED = {
    "start_anchor": "assistant:",
    "fields": {
        "thinking": {"open": "((", "close": "))", "content": "text"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)",
            "close": ";",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('(( Hm. )) So: @f {"n": 2};@g {};', ("Hm.", "So:", [("f", {"n": 2}), ("g", {})])),
        ("@f {oops; and on", ("", " {oops and on", [])),
    ],
)
def test_a_format_that_the_model_declares_is_read_by_transformers(model_of, text, expected):
    renderer = model_of("hermes", None, json.dumps(DECLARED)).renderer
    prompt = renderer.turn([{"role": "user", "content": "Hi"}], ChatSettings(tools=TOOLS), 4000)
    assert parse_answer(prompt, [text]) == parse_answer(prompt, text) == expected


@pytest.mark.parametrize("name", ["hermes", "xml", "llama", "mistral list", "mistral named"])
def test_what_only_looks_like_a_call_stays_content(prompt_of, name):
    text = (
        ' {"name": "h", "arguments": {}} <tool_call>{"name": "f", oops}'
        " [TOOL_CALLS]f( <tool_call><function=h> <to"
    )
    assert parse_deltas(prompt_of(name, tools=TOOLS), text) == [(Content, text)]


@pytest.mark.parametrize("settings", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_nothing_is_read_into_the_text(prompt_of, settings):
    text = f" <think>a</think> <tool_call>{G}</tool_call>\n"
    assert parse_deltas(prompt_of("plain", **settings), text) == [(Content, text)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "ab'),
        ("xml", "<tool_call><function=f><parameter=s>ab"),
    ],
)
def test_arguments_stream_before_their_call_ends(prompt_of, name, text):
    assert prompt_of(name, tools=TOOLS).reader().feed(text)[-1] == CallArguments(0, '{"s": "ab')


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    F,
    G,
    *'{}[]"\\,< \na',
    " " * 70,
]


@given(st.sampled_from(ANSWERS), st.data())
def test_no_cutting_changes_the_result(prompt_of, example, data):
    name, text = example[:2]
    at = data.draw(st.integers(0, len(text)))
    noise = "".join(data.draw(st.lists(st.sampled_from(FRAGMENTS), max_size=6)))
    rest = text[at:] if data.draw(st.booleans()) else ""
    text = text[:at] + noise + rest
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    prompt = prompt_of(name, tools=TOOLS)
    assert (
        parse_deltas(prompt, pieces) == parse_deltas(prompt, text) == parse_deltas(prompt, [text])
    )
