"""Run and train language models too large for the machine, inside a hard memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outsize.errors import BudgetError, InputError, OutsizeError

if TYPE_CHECKING:
    from outsize.api import Model, Plan, Result, load, plan
    from outsize.train.trainer import Trainer

__all__ = [
    "BudgetError",
    "InputError",
    "Model",
    "OutsizeError",
    "Plan",
    "Result",
    "Trainer",
    "load",
    "plan",
]


def __getattr__(name: str) -> Any:
    """Imports torch only on first use, so that `outsize --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'outsize' has no attribute {name!r}")
    return getattr(
        import_module("outsize.train.trainer" if name == "Trainer" else "outsize.api"), name
    )
