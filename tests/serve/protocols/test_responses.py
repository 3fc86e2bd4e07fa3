"""OpenAI's Responses API through its own client."""

import openai
import pydantic
import pytest
from openai.types.responses import Response

QUESTION = {"role": "user", "content": [{"type": "input_text", "text": "Is it warm in Oslo?"}]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
REQUEST = {"model": "any", "input": [QUESTION]}


@pytest.fixture(params=["whole", "streamed"])
def create(request, agent_server):
    def streamed(**fields):
        with agent_server.client.responses.stream(**REQUEST | fields) as stream:
            return stream.get_final_response()

    def whole(**fields):
        return agent_server.client.responses.create(**REQUEST | fields)

    return streamed if request.param == "streamed" else whole


def test_a_tool_round_trip(create, script):
    settings = {
        "instructions": "Be brief.",
        "tools": [WEATHER, {"type": "web_search"}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
    }
    script.text = f"<think>Hm.</think>Let me see.{CALL}"
    first = create(**settings)
    reasoning, message, call = first.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hm.", "Let me see.")
    assert (call.name, call.arguments, first.status) == ("weather", '{"city": "Oslo"}', "completed")
    assert [tool.type for tool in first.tools] == ["function"]
    assert first.usage.output_tokens_details.reasoning_tokens == len("<think>Hm.")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "9 C"}
    first_answer, script.text = script.text, "No."
    second = create(input=[QUESTION, *first.output, result], **settings)
    assert second.output_text == "No."
    assert "system:Be brief." in script.prompt
    assert f"assistant:{first_answer}<end><user>tool:9 C" in script.prompt
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_every_event_is_valid_and_the_pieces_add_up(agent_server, script):
    script.text = f"<think>Hm.</think>So.{CALL}"
    stream = agent_server.client.responses.create(**REQUEST, tools=[WEATHER], stream=True)
    events = list(stream)
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    pieces = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(pieces) == 'Hm.So.{"city": "Oslo"}'
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output


def test_a_call_in_a_namespace_keeps_it(agent_server, script):
    tools = [{"type": "namespace", "name": "mcp__sky", "description": "", "tools": [WEATHER]}]
    script.text = CALL.replace("weather", "mcp__sky.weather")
    [call] = agent_server.client.responses.create(**REQUEST, tools=tools).output
    assert (call.namespace, call.name) == ("mcp__sky", "weather")
    agent_server.client.responses.create(model="any", input=[QUESTION, call], tools=tools)
    assert script.text in script.prompt


def test_an_answer_that_reaches_its_limit_is_incomplete(agent_server, script):
    script.text = "One, two."
    body = agent_server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 3})
    response = Response.model_validate(body.json())
    assert (response.status, response.output_text) == ("incomplete", "One")
    assert response.incomplete_details.reason == "max_output_tokens"


class Verdict(pydantic.BaseModel):
    warm: bool


def test_a_schema_is_kept_to(agent_server):
    fields = {"text_format": Verdict, "reasoning": {"effort": "none"}}
    assert isinstance(
        agent_server.client.responses.parse(**REQUEST, **fields).output_parsed, Verdict
    )


@pytest.mark.parametrize(
    ("fields", "field", "code"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", None),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", None),
        ({"input": []}, "input", None),
        ({"tools": [3]}, "tools[0].type", None),
        ({"tool_choice": {"type": "function", "name": "the context"}}, "tool_choice", None),
        ({"input": "a" * 3000}, "input", "context_length_exceeded"),
        ({"input": "a" * 600_000}, "body", "context_length_exceeded"),
    ],
)
def test_bad_input_names_its_field(agent_server, fields, field, code):
    with pytest.raises(openai.APIStatusError) as caught:
        agent_server.client.responses.create(**REQUEST | fields)
    assert (caught.value.param, caught.value.code) == (field, code)
