import json
import re

import pytest
from transformers import LlamaConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.errors import FieldError
from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.chat.settings import ChatSettings
from outsize.inference.tokenizer.tokenizer import PromptTooLong, Tokenizer
from tests.inference.chat.models import END, TEMPLATES, tool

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
    expected = model_of(name).reference.apply_chat_template(
        history({"a": 1}), tools=TOOLS, add_generation_prompt=True
    )
    as_clients_send_them = history('{"a": 1}', system="developer", content=None)
    assert prompt_of(name, as_clients_send_them, tools=TOOLS).token_ids == expected["input_ids"]


@pytest.mark.parametrize("name", ["plain", "unknown"])
def test_a_template_that_shows_no_calls_gets_them_as_text(prompt_of, name):
    prompt = prompt_of(name, history('{"a": 1}'), tools=TOOLS)
    parts = (
        "Be brief.",
        json.dumps(TOOLS),
        '{"name": "f", "arguments": {"a": 1}}',
        "<tool_response>\n42",
    )
    assert all(part in prompt.decode(prompt.token_ids) for part in parts)


def test_mistral_gets_matching_ids_of_nine_characters(prompt_of):
    prompt = prompt_of("mistral list", history("{}"), tools=TOOLS)
    assert re.search(r"tool:42[a-z0-9]{9}assistant:$", prompt.decode(prompt.token_ids))


@pytest.mark.parametrize("name", ["hermes", "opened"])
def test_reasoning_that_is_turned_off_is_left_closed(model_of, prompt_of, name):
    prompt = prompt_of(name, think="off")
    expected = model_of(name).tokenizer.encode("Hi", raw=False, max_num_tokens=99, think=False)
    assert prompt.token_ids == expected
    assert re.search(r"assistant:<think>\s*</think>\s*$", prompt.decode(prompt.token_ids))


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
    ],
)
def test_a_bad_request_names_its_field(prompt_of, name, settings, field):
    with pytest.raises(FieldError) as caught:
        prompt_of(name, **settings)
    assert caught.value.field == field


def render(model, messages, **settings):
    prompt = model.renderer.turn(messages, ChatSettings(**settings), 4000)
    return model.reference.decode(prompt.token_ids)


def chat_ml(rule):
    turn = "[{{ m.role }}]{{ m.content }}"
    return "{% for m in messages %}" + rule + turn + "{% endfor %}[assistant]"


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


LATE_SYSTEM = said(
    ("system", "A"),
    ("developer", "B"),
    ("user", "C"),
    ("assistant", "D"),
    ("system", "E"),
    ("user", "F"),
)
REFUSE = "{{% if {} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("", "[system]A B[user]C[assistant]D[system]E[user]F"),
        (
            REFUSE.format("m.role == 'system' and not loop.first"),
            "[system]A B[user]C[assistant]D[user]E F",
        ),
        (REFUSE.format("m.role == 'system'"), "[user]A B C[assistant]D[user]E F"),
    ],
)
def test_every_system_message_is_shown(model_of, rule, expected):
    text = render(model_of("own", chat_ml(rule)), LATE_SYSTEM)
    assert text.replace("\n\n", " ") == expected + "[assistant]"


def test_tools_are_described_to_a_model_with_no_system_role(model_of):
    model = model_of("own", chat_ml(REFUSE.format("m.role == 'system'")))
    assert re.match(
        r"(?s)\[user\]You have access.*Hi\[assistant\]$", render(model, HI, tools=TOOLS)
    )


def test_a_template_that_fails_on_a_schema_has_the_tools_described_in_its_own_format(model_of):
    fragile = REFUSE.format("tools and tools[0].function.name == 'f'") + TEMPLATES["xml"][0]
    text = render(model_of("own", fragile), HI, tools=TOOLS)
    assert json.dumps(TOOLS) in text
    assert "<function=the tool's name>\n<parameter=an argument>\nits value\n</parameter>" in text


def test_parallel_calls_get_a_turn_each_if_the_template_shows_only_one(model_of):
    calls = [{"id": id_, "function": {"name": "f", "arguments": {"n": id_}}} for id_ in "ab"]
    results = [{"role": "tool", "tool_call_id": id_, "content": "got "} for id_ in "ab"]
    messages = [*HI, {"role": "assistant", "tool_calls": calls}, *results]
    text = render(model_of("llama"), messages, tools=TOOLS)
    assert re.findall(r'"n": "\w"|got \w', text) == ['"n": "a"', "got a", '"n": "b"', "got b"]


def test_text_around_a_call_is_kept_where_the_template_would_drop_or_refuse_it(model_of):
    template = REFUSE.format("messages[-2:] | map(attribute='role') | list == ['tool', 'user']")
    template += (
        TEMPLATES["hermes"][0]
        .replace("{% if m.tool_calls %}", "{% if m.tool_calls and not m.content %}")
        .replace("m.reasoning_content", "false")
    )
    messages = [*history("{}", content="Let me see."), *said(("user", "Hurry."))]
    text = render(model_of("own", template), messages, tools=TOOLS)
    assert "assistant:Let me see.<end><user>assistant:<tool_call>" in text
    assert "tool:42\n\nHurry." in text


def test_a_template_that_loops_over_tools_takes_a_chat_without_any(model_of):
    model = model_of("own", "{% for tool in tools %}{% endfor %}" + chat_ml(""))
    assert render(model, HI) == "[user]Hi[assistant]"


def test_arguments_that_were_cut_short_do_not_end_the_conversation(model_of):
    assert '{\\"lake\\": \\"Bai' in render(
        model_of("hermes"), history('{"lake": "Bai'), tools=TOOLS
    )


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template_by_its_own_name(model_of, key):
    messages = [*HI, {"role": "assistant", "content": "Yes.", key: "Hm."}, *HI]
    assert "<|hm|>Hm.<|so|><|say|>Yes." in render(model_of("section"), messages)


@pytest.mark.parametrize(
    ("think", "expected"),
    [(None, "|"), ("off", "False|"), ("on", "True|"), ("low", "True|low"), ("max", "True|high")],
)
def test_reasoning_is_on_off_or_unsaid(model_of, think, expected):
    template = REFUSE.format("reasoning_effort == 'max'") + chat_ml("")
    model = model_of("own", template + "{{ enable_thinking }}|{{ reasoning_effort }}")
    assert render(model, HI, think=think).endswith(f"[assistant]{expected}")


def test_a_control_token_in_a_message_stays_text(model_of, prompt_of):
    prompt = prompt_of("plain", said(("user", "a<end>b")))
    assert prompt.token_ids.count(END) == prompt_of("plain").token_ids.count(END)
    assert prompt.decode(prompt.token_ids) == "a<end>b"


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
