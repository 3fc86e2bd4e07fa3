"""A model as the sizes of its parts: enough to work out what any engine allocates for it."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class TensorDimensions(NamedTuple):
    name: str
    """With * for the number of a block."""
    shape: tuple[int, ...]
    copies: int = 1

    @property
    def values(self) -> int:
        return prod(self.shape)

    @property
    def is_block_matrix(self) -> bool:
        return "*" in self.name and len(self.shape) > 1 and not self.name.endswith("bias")


class Quantization(NamedTuple):
    method: str
    bits: float
    """For each weight, with its share of the scales."""

    @classmethod
    def of(cls, fields: Any) -> "Quantization | None":
        """From a config's `quantization_config`."""
        if not isinstance(fields, dict):
            return None
        method = str(fields.get("quant_method", "unnamed"))
        groups = fields.get("config_groups")
        first = next(iter(groups.values()), None) if isinstance(groups, dict) else None
        scheme = first.get("weights") or {} if isinstance(first, dict) else fields
        bits, group = scheme.get("bits") or scheme.get("num_bits"), scheme.get("group_size")
        if not isinstance(bits, int):
            return cls(method, 4.25 if method == "mxfp4" or fields.get("load_in_4bit") else 8)
        return cls(
            method, bits + ((16 + bits) / group if isinstance(group, int) and group > 0 else 0)
        )

    def covers(self, tensor: TensorDimensions) -> bool:
        is_router = tensor.name.endswith((".gate.weight", ".router.weight"))
        return tensor.is_block_matrix and (
            len(tensor.shape) == 3 if self.method == "mxfp4" else not is_router
        )


@dataclass(frozen=True)
class Dimensions:
    name: str
    model_type: str
    dtype: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """The width that one token passes through: over all its experts, in a mixture."""
    vocabulary: int
    context: int | None
    tensors: tuple[TensorDimensions, ...]
    """Tied ones appear once."""
    full_layers: int
    """Those that keep every token's keys. Sliding ones keep `window`, and the rest none."""
    sliding_layers: int = 0
    window: int = 0
    latent: int = 0
    """The values that a token's keys and values are compressed to, if they are."""
    experts: int = 0
    routed_experts: int = 0
    is_gated: bool = True
    has_rope: bool = True
    has_sdpa: bool = True
    """Whether transformers can attend without building the scores."""
    quantization: Quantization | None = None

    @property
    def parameters(self) -> int:
        return sum(tensor.values * tensor.copies for tensor in self.tensors)

    @property
    def active_parameters(self) -> int:
        routed = sum(
            t.values * t.copies
            for t in self.tensors
            if self.experts and t.shape[0] == self.experts < t.values
        )
        return self.parameters - routed + routed * self.routed_experts // max(1, self.experts)

    @property
    def value_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    def tensor_bytes(self, tensor: TensorDimensions, value_bytes: int) -> int:
        """Of one copy."""
        packed = self.quantization
        return int(
            tensor.values * (packed.bits / 8 if packed and packed.covers(tensor) else value_bytes)
        )

    def weights_bytes(self, value_bytes: int) -> int:
        return sum(
            self.tensor_bytes(tensor, value_bytes) * tensor.copies for tensor in self.tensors
        )

    def kv_bytes(self, num_tokens: int, value_bytes: int) -> int:
        """Of one sequence."""
        kept = self.full_layers * num_tokens + self.sliding_layers * min(num_tokens, self.window)
        return kept * 2 * self.kv_heads * self.head_dim * value_bytes
