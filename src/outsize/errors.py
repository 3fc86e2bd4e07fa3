"""The failures that a user can act on. Each carries the exit code of the command."""


class OutsizeError(Exception):
    """A job could not go on, for a reason that the message names."""

    exit_code = 1


class InputError(OutsizeError, ValueError):
    """A model, file, prompt or option cannot be used as given."""

    exit_code = 2


class FieldError(InputError):
    """A field of a request to the server."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field, self.problem = field, problem


class BudgetError(OutsizeError):
    """The job cannot fit. Raised before any weight is read or downloaded."""

    exit_code = 3


class ReportedElsewhere(OutsizeError):
    """A failure whose message another rank has printed."""

    def __init__(self, exit_code: int) -> None:
        super().__init__("Another rank has said why the job ended.")
        self.exit_code = exit_code


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of our messages."""
    text = " ".join(str(error).split("\n\n")[0].split())
    return text[:300] or type(error).__name__
