"""Reads a checkpoint's `quantization_config`, checking each setting as it is looked up."""

from collections.abc import Collection, Iterable
from typing import Any

from outsize.checkpoint.quant_formats.quant_grid import Span
from outsize.errors import InputError

ONE_GROUP = 0
"""The group size of a matrix whose inputs are all in one group."""


def join_with_or(choices: Iterable[object]) -> str:
    """Return "a, b or c", for a message. A dtype is named without its "torch."."""
    names = [str(choice).removeprefix("torch.") for choice in choices]
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} or {names[-1]}"


class QuantConfig:
    """A model's `quantization_config`, or the object called `name` inside one."""

    def __init__(self, model: str, fields: Any, name: str = "quantization_config") -> None:
        self.model = model
        if not isinstance(fields, dict):
            raise self.invalid(name, fields)
        self.fields: dict[str, Any] = fields

    def invalid(self, name: str, value: object) -> InputError:
        """Return the error to raise for a setting that makes no sense."""
        return InputError(
            f"The quantization config of {self.model} is not valid: {name} is {value!r:.80}."
        )

    def unsupported(self, found: str, supported: str) -> InputError:
        """Return the error to raise for a valid quantization that outsize does not read."""
        return InputError(f"{self.model} is quantized with {found}, and outsize reads {supported}.")

    def section(self, name: str) -> "QuantConfig":
        """Return the object called `name`, which is empty if it is absent."""
        return QuantConfig(self.model, self.fields.get(name) or {}, name)

    def variants(self) -> list["QuantConfig"]:
        """Return these settings, and each variant of them that `dynamic` gives to some matrices.

        A matrix's shapes tell which variant it has, so the patterns in `dynamic` are never run.
        """
        dynamic = self.section("dynamic")
        overrides = [dynamic.section(pattern).fields for pattern in dynamic.fields]
        return [self, *(QuantConfig(self.model, self.fields | each) for each in overrides)]

    def choice(
        self, method: str, name: str, allowed: Collection[Any], default: object = None
    ) -> Any:
        """Return a setting of `method` that must be one of `allowed`, ignoring case."""
        value = self._get(name, default)
        if isinstance(value, str):
            value = value.lower()
        if type(value) not in (int, str):
            raise self.invalid(name, value)
        if value not in allowed:
            raise self.unsupported(f"{method} whose {name} is {value!s:.80}", join_with_or(allowed))
        return value

    def group_size(self, default: int = ONE_GROUP) -> int:
        """Return how many inputs share a scale, or `ONE_GROUP`, which configs write as -1."""
        size = self._get("group_size", default)
        if type(size) is not int or size < -1:
            raise self.invalid("group_size", size)
        return ONE_GROUP if size == -1 else size

    def block_shape(self, name: str) -> Span | None:
        """Return the rows and columns that share a scale, or None if the setting is absent."""
        match self.fields.get(name):
            case None:
                return None
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.invalid(name, self.fields[name])

    def _get(self, name: str, default: object) -> Any:
        """Return a setting, or `default` if it is absent or null."""
        value = self.fields.get(name)
        return default if value is None else value
