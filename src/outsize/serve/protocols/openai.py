"""The parts of a response that OpenAI's chat completions and text completions have in common."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from outsize.serve.choice import Choice
from outsize.serve.parsed_request import Json, ParsedRequest
from outsize.serve.protocols.openai_fields import CommonFields
from outsize.serve.served_model import ServedModel


class OpenAICompletion(ParsedRequest):
    """Formats a response's envelope and its usage. A subclass formats each choice.

    The choices come in order of their prompts, with `n` for each.
    """

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    """The `object` field of a whole response."""
    event_object: ClassVar[str]
    """The `object` field of a stream's events."""

    def __init__(self, fields: CommonFields, served: ServedModel) -> None:
        self.is_streamed = fields.stream
        self._served = served
        self._choices_per_prompt = fields.n
        self._streams_usage = bool(fields.stream_options.include_usage)
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
            "object": self.event_object if self.is_streamed else self.response_object,
        }
        self._fully_sent: set[int] = set()

    @abstractmethod
    def format_choice(self, index: int, choice: Choice) -> Json:
        """Return the whole of a choice that has ended, without its `index`."""

    @abstractmethod
    def format_updates(self, index: int, choice: Choice, has_ended: bool) -> list[Json]:
        """Return what a choice has gained since the last call, with one item for each event.

        If it `has_ended`, the last item has its finish reason.
        """

    def response(self, choices: Sequence[Choice]) -> Json:
        """Return the whole response."""
        formatted = [
            {"index": index} | self.format_choice(index, choice)
            for index, choice in enumerate(choices)
        ]
        return self._envelope | {"choices": formatted, "usage": self._usage(choices)}

    def new_events(self, choices: Sequence[Choice]) -> Iterator[Json]:
        """Yield an event for each update of each choice, and at the end any for the usage."""
        if len(self._fully_sent) == len(choices):
            return
        for index, choice in enumerate(choices):
            if index in self._fully_sent:
                continue
            # It is read once, and before the text, since the engine's thread may end it meanwhile.
            has_ended = choice.has_ended
            if has_ended:
                self._fully_sent.add(index)
            defaults = {"index": index, "logprobs": None, "finish_reason": None}
            for update in self.format_updates(index, choice, has_ended):
                yield self._envelope | {"choices": [defaults | update]}
        if self._streams_usage and len(self._fully_sent) == len(choices):
            yield self._envelope | {"choices": [], "usage": self._usage(choices)}

    def _usage(self, choices: Sequence[Choice]) -> Json:
        first_of_each_prompt = choices[:: self._choices_per_prompt]
        prompt_tokens = sum(choice.prompt_tokens for choice in first_of_each_prompt)
        cached_tokens = sum(choice.reused_tokens for choice in first_of_each_prompt)
        completion_tokens = sum(len(choice.new_token_ids) for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
