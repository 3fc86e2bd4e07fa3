"""Lets a bundled config stand in for a checkpoint that is gated, withdrawn or out of reach."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from outsize.checkpoint.resolve import open_source
from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError
from outsize.options import Options
from outsize.planner.catalog.models import KnownModel, find_model
from outsize.utils.reporter import Reporter


class BundledSource(CheckpointSource):
    """A model from the catalog, which has a config and no files."""

    def __init__(self, known: KnownModel) -> None:
        super().__init__(known.name, Path(__file__).parent)
        self._known = known

    def names(self) -> Collection[str]:
        """Return no file names."""
        return ()

    def config_fields(self) -> dict[str, Any]:
        """Return the catalog's config."""
        return self._known.config_fields()


def open_for_planning(
    model: str | Path, options: Options, reporter: Reporter, *, is_elsewhere: bool
) -> CheckpointSource:
    """Open a model that will only be planned, for which the catalog's config is enough.

    The hub is not asked about a well-known, unquantized model that is named without its owner, or
    whose job is for another machine (`is_elsewhere`).
    """
    known = _find_in_catalog(model)
    has_owner = "/" in str(model)
    if known and not known.quantization and (is_elsewhere or not has_owner):
        return BundledSource(known)
    try:
        return open_source(model, options.download_dir, reporter)
    except InputError as error:
        if not known:
            raise
        reporter.warn(f"{error} This plan is for the bundled dimensions of {known.entry}.")
        return BundledSource(known)


def _find_in_catalog(model: str | Path) -> KnownModel | None:
    """Return the catalog's entry for `model`, unless it is or looks like a path."""
    name = str(model)
    if isinstance(model, Path) or name.startswith((".", "/", "~")) or Path(name).exists():
        return None
    return find_model(name)
