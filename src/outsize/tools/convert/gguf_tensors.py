"""Decides which tensors a GGUF has, and writes their values a few MiB at a time."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import IO

import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockFormat
from outsize.checkpoint.gguf.header import GgufHeader
from outsize.checkpoint.gguf.tensors import ParameterWriter
from outsize.checkpoint.gguf.writing import INTEGER_TENSORS, TensorEntry, may_be_rounded
from outsize.checkpoint.quantizer.encode import encode_tile
from outsize.checkpoint.quantizer.scheme import MatrixKind, QuantScheme
from outsize.checkpoint.stored_tensor import Shape, StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.checkpoint.write_back import SyncingWriter
from outsize.tools.convert.lora_delta import LoraDelta
from outsize.tools.convert.tensor_copier import require_no_overflow
from outsize.utils.integers import round_down
from outsize.utils.reporter import Advance

_PIECE_VALUES = 1 << 20
"""How many values are in memory at a time, unless a rule needs more of them together."""
_COPIES_OF_A_PIECE = 3  # As it is read, as a rule reorders it, and made contiguous.
_EXPERT_STACK = re.compile(r"\bexperts\.\w+$")


@dataclass(frozen=True)
class GgufParameter:
    """One of the model's parameters, on its way into a GGUF."""

    name: str
    source: StoredTensor
    writer: ParameterWriter
    delta: LoraDelta | None

    @property
    def piece_length(self) -> int:
        """How many indices of the first dimension are converted at once."""
        length, *other_sizes = self.source.shape
        multiple = self.writer.rule.row_multiple(self.writer.fields)
        if _EXPERT_STACK.search(self.name):
            multiple = 1
        if multiple is None or not other_sizes:
            return length
        fitting = round_down(_PIECE_VALUES // prod(other_sizes), multiple)
        return min(length, max(multiple, fitting))

    @property
    def working_bytes(self) -> int:
        """The RAM that a piece takes while it is converted."""
        num_values = self.piece_length * prod(self.source.shape[1:])
        return _COPIES_OF_A_PIECE * num_values * torch.float32.itemsize

    def shapes(self) -> dict[str, Shape]:
        """Return the shape of each tensor that it becomes."""
        tensors = self.writer.write(torch.empty(self.source.shape, device="meta"))
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def pieces(self, files: WeightFiles) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the next rows of each of those tensors in float32, with any adapter merged in."""
        length = self.source.shape[0]
        delta = self.delta
        factors = [_load(files, factor) for factor in (delta.left, delta.right)] if delta else []
        for start in range(0, length, self.piece_length):
            count = min(self.piece_length, length - start)
            values = _load(files, self.source.narrow(0, start, count))
            if delta:
                left, right = factors
                rows = slice(start, start + count)
                if values.ndim == 2:
                    values.addmm_(left[rows], right, alpha=delta.scale)
                else:
                    values.baddbmm_(left[rows], right[rows], alpha=delta.scale)
            yield self.writer.write(values)


def _load(files: WeightFiles, stored: StoredTensor) -> torch.Tensor:
    values = torch.empty(stored.shape)
    files.load(stored, values)
    return values


def choose_entry(
    name: str, shape: Shape, dtype: torch.dtype, scheme: QuantScheme | None
) -> TensorEntry:
    """Return how to store a tensor: in the scheme's format if it can be, or else in `dtype`."""
    if name.endswith(INTEGER_TENSORS):
        return TensorEntry(shape, FORMATS["I32"])
    if not may_be_rounded(name, shape):
        return TensorEntry(shape, FORMATS["F32"])
    kind = MatrixKind("block" if name.startswith("blk.") else "outer")
    quantized = scheme.format_of(name, kind, shape) if scheme else None
    plain = next(each for each in FORMATS.values() if each.dtype == dtype)
    return TensorEntry(shape, quantized or plain)


class GgufTensorWriter:
    """Fills in the values of a file that has `header`. Each tensor's rows must come in order."""

    def __init__(self, file: IO[bytes], header: GgufHeader, advance: Advance) -> None:
        self._file = file
        self._writer = SyncingWriter(file)
        self._advance = advance
        self._formats = {tensor.name: tensor.format for tensor in header.tensors}
        self._offsets = {tensor.name: tensor.offset for tensor in header.tensors}

    def append(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Write the next rows of some tensors, which are overwritten on the way."""
        for name, values in tensors.items():
            rows = values.reshape(-1, values.shape[-1])
            self._file.seek(self._offsets[name])
            for tile in rows.split(max(1, _PIECE_VALUES // rows.shape[1])):
                data = _encode(name, tile.contiguous(), self._formats[name])
                self._writer.write(data.numpy().data)
                self._advance(len(data))
            self._offsets[name] = self._file.tell()


def _encode(name: str, rows: torch.Tensor, block_format: BlockFormat) -> torch.Tensor:
    """Return the bytes of some float32 rows in a format."""
    if block_format.dtype:
        values = rows.flatten()
        rounded = values.to(block_format.dtype)
        require_no_overflow(name, values, rounded)
        return rounded.view(torch.uint8)
    num_blocks = rows.shape[1] // block_format.num_values
    blocks = torch.empty((len(rows), num_blocks, block_format.num_bytes), dtype=torch.uint8)
    encode_tile(name, block_format.name, rows, blocks)
    return blocks.flatten()
