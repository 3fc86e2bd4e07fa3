from typing import Literal

import pydantic
import pytest
import torch

from outsize.errors import FieldError, OutsizeError
from outsize.inference.tokenizer.detokenizer import Detokenizer
from tests.inference.chat.models import END, TEMPLATES, VOCABULARY_SIZE, answer, tool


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
NAMES = [name for name in TEMPLATES if name != "unknown"]
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


def babble(turn, seed):
    """Random logits, which lean to markers and to the end."""
    grammar, text, generator = (
        turn.grammar(),
        Detokenizer(turn.decode, ()),
        torch.Generator().manual_seed(seed),
    )
    for _ in range(2000):
        logits = torch.randn(VOCABULARY_SIZE, generator=generator) + (
            torch.arange(VOCABULARY_SIZE) >= END
        )
        grammar.mask(logits)
        grammar.accept(token := int(logits.argmax()))
        if token == END:
            return
        yield text.add(token)
    raise AssertionError("it never ended")


@pytest.fixture
def allows(model_of, turn_of):
    def check(name, text, **settings):
        grammar = turn_of(name, **settings).grammar()
        for token in [*model_of(name).reference.encode(text), END]:
            grammar.mask(logits := torch.zeros(VOCABULARY_SIZE))
            if logits[token] < 0:
                return False
            grammar.accept(token)
        return True

    return check


@pytest.mark.parametrize("name", ["plain", "hermes tokens", "harmony"])
def test_random_logits_fit_the_schema(turn_of, name):
    turn = turn_of(name, schema=ORDER)
    for seed in range(4):
        Order.model_validate_json(answer(turn, babble(turn, seed))[1])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("choice", [{"tool_choice": "required"}, {"forced_tool": "order"}])
def test_random_logits_make_valid_calls(turn_of, name, choice):
    turn = turn_of(name, tools=TOOLS, think=name == "xml", **choice)
    for seed in range(3):
        _, content, calls = answer(turn, babble(turn, seed))
        assert calls and not content
        assert "tool_choice" in choice or [called for called, _ in calls] == ["order"]
        for called, arguments in calls:
            {"order": Order, "place": Place}[called].model_validate(arguments)


@pytest.mark.parametrize("name", ["hermes", "hermes tokens", "hermes added", "opened"])
def test_a_model_may_think_before_its_json(allows, name):
    thought = "<think>" * (name != "opened") + "Hm, {.</think>\n\n"
    assert allows(name, thought + "{}", schema={"type": "object"})
    assert not allows(name, thought + "{", schema={"type": "object"})
    assert not allows(name, thought + "{}", schema={"type": "object"}, think=False)


PLACE = '{"name": "place", "arguments": {"floor": 3}}'
CALLS = {
    "plain": f"<tool_call>\n{PLACE}\n</tool_call>",
    "hermes": f"<tool_call>\n{PLACE}\n</tool_call>",
    "hermes tokens": f"<tool_call>\n{PLACE}\n</tool_call>",
    "xml": "<tool_call>\n<function=place>\n<parameter=floor>\n3\n</parameter>\n</function>\n</tool_call>",
    "mistral list": f"[TOOL_CALLS][{PLACE}]",
    "mistral named": '[TOOL_CALLS]place[ARGS]{"floor": 3}',
    "llama": PLACE.replace("arguments", "parameters"),
}


@pytest.mark.parametrize(("name", "call"), CALLS.items())
def test_a_model_that_may_choose_is_held_to_one_call_or_a_strict_one(allows, name, call):
    one = {"tools": TOOLS, "parallel_tool_calls": False}
    strict = {"tools": [tool("place", Place.model_json_schema(), strict=True)]}
    for settings in one, strict:
        assert allows(name, "No <need>.", **settings) and allows(name, call, **settings)
        assert name == "llama" or allows(name, f"So:\n{call}", **settings)
    assert not allows(name, f"{call}\n{call}", **one)
    assert name in ("llama", "mistral list") or allows(name, f"{call}\n{call}", **strict)
    assert allows(name, call.replace("3", "99"), **one) and not allows(
        name, call.replace("3", "99"), **strict
    )
    assert allows(name, call, **one, schema=ORDER) and not allows(name, "No.", **one, schema=ORDER)


def test_xml_text_is_free_until_its_closing_tag(allows):
    tools = [tool("f", {"properties": {"s": {"type": "string"}}, "required": ["s"]})]
    call = '<tool_call>\n<function=f>\n<parameter=s>\n"a"\n<b>\n</parameter>\n</function>\n</tool_call>'
    assert allows("xml", call, tools=tools, forced_tool="f")


@pytest.mark.parametrize(
    ("settings", "field", "word"),
    [
        ({"schema": UNIQUE}, "response_format", "uniqueItems"),
        ({"schema": UNIQUE | {"x-guidance": {"lenient": True}}}, "response_format", "uniqueItems"),
        ({"schema": UNIQUE, "tools": TOOLS}, "response_format", "uniqueItems"),
        ({"schema": {"$ref": "#/$defs/lost"}}, "response_format", "lost"),
        ({"schema": {"enum": list(range(50_000))}}, "response_format", "characters"),
        (
            {"tools": [TOOLS[0], tool("f", UNIQUE, strict=True)]},
            "tools[1].function.parameters",
            "uniqueItems",
        ),
    ],
)
def test_a_schema_is_refused_rather_than_loosened(turn_of, settings, field, word):
    with pytest.raises(FieldError, match=word) as caught:
        turn_of("plain", **settings)
    assert caught.value.field == field


def test_a_token_outside_the_grammar_is_an_error(turn_of):
    with pytest.raises(OutsizeError, match="schema"):
        turn_of("plain", schema=ORDER).grammar().accept(0)
