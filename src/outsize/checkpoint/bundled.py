"""A bundled config in the place of a checkpoint that is gated, withdrawn or out of reach."""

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
    def __init__(self, known: KnownModel) -> None:
        super().__init__(known.name, Path(__file__).parent)
        self._known = known

    def names(self) -> Collection[str]:
        return ()

    def config_fields(self) -> dict[str, Any]:
        return self._known.config_fields()


def open_for_planning(
    model: str | Path, options: Options, reporter: Reporter, *, is_elsewhere: bool
) -> CheckpointSource:
    """For a job on another machine, a well-known model needs no word from the hub."""
    name = str(model)
    is_path = isinstance(model, Path) or name.startswith((".", "/", "~")) or Path(name).exists()
    known = None if is_path else find_model(name)
    if known and not known.quantization and (is_elsewhere or "/" not in name):
        return BundledSource(known)
    try:
        source = open_source(model, options.download_dir, reporter)
    except InputError as error:
        if not known:
            raise
        reporter.warn(f"{error} This plan is for the bundled dimensions of {known.entry}.")
        return BundledSource(known)
    return source
