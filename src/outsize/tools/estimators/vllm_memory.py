"""Works out how vLLM divides a GPU's memory.

vLLM loads the weights, profiles its largest step, and gives the rest of its share of each GPU to a
pool for the KV cache. The constants here are fitted to the figures that it prints as it starts, and
docs/benchmarks.md has their errors.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from outsize.planner.catalog.dimensions import Dimensions, TensorDimensions
from outsize.tools.estimators.allocator import allocated_bytes
from outsize.utils.integers import ceil_div, round_down, round_up
from outsize.utils.units import GiB, MiB

# The default of --gpu-memory-utilization.
DEFAULT_UTILIZATION = 0.9

# A shorter context is advised only as a last resort.
MIN_USEFUL_CONTEXT_TOKENS = 2048

_KV_BLOCK_TOKENS = 16

# An advised context is a multiple of this, and fills at most this share of the estimated pool.
_CONTEXT_STEP_TOKENS = 256
_SAFE_POOL_SHARE = 0.93

# On a GPU of this size, the V1 engine's default batch is larger.
_LARGE_GPU_BYTES = 70 * GiB

_V0_VERSION = (0, 6)
_FIRST_V1_VERSION = (0, 8)
_FIRST_LEAN_SAMPLER_VERSION = (0, 11)

# What the sampler takes for each sequence and each entry of the vocabulary.
_SAMPLER_BYTES_PER_LOGIT = 39
_LEAN_SAMPLER_BYTES_PER_LOGIT = 15.3

# The workspace of a mixture of experts.
_EXPERTS_BYTES = 480 * MiB

# What is held outside PyTorch's allocator.
_V0_NON_TORCH_BYTES = 358 * MiB
_V1_NON_TORCH_BYTES = 256 * MiB
_NCCL_BYTES = 1880 * MiB


@dataclass(frozen=True)
class VllmSettings:
    """The flags of vLLM that decide its memory."""

    context_tokens: int
    """--max-model-len"""
    tensor_ranks: int = 1
    """--tensor-parallel-size"""
    stages: int = 1
    """--pipeline-parallel-size"""
    utilization: float = DEFAULT_UTILIZATION
    """--gpu-memory-utilization"""
    sequences: int | None = None
    """--max-num-seqs, or None for its default."""
    value_bytes: int = 2
    kv_value_bytes: int = 2
    version: tuple[int, ...] | None = None
    """If it is None, the estimate takes the larger needs of the V0 engine and the current one."""


@dataclass(frozen=True)
class VllmAllocation:
    """The memory of the fullest GPU."""

    weights_bytes: int
    activation_bytes: int
    non_torch_bytes: int
    """What is held outside PyTorch's allocator, such as NCCL's buffers."""
    pool_bytes: int
    """What is left for the KV cache. It is negative when the rest is too much already."""
    token_bytes: int
    """What one token takes in the pool."""
    request_bytes: int
    """What one sequence of the whole context takes in the pool."""

    @property
    def kv_cache_tokens(self) -> int:
        """How many tokens the pool holds."""
        num_tokens = max(0, self.pool_bytes) // max(1, self.token_bytes)
        return round_down(num_tokens, _KV_BLOCK_TOKENS)

    @property
    def min_bytes(self) -> int:
        """The least share of the GPU with which vLLM starts."""
        fixed_bytes = self.weights_bytes + self.activation_bytes + self.non_torch_bytes
        return fixed_bytes + self.request_bytes

    @property
    def fits(self) -> bool:
        """Whether vLLM starts, which it does if the pool holds one sequence of the context."""
        return self.pool_bytes >= self.request_bytes


class _Profile(NamedTuple):
    """What vLLM measures in its largest step."""

    activation_bytes: int
    non_torch_bytes: int


def allocate(model: Dimensions, gpu_bytes: int, settings: VllmSettings) -> VllmAllocation:
    """Return how vLLM would divide a GPU that has `gpu_bytes` in all."""
    weights_bytes = _weights_bytes(model, settings)
    versions: list[tuple[int, ...]] = [_V0_VERSION, _FIRST_LEAN_SAMPLER_VERSION]
    if settings.version:
        versions = [settings.version]
    profile = max((_profile(model, gpu_bytes, settings, version) for version in versions), key=sum)
    share_bytes = int(gpu_bytes * settings.utilization)

    kv_heads = max(1, model.kv_heads // settings.tensor_ranks)
    values_per_token = model.latent or 2 * kv_heads * model.head_dim
    layer_token_bytes = values_per_token * settings.kv_value_bytes
    full_layers = ceil_div(model.full_layers, settings.stages)
    sliding_layers = ceil_div(model.sliding_layers, settings.stages)
    context_tokens = round_up(settings.context_tokens, _KV_BLOCK_TOKENS)
    sliding_tokens = min(context_tokens, model.window + _v1_step_tokens(gpu_bytes))
    kept_tokens = full_layers * context_tokens + sliding_layers * sliding_tokens
    return VllmAllocation(
        weights_bytes=weights_bytes,
        activation_bytes=profile.activation_bytes,
        non_torch_bytes=profile.non_torch_bytes,
        pool_bytes=share_bytes - weights_bytes - profile.activation_bytes - profile.non_torch_bytes,
        token_bytes=(full_layers + sliding_layers) * layer_token_bytes,
        request_bytes=kept_tokens * layer_token_bytes,
    )


def longest_context(model: Dimensions, gpu_bytes: int, settings: VllmSettings) -> int:
    """Return the longest context that fits, up to that of `settings`, or 0 if none does.

    It leaves room for the estimate's error.
    """

    def allocate_for(num_tokens: int) -> VllmAllocation:
        return allocate(model, gpu_bytes, replace(settings, context_tokens=num_tokens))

    max_pool_tokens = allocate_for(_CONTEXT_STEP_TOKENS).kv_cache_tokens
    longest_round_tokens = round_down(settings.context_tokens, _CONTEXT_STEP_TOKENS)
    # Bisection would not do, since the V0 engine's needs do not grow steadily with the context.
    lengths = [settings.context_tokens, *range(longest_round_tokens, 0, -_CONTEXT_STEP_TOKENS)]
    for num_tokens in lengths:
        if num_tokens > max_pool_tokens and not model.sliding_layers:
            continue
        allocation = allocate_for(num_tokens)
        if allocation.pool_bytes * _SAFE_POOL_SHARE >= allocation.request_bytes:
            return num_tokens
    return 0


def _weights_bytes(model: Dimensions, settings: VllmSettings) -> int:
    """Return what the allocator counts for the weights of the first stage's first rank."""
    # The size of each fused tensor, by its name and by how many of this stage's blocks have it.
    fused_sizes: Counter[tuple[str, int]] = Counter()
    for tensor in model.tensors:
        if settings.stages > 1 and tensor.name.startswith("lm_head"):
            continue  # The first stage has the embeddings instead.
        copies = ceil_div(tensor.copies, settings.stages)
        num_slices = _num_slices(model, tensor, settings.tensor_ranks)
        slice_bytes = model.tensor_bytes(tensor, settings.value_bytes) // num_slices
        fused_sizes[_fused_name(tensor.name), copies] += slice_bytes

    # The allocator's count depends on the order, and vLLM builds one block after another.
    sizes: list[int] = []
    for block in range(max(copies for _, copies in fused_sizes)):
        sizes += [size for (_, copies), size in fused_sizes.items() if block < copies]
    if model.has_rope and model.context:
        sizes.append(model.context * model.head_dim * settings.value_bytes)
    return allocated_bytes(sizes)


