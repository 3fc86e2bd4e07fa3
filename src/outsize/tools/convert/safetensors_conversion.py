"""Converts a checkpoint to standard safetensors, which `from_pretrained` loads."""

from collections.abc import Mapping
from pathlib import Path

from transformers import GenerationConfig

from outsize.checkpoint.atomic_io import copy_files, write_json
from outsize.checkpoint.quantizer.scheme import quantized_formats, require_unquantized
from outsize.checkpoint.safetensors_writer import SafetensorsWriter
from outsize.checkpoint.stored_tensor import StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.model.saving import SIDE_FILES, labelled, saved_config
from outsize.tools.convert.compressed_tensors import CompressedTensorsWriter
from outsize.tools.convert.conversion import Conversion, FormatOverheads
from outsize.tools.convert.output_tensors import OutputTensors
from outsize.tools.convert.tensor_copier import TensorCopier
from outsize.utils.units import KiB, MiB

_BYTES_PER_EXTENT = 2 * KiB  # Its entry in each index, and in a header.
_TENSORS_PER_QUANTIZED_MATRIX = 3  # Its levels, its scales and its shape.
_CONFIG_FILES_BYTES = MiB


class SafetensorsConversion(Conversion):
    """Writes shards under the source's own keys, with the config and the tokenizer."""

    def _choose_tensors(self, index: Mapping[str, StoredTensor]) -> None:
        if self._options.quantizes:
            require_unquantized(self.source.name, quantized_formats(index))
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

    def _check(self, index: Mapping[str, StoredTensor]) -> None:
        self._check_quantization()
        self._check_tokenizer()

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

    def _check_tokenizer(self) -> None:
        """Raise `InputError` if --tokenizer names none, and warn if the model itself has none."""
        if self._tokenizer.exists:
            return
        reason = self._tokenizer.files.absence()
        if self._options.tokenizer:
            raise InputError(reason)
        self._reporter.warn(f"The result will have no tokenizer. {reason}")

    def _overheads(self) -> FormatOverheads:
        num_extents = sum(len(stored.extents) for stored in self._output.sources.values())
        index_bytes = _BYTES_PER_EXTENT * num_extents
        if self._quantizer:
            index_bytes *= _TENSORS_PER_QUANTIZED_MATRIX
        text_bytes = self._tokenizer.files.max_saved_bytes() + _CONFIG_FILES_BYTES
        return FormatOverheads(ram_bytes=index_bytes, disk_bytes=text_bytes + index_bytes)

    def _write_files(self, folder: Path) -> None:
        self._write_weights(folder)
        self._write_text_files(folder)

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
