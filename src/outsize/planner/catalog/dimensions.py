"""A model as the sizes of its parts, which is enough to work out what any engine allocates."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from outsize.planner.catalog.quantization import Quantization

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class TensorDimensions(NamedTuple):
    """A parameter of a model, or the same parameter in each of its blocks."""

    name: str
    """The parameter's name, with * in place of the number of a block."""
    shape: tuple[int, ...]
    copies: int = 1
    """How many blocks have it."""

    @property
    def numel(self) -> int:
        """The number of values in one copy."""
        return prod(self.shape)

    @property
    def is_in_block(self) -> bool:
        """Whether it belongs to the model's blocks."""
        return "*" in self.name

    @property
    def is_block_matrix(self) -> bool:
        """Whether it is a weight matrix of the blocks, or a stack of experts' matrices."""
        return self.is_in_block and len(self.shape) > 1 and not self.name.endswith("bias")


@dataclass(frozen=True)
class Dimensions:
    """The sizes of a model. dimensions.json stores these fields under the same names."""

    name: str
    model_type: str
    dtype: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """The MLP's width for one token. In a mixture of experts, that is over all that it uses."""
    vocabulary: int
    context: int | None
    """The most tokens in a sequence, if the config states a limit."""
    tensors: tuple[TensorDimensions, ...]
    """Every parameter. Tied ones appear once."""
    full_layers: int
    """How many layers keep every token's keys and values."""
    sliding_layers: int = 0
    """How many layers keep those of the last `window` tokens. Any other layers keep none."""
    window: int = 0
    latent: int = 0
    """With latent attention, how many values a token's keys and values are compressed to."""
    experts: int = 0
    routed_experts: int = 0
    """How many experts each token uses."""
    is_gated: bool = True
    """Whether the MLP has a gate projection."""
    has_rope: bool = True
    has_sdpa: bool = True
    """Whether transformers can attend without building the matrix of scores."""
    quantization: Quantization | None = None

    @property
    def parameters(self) -> int:
        """The number of parameters in the whole model."""
        return sum(tensor.numel * tensor.copies for tensor in self.tensors)

    @property
    def active_parameters(self) -> int:
        """The number of parameters that one token uses."""
        if not self.experts:
            return self.parameters
        in_experts = 0
        for tensor in self.tensors:
            has_a_row_per_expert = tensor.shape[0] == self.experts and tensor.numel > self.experts
            if has_a_row_per_expert:
                in_experts += tensor.numel * tensor.copies
        return self.parameters - in_experts + in_experts * self.routed_experts // self.experts

    def tensor_bytes(self, tensor: TensorDimensions, value_bytes: int) -> int:
        """Return the size of one copy of `tensor`, at `value_bytes` a value unless quantized."""
        is_router = tensor.name.endswith((".gate.weight", ".router.weight"))
        if self.quantization and tensor.is_block_matrix and not is_router:
            in_first_block = tensor.name.replace("*", "0")
            if bits := self.quantization.bits_of(in_first_block, len(tensor.shape) == 3):
                return int(tensor.numel * (bits / 8))
        return tensor.numel * value_bytes

    def weights_bytes(self, value_bytes: int) -> int:
        """Return the size of all the weights, at `value_bytes` a value unless quantized."""
        return sum(
            self.tensor_bytes(tensor, value_bytes) * tensor.copies for tensor in self.tensors
        )

    def kv_bytes(self, num_tokens: int, value_bytes: int) -> int:
        """Return the size of the KV cache of one sequence of `num_tokens`."""
        kept_tokens = self.full_layers * num_tokens
        kept_tokens += self.sliding_layers * min(num_tokens, self.window)
        return kept_tokens * 2 * self.kv_heads * self.head_dim * value_bytes
