"""Run language models too large for the machine, inside a hard memory budget."""

from typing import TYPE_CHECKING, Any

from outsize.errors import BudgetError, InputError, OutsizeError

if TYPE_CHECKING:
    from outsize.api import Model, Plan, Result, load, plan

__all__ = ["BudgetError", "InputError", "Model", "OutsizeError", "Plan", "Result", "load", "plan"]


def __getattr__(name: str) -> Any:
    """Imports torch only on first use, so that `outsize --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'outsize' has no attribute {name!r}")
    from outsize import api

    return getattr(api, name)
