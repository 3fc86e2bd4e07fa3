"""Checks what coding agents need of a server: tool round trips, and a place among idle sockets."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

import anthropic
import httpx2
import openai

_QUESTION = {"role": "user", "content": "What is the weather in Oslo? Use the tool."}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FUNCTION = {"name": "get_weather", "description": "Gets a city's current weather."}
_RESULT = "It is 17 degrees and sunny."
_SETTINGS: dict[str, Any] = {"model": "local", "temperature": 0}
_MAX_TOKENS = 600

_NUM_IDLE_CONNECTIONS = 1000
_STALLED_REQUESTS = (
    b"",
    b"GET /hea",
    b"GET /health HTTP/1.1\r\nhost: a\r\n\r\nG",
    b"POST /v1/messages HTTP/1.1\r\nhost: a\r\ncontent-length: 1000\r\n\r\n{",
)

RoundTrip = tuple[str, str]
"""The arguments of the model's call, and its answer once it has had the result."""


def _chat_round_trip(url: str, is_streamed: bool) -> RoundTrip:
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
    tools = [{"type": "function", "function": _FUNCTION | {"parameters": _SCHEMA, "strict": True}}]

    def ask(*messages: Any) -> Any:
        fields = _SETTINGS | {"messages": messages, "tools": tools, "max_tokens": _MAX_TOKENS}
        if not is_streamed:
            return completions.create(**fields).choices[0].message
        with completions.stream(**fields) as stream:
            return stream.get_final_completion().choices[0].message

    first = ask(_QUESTION)
    call = first.tool_calls[0]
    result = {"role": "tool", "tool_call_id": call.id, "content": _RESULT}
    return call.function.arguments, ask(_QUESTION, first, result).content or ""


def _responses_round_trip(url: str, is_streamed: bool) -> RoundTrip:
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses
    tools = [_FUNCTION | {"type": "function", "parameters": _SCHEMA}]

    def ask(*items: Any) -> Any:
        fields = _SETTINGS | {"input": items, "tools": tools, "max_output_tokens": _MAX_TOKENS}
        if not is_streamed:
            return responses.create(**fields)
        with responses.stream(**fields) as stream:
            return stream.get_final_response()

    output = ask(_QUESTION).output
    call = next(item for item in output if item.type == "function_call")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": _RESULT}
    return call.arguments, ask(_QUESTION, *output, result).output_text


def _messages_round_trip(url: str, is_streamed: bool) -> RoundTrip:
    client = anthropic.Anthropic(base_url=url, api_key="none")
    fields: dict[str, Any] = {
        "model": "local",
        "tools": [_FUNCTION | {"input_schema": _SCHEMA}],
        "max_tokens": _MAX_TOKENS,
        "extra_body": _SETTINGS,
    }

    def ask(*messages: Any) -> Any:
        if not is_streamed:
            return client.messages.create(messages=messages, **fields).content
        with client.messages.stream(messages=messages, **fields) as stream:
            return stream.get_final_message().content

    blocks = ask(_QUESTION)
    call = next(block for block in blocks if block.type == "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": _RESULT}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    answer = "".join(block.text for block in ask(_QUESTION, *turns) if block.type == "text")
    return str(call.input), answer


_ROUND_TRIPS: dict[str, Callable[[str, bool], RoundTrip]] = {
    "chat completions": _chat_round_trip,
    "responses": _responses_round_trip,
    "messages": _messages_round_trip,
}


def round_trips(url: str) -> Iterator[tuple[str, bool, str, str]]:
    """Yield each API's name, whether it was streamed, and its round trip with the official SDK."""
    for name, round_trip in _ROUND_TRIPS.items():
        for is_streamed in (False, True):
            yield name, is_streamed, *round_trip(url, is_streamed)


def is_complete(arguments: str, answer: str) -> bool:
    """Return whether the model asked about the right city, and used the result."""
    return "Oslo" in arguments and "17" in answer


def seconds_among_idle_connections(url: str) -> float:
    """Return how long a new client waits for one token while many connections have stalled."""
    address = urlsplit(url)
    with ExitStack() as stack:
        for index in range(_NUM_IDLE_CONNECTIONS):
            connection = socket.create_connection((address.hostname, address.port))
            stack.enter_context(connection).sendall(_STALLED_REQUESTS[index % 4])
        started_at = time.perf_counter()
        body = {"prompt": "Hello", "max_tokens": 1}
        httpx2.post(f"{url}/v1/completions", json=body, timeout=60).raise_for_status()
        return time.perf_counter() - started_at
