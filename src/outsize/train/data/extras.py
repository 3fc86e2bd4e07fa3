"""Imports the optional packages that only some kinds of data need."""

import importlib
from typing import Any

from outsize.errors import InputError, first_line


def import_extra(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or raise an error that says which of outsize's extras installs it.

    `purpose` starts the error's sentence, as in "Reading a.parquet".
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"{purpose} needs {package} ({first_line(error)}). Run: pip install 'outsize[{extra}]'"
        ) from None
