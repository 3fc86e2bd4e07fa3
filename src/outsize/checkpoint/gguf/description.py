"""All that a GGUF says about its model, from which a config is made."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from outsize.checkpoint.gguf.header import GgufTensor
from outsize.checkpoint.gguf.metadata import MAX_COUNT, REQUIRED, GgufArray, GgufMetadata
from outsize.errors import InputError

Fields = dict[str, Any]
"""Fields of a config.json."""

MAX_CONTEXT_TOKENS = 1 << 31


@dataclass(frozen=True)
class GgufDescription:
    """A model's metadata and tensors.

    Its methods take keys without the architecture's name: `block_count` for `llama.block_count`.
    """

    metadata: GgufMetadata
    tensors: Mapping[str, GgufTensor]
    read_floats: Callable[[GgufTensor], list[float]]
    """Reads the values of a small F32 tensor."""
    used: set[str] = field(default_factory=set)
    """The full names of the keys and tensors that have been read, so that the rest can be found."""

    @property
    def architecture(self) -> str:
        """llama.cpp's name for the model's family."""
        name: str = self.metadata.get("general.architecture", str)
        return name

    def full_key(self, key: str) -> str:
        """Return `key` as the metadata has it."""
        return f"{self.architecture}.{key}"

    def _use(self, key: str) -> str:
        full_key = self.full_key(key)
        self.used.add(full_key)
        return full_key

    def get(self, key: str, value_type: type, default: Any = REQUIRED) -> Any:
        """Return a value of `value_type`."""
        return self.metadata.get(self._use(key), value_type, default)

    def count(self, key: str, default: Any = REQUIRED, limit: int = MAX_COUNT) -> int:
        """Return an integer from 1 to `limit`."""
        return self.metadata.count(self._use(key), default, limit)

    def positive(self, key: str, default: Any = REQUIRED) -> float:
        """Return a positive, finite number, as it was written before it became a float32."""
        value = self.get(key, float, default)
        if not 0 < value < math.inf:
            raise self.invalid(key)
        return float(f"{value:.7g}")

    def is_array(self, key: str) -> bool:
        """Return whether the file has a list under `key`."""
        return isinstance(self.metadata.values.get(self.full_key(key)), GgufArray)

    def numbers(self, key: str) -> list[Any]:
        """Return a list of numbers."""
        return list(self.metadata.array(self._use(key)))

    def integers(self, key: str, limit: int = MAX_COUNT) -> list[int]:
        """Return a list of integers or flags, each from 0 to `limit`."""
        values = self.numbers(key)
        if not all(isinstance(value, int) and 0 <= value <= limit for value in values):
            raise self.invalid(key)
        return values

    def per_layer(self, key: str, num_layers: int) -> list[int]:
        """Return an integer or a flag for each layer. The file may have one for them all."""
        if not self.is_array(key):
            return [self.count(key)] * num_layers
        values = self.integers(key)
        if len(values) not in (num_layers, self.get("block_count", int)):
            raise self.invalid(key)
        return values[:num_layers]

    def shared_count(self, key: str, counts: list[int]) -> int:
        """Return the one positive value among some layers' `counts`, which came from `key`."""
        distinct = set(counts) - {0}
        if len(distinct) != 1:
            raise self.invalid(key)
        return distinct.pop()

    def invalid(self, key: str) -> InputError:
        """Return the error to raise for a key whose value cannot be used."""
        return self.metadata.invalid(self.full_key(key))

    def has_tensor(self, suffix: str) -> bool:
        """Return whether a tensor has this name, at the top or in any layer."""
        return any(f".{name}".endswith(f".{suffix}") for name in self.tensors)

    def positive_values(self, name: str, count: int) -> list[float]:
        """Read the tensor `name`, which must hold `count` positive, finite numbers."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise InputError(f"{self.metadata.path} lacks the tensor {name}.")
        self.used.add(name)
        if tensor.shape == (count,) and tensor.format.name == "F32":
            values = self.read_floats(tensor)
            if all(0 < value < math.inf for value in values):
                return values
        raise InputError(
            f"{tensor.file} is damaged: {name} is not {count} positive numbers. Download it again."
        )
