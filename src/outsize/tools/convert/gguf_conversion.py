"""Converts a checkpoint to one GGUF file, which llama.cpp and Ollama run."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch

from outsize.checkpoint.gguf import tokenizer_keys, writing
from outsize.checkpoint.gguf.config import model_keys
from outsize.checkpoint.gguf.description import Fields
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.generation import generation_keys
from outsize.checkpoint.gguf.settings import Keys
from outsize.checkpoint.gguf.tensors import ParameterWriter, text_model_names
from outsize.checkpoint.quantizer.scheme import QuantScheme, quantized_formats
from outsize.checkpoint.stored_tensor import Shape, StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.inference.generation_config import eos_token_ids
from outsize.model.config import stated_dtype
from outsize.model.weight_mapping import match_tensors
from outsize.model.weight_variants import typical_stored_dtype
from outsize.tools.convert.conversion import Conversion, FormatOverheads
from outsize.tools.convert.gguf_check import check_same_model
from outsize.tools.convert.gguf_tensors import GgufParameter, GgufTensorWriter, choose_entry
from outsize.utils.integers import round_up

GGUF_FILE = "model.gguf"

_MTP_TENSOR = re.compile(r"(^|\.)mtp\.|\.eh_proj\.")
_ALIGNMENT_BYTES = 32
_HEADER_BYTES_PER_TOKEN = 128  # With its merges.
_HEADER_BYTES_PER_TENSOR = 128
_COPIES_OF_THE_HEADER = 4
_FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 7, "BF16": 32}
"""llama.cpp's number for a file whose matrices are mostly in each format."""
_QUANTIZATION_VERSION = 2


