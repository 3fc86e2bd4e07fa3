"""An error that a client is told about, in the shape that its API's clients expect."""

from typing import Any, Self

RETRY_AFTER_SECONDS = 2

_ANTHROPIC_PATH = "/v1/messages"
_DEFAULT_ERROR_TYPE = "invalid_request_error"
_OPENAI_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 429: "queue_full"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class HttpError(Exception):
    """Ends a request with an HTTP status. `field` names the part of the request at fault.

    `is_too_long` tells an agent that a shorter history would help.
    """

    def __init__(
        self, status: int, message: str, field: str | None = None, *, is_too_long: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.is_too_long = is_too_long
        self.asks_for_password = True
        """Whether a 401 has a browser open its own dialog for the key."""

    @classmethod
    def queue_full(cls) -> Self:
        """Return the error for a request that the server has no room to keep waiting."""
        return cls(429, "The queue is full. Try again shortly.")

    @property
    def is_retryable(self) -> bool:
        """Return whether the same request may succeed later."""
        return self.status in (429, 503)

    @property
    def headers(self) -> dict[str, str]:
        """Return the headers that go with the status."""
        if self.status == 401:
            scheme = "Basic" if self.asks_for_password else "Bearer"
            return {"www-authenticate": f'{scheme} realm="outsize"'}
        if self.is_retryable:
            return {"retry-after": str(RETRY_AFTER_SECONDS)}
        return {}

    def body_for(self, path: str) -> dict[str, Any]:
        """Return the body of the response to a request for `path`."""
        return self.anthropic_body() if path.startswith(_ANTHROPIC_PATH) else self.openai_body()

    def openai_body(self) -> dict[str, Any]:
        """Return the error as OpenAI's API writes it."""
        code = "context_length_exceeded" if self.is_too_long else _OPENAI_CODES.get(self.status)
        error_type = _OPENAI_TYPES.get(self.status, _DEFAULT_ERROR_TYPE)
        error = {"message": str(self), "type": error_type, "param": self.field, "code": code}
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        """Return the error as Anthropic's API writes it."""
        # That API has no codes, and its clients look for these words.
        message = f"prompt is too long. {self}" if self.is_too_long else str(self)
        error_type = _ANTHROPIC_TYPES.get(self.status, _DEFAULT_ERROR_TYPE)
        return {"type": "error", "error": {"type": error_type, "message": message}}
