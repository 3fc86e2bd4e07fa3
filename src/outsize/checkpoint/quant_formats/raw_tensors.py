"""A checkpoint's tensors and settings as its maker left them, checked as they are taken."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import torch

from outsize.checkpoint.quant_formats.quant_grid import NumberEncoding, QuantGrid, Span
from outsize.checkpoint.stored_tensor import Extent
from outsize.errors import InputError

WORDS = (torch.int32,)
FLOATS = torch.float16, torch.bfloat16, torch.float32
FP8 = torch.float8_e4m3fn, torch.float8_e5m2
EXPONENTS = torch.uint8, torch.float8_e8m0fnu


def either(names: Iterable[object]) -> str:
    *others, last = (str(name).removeprefix("torch.") for name in names)
    return f"{', '.join(others)} or {last}" if others else last


def grid(shape: Sequence[int], span: Span) -> tuple[int, int]:
    """How many spans cover a matrix."""
    return -(-shape[0] // span[0]), -(-shape[1] // span[1])


def words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def reshaped(extent: Extent, *shape: int) -> Extent:
    return Extent.dense(extent.file, extent.offset, extent.dtype, shape)


class QuantConfig:
    """A `quantization_config`, or an object inside one."""

    def __init__(self, model: str, fields: Any, name: str = "quantization_config") -> None:
        self.model = model
        if not isinstance(fields, dict):
            raise self.invalid(name, fields)
        self.fields: dict[str, Any] = fields

    def invalid(self, name: str, value: object) -> InputError:
        return InputError(
            f"The quantization config of {self.model} is not valid: {name} is {value!r:.80}."
        )

    def unread(self, what: str, instead: str) -> InputError:
        return InputError(f"{self.model} is quantized with {what}, and outsize reads {instead}.")

    def inner(self, name: str) -> "QuantConfig":
        return QuantConfig(self.model, self.fields.get(name) or {}, name)

    def choice(
        self, method: str, name: str, allowed: Collection[Any], default: object = None
    ) -> Any:
        value = default if self.fields.get(name) is None else self.fields[name]
        value = value.lower() if isinstance(value, str) else value
        if type(value) not in (int, str):
            raise self.invalid(name, value)
        if value not in allowed:
            raise self.unread(f"{method} whose {name} is {value!s:.80}", either(allowed))
        return value

    def group_size(self, default: int = -1) -> int:
        """0 for one group of all the inputs."""
        size = default if self.fields.get("group_size") is None else self.fields["group_size"]
        if type(size) is not int or size < -1:
            raise self.invalid("group_size", size)
        return max(0, size)

    def block(self, name: str) -> Span | None:
        match self.fields.get(name):
            case None:
                return None
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
        raise self.invalid(name, self.fields[name])


class RawTensors:
    def __init__(self, model: str, extents: Mapping[str, Extent]) -> None:
        self.model, self.left = model, dict(extents)
        """Those that no matrix has taken."""
        self.orders: list[tuple[str, Extent, int]] = []
        """Each `g_idx` that is used, with its number of groups."""
        self.unused_orders: list[tuple[str, Extent, int]] = []
        """Each that the config says is in plain order, with its group size."""

    def stems(self, *endings: str) -> list[str]:
        return list(
            dict.fromkeys(
                key[: -len(end)] for key in self.left for end in endings if key.endswith(end)
            )
        )

    def take(
        self, key: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int | None]
    ) -> Extent:
        """It has one of `shapes`, if any are given. None stands for any size."""
        extent = self.left.pop(key, None)
        if extent is None:
            raise InputError(
                f"{self.model} lacks the tensor {key}, which its quantization calls for."
            )
        if extent.dtype not in dtypes:
            raise InputError(
                f"{extent.file} stores {key} as {either([extent.dtype])}; its quantization calls for {either(dtypes)}."
            )
        if (
            not extent.num_bytes
            or extent.num_bytes != prod(extent.shape) * extent.dtype.itemsize
            or _is_turned(extent)
        ):
            raise InputError(
                f"{extent.file} stores {key} empty or out of order, so it cannot be read in place."
            )
        if shapes and not any(_fits(extent.shape, shape) for shape in shapes):
            raise self.misshapen(key, extent, *shapes)
        return extent

    def misshapen(self, key: str, extent: Extent, *shapes: Sequence[int | None]) -> InputError:
        wanted = either(dict.fromkeys(str(list(shape)).replace("None", "any") for shape in shapes))
        return InputError(
            f"{key} has shape {list(extent.shape)} in {extent.file}, but its quantization calls for {wanted}."
        )

    def scales(
        self, key: str, extent: Extent, shape: Sequence[int], spans: Sequence[Span]
    ) -> QuantGrid:
        """For the first of `spans` that they fit. One for each row, or one in all, may lack dimensions."""
        stored = (*extent.shape, 1, 1)[: max(2, len(extent.shape))]
        for span in spans:
            if stored == grid(shape, span):
                code = (
                    NumberEncoding.EXPONENT if extent.dtype in EXPONENTS else NumberEncoding.PLAIN
                )
                return QuantGrid(reshaped(extent, *stored), span, code=code)
        raise self.misshapen(key, extent, *(grid(shape, span) for span in spans))

    def groups(self, key: str, inputs: int, count: int) -> Extent:
        extent = self.take(key, WORDS, [inputs])
        self.orders.append((key, extent, count))
        return extent


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(
        want in (None, size) for size, want in zip(shape, wanted, strict=True)
    )


def _is_turned(extent: Extent) -> bool:
    """A pickle can hold a transposed view."""
    strides = [
        stride for size, stride in zip(extent.shape, extent.strides, strict=True) if size > 1
    ]
    return strides != sorted(strides, reverse=True)
