"""The interface between the request handler and each API in protocols/."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from outsize.errors import FieldError
from outsize.serve.choice import Choice
from outsize.serve.http_error import HttpError
from outsize.serve.limits import ServerLimits
from outsize.serve.served_model import ServedModel
from outsize.utils.units import format_size

Json = dict[str, Any]


class ParsedRequest(ABC):
    """A request that has been understood: its cost, its choices, and the format of its response.

    A subclass's constructor is a `RequestParser`. It adds up the two sizes, and calls
    `require_fits`. It should keep as little of the body as it can, since the request may wait.
    """

    is_streamed = False
    ends_with_done = True
    """Whether a stream's last event is `[DONE]`."""
    request_bytes = 0
    """The RAM that this object holds."""
    response_bytes = 0
    """The most RAM that its choices and its response will take."""

    @abstractmethod
    def make_choices(self) -> list[Choice]:
        """Return what the engine is to run. It is called once `response_bytes` are reserved."""

    @abstractmethod
    def response(self, choices: Sequence[Choice]) -> Json:
        """Return the whole response of a request that is not streamed. All choices have ended."""

    def opening_events(self) -> list[Json]:
        """Return the events that a stream starts with, before the request waits for its turn."""
        return []

    def keep_alive_event(self) -> Json | None:
        """Return the event for a stream that has nothing to say, or None for a comment."""
        return None

    def error_event(self, error: HttpError) -> Json:
        """Return the event that ends a stream which has failed."""
        return error.openai_body()

    def new_events(self, choices: Sequence[Choice]) -> Iterator[Json]:
        """Yield the events that a streamed request has gained since the last call."""
        raise NotImplementedError

    def require_fits(self, limits: ServerLimits) -> None:
        """Refuse a request that could never be admitted, rather than leave it to wait."""
        if self.request_bytes > limits.request_pool_bytes:
            raise FieldError(
                "prompt", "the prompts are too many tokens for one request. Send fewer at a time."
            )
        if self.response_bytes > limits.response_pool_bytes:
            raise FieldError(
                "max_tokens",
                f"the answers could take {format_size(self.response_bytes)}, "
                f"and the budget leaves {format_size(limits.response_pool_bytes)}. "
                "Lower it, n, logprobs or the prompts' number.",
            )


RequestParser = Callable[[Json, ServedModel], ParsedRequest]
"""Checks and tokenizes a request's body, and raises `FieldError` if anything is wrong with it."""
