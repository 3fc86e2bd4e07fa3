"""All that a GGUF says about its model, from which a config is made."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from outsize.checkpoint.gguf.header import GgufTensor
from outsize.checkpoint.gguf.metadata import MAX_COUNT, REQUIRED, GgufMetadata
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

    @property
    def architecture(self) -> str:
        """llama.cpp's name for the model's family."""
        name: str = self.metadata.get("general.architecture", str)
        return name

    def full_key(self, key: str) -> str:
        """Return `key` as the metadata has it."""
        return f"{self.architecture}.{key}"

    def get(self, key: str, value_type: type, default: Any = REQUIRED) -> Any:
        """Return a value of `value_type`."""
        return self.metadata.get(self.full_key(key), value_type, default)

    def count(self, key: str, default: Any = REQUIRED, limit: int = MAX_COUNT) -> int:
        """Return an integer from 1 to `limit`."""
        return self.metadata.count(self.full_key(key), default, limit)

    def positive(self, key: str, default: Any = REQUIRED) -> float:
        """Return a positive, finite number, as it was written before it became a float32."""
        value = self.get(key, float, default)
        if not 0 < value < math.inf:
            raise self.invalid(key)
        return float(f"{value:.7g}")

    def invalid(self, key: str) -> InputError:
        """Return the error to raise for a key whose value cannot be used."""
        return self.metadata.invalid(self.full_key(key))

    def positive_values(self, name: str, count: int) -> list[float]:
        """Read the tensor `name`, which must hold `count` positive, finite numbers."""
        tensor = self.tensors[name]
        if tensor.shape == (count,) and tensor.format.name == "F32":
            values = self.read_floats(tensor)
            if all(0 < value < math.inf for value in values):
                return values
        raise InputError(
            f"{tensor.file} is damaged: {name} is not {count} positive numbers. Download it again."
        )
