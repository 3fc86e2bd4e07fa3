"""The keys and values in a GGUF's header, with their types checked as they are looked up."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from outsize.errors import InputError

MAGIC = b"GGUF"
"""The first bytes of every file."""

NUMBER_FORMATS = {
    0: "<B",
    1: "<b",
    2: "<H",
    3: "<h",
    4: "<I",
    5: "<i",
    6: "<f",
    7: "<?",
    10: "<Q",
    11: "<q",
    12: "<d",
}
"""The `struct` format of each of GGUF's numeric value types."""
STRING_TYPE = 8
ARRAY_TYPE = 9

STRING_LENGTH = struct.Struct("<Q")
"""What precedes the bytes of each string."""

REQUIRED: Any = object()
"""The default of a key that must be present."""

MAX_COUNT = 1 << 20
"""No real model has more of anything, such as heads or hidden units, except tokens of context."""


@dataclass(frozen=True)
class GgufArray:
    """An array that stays as its bytes, since a vocabulary takes ten times as much as strings."""

    item_type: int
    count: int
    data: bytes = field(repr=False)
    offset: int = 0
    """Where `data` starts in the file."""

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        if self.item_type == STRING_TYPE:
            return self._iter_strings()
        return (
            number for (number,) in struct.iter_unpack(NUMBER_FORMATS[self.item_type], self.data)
        )

    def _iter_strings(self) -> Iterator[str]:
        position = 0
        for _ in range(self.count):
            (num_bytes,) = STRING_LENGTH.unpack_from(self.data, position)
            start = position + STRING_LENGTH.size
            position = start + num_bytes
            yield self.data[start:position].decode(errors="replace")


@dataclass(frozen=True)
class GgufMetadata:
    """The metadata of the file at `path`. A key that is missing or unusable raises `InputError`."""

    path: str
    values: dict[str, Any]

    def get(self, key: str, value_type: type, default: Any = REQUIRED) -> Any:
        """Return a value of exactly `value_type`, except that an int will do for a float."""
        if key not in self.values:
            if default is REQUIRED:
                raise InputError(f"{self.path} lacks {key}, which its model needs.")
            return default
        value = self.values[key]
        is_int_for_float = type(value) is int and value_type is float
        if type(value) is not value_type and not is_int_for_float:
            raise self.invalid(key)
        return value

    def count(self, key: str, default: Any = REQUIRED, limit: int = MAX_COUNT) -> int:
        """Return an integer from 1 to `limit`."""
        value: int = self.get(key, int, default)
        if not 0 < value <= limit:
            raise self.invalid(key)
        return value

    def array(self, key: str, *, of_strings: bool = False, length: int | None = None) -> GgufArray:
        """Return an array of numbers, or of strings. It must have `length`, if that is given."""
        array: GgufArray = self.get(key, GgufArray)
        has_strings = array.item_type == STRING_TYPE
        if has_strings != of_strings or length not in (None, array.count):
            raise self.invalid(key)
        return array

    def invalid(self, key: str) -> InputError:
        """Return the error to raise for a key whose value cannot be used."""
        value = self.values.get(key, 0)
        found = f"a list of {value.count:,}" if isinstance(value, GgufArray) else repr(value)[:40]
        return InputError(f"{self.path} has {found} as its {key}, which outsize cannot use.")
