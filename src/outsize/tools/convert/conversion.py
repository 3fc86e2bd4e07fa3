"""Plans a conversion from the checkpoint's headers alone, and carries it out."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from transformers import GenerationConfig

from outsize.backend.device import host
from outsize.checkpoint.atomic_io import copy_files, write_json, writing
from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.quantizer.scheme import quantized_formats, require_unquantized
from outsize.checkpoint.resolve import open_source
from outsize.checkpoint.safetensors_writer import SafetensorsWriter
from outsize.checkpoint.source import FORMATS, CheckpointSource
from outsize.checkpoint.stored_tensor import StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model.adapter import Adapter
from outsize.model.config import read_config, stated_dtype
from outsize.model.meta_model import MetaModel
from outsize.model.saving import SIDE_FILES, labelled, saved_config
from outsize.model.weight_variants import typical_stored_dtype
from outsize.options import Options
from outsize.planner.inputs import MemoryUsage
from outsize.tools.convert.budget import require_disk, require_ram
from outsize.tools.convert.compressed_tensors import CompressedTensorsWriter
from outsize.tools.convert.lora_delta import LoraDelta, find_deltas
from outsize.tools.convert.output_tensors import OutputTensors
from outsize.tools.convert.tensor_copier import COPY_WORKING_BYTES, TensorCopier
from outsize.utils import host_limits
from outsize.utils.reporter import Reporter
from outsize.utils.units import KiB, MiB

# Code that is first run while writing, a download's buffers, and saving a tokenizer.
_LATE_RAM_BYTES = 24 * MiB
_BYTES_PER_EXTENT = 2 * KiB  # Its entry in each index, and in a header.
_TENSORS_PER_QUANTIZED_MATRIX = 3  # Its levels, its scales and its shape.
_CONFIG_FILES_BYTES = MiB


class Conversion:
    """Turns a checkpoint into standard safetensors, optionally cast, merged or quantized.

    Creating one reads no weights. Call `require`, and then `write`.
    """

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

        adapter = Adapter(self._open_source(options.adapter)) if options.adapter else None
        lora = adapter.lora if adapter else None
        self._meta_model = MetaModel(self._config, self._dtype or torch.float32, lora)
        self.source.check_tensors_used(self._meta_model.places)
        self._deltas: dict[str, LoraDelta] = {}
        if adapter:
            self._deltas = find_deltas(self._meta_model, adapter, str(options.adapter))

        self._choose_tensors(index)
        self._check_quantization()
        self._check_tokenizer()
        self.planned_peak = self._plan_peak()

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
        """Return the source's tensors by key, after checking that they can be converted."""
        index = self.source.index()
        if not index:
            raise InputError(
                f"{self.source.name} has no weights ({FORMATS}), so there is nothing to convert."
            )
        if self._options.quantizes:
            require_unquantized(self.source.name, quantized_formats(index))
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

    def _check_tokenizer(self) -> None:
        """Raise `InputError` if --tokenizer names none, and warn if the model itself has none."""
        if self._tokenizer.exists:
            return
        reason = self._tokenizer.files.absence()
        if self._options.tokenizer:
            raise InputError(reason)
        self._reporter.warn(f"The result will have no tokenizer. {reason}")

    def _choose_tensors(self, index: Mapping[str, StoredTensor]) -> None:
        """Work out the result's tensors, and where each comes from."""
        self._output = OutputTensors(
            self._meta_model,
            index,
            source_name=self.source.name,
            merged_names=list(self._deltas),
            dtype=self._dtype,
        )
        self._quantizer: CompressedTensorsWriter | None = None
        self._written_tensors = self._output.tensors
        if self._options.quantizes:
            self._quantizer = CompressedTensorsWriter(
                self._meta_model, self._output, self._options.quantize
            )
            self._written_tensors = self._quantizer.tensors()
        self.weights_bytes = sum(tensor.nbytes for tensor in self._written_tensors.values())

    def _check_quantization(self) -> None:
        """Raise `InputError` if --quantize would do nothing, and warn of what it cannot do."""
        quantizer = self._quantizer
        if quantizer is None:
            return
        if not quantizer.matrices:
            raise InputError(
                f"{self.source.name} has no linear layer with a multiple of 32 inputs to quantize."
            )
        if quantizer.unsupported_names:
            self._reporter.warn(
                f"{quantizer.unsupported_names[0]} and its like stay unquantized, since "
                "compressed-tensors holds only single matrices. "
                "--quantize on the other commands takes them too."
            )
        if any(matrix.is_transposed for matrix in quantizer.matrices.values()):
            self._reporter.warn(
                "Only outsize will read the result, since this model's matrices are transposed."
            )

    def _plan_peak(self) -> MemoryUsage:
        num_extents = sum(len(stored.extents) for stored in self._output.sources.values())
        index_bytes = _BYTES_PER_EXTENT * num_extents
        if self._quantizer:
            index_bytes *= _TENSORS_PER_QUANTIZED_MATRIX
        delta_bytes = max((delta.working_bytes for delta in self._deltas.values()), default=0)
        added_bytes = _LATE_RAM_BYTES + COPY_WORKING_BYTES + index_bytes + delta_bytes
        ram_bytes = host.resident_bytes() + added_bytes
        text_bytes = self._tokenizer.files.max_saved_bytes() + index_bytes + _CONFIG_FILES_BYTES
        return MemoryUsage(
            ram=max(ram_bytes, host.peak_resident_bytes()), disk=self.weights_bytes + text_bytes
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
            self._write_weights(folder)
            self._write_text_files(folder)
        disk_bytes = sum(path.stat().st_size for path in folder.iterdir())
        return MemoryUsage(ram=host.peak_resident_bytes(), disk=disk_bytes)

    def _write_weights(self, folder: Path) -> None:
        inputs = list(self._output.sources.values())
        for delta in self._deltas.values():
            inputs += [delta.left, delta.right]
        with (
            WeightFiles(files_of(inputs)) as files,
            SafetensorsWriter(folder, self._written_tensors) as writer,
            self._reporter.progress("Converting", self.weights_bytes) as advance,
        ):
            copier = TensorCopier(files, writer, advance)
            self._write_plain_tensors(copier)
            if self._quantizer:
                for key, matrix in self._quantizer.matrices.items():
                    self._quantizer.write(key, copier, self._deltas.get(matrix.parameter_name))

    def _write_plain_tensors(self, copier: TensorCopier) -> None:
        """Copy the tensors that are not quantized, and merge the adapter into those it changes."""
        output = self._output
        written = copier.writer.index
        quantized_keys = self._quantizer.matrices if self._quantizer else {}
        # The quantized keys are not in the written index, so placeholders stand in for them.
        targets = output.locate_parameters(labelled(output.tensors) | written)
        for key in output.copied_keys():
            if key not in quantized_keys:
                copier.copy(key, output.sources[key], written[key])
        for name, delta in self._deltas.items():
            key = output.parameter_keys[name].extents[0].file
            if key not in quantized_keys:
                copier.merge(name, output.parameters[name], targets[name], delta)

    def _write_text_files(self, folder: Path) -> None:
        """Write the tokenizer, the config and the model's other settings."""
        self._tokenizer.save(folder)
        copy_files(self.source.path, SIDE_FILES, folder)
        generation_config_path = folder / "generation_config.json"
        if not generation_config_path.exists():
            GenerationConfig.from_model_config(self._config).to_json_file(generation_config_path)
        config = saved_config(self.source.config_fields(), self._meta_model, self._dtype)
        if self._output.is_untied:
            config["tie_word_embeddings"] = False
            if config.get("text_config"):
                config["text_config"]["tie_word_embeddings"] = False
        if self._quantizer:
            config["quantization_config"] = self._quantizer.config()
        write_json(folder / "config.json", config, indent=2)