def _fused_name(name: str) -> str:
    """Return vLLM's tensor for a parameter. It fuses query, key and value, and gate with up."""
    name = re.sub(r"\.(gate|up)_proj", ".gate_up", name)
    return re.sub(r"\.[qkv]_proj", ".qkv", name)


def _num_slices(model: Dimensions, tensor: TensorDimensions, tensor_ranks: int) -> int:
    """Return how many pieces tensor parallelism cuts a parameter into."""
    if len(tensor.shape) == 1:
        return 1
    if model.kv_heads and re.search(r"\.[kv]_proj", tensor.name):
        return min(tensor_ranks, model.kv_heads)
    return tensor_ranks


def _v1_step_tokens(gpu_bytes: int) -> int:
    """Return the V1 engine's default for --max-num-batched-tokens."""
    return 8192 if gpu_bytes >= _LARGE_GPU_BYTES else 2048


def _v0_step_tokens(context_tokens: int) -> int:
    """Return the V0 engine's largest step. It prefills in chunks only for very long contexts."""
    return max(context_tokens, 2048) if context_tokens <= 32768 else 512


def _profile(
    model: Dimensions, gpu_bytes: int, settings: VllmSettings, version: tuple[int, ...]
) -> _Profile:
    """Estimate one version's largest step, whose peak is in a block's MLP or in the sampler."""
    if version < _FIRST_V1_VERSION:
        step_tokens = _v0_step_tokens(settings.context_tokens)
        default_sequences = 256
        non_torch_bytes = _V0_NON_TORCH_BYTES
    else:
        step_tokens = _v1_step_tokens(gpu_bytes)
        default_sequences = 1024 if gpu_bytes >= _LARGE_GPU_BYTES else 256
        non_torch_bytes = _V1_NON_TORCH_BYTES

    bytes_per_logit: float = _SAMPLER_BYTES_PER_LOGIT
    if version >= _FIRST_LEAN_SAMPLER_VERSION:
        bytes_per_logit = _LEAN_SAMPLER_BYTES_PER_LOGIT
        if settings.tensor_ranks > 1:
            non_torch_bytes += _NCCL_BYTES

    mlp_values = 3 * (model.ffn // settings.tensor_ranks + model.hidden)
    mlp_bytes = step_tokens * mlp_values * settings.value_bytes
    num_logits = (settings.sequences or default_sequences) * model.vocabulary
    activation_bytes = max(mlp_bytes, int(num_logits * bytes_per_logit))
    if model.experts:
        activation_bytes += _EXPERTS_BYTES
    return _Profile(activation_bytes, non_torch_bytes)
