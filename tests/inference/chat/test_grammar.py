from typing import Literal

import pydantic
import pytest
import torch

from outsize.errors import FieldError, OutsizeError
from outsize.inference.tokenizer.detokenizer import Detokenizer
from tests.inference.chat.models import END, TEMPLATES, VOCABULARY_SIZE, parse_answer, tool


class Closed(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class Place(Closed):
    floor: int = pydantic.Field(ge=-3, le=40)


class Order(Closed):
    code: str = pydantic.Field(max_length=4)
    size: Literal["small", "7"]
    places: list[Place] = pydantic.Field(max_length=2)
    gift: bool | None = None


ORDER = Order.model_json_schema()
TOOLS = [tool("order", ORDER), tool("place", Place.model_json_schema())]
NAMES = list(TEMPLATES)
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


def babble(prompt, seed):
    """Yield the text of random logits under the grammar. They lean to markers and to the end."""
    grammar = prompt.grammar()
    detokenizer = Detokenizer(prompt.decode, ())
    generator = torch.Generator().manual_seed(seed)
    for _ in range(2000):
        logits = torch.randn(VOCABULARY_SIZE, generator=generator)
        logits[END:] += 1
        grammar.mask(logits)
        token = int(logits.argmax())
        grammar.accept(token)
        if token == END:
            return
        yield detokenizer.add(token)
    raise AssertionError("it never ended")


@pytest.fixture
def allows(model_of, prompt_of):
    """Return a function that says whether a request's grammar lets a model write `text` and end."""

    def check(name, text, **settings):
        grammar = prompt_of(name, **settings).grammar()
        for token in [*model_of(name).reference.encode(text), END]:
            logits = torch.zeros(VOCABULARY_SIZE)
            grammar.mask(logits)
            if logits[token] < 0:
                return False
            grammar.accept(token)
        return True

    return check


@pytest.mark.parametrize("name", ["plain", "hermes tokens", "harmony"])
def test_random_logits_fit_the_schema(prompt_of, name):
    prompt = prompt_of(name, schema=ORDER)
    for seed in range(4):
        _, content, _ = parse_answer(prompt, babble(prompt, seed))
        Order.model_validate_json(content)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("choice", [{"tool_choice": "required"}, {"forced_tool": "order"}])
def test_random_logits_make_valid_calls(prompt_of, name, choice):
    prompt = prompt_of(name, tools=TOOLS, think=None if name == "xml" else "off", **choice)
    for seed in range(3):
        _, content, calls = parse_answer(prompt, babble(prompt, seed))
        assert calls
        assert not content
        if "forced_tool" in choice:
            assert [called for called, _ in calls] == ["order"]
        for called, arguments in calls:
            {"order": Order, "place": Place}[called].model_validate(arguments)


@pytest.mark.parametrize("name", ["hermes", "hermes tokens", "hermes added", "opened"])
def test_a_model_may_think_before_its_json(allows, name):
    opener = "" if name == "opened" else "<think>"
    reasoning = opener + "Hm, {.</think>\n\n"
    assert allows(name, reasoning + "{}", schema={"type": "object"})
    assert not allows(name, reasoning + "{", schema={"type": "object"})
    assert not allows(name, reasoning + "{}", schema={"type": "object"}, think="off")


PLACE = '{"name": "place", "arguments": {"floor": 3}}'
XML_CALL = (
    "<tool_call>\n<function={tool}>\n"
    "<parameter={key}>\n{value}\n</parameter>\n"
    "</function>\n</tool_call>"
)
CALLS = {
    "plain": f"<tool_call>\n{PLACE}\n</tool_call>",
    "hermes": f"<tool_call>\n{PLACE}\n</tool_call>",
    "hermes tokens": f"<tool_call>\n{PLACE}\n</tool_call>",
    "xml": XML_CALL.format(tool="place", key="floor", value=3),
    "mistral list": f"[TOOL_CALLS][{PLACE}]",
    "mistral named": '[TOOL_CALLS]place[CALL_ID]abc[ARGS]{"floor": 3}',
    "typed": '<calls><fn name="place"><arg name="floor" text="false">3</arg></fn></calls>',
    "python": "<|py|>[place(floor=3)]",
    "quoted": "<|fn|>call:place{floor:3}",
    "llama": PLACE.replace("arguments", "parameters"),
}


@pytest.mark.parametrize(("name", "call"), CALLS.items(), ids=list(CALLS))
def test_a_model_that_may_choose_is_held_to_one_call_or_a_strict_one(allows, name, call):
    one = {"tools": TOOLS, "parallel_tool_calls": False}
    strict = {"tools": [tool("place", Place.model_json_schema(), strict=True)]}
    for settings in one, strict:
        assert allows(name, "No <need>.", **settings)
        assert allows(name, call, **settings)
        if name != "llama":  # Its call is the whole parse_answer.
            assert allows(name, f"So:\n{call}", **settings)

    two_calls = f"{call}\n{call}" if call.endswith("</tool_call>") else call * 2
    assert not allows(name, two_calls, **one)
    if name not in ("plain", "llama", "mistral list", "typed", "python"):
        assert allows(name, two_calls, **strict)

    out_of_range = call.replace("3", "99")
    assert allows(name, out_of_range, **one)
    assert not allows(name, out_of_range, **strict)

    assert allows(name, call, **one, schema=ORDER)
    assert not allows(name, "No.", **one, schema=ORDER)


def test_the_generic_convention_is_held_to_one_valid_call(allows):
    call = CALLS["plain"]
    assert allows("plain", "No.", tools=TOOLS)
    assert allows("plain", f"So:\n{call}", tools=TOOLS)
    for text in (call.replace("place", "other"), call.replace("3", "three"), f"{call}\n{call}"):
        assert not allows("plain", text, tools=TOOLS)


def test_xml_text_is_free_until_its_closing_tag(allows):
    tools = [tool("f", {"properties": {"s": {"type": "string"}}, "required": ["s"]})]
    call = XML_CALL.format(tool="f", key="s", value='"a"\n<b>')
    assert allows("xml", call, tools=tools, forced_tool="f")


@pytest.mark.parametrize(
    ("settings", "field", "word"),
    [
        ({"schema": UNIQUE}, "schema", "uniqueItems"),
        ({"schema": UNIQUE | {"x-guidance": {"lenient": True}}}, "schema", "uniqueItems"),
        ({"schema": UNIQUE, "tools": TOOLS}, "schema", "uniqueItems"),
        ({"schema": {"$ref": "#/$defs/lost"}}, "schema", "lost"),
        ({"schema": {"enum": list(range(50_000))}}, "schema", "characters"),
        (
            {"tools": [TOOLS[0], tool("f", UNIQUE, strict=True)]},
            "tools[1].function.parameters",
            "uniqueItems",
        ),
    ],
)
def test_a_schema_is_refused_rather_than_loosened(prompt_of, settings, field, word):
    with pytest.raises(FieldError, match=word) as caught:
        prompt_of("plain", **settings)
    assert caught.value.field == field


def test_a_token_outside_the_grammar_is_an_error(prompt_of):
    with pytest.raises(OutsizeError, match="schema"):
        prompt_of("plain", schema=ORDER).grammar().accept(0)
