"""OpenAI's `/v1/responses`, without the responses that OpenAI stores between requests."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from outsize.inference.chat.deltas import CallStart
from outsize.serve.http_error import HttpError
from outsize.serve.parsed_request import Json
from outsize.serve.protocols.blocks import Block, BlockRequest
from outsize.serve.protocols.chat_turn import ChatTurn
from outsize.serve.protocols.fields import blame_field
from outsize.serve.protocols.openai_fields import read_choice_params
from outsize.serve.protocols.responses_fields import (
    NAMESPACE_SEPARATOR,
    read_input,
    read_response_fields,
    read_response_settings,
)
from outsize.serve.served_model import ServedModel

_FIELD_NAMES = {"messages": "input", "schema": "text.format"}


class ModelResponse(BlockRequest):
    """A request for the output items that follow some input items."""

    def __init__(self, body: Json, served: ServedModel) -> None:
        fields = read_response_fields(body)
        with blame_field("input", _FIELD_NAMES):
            settings = read_response_settings(fields)
            params = read_choice_params(fields, served)
            max_tokens = fields.max_output_tokens
            turn = ChatTurn(served, read_input(fields), settings, params, max_tokens=max_tokens)
        super().__init__(turn, served, is_streamed=fields.stream)
        self._namespaces = [
            tool["name"] for tool in fields.tools if tool.get("type") == "namespace"
        ]
        self._sequence_numbers = itertools.count()
        self._envelope = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "max_output_tokens": max_tokens,
            "store": False,
            "tools": settings.tools,  # These are the ones that the model was offered.
            "tool_choice": settings.tool_choice,
            "parallel_tool_calls": settings.parallel_tool_calls,
        }

    def format_answer(self) -> Json:
        """Return the response."""
        output = [self._format_item(block) for block in self.blocks]
        response = self._envelope | {"output": output, "usage": self._usage()}
        if self.reader.finish_reason != "length":
            return response | {"status": "completed"}
        details = {"reason": "max_output_tokens"}
        return response | {"status": "incomplete", "incomplete_details": details}

    def opening_events(self) -> list[Json]:
        """Return the events that have the response without its output."""
        return [self._event("created", response=self._envelope), self.keep_alive_event()]

    def keep_alive_event(self) -> Json:
        """Return an event, since a comment would not reset the idle timer of Codex."""
        return self._event("in_progress", response=self._envelope)

    def error_event(self, error: HttpError) -> Json:
        """Return the event that ends a stream which has failed."""
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._envelope | failure)

    def start_events(self, block: Block) -> Iterator[Json]:
        """Yield the events that add an empty item, and an empty part to it."""
        item = self._format_item(block) | {"status": "in_progress"}
        if block.call:
            yield self._event("output_item.added", output_index=block.index, item=item)
            return
        empty_item: Json = item | {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=empty_item)
        yield self._part_event("content_part.added", block, part=_format_part(block))

    def text_event(self, block: Block, text: str) -> Json:
        """Return the event for the next piece of an item."""
        return self._part_event(f"{_text_kind(block)}.delta", block, delta=text)

    def stop_events(self, block: Block) -> Iterator[Json]:
        """Yield the events that repeat the whole text, the whole part and the whole item."""
        item = self._format_item(block)
        done = f"{_text_kind(block)}.done"
        if block.call:
            yield self._part_event(done, block, name=item["name"], arguments=block.text)
        else:
            yield self._part_event(done, block, text=block.text)
            yield self._part_event("content_part.done", block, part=_format_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def closing_events(self) -> Iterator[Json]:
        """Yield the event that has the whole response."""
        response = self.format_answer()
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: Any) -> Json:
        number = next(self._sequence_numbers)
        return {"type": f"response.{kind}", "sequence_number": number, **fields}

    def _part_event(self, kind: str, block: Block, **fields: Any) -> Json:
        if not block.call:
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _format_item(self, block: Block) -> Json:
        choice = self.reader.choice
        is_cut = block is self.blocks[-1] and choice.has_ended and choice.finish_reason == "length"
        item: Json = {"id": _item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.call:
            return item | self._format_call(block.call) | {"arguments": block.text}
        item["content"] = [_format_part(block)]
        if block.is_reasoning:
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _format_call(self, call: CallStart) -> Json:
        item = {"type": "function_call", "call_id": call.id, "name": call.name}
        for namespace in self._namespaces:
            name = call.name.removeprefix(namespace + NAMESPACE_SEPARATOR)
            if name != call.name:
                return item | {"namespace": namespace, "name": name}
        return item

    def _usage(self) -> Json:
        choice = self.reader.choice
        output_tokens = len(choice.new_token_ids)
        return {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": choice.reused_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reader.num_reasoning_tokens},
            "total_tokens": choice.prompt_tokens + output_tokens,
        }


def _item_id(block: Block) -> str:
    if block.call:
        return f"fc_{block.id}"
    return f"rs_{block.id}" if block.is_reasoning else f"msg_{block.id}"


def _text_kind(block: Block) -> str:
    if block.call:
        return "function_call_arguments"
    return "reasoning_text" if block.is_reasoning else "output_text"


def _format_part(block: Block) -> Json:
    if block.is_reasoning:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
