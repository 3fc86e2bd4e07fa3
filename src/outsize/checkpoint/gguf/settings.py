"""The kinds of setting, each of which pairs some of a GGUF's keys with fields of a config.json.

Keys are without the architecture's name: `block_count` stands for `llama.block_count`. A default
is what llama.cpp assumes where a file has no such key.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.metadata import MAX_COUNT, REQUIRED

Keys = dict[str, Any]
"""Keys of a GGUF, with their values. A value of None is not written."""


class Setting(ABC):
    """Something about a model that a GGUF and a config.json each state in their own way."""

    @abstractmethod
    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Return the fields that the file gives. `fields` has those of the earlier settings."""

    def write(self, fields: Fields) -> Keys:
        """Return the keys that stand for a config's fields."""
        return {}

    def write_tensors(self, fields: Fields) -> dict[str, list[float]]:
        """Return the values of any tensors that stand for a config's fields."""
        return {}


@dataclass(frozen=True)
class Count(Setting):
    """A positive integer. With a default of None or 0, the file may also say 0 for that."""

    key: str
    field: str
    default: int | None = REQUIRED
    limit: int = MAX_COUNT

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Read the key, or take the default."""
        if not self.default and gguf.get(self.key, int, 0) == 0:
            return {self.field: self.default}
        return {self.field: gguf.count(self.key, self.default, self.limit)}

    def write(self, fields: Fields) -> Keys:
        """Write the field, unless it is None."""
        return {self.key: fields.get(self.field)}


@dataclass(frozen=True)
class Number(Setting):
    """A positive float. With a default of None, the file may also say 0 for that."""

    key: str
    field: str
    default: float | None = REQUIRED

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Read the key, or take the default."""
        if self.default is None and gguf.get(self.key, float, 0) == 0:
            return {self.field: None}
        return {self.field: gguf.positive(self.key, self.default)}

    def write(self, fields: Fields) -> Keys:
        """Write the field as a float, unless it is None."""
        value = fields.get(self.field)
        return {self.key: None if value is None else float(value)}


@dataclass(frozen=True)
class Flag(Setting):
    """A boolean."""

    key: str
    field: str
    default: bool = False

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Read the key, or take the default."""
        return {self.field: gguf.get(self.key, bool, self.default)}

    def write(self, fields: Fields) -> Keys:
        """Write the field."""
        return {self.key: bool(fields[self.field])}


@dataclass(frozen=True)
class FixedField(Setting):
    """A field that has no key, since llama.cpp has its value in its code."""

    field: str
    value: Any

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Return the value."""
        return {self.field: self.value}


@dataclass(frozen=True)
class FixedKey(Setting):
    """A key that has no field, since transformers has its value in its code.

    `value` may be a function of the fields.
    """

    key: str
    value: Any

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Raise `InputError` if the file has any other value."""
        expected = self.write(fields)[self.key]
        if isinstance(expected, float):
            found = gguf.positive(self.key, expected)
        else:
            found = gguf.get(self.key, type(expected), expected)
        if found != expected:
            raise gguf.invalid(self.key)
        return {}

    def write(self, fields: Fields) -> Keys:
        """Write the value."""
        return {self.key: self.value(fields) if callable(self.value) else self.value}


@dataclass(frozen=True)
class HasTensor(Setting):
    """A boolean field that a file states by having a tensor whose name ends in `suffix`."""

    field: str
    suffix: str

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Look for the tensor."""
        return {self.field: gguf.has_tensor(self.suffix)}


@dataclass(frozen=True)
class LayerKinds(Setting):
    """A list of what each layer is, out of two kinds, for which a file has a flag or a period.

    A period of 4 means three layers of the kind `if_true`, and then one of the kind `if_false`.
    """

    key: str
    field: str
    if_true: Any
    if_false: Any
    default_period: int
    period_key: str | None = None
    """The key of the period, if that is not `key` too."""

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Read the flags or, if there are none, the period."""
        num_layers = fields["num_hidden_layers"]
        if gguf.is_array(self.key):
            flags = gguf.per_layer(self.key, num_layers)
        else:
            period = gguf.count(self.period_key or self.key, self.default_period)
            flags = [(layer + 1) % period != 0 for layer in range(num_layers)]
        return {self.field: [self.if_true if flag else self.if_false for flag in flags]}

    def write(self, fields: Fields) -> Keys:
        """Write a flag for each layer."""
        kinds = fields[self.field][: fields["num_hidden_layers"]]
        return {self.key: [kind == self.if_true for kind in kinds]}


@dataclass(frozen=True)
class Computed(Setting):
    """A setting that takes a function in each direction, with the signatures of `Setting`'s."""

    reader: Callable[[GgufDescription, Fields], Fields]
    writer: Callable[[Fields], Keys] | None = None

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Call `reader`."""
        return self.reader(gguf, fields)

    def write(self, fields: Fields) -> Keys:
        """Call `writer`, if there is one."""
        return self.writer(fields) if self.writer else {}
