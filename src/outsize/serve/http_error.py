"""An error that a client is told about, in the shape that OpenAI's clients expect."""

import json
from typing import Self

RETRY_AFTER_SECONDS = 2
_DEFAULT_ERROR_TYPE = "invalid_request_error"
_ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ERROR_CODES = {401: "invalid_api_key", 429: "queue_full"}


class HttpError(Exception):
    """Ends a request with an HTTP status. `field` names the part of the request at fault."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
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

    def as_json(self) -> str:
        """Return the body of the response."""
        is_too_long = self.status == 400 and "the context" in str(self)
        error = {
            "message": str(self),
            "type": _ERROR_TYPES.get(self.status, _DEFAULT_ERROR_TYPE),
            "param": self.field,
            "code": "context_length_exceeded" if is_too_long else _ERROR_CODES.get(self.status),
        }
        return json.dumps({"error": error})
