"""Imports the packages that only some kinds of data need."""

import importlib
from typing import Any

from outsize.errors import InputError, first_line


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]} ({first_line(error)}). Run: pip install 'outsize[{extra}]'"
        ) from None
