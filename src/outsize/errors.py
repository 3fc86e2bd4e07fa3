"""The failures that a user can act on. Each carries the exit code of the command."""

_MAX_QUOTED_CHARACTERS = 300


class OutsizeError(Exception):
    """A job could not go on, for a reason that the message names."""

    exit_code = 1


class InputError(OutsizeError, ValueError):
    """A model, file, prompt or option cannot be used as given."""

    exit_code = 2


class FieldError(InputError):
    """One field of a request to the server cannot be used as given."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class BudgetError(OutsizeError):
    """The job cannot fit. It is raised before any weight is read or downloaded."""

    exit_code = 3


class ReportedElsewhere(OutsizeError):
    """The job has failed, and another rank has printed the message."""

    def __init__(self, exit_code: int) -> None:
        super().__init__("Another rank has said why the job ended.")
        self.exit_code = exit_code


def first_line(error: BaseException) -> str:
    """Return the first paragraph of another library's error, as one line to quote in a message."""
    first_paragraph = str(error).split("\n\n")[0]
    line = " ".join(first_paragraph.split())
    return line[:_MAX_QUOTED_CHARACTERS] or type(error).__name__
