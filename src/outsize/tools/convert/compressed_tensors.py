"""Writes the blocks' matrices in compressed-tensors' packed form, with the levels and scales of Q8_0 or Q4_0."""

from math import prod
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from outsize.checkpoint.quantizer.encode import BLOCK_VALUES, round_blocks
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.model.lora import linear_modules
from outsize.model.meta_model import MetaModel
from outsize.model.saving import meta
from outsize.model.tracing.matrix_kinds import is_kept_exact
from outsize.tools.convert.contents import Contents
from outsize.tools.convert.tensor_copier import LoraDelta, TensorCopier

_BITS = {"int8": 8, "int4": 4}


class _Matrix(NamedTuple):
    parameter: str
    part: Extent
    """Where it lies in that."""
    transposed: bool


class Compression:
    """The form holds 2-D tensors of linear layers, so experts that are stored as one stack are `left` as they are."""

    def __init__(self, meta_model: MetaModel, contents: Contents, quantize: str) -> None:
        self._contents, self._bits = contents, _BITS[quantize]
        self.matrices: dict[str, _Matrix] = {}
        """By key."""
        self.left: list[str] = []
        linears, decoder = (
            linear_modules(meta_model.model),
            set(meta_model.model.get_decoder().modules()),
        )
        blocks = tuple(f"{name}." for name, block in meta_model.blocks.items() if block in decoder)
        for name, keys in contents.keys.items():
            module, attribute, tensor = meta_model.places[name]
            is_linear = attribute == "weight" and name.removesuffix(".weight") in linears
            is_experts = tensor.ndim == 3 and "experts" in name
            transposed = isinstance(module, Conv1D)
            if not (is_linear or is_experts) or not name.startswith(blocks) or is_kept_exact(name):
                continue
            if not all(map(self._is_whole_matrix, keys.extents)):
                self.left.append(name)
            elif not any(
                part.shape[-1 - transposed] % BLOCK_VALUES or part.shape[-1] % 8
                for part in keys.extents
            ):
                self.matrices |= {
                    part.file: _Matrix(name, part, transposed) for part in keys.extents
                }
        own = {matrix.parameter for matrix in self.matrices.values()}
        others = [
            key
            for key, tensor in contents.tensors.items()
            if tensor.ndim == 2 and key not in self.matrices
        ]
        others += [
            f"{name}.weight"
            for name in linears
            if f"{name}.weight" not in own and ".lora_" not in name
        ]
        self._ignored = sorted(
            {key.removesuffix(".weight") for key in others if key.endswith(".weight")}
        )

    def _is_whole_matrix(self, part: Extent) -> bool:
        shape = self._contents.tensors[part.file].shape
        is_as_stored = part.shape[-2:] == shape and part.strides[-1] == 1 and not part.origin[-1]
        return is_as_stored and prod(part.shape) == prod(shape) and part.file.endswith(".weight")

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        for key, tensor in self._contents.tensors.items():
            if not (matrix := self.matrices.get(key)):
                tensors[key] = tensor
                continue
            (rows, columns), (down, across) = tensor.shape, _block(matrix.transposed)
            tensors[f"{key}_packed"] = meta((rows, columns * self._bits // 32), torch.int32)
            tensors[f"{key}_scale"] = meta((rows // down, columns // across), torch.float16)
            tensors[f"{key}_shape"] = meta((2,), torch.int64)
        return tensors

    def config(self) -> dict[str, Any]:
        weights = {"num_bits": self._bits, "type": "int", "symmetric": True, "dynamic": False}
        by_rows = {
            "targets": ["Linear"],
            "weights": weights | {"strategy": "group", "group_size": BLOCK_VALUES},
        }
        groups: dict[str, Any] = {"group_0": by_rows}
        if transposed := [
            key.removesuffix(".weight")
            for key, matrix in self.matrices.items()
            if matrix.transposed
        ]:
            by_columns = weights | {"strategy": "block", "block_structure": _block(True)}
            groups["group_1"] = {"targets": transposed, "weights": by_columns}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": self._ignored,
        }

    def write(self, key: str, mover: TensorCopier, update: LoraDelta | None) -> None:
        """`update` is of the whole parameter."""
        (_, part, transposed), source = self.matrices[key], self._contents.sources[key]
        if update:
            update = LoraDelta(
                update.left.narrow(0, part.origin[0], part.shape[0]), update.right, update.scale
            )

        def put(suffix: str, row: int, values: torch.Tensor) -> None:
            target: StoredTensor = mover.writer.index[f"{key}_{suffix}"]
            mover.writer.write_run(target, row * target.shape[-1], values.flatten())
            mover.advance(values.nbytes)

        down = _block(transposed)[0]
        for row, values in mover.rows(source, update, down):
            values = values.T.contiguous() if transposed else values
            scales, levels = (
                each.view(len(values), -1) for each in round_blocks(key, f"Q{self._bits}_0", values)
            )
            scales, levels = (scales.T, levels.T.contiguous()) if transposed else (scales, levels)
            packed = levels ^ 128 if self._bits == 8 else levels[:, ::2] | levels[:, 1::2] << 4
            put("packed", row, packed.view(torch.int32))
            put("scale", row // down, scales)
        put("shape", 0, torch.tensor(source.shape))


def _block(transposed: bool) -> tuple[int, int]:
    return (BLOCK_VALUES, 1) if transposed else (1, BLOCK_VALUES)
