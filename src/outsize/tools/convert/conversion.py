"""Plans a conversion from headers alone, and carries it out."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from outsize.backend.device import host
from outsize.checkpoint.atomic_io import copy_files, write_json, writing
from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.quantizer.scheme import quantized_formats, require_unquantized
from outsize.checkpoint.resolve import open_source
from outsize.checkpoint.safetensors_writer import SafetensorsWriter
from outsize.checkpoint.source import FORMATS
from outsize.checkpoint.stored_tensor import StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import BudgetError, InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model.adapter import Adapter
from outsize.model.config import read_config, stated_dtype
from outsize.model.meta_model import MetaModel
from outsize.model.saving import SIDE_FILES, labelled, saved_config
from outsize.model.weight_mapping import match_tensors
from outsize.model.weight_variants import typical_stored_dtype
from outsize.options import Options
from outsize.planner.inputs import MemoryUsage
from outsize.tools.convert.compressed_tensors import Compression
from outsize.tools.convert.contents import Contents
from outsize.tools.convert.tensor_copier import RUN_BYTES, LoraDelta, TensorCopier
from outsize.utils import host_limits
from outsize.utils.reporter import Reporter
from outsize.utils.units import KiB, MiB, format_size, parse_size, size_flag

_LATE_BYTES = (
    24 * MiB
)  # code that is first run while writing, a download's buffers, and saving a tokenizer
_BYTES_PER_EXTENT = 2 * KiB  # its place in each index, and in a header
_JITTER_BYTES = 8 * MiB  # between one start and the next
_SPARE_DISK_BYTES = 64 * MiB


class Conversion:
    def __init__(self, model: str | Path, options: Options, reporter: Reporter) -> None:
        self._options, self._reporter = options, reporter
        self._check_options()
        host.steady_allocator()
        self.source = open_source(model, options.download_dir, reporter)
        self._config = read_config(self.source)
        if not (index := self.source.index()):
            raise InputError(
                f"{self.source.name} has no weights ({FORMATS}), so there is nothing to convert."
            )
        require_unquantized(self.source.name, quantized_formats(index) if options.quantizes else [])
        self._dtype = self._choose_dtype(index)
        text_source = (
            open_source(options.tokenizer, options.download_dir, reporter)
            if options.tokenizer
            else None
        )
        self._tokenizer = Tokenizer(
            text_source or self.source, self._config, own=not text_source, random_weights=False
        )
        adapter = (
            Adapter(open_source(options.adapter, options.download_dir, reporter))
            if options.adapter
            else None
        )
        self._meta_model = MetaModel(
            self._config, self._dtype or torch.float32, adapter.lora if adapter else None
        )
        self._updates = self._read_updates(adapter) if adapter else {}
        self._take_contents(index)
        self._check_compression()
        if not self._tokenizer.exists:
            if text_source:
                raise InputError(self._tokenizer.files.absence())
            reporter.warn(f"The result will have no tokenizer. {self._tokenizer.files.absence()}")
        self.planned_peak = self._plan()

    def _check_options(self) -> None:
        if self._options.random_weights:
            raise InputError("--random-weights leaves nothing to convert.")
        used = dict.fromkeys(("ram", "disk", "tokenizer", "download_dir", "adapter", "quantize"))
        if unused := replace(self._options, **used, dtype="auto", device="auto").flags():  # type: ignore[arg-type]
            self._reporter.warn(f"Converting ignores {unused}.")

    def _read_updates(self, adapter: Adapter) -> dict[str, LoraDelta]:
        factors = match_tensors(
            self._meta_model, adapter.index, adapter.lora.names(), str(self._options.adapter)
        )
        updates = {}
        for module, (_, scale) in adapter.lora.modules.items():
            left, right = factors[f"{module}.lora_B.weight"], factors[f"{module}.lora_A.weight"]
            if isinstance(
                self._meta_model.places[f"{module}.weight"].module, Conv1D
            ):  # [inputs, outputs]
                left, right = right.transpose(0, 1), left.transpose(0, 1)
            updates[f"{module}.weight"] = LoraDelta(left, right, scale)
        return updates

    def _choose_dtype(self, index: dict[str, StoredTensor]) -> torch.dtype | None:
        """None leaves each tensor in its own, which a packed one has not."""
        if self._options.dtype != "auto":
            asked: torch.dtype = getattr(torch, self._options.dtype)
            return asked
        if any(
            isinstance(extent, PackedExtent)
            for stored in index.values()
            for extent in stored.extents
        ):
            return stated_dtype(self._config) or typical_stored_dtype(index) or torch.float32
        return None

    def _take_contents(self, index: dict[str, StoredTensor]) -> None:
        options = self._options
        self.contents = contents = Contents(
            self.source.name, self._meta_model, index, list(self._updates), self._dtype
        )
        self._compression = (
            Compression(self._meta_model, contents, options.quantize) if options.quantizes else None
        )
        self._tensors = self._compression.tensors() if self._compression else contents.tensors
        self.weights_bytes = sum(tensor.nbytes for tensor in self._tensors.values())

    def _check_compression(self) -> None:
        if not (compression := self._compression):
            return
        if not compression.matrices:
            raise InputError(
                f"{self.source.name} has no linear layer with a multiple of 32 inputs to quantize."
            )
        if left := compression.left:
            self._reporter.warn(
                f"{left[0]} and its like stay unquantized, since compressed-tensors holds only single matrices. "
                "--quantize on the other commands takes them too."
            )
        if any(matrix.transposed for matrix in compression.matrices.values()):
            self._reporter.warn(
                "Only outsize will read the result, since this model's matrices are transposed."
            )

    def _plan(self) -> MemoryUsage:
        index_bytes = _BYTES_PER_EXTENT * sum(
            len(stored.extents) for stored in self.contents.sources.values()
        )
        index_bytes *= 3 if self._compression else 1
        update_bytes = max((update.working_bytes for update in self._updates.values()), default=0)
        ram_bytes = host.resident_bytes() + _LATE_BYTES + RUN_BYTES + index_bytes + update_bytes
        small_bytes = self._tokenizer.files.max_saved_bytes() + index_bytes + MiB
        return MemoryUsage(
            max(ram_bytes, host.peak_resident_bytes()), (), self.weights_bytes + small_bytes
        )

    def require(self, folder: Path) -> None:
        """Raises unless the plan can be carried out, with `folder` as the place to write."""
        self._require_ram()
        self.source.check_space()
        needed_bytes, disk, name = (
            self.planned_peak.disk,
            shutil.disk_usage(folder),
            self.source.name,
        )
        asked = self._options.disk
        if asked is not None and needed_bytes > parse_size(
            asked, option="--disk", total_bytes=disk.total
        ):
            raise BudgetError(
                f"Converting {name} writes {format_size(needed_bytes)}; --disk is {asked}. "
                f"Give it --disk {size_flag(needed_bytes)}."
            )
        download_bytes = self.source.download_bytes() * (
            folder.stat().st_dev == self.source.path.stat().st_dev
        )
        if (total_bytes := needed_bytes + download_bytes + _SPARE_DISK_BYTES) > disk.free:
            amount = f"{format_size(total_bytes)} of disk" + " with its download" * bool(
                download_bytes
            )
            raise BudgetError(
                f"Converting {name} needs {amount}; {format_size(disk.free)} is free at --out. "
                "Free some, or choose another."
            )
        if host_limits.is_in_ram(folder):
            self._reporter.warn("Files at --out are kept in RAM, which --ram does not count.")

    def _require_ram(self) -> None:
        total_bytes, free_bytes = host_limits.ram_total_and_available()
        needed_bytes, asked = self.planned_peak.ram, self._options.ram
        ram_bytes = (
            needed_bytes
            if asked is None
            else parse_size(asked, option="--ram", total_bytes=total_bytes)
        )
        least = f"Converting {self.source.name} needs {format_size(needed_bytes)} of RAM, mostly for Python and torch"
        if needed_bytes > ram_bytes:
            flag = size_flag(needed_bytes + _JITTER_BYTES)
            raise BudgetError(f"{least}; --ram is {format_size(ram_bytes)}. Give it --ram {flag}.")
        if needed_bytes > (room_bytes := free_bytes + host.resident_bytes()):
            raise BudgetError(
                f"{least}; there is room for {format_size(room_bytes)}. End another program."
            )

    def write(self, folder: Path) -> MemoryUsage:
        """Returns the measured peak."""
        if self.source.download():
            self._take_contents(self.source.index())
        with writing(folder):
            self._write_weights(folder)
            self._write_text_files(folder)
        return MemoryUsage(
            host.peak_resident_bytes(), (), sum(path.stat().st_size for path in folder.iterdir())
        )

    def _write_weights(self, folder: Path) -> None:
        contents, compression = self.contents, self._compression
        packed = compression.matrices if compression else {}
        inputs = [
            *contents.sources.values(),
            *(t for u in self._updates.values() for t in (u.left, u.right)),
        ]
        with (
            WeightFiles(files_of(inputs)) as files,
            SafetensorsWriter(folder, self._tensors) as writer,
            self._reporter.progress("Converting", self.weights_bytes) as advance,
        ):
            mover, places = (
                TensorCopier(files, writer, advance),
                contents.match(labelled(contents.tensors) | writer.index),
            )
            for key in (key for key in contents.copied_keys() if key not in packed):
                mover.copy(key, contents.sources[key], writer.index[key])
            for name, update in self._updates.items():
                if contents.keys[name].extents[0].file not in packed:
                    mover.merge(name, contents.parameters[name], places[name], update)
            for key, matrix in packed.items():
                assert compression
                compression.write(key, mover, self._updates.get(matrix.parameter))

    def _write_text_files(self, folder: Path) -> None:
        self._tokenizer.save(folder)
        copy_files(self.source.path, SIDE_FILES, folder)
        if not (path := folder / "generation_config.json").exists():
            GenerationConfig.from_model_config(self._config).to_json_file(path)
        config = saved_config(self.source.config_fields(), self._meta_model, self._dtype)
        if self.contents.is_untied:
            for part in (config, config.get("text_config") or {}):
                part["tie_word_embeddings"] = False
        if self._compression:
            config["quantization_config"] = self._compression.config()
        write_json(folder / "config.json", config, 2)
