"""Plans a conversion from the checkpoint's headers alone, and carries it out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from outsize.backend.device import host
from outsize.checkpoint.atomic_io import writing
from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.resolve import open_source
from outsize.checkpoint.source import FORMATS, CheckpointSource
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model.adapter import Adapter
from outsize.model.config import read_config, stated_dtype
from outsize.model.meta_model import MetaModel
from outsize.model.weight_variants import typical_stored_dtype
from outsize.options import Options
from outsize.planner.inputs import MemoryUsage
from outsize.tools.convert.budget import require_disk, require_ram
from outsize.tools.convert.lora_delta import LoraDelta, find_deltas
from outsize.tools.convert.tensor_copier import COPY_WORKING_BYTES
from outsize.utils import host_limits
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

# Code that is first run while writing, a download's buffers, and saving a tokenizer.
_LATE_RAM_BYTES = 24 * MiB


class FormatOverheads(NamedTuple):
    """What writing one format takes, beyond the weights and the buffers that copy them."""

    ram_bytes: int
    disk_bytes: int


class Conversion(ABC):
    """Writes a checkpoint in a subclass's format, optionally cast, merged or quantized.

    Creating one reads no weights. Call `require`, and then `write`.
    """

    weights_bytes: int
    """The size of the tensors that will be written."""

    def __init__(self, model: str | Path, options: Options, reporter: Reporter) -> None:
        self._options = options
        self._reporter = reporter
        self._check_options()
        host.steady_allocator()
        self.source = self._open_source(model)
        self._config = read_config(self.source)
        index = self._read_index()
        self._dtype = self._choose_dtype(index)
        self._tokenizer = self._open_tokenizer()

        adapter = None
        if options.adapter:
            adapter = Adapter(self._open_source(options.adapter), self._config)
        lora = adapter.lora if adapter else None
        self._meta_model = MetaModel(self._config, self._dtype or torch.float32, lora)
        self.source.check_tensors_used(self._meta_model.places)
        self._deltas: dict[str, LoraDelta] = {}
        if adapter:
            self._deltas = find_deltas(self._meta_model, adapter, str(options.adapter))

        self._choose_tensors(index)
        self._check(index)
        self.planned_peak = self._plan_peak()

    @abstractmethod
    def _choose_tensors(self, index: Mapping[str, StoredTensor]) -> None:
        """Work out the result's tensors, and where each comes from. Set `weights_bytes`."""

    @abstractmethod
    def _check(self, index: Mapping[str, StoredTensor]) -> None:
        """Raise `InputError` if the result cannot be as it was asked for, and warn of any loss."""

    @abstractmethod
    def _overheads(self) -> FormatOverheads:
        """Return what the format adds to the plan."""

    @abstractmethod
    def _write_files(self, folder: Path) -> None:
        """Write the result. The source's weights are local."""

    def _check_options(self) -> None:
        """Refuse random weights, and warn of options that a conversion has no use for."""
        if self._options.random_weights:
            raise InputError("--random-weights leaves nothing to convert.")
        # With the options that are used back at their defaults, only the others show as flags.
        unused_options = replace(
            self._options,
            ram=None,
            disk=None,
            tokenizer=None,
            download_dir=None,
            adapter=None,
            quantize="none",
            dtype="auto",
            device="auto",
        )
        if flags := unused_options.flags():
            self._reporter.warn(f"Converting ignores {flags}.")

    def _open_source(self, name: str | Path) -> CheckpointSource:
        return open_source(name, self._options.download_dir, self._reporter)

    def _read_index(self) -> dict[str, StoredTensor]:
        """Return the source's tensors by key, or raise `InputError` if it has none."""
        index = self.source.index()
        if not index:
            raise InputError(
                f"{self.source.name} has no weights ({FORMATS}), so there is nothing to convert."
            )
        return index

    def _choose_dtype(self, index: dict[str, StoredTensor]) -> torch.dtype | None:
        """Return the dtype to write, or None to leave each tensor in its own."""
        if self._options.dtype != "auto":
            requested: torch.dtype = getattr(torch, self._options.dtype)
            return requested
        extents = (extent for stored in index.values() for extent in stored.extents)
        if any(isinstance(extent, PackedExtent) for extent in extents):
            # A packed tensor has no dtype of its own to keep.
            return stated_dtype(self._config) or typical_stored_dtype(index) or torch.float32
        return None

    def _open_tokenizer(self) -> Tokenizer:
        name = self._options.tokenizer
        source = self._open_source(name) if name else self.source
        return Tokenizer(source, self._config, own=not name, random_weights=False)

    def _plan_peak(self) -> MemoryUsage:
        overheads = self._overheads()
        delta_bytes = max((delta.working_bytes for delta in self._deltas.values()), default=0)
        added_bytes = _LATE_RAM_BYTES + COPY_WORKING_BYTES + overheads.ram_bytes + delta_bytes
        ram_bytes = host.resident_bytes() + added_bytes
        return MemoryUsage(
            ram=max(ram_bytes, host.peak_resident_bytes()),
            disk=self.weights_bytes + overheads.disk_bytes,
        )

    def require(self, folder: Path) -> None:
        """Raise `BudgetError` unless the plan can be carried out, writing into `folder`."""
        require_ram(self.planned_peak.ram, self._options.ram, self.source.name)
        self.source.check_space()
        require_disk(self.planned_peak.disk, self._options.disk, self.source, folder)
        if host_limits.is_in_ram(folder):
            self._reporter.warn("Files at --out are kept in RAM, which --ram does not count.")

    def write(self, folder: Path) -> MemoryUsage:
        """Download the source if it is remote, write the result, and return the measured peak."""
        if self.source.download():  # The index then points at the local files.
            self._choose_tensors(self.source.index())
        with writing(folder):
            self._write_files(folder)
        disk_bytes = sum(path.stat().st_size for path in folder.iterdir())
        return MemoryUsage(ram=host.peak_resident_bytes(), disk=disk_bytes)
