"""Runs several calls of a model's own forward side by side, pausing each where we choose.

All greenlets of a thread share its grad mode, its autocast state and its CUDA stream.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from greenlet import getcurrent, greenlet


@contextmanager
def pausable(functions: Iterable[Callable[[], Any]]) -> Iterator[list[greenlet]]:
    """Wrap each function in a greenlet, which `switch` starts or resumes.

    `switch` returns what the function passed to `pause`, or at last its result. Functions that an
    error left paused are unwound when the block ends, so that they free their tensors.
    """
    greenlets = [greenlet(function) for function in functions]
    with ExitStack() as stack:
        for each in greenlets:
            stack.callback(each.throw)
        yield greenlets


def pause(value: object) -> Any:
    """Hand `value` to whoever called `pausable`, and return what it resumes this function with."""
    caller = getcurrent().parent
    assert caller is not None, "pause is called only inside a pausable function"
    return caller.switch(value)
