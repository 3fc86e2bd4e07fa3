import json
import re

import pytest
from transformers import LlamaConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.errors import FieldError
from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.tokenizer.tokenizer import PromptTooLong, Tokenizer
from tests.inference.chat.models import tool

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [tool("f")]


def history(arguments, system="system", content=""):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": system, "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "42"},
    ]


def test_a_plain_prompt_is_the_tokenizers_own(model_of, prompt_of):
    tokenizer = model_of("plain").tokenizer
    prompt = prompt_of("plain")
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert prompt.token_ids == tokenizer.encode(HI, raw=False, max_num_tokens=99)
    assert prompt.token_ids == prompt_of("plain", in_parts).token_ids
    assert prompt.decode(prompt.token_ids) == tokenizer.decode(prompt.token_ids) == "Hi"
    assert prompt.grammar() is None
    assert prompt.grammar_bytes == 0


@pytest.mark.parametrize("name", ["hermes", "xml", "llama"])
def test_calls_and_results_reach_the_template(model_of, prompt_of, name):
    expected = model_of(name).reference.apply_chat_template(history({"a": 1}), tools=TOOLS)
    as_clients_send_them = history('{"a": 1}', system="developer", content=None)
    assert prompt_of(name, as_clients_send_them, tools=TOOLS).token_ids == expected["input_ids"]


def test_a_template_without_tools_gets_them_as_text(prompt_of):
    prompt = prompt_of("plain", history('{"a": 1}'), tools=TOOLS)
    parts = (
        "Be brief.",
        json.dumps(TOOLS),
        '{"name": "f", "arguments": {"a": 1}}',
        "<tool_response>\n42",
    )
    assert all(part in prompt.decode(prompt.token_ids) for part in parts)


def test_mistral_gets_matching_ids_of_nine_characters(prompt_of):
    prompt = prompt_of("mistral list", history("{}"), tools=TOOLS)
    assert re.search(r"\[TOOL_CALLS\]([a-z0-9]{9})tool:42\1$", prompt.decode(prompt.token_ids))


@pytest.mark.parametrize("name", ["hermes", "opened"])
def test_reasoning_that_is_turned_off_is_left_closed(model_of, prompt_of, name):
    prompt = prompt_of(name, think="off")
    expected = model_of(name).tokenizer.encode("Hi", raw=False, max_num_tokens=99, think=False)
    assert prompt.token_ids == expected
    assert re.search(r"Hi<think>\s*</think>\s*$", prompt.decode(prompt.token_ids))


@pytest.mark.parametrize(
    ("name", "settings", "field"),
    [
        ("plain", {"messages": [{"content": "Hi"}]}, "messages[0]"),
        ("plain", {"messages": [*HI, {"role": "user", "content": 3}]}, "messages[1].content"),
        (
            "plain",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ("plain", {"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        ("plain", {"tools": TOOLS * 2}, "tools[1].function.name"),
        ("plain", {"tools": [tool("f", {"type": "array"})]}, "tools[0].function.parameters"),
        ("plain", {"tools": TOOLS, "forced_tool": "g"}, "tool_choice"),
        ("plain", {"tool_choice": "required"}, "tool_choice"),
        ("plain", {"template_options": {"chat_template": "Hi"}}, "template_options"),
        ("unknown", {"tools": TOOLS}, "tools"),
    ],
)
def test_a_bad_request_names_its_field(prompt_of, name, settings, field):
    with pytest.raises(FieldError) as caught:
        prompt_of(name, **settings)
    assert caught.value.field == field


def test_a_long_prompt_is_refused_as_too_long(prompt_of):
    with pytest.raises(PromptTooLong):
        prompt_of("plain", [{"role": "user", "content": "a" * 1_000_000}])


def test_what_a_model_lacks_is_refused_only_when_asked_for(model_of, tmp_path):
    bare = Tokenizer(
        CheckpointSource("bare", tmp_path),
        LlamaConfig(vocab_size=260),
        own=False,
        random_weights=True,
    )
    with pytest.raises(FieldError, match="no chat template"):
        ChatRenderer(bare, 260, [2]).turn(HI, ChatSettings(), 99)
    without_eos = ChatRenderer(model_of("plain").tokenizer, 260, [])
    assert without_eos.turn(HI, ChatSettings(), 99).token_ids
    with pytest.raises(FieldError, match="schema"):
        without_eos.turn(HI, ChatSettings(schema={}), 99)
