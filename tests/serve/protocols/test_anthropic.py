"""Anthropic's API through its own client."""

import json
import time

import anthropic
import pydantic
import pytest

from outsize.serve import response_writer
from outsize.serve.choice import Choice

QUESTION = {"role": "user", "content": "Is it warm in Oslo?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "weather", "description": "Looks it up.", "input_schema": SCHEMA}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Troms\u00f8"}}\n</tool_call>'
REQUEST = {"model": "any", "max_tokens": 300, "messages": [QUESTION]}


@pytest.fixture(scope="module")
def client(agent_server):
    return anthropic.Anthropic(base_url=agent_server.url, api_key=agent_server.key, max_retries=0)


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def streamed(**fields):
        with client.messages.stream(**REQUEST | fields) as stream:
            return stream.get_final_message()

    def whole(**fields):
        return client.messages.create(**REQUEST | fields)

    return streamed if request.param == "streamed" else whole


def test_a_tool_round_trip(create, script):
    settings = {"tools": TOOLS, "thinking": {"type": "adaptive"}}
    script.text = f"<think>Hm.</think>Let me see.\n{CALL}\n{CALL}"
    first = create(**settings)
    thinking, text, call, second_call = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "Let me see.", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Troms\u00f8"})
    assert call.id != second_call.id
    assert first.usage.output_tokens == len(script.text.encode()) + 1

    results = [
        {
            "type": "tool_result",
            "tool_use_id": each.id,
            "content": [{"type": "text", "text": "9 C"}],
        }
        for each in (call, second_call)
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    first_answer, script.text = script.text, "No."
    second = create(messages=[QUESTION, *turns], **settings)
    assert ([block.text for block in second.content], second.stop_reason) == (["No."], "end_turn")
    assert first_answer.replace("see.\n", "see.") in script.prompt
    assert script.prompt.count("tool:9 C") == 2
    assert second.usage.cache_read_input_tokens > 0


def test_an_answer_ends_at_a_stop_sequence_or_at_its_limit(create, script):
    script.text = "One, two. Three"
    stopped = create(stop_sequences=["."])
    assert (stopped.content[0].text, stopped.stop_reason) == ("One, two", "stop_sequence")
    assert stopped.stop_sequence == "."
    cut = create(max_tokens=3)
    assert (cut.content[0].text, cut.stop_reason) == ("One", "max_tokens")


def test_reasoning_is_off_unless_it_is_asked_for(client, script):
    client.messages.create(**REQUEST)
    assert script.prompt.endswith("assistant:<think></think>")
    client.messages.create(**REQUEST, thinking={"type": "enabled", "budget_tokens": 1024})
    assert script.prompt.endswith("assistant:")


def test_a_last_turn_of_the_assistants_is_continued(client, script):
    script.text = " cold."
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    assert client.messages.create(**REQUEST | {"messages": messages}).content[0].text == " cold."
    assert script.prompt.endswith("assistant:<think></think>It is")


def test_the_billing_header_does_not_change_the_prompt(client, script):
    header = "x-anthropic-billing-header: cc_version=2.1.1.e5; cc_entrypoint=cli; cch=a5145;"
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    client.messages.create(**REQUEST, system=[{"type": "text", "text": header}, cached])
    assert script.prompt.startswith("<user>system:Be brief.<end>")


def test_tokens_are_counted_as_they_are_used_and_beyond_the_context(client, script):
    fields = {"model": "any", "messages": [QUESTION], "tools": TOOLS, "system": "Be brief."}
    usage = client.messages.create(**fields, max_tokens=1).usage
    count = client.messages.count_tokens(**fields).input_tokens
    assert count == usage.input_tokens + usage.cache_read_input_tokens
    longer = client.messages.count_tokens(**fields | {"system": "Be brief." + "a" * 5000})
    assert longer.input_tokens == count + 5000


class Verdict(pydantic.BaseModel):
    warm: bool


def test_a_schema_and_a_forced_call_are_kept_to(client):
    assert isinstance(
        client.messages.parse(**REQUEST, output_format=Verdict).parsed_output, Verdict
    )
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    tools = [*TOOLS, {"name": "say", "input_schema": schema}]
    choice = {"type": "tool", "name": "say"}
    [call] = client.messages.create(**REQUEST, tools=tools, tool_choice=choice).content
    assert call.name == "say"
    Verdict.model_validate(call.input, strict=True)


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": 0}, "max_tokens: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role: "),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0]",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: "),
        ({"stop_sequences": [3]}, "stop_sequences: "),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: "),
        ({"system": "a" * 3000}, "prompt is too long"),
    ],
)
def test_bad_input_has_anthropics_shape(agent_server, fields, start):
    response = agent_server.http.post("/v1/messages", json=REQUEST | fields)
    body = response.json()
    assert (response.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error"
    assert body["error"]["message"].startswith(start)


def test_a_wrong_key_is_refused(client):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client.with_options(api_key="open").messages.create(**REQUEST)
    assert caught.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/messages", REQUEST, ["message_start", "ping", "error"]),
        (
            "/v1/responses",
            {"input": "Hi"},
            ["response.created", "response.in_progress", "response.failed"],
        ),
    ],
)
def test_a_slow_stream_is_kept_alive_and_a_failure_is_an_event(
    agent_server, monkeypatch, path, body, expected
):
    def fail_late(*_):
        time.sleep(0.3)
        raise ZeroDivisionError

    monkeypatch.setattr(response_writer, "_KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(Choice, "append_token", fail_late)
    lines = agent_server.http.post(path, json=body | {"stream": True}).text.splitlines()
    names = [line.removeprefix("event: ") for line in lines[0::3]]
    assert names == [json.loads(line.removeprefix("data: "))["type"] for line in lines[1::3]]
    assert list(dict.fromkeys(names)) == expected
    assert names.count(expected[1]) > 1
