"""Retries requests to the hub for as long as it asks, and explains those that fail."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from threading import Event
from typing import TypeVar

import httpx2
from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers

from outsize.errors import InputError, first_line
from outsize.utils.reporter import Reporter
from outsize.utils.units import format_seconds

TIMEOUT_SECONDS = 30
_BACKOFF_SECONDS = (0, 1, 2, 4, 8)
"""The wait before each further attempt, unless the server asks for a longer one."""
_MAX_WAIT_SECONDS = 600
"""The hub counts requests in windows of five minutes, so it never asks for more than this."""
_ROUNDING_SECONDS = 1
"""The headers give whole seconds, so the limit may last this much longer than they say."""

Result = TypeVar("Result")


class Backoff:
    """Counts one request's failures in a row, and waits after each."""

    def __init__(self, reporter: Reporter, cancelled: Event | None = None) -> None:
        self._reporter = reporter
        self._cancelled = cancelled or Event()
        self._num_failures = 0

    def reset(self) -> None:
        """Forget the failures so far."""
        self._num_failures = 0

    def wait(self, error: httpx2.HTTPError) -> bool:
        """Wait until the request may be sent again. Return False if it should not be."""
        if self._num_failures == len(_BACKOFF_SECONDS) or not _is_worth_retrying(error):
            return False
        seconds: float = _BACKOFF_SECONDS[self._num_failures]
        self._num_failures += 1
        asked_seconds = _asked_wait_seconds(error)
        if asked_seconds > _MAX_WAIT_SECONDS:
            return False
        if asked_seconds > 0:
            duration = format_seconds(asked_seconds)
            self._reporter.warn(f"The hub is limiting requests. Waiting {duration}, as it asks.")
            seconds = max(seconds, asked_seconds + _ROUNDING_SECONDS)
        return not self._cancelled.wait(seconds)


def with_retries(request: Callable[[], Result], reporter: Reporter) -> Result:
    """Call `request` until the server stops being busy. A network that is down fails at once."""
    backoff = Backoff(reporter)
    while True:
        try:
            return request()
        except httpx2.HTTPError as error:
            is_unreachable = isinstance(error, httpx2.ConnectError | httpx2.TimeoutException)
            if is_unreachable or not backoff.wait(error):
                raise


def _status(error: httpx2.HTTPError) -> int | None:
    response = getattr(error, "response", None)
    return None if response is None else int(response.status_code)


def _is_worth_retrying(error: httpx2.HTTPError) -> bool:
    """Return whether the network or the server failed, rather than the request being refused."""
    status = _status(error)
    if status is None:
        return True
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS


def _asked_wait_seconds(error: httpx2.HTTPError) -> float:
    """Return the wait that a response's RateLimit or Retry-After header asks for, or else 0."""
    response = getattr(error, "response", None)
    if response is None:
        return 0
    rate_limit = parse_ratelimit_headers(response.headers)
    if rate_limit and rate_limit.remaining == 0:
        return float(rate_limit.reset_in_seconds)
    retry_after = response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return max(0, mktime_tz(date) - time.time()) if date else 0


def describe_failure(error: httpx2.HTTPError) -> str:
    """Return a clause that says why a request failed."""
    status = _status(error)
    if status is None:
        return first_line(error).rstrip(".")
    if status != HTTPStatus.TOO_MANY_REQUESTS:
        return f"the hub answered {status}"
    asked_seconds = _asked_wait_seconds(error)
    duration = f" for the next {format_seconds(asked_seconds)}" if asked_seconds else ""
    return f"the hub is limiting requests{duration} (`hf auth login` raises the limit)"


@contextmanager
def explain_hub_errors(repo: str, revision: str) -> Iterator[None]:
    """Turn the errors of the hub's client into `InputError`s that say what to do."""
    name = repo if revision == constants.DEFAULT_REVISION else f"{repo}@{revision}"
    not_here = f"{name} is not a folder here or in the download cache"
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated. Ask for access at {constants.ENDPOINT}/{repo}, "
            "then run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{repo} is not a folder here, and the hub has no such model. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{repo} has no branch, tag or commit named {revision}. Check the spelling."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise InputError(f"{not_here}, and HF_HUB_OFFLINE is set.") from None
    except errors.HfHubHTTPError as error:
        if _is_worth_retrying(error):
            raise InputError(
                f"{not_here}, and {describe_failure(error)}. Try again later."
            ) from None
        raise InputError(
            f"{name} is not a folder here, and {describe_failure(error)} for it. "
            "Check the spelling, or run `hf auth login` if it is private or gated."
        ) from None
    except httpx2.HTTPError as error:
        raise InputError(
            f"{not_here}, and {constants.ENDPOINT} cannot be reached ({first_line(error)}). "
            "Check the network."
        ) from None
