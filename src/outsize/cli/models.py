"""`outsize models`: lists the models on this machine, or removes one."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from outsize.checkpoint.hub_cache import cache_root
from outsize.checkpoint.model_store import ModelStore, StoredModel
from outsize.cli.terminal import Terminal
from outsize.errors import InputError, OutsizeError
from outsize.utils.host_limits import cache_folder
from outsize.utils.units import format_size


def models(
    download_dir: Path | None, scratch: Path | None, remove: str | None, *, yes: bool, as_json: bool
) -> None:
    """List every store's models, or delete the one that `remove` names."""
    scratch = (scratch or cache_folder()).expanduser().absolute()
    store = ModelStore(cache_root(download_dir), scratch)
    try:
        removed = [] if remove is None else [_remove(store, remove, yes=yes)]
        stored = store.models()
    except OSError as error:
        raise InputError(f"Cannot use {error.filename}: {error.strerror}.") from None

    if as_json:
        report = {
            "models": [asdict(model) for model in stored],
            "removed": [asdict(model) for model in removed],
        }
        print(json.dumps(report))
    elif removed:
        print(f"Removed {removed[0].name} ({format_size(removed[0].bytes)})")
    else:
        _print_table(stored)


def _remove(store: ModelStore, name: str, *, yes: bool) -> StoredModel:
    model = store.find_removable(name)
    terminal = Terminal()
    if not yes:
        _confirm_removal(model, terminal)
    store.remove(model, terminal)
    return model


def _confirm_removal(model: StoredModel, terminal: Terminal) -> None:
    """Raise unless the user agrees. Unlike a slow job, a deletion never goes ahead unasked."""
    description = f"{model.name} ({format_size(model.bytes)})"
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"There is no terminal to ask on. Add --yes to remove {description}.")
    terminal.console.print(f"Remove {description}? [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise OutsizeError("Nothing was removed.")


def _print_table(stored: list[StoredModel]) -> None:
    if not stored:
        print("No models are stored on this machine. `outsize pull MODEL` downloads one.")
        return
    name_columns = max(len(model.name) for model in stored)
    for model in stored:
        size = format_size(model.bytes)
        print(f"{model.name:{name_columns}}  {size:>9}  {model.store:7}  {model.note}".rstrip())
    print(f"{format_size(sum(model.bytes for model in stored))} in all")
