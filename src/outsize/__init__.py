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
    """Import a public name, and torch with it, on first use. That keeps `--help` instant."""
    if name not in __all__:
        raise AttributeError(f"module 'outsize' has no attribute {name!r}")
    module_name = "outsize.train.trainer" if name == "Trainer" else "outsize.api"
    return getattr(import_module(module_name), name)
