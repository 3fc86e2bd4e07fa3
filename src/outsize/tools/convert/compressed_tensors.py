"""Writes the blocks' matrices in the packed form of compressed-tensors.

The levels and scales are those of GGML's Q8_0 or Q4_0.
"""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from outsize.checkpoint.quantizer.encode import BLOCK_VALUES, round_blocks
from outsize.checkpoint.stored_tensor import Extent
from outsize.model.lora import linear_modules
from outsize.model.meta_model import MetaModel
from outsize.model.saving import meta
from outsize.model.tracing.matrix_kinds import is_kept_exact
from outsize.tools.convert.lora_delta import LoraDelta
from outsize.tools.convert.output_tensors import OutputTensors
from outsize.tools.convert.tensor_copier import TensorCopier

_BITS = {"int8": 8, "int4": 4}
_WORD_BITS = 32  # The levels are packed into int32.
_COLUMN_MULTIPLE = 8  # So that a row of 4-bit levels fills whole words.


class QuantizedMatrix(NamedTuple):
    """A stored matrix that is to be quantized."""

    parameter_name: str
    extent: Extent
    """Where it lies in that parameter. Its `file` is the matrix's key."""
    is_transposed: bool
    """Whether it is [inputs, outputs], as a Conv1D's weight is."""


class CompressedTensorsWriter:
    """Chooses the matrices to quantize, and describes and writes their packed tensors.

    The format holds only the 2-D weights of linear layers, so experts that are stored as one stack
    are left as they are.
    """

    def __init__(self, meta_model: MetaModel, output: OutputTensors, quantize: str) -> None:
        self._output = output
        self._bits = _BITS[quantize]
        self._linear_weights = [f"{name}.weight" for name in linear_modules(meta_model.model)]
        self.matrices: dict[str, QuantizedMatrix] = {}
        """The matrices to quantize, by key."""
        self.unsupported_names: list[str] = []
        """The parameters that would be quantized if they were stored as single matrices."""
        for name in self._find_candidates(meta_model):
            is_transposed = isinstance(meta_model.places[name].module, Conv1D)
            extents = output.parameter_keys[name].extents
            if not all(self._is_whole_matrix(extent) for extent in extents):
                self.unsupported_names.append(name)
            elif all(_has_whole_blocks(extent, is_transposed) for extent in extents):
                for extent in extents:
                    self.matrices[extent.file] = QuantizedMatrix(name, extent, is_transposed)

    def _find_candidates(self, meta_model: MetaModel) -> list[str]:
        """Return the weights of the decoder blocks' linear layers and experts, less exact ones."""
        decoder_modules = set(meta_model.model.get_decoder().modules())
        block_prefixes = tuple(
            f"{name}." for name, block in meta_model.blocks.items() if block in decoder_modules
        )
        linear_weights = set(self._linear_weights)
        names = []
        for name in self._output.parameter_keys:
            is_experts = meta_model.places[name].meta.ndim == 3 and "experts" in name
            is_matmul_weight = name in linear_weights or is_experts
            if is_matmul_weight and name.startswith(block_prefixes) and not is_kept_exact(name):
                names.append(name)
        return names

    def _is_whole_matrix(self, extent: Extent) -> bool:
        """Return whether a parameter uses all of a stored weight, neither transposed nor fused."""
        key = extent.file
        stored_shape = self._output.tensors[key].shape
        return (
            key.endswith(".weight")
            and extent.shape[-2:] == stored_shape
            and prod(extent.shape) == prod(stored_shape)
            and extent.strides[-1] == 1
            and extent.origin[-1] == 0
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return a meta tensor for each key of the result, with three for a quantized matrix."""
        tensors = {}
        for key, tensor in self._output.tensors.items():
            matrix = self.matrices.get(key)
            if matrix is None:
                tensors[key] = tensor
                continue
            num_rows, num_columns = tensor.shape
            block_rows, block_columns = _block_shape(matrix.is_transposed)
            packed_shape = (num_rows, num_columns * self._bits // _WORD_BITS)
            scale_shape = (num_rows // block_rows, num_columns // block_columns)
            tensors[f"{key}_packed"] = meta(packed_shape, torch.int32)
            tensors[f"{key}_scale"] = meta(scale_shape, torch.float16)
            tensors[f"{key}_shape"] = meta((2,), torch.int64)
        return tensors

    def config(self) -> dict[str, Any]:
        """Return the `quantization_config` of the result's config.json."""
        weights = {"num_bits": self._bits, "type": "int", "symmetric": True, "dynamic": False}
        along_rows = weights | {"strategy": "group", "group_size": BLOCK_VALUES}
        groups: dict[str, Any] = {"group_0": {"targets": ["Linear"], "weights": along_rows}}
        transposed_modules = [
            key.removesuffix(".weight")
            for key, matrix in self.matrices.items()
            if matrix.is_transposed
        ]
        if transposed_modules:
            block_shape = _block_shape(is_transposed=True)
            along_columns = weights | {"strategy": "block", "block_structure": block_shape}
            groups["group_1"] = {"targets": transposed_modules, "weights": along_columns}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": self._ignored_modules(),
        }

    def _ignored_modules(self) -> list[str]:
        """Return the modules whose matrices stay plain, by both their keys and their names."""
        plain_weights = set()
        for key, tensor in self._output.tensors.items():
            if tensor.ndim == 2 and key.endswith(".weight") and key not in self.matrices:
                plain_weights.add(key)
        quantized_names = {matrix.parameter_name for matrix in self.matrices.values()}
        for name in self._linear_weights:
            if name not in quantized_names and ".lora_" not in name:
                plain_weights.add(name)
        return sorted(weight.removesuffix(".weight") for weight in plain_weights)

    def write(self, key: str, copier: TensorCopier, delta: LoraDelta | None) -> None:
        """Quantize and write one matrix, after adding its rows of the parameter's `delta`."""
        matrix = self.matrices[key]
        source = self._output.sources[key]
        if delta:
            origin = matrix.extent.origin
            first_expert = origin[0] if len(origin) == 3 else 0
            delta = replace(delta, first_expert=first_expert, first_row=origin[-2])
        block_rows, _ = _block_shape(matrix.is_transposed)
        for first_row, values in copier.read_rows(source, delta, row_multiple=block_rows):
            scales, levels = self._quantize(key, values, matrix.is_transposed)
            copier.write_rows(f"{key}_packed", first_row, self._pack(levels))
            copier.write_rows(f"{key}_scale", first_row // block_rows, scales)
        copier.write_rows(f"{key}_shape", 0, torch.tensor(source.shape))

    def _quantize(
        self, key: str, values: torch.Tensor, is_transposed: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the scales of some rows, and a byte for each level. This overwrites `values`."""
        if is_transposed:  # A block runs along the inputs.
            values = values.T.contiguous()
        scales, levels = round_blocks(key, f"Q{self._bits}_0", values)
        scales = scales.view(len(values), -1)
        levels = levels.view(len(values), -1)
        if is_transposed:
            return scales.T, levels.T.contiguous()
        return scales, levels

    def _pack(self, levels: torch.Tensor) -> torch.Tensor:
        """Pack each row's levels into words, as unsigned numbers with the first in the low bits."""
        if self._bits == 8:
            unsigned = levels ^ 128  # Q8_0's levels are in two's complement.
            return unsigned.view(torch.int32)
        pairs = levels[:, ::2] | (levels[:, 1::2] << 4)
        return pairs.view(torch.int32)


def _block_shape(is_transposed: bool) -> tuple[int, int]:
    """Return the rows and columns that share one scale."""
    return (BLOCK_VALUES, 1) if is_transposed else (1, BLOCK_VALUES)


def _has_whole_blocks(extent: Extent, is_transposed: bool) -> bool:
    """Return whether a matrix divides into blocks and into packed words with nothing left over."""
    num_rows, num_columns = extent.shape[-2:]
    num_inputs = num_rows if is_transposed else num_columns
    return num_inputs % BLOCK_VALUES == 0 and num_columns % _COLUMN_MULTIPLE == 0