class GgufConversion(Conversion):
    """Writes `GGUF_FILE`, and a Modelfile for Ollama beside it."""

    @cached_property
    def _fields(self) -> Fields:
        return writing.all_fields(self._config.get_text_config(decoder=True))

    @cached_property
    def _family(self) -> GgufFamily:
        return writing.family_of_config(self.source.name, self._fields)

    def _choose_tensors(self, index: Mapping[str, StoredTensor]) -> None:
        writers = self._find_writers()
        sources = match_tensors(self._meta_model, index, writers, self.source.name)
        self._parameters = [
            GgufParameter(name, stored, writers[name], self._deltas.get(name))
            for name, stored in sources.items()
        ]
        self._setting_tensors = writing.setting_tensors(self._fields, self._family)
        shapes: dict[str, Shape] = {
            name: (len(values),) for name, values in self._setting_tensors.items()
        }
        for parameter in self._parameters:
            shapes |= parameter.shapes()
        dtype = self._dtype or typical_stored_dtype(index) or stated_dtype(self._config)
        if dtype not in (torch.float16, torch.bfloat16):
            dtype = torch.float32
        scheme = QuantScheme.asked(self._options.quantize) if self._options.quantizes else None
        self._entries = {
            name: choose_entry(name, shape, dtype, scheme) for name, shape in shapes.items()
        }
        self._bytes_by_format = Counter[str]()
        for shape, block_format in self._entries.values():
            num_bytes = block_format.stored_bytes(torch.Size(shape).numel())
            self._bytes_by_format[block_format.name] += num_bytes
        self.weights_bytes = self._bytes_by_format.total()

    def _find_writers(self) -> dict[str, ParameterWriter]:
        """Return the writer of each of the text model's parameters. A tied head needs none."""
        places = self._meta_model.places
        ties = self._meta_model.ties()
        writers = {}
        for name, text_name in text_model_names(places).items():
            is_copy = ties[name][0] != name and name not in self._deltas
            if not places[name].is_saved or is_copy or ".lora_" in name:
                continue
            writer = ParameterWriter.find(text_name, self._family, self._fields)
            if writer is None:
                raise InputError(
                    f"{self.source.name} has {name}, for which a GGUF of "
                    f"{self._family.architecture} has no place."
                )
            writers[name] = writer
        return writers

    def _check(self, index: Mapping[str, StoredTensor]) -> None:
        name = self.source.name
        if not self._tokenizer.exists:
            raise InputError(f"A GGUF holds its tokenizer. {self._tokenizer.files.absence()}")
        text_config = self._config.get_text_config(decoder=True)
        check_same_model(name, text_config, self._family, self._entries)
        self._text_keys = self._describe_text()

        if text_config is not self._config:
            self._reporter.warn("The GGUF will hold only the text model.")
        if any(_MTP_TENSOR.search(key) for key in index):
            self._reporter.warn("The GGUF will not hold the layers for multi-token prediction.")
        if not self._options.quantizes:
            return
        if not any(entry.format.dtype is None for entry in self._entries.values()):
            raise InputError(f"{name} has no matrix with a multiple of 32 inputs to quantize.")
        if formats := quantized_formats(index):
            self._reporter.warn(
                f"{name} is quantized already ({formats[0]}), and rounding it again loses more. "
                "The unquantized model would give a better file."
            )

    def _describe_text(self) -> Keys:
        """Return the keys for the tokenizer, the chat template and the defaults for sampling."""
        backend = self._tokenizer.backend
        generation_config = self.source.generation_config()
        if metadata := self._tokenizer.files.gguf_metadata:
            keys = tokenizer_keys.copied_tokenizer_keys(metadata)
        else:
            keys = tokenizer_keys.tokenizer_keys(
                backend,
                self._fields["vocab_size"],
                eos_token_ids(generation_config, self._config, self._tokenizer),
                is_gemma_4=self._family.architecture == "gemma4",
            )
        keys |= tokenizer_keys.chat_template_keys(backend.chat_template)
        return keys | generation_keys(generation_config)

    def _overheads(self) -> FormatOverheads:
        header_bytes = _HEADER_BYTES_PER_TOKEN * self._fields["vocab_size"]
        header_bytes += _HEADER_BYTES_PER_TENSOR * len(self._entries)
        piece_bytes = max(parameter.working_bytes for parameter in self._parameters)
        return FormatOverheads(piece_bytes + _COPIES_OF_THE_HEADER * header_bytes, header_bytes)

    def _write_files(self, folder: Path) -> None:
        inputs = [parameter.source for parameter in self._parameters]
        for delta in self._deltas.values():
            inputs += [delta.left, delta.right]
        with WeightFiles(files_of(inputs)) as files:
            self._write_gguf(folder / GGUF_FILE, files)
        (folder / "Modelfile").write_text(f"FROM ./{GGUF_FILE}\n")

    def _write_gguf(self, path: Path, files: WeightFiles) -> None:
        architecture = self._family.architecture
        keys = self._keys()
        for parameter in self._parameters:
            if parameter.writer.key:
                integers = torch.empty(parameter.source.shape, dtype=torch.int64)
                files.load(parameter.source, integers)
                keys[f"{architecture}.{parameter.writer.key}"] = integers.numpy().astype("uint64")
        header = writing.write_header(path, architecture, keys, self._entries)
        with (
            path.open("r+b") as file,
            self._reporter.progress("Converting", self.weights_bytes) as advance,
        ):
            last = header.tensors[-1]
            file.truncate(round_up(last.offset + last.num_bytes, _ALIGNMENT_BYTES))
            writer = GgufTensorWriter(file, header, advance)
            for name, values in self._setting_tensors.items():
                writer.append({name: torch.tensor(values, dtype=torch.float32)})
            for parameter in self._parameters:
                for tensors in parameter.pieces(files):
                    writer.append(tensors)

    def _keys(self) -> Keys:
        # The embedding keeps 8 bits, and may outweigh a small model's 4-bit matrices.
        [(main_format, _)] = self._bytes_by_format.most_common(1)
        if "Q4_0" in self._bytes_by_format:
            main_format = "Q4_0"
        return {
            "general.type": "model",
            "general.name": Path(self.source.name).name.removesuffix(".gguf") or "model",
            "general.file_type": _FILE_TYPES[main_format],
            "general.quantization_version": _QUANTIZATION_VERSION,
            **model_keys(self._fields, self._family),
            **self._text_keys,
        }
