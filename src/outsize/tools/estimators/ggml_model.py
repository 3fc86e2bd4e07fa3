"""A model as llama.cpp loads it: the bytes of each layer's weights, KV cache and recurrent state.

A GGUF's header gives these exactly, whether or not outsize itself runs its architecture. For any
other checkpoint they are those of the GGUF that it would be converted to.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from outsize.checkpoint.gguf.header import GgufTensor
from outsize.checkpoint.gguf.metadata import GgufArray, GgufMetadata
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError
from outsize.model.dimensions import read_dimensions
from outsize.planner.catalog.dimensions import Dimensions, TensorDimensions

_STATE_VALUE_BYTES = 4
_LAYER_NAME = re.compile(r"blk\.(\d+)\.(.*)")

# llama.cpp keeps these in RAM, since it only looks rows up in them.
_INPUT_TENSORS = ("token_embd.weight", "position_embd.weight", "per_layer_token_embd.weight")

# Where a file does not say, every Nth layer of these architectures has full attention.
_WINDOW_PERIODS = {
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "cohere2": 4,
    "exaone4": 4,
    "llama4": 4,
    "olmo2": 4,
}
_LLAMA_4_CHUNK_TOKENS = 8192

# The file type that each value of --quantize stands for, and its usual bits for each weight.
_FILE_TYPES = {"none": ("BF16", 16.0), "int8": ("Q8_0", 8.5), "int4": ("Q4_K_M", 4.9)}

# A recurrent layer has about so many values of state for each channel of its convolution.
_STATE_VALUES_PER_CHANNEL = 68


@dataclass(frozen=True, kw_only=True)
class GgmlLayer:
    """What moves to a GPU when one more layer is offloaded."""

    dense_bytes: int
    expert_bytes: int = 0
    kv_values: int = 0
    """The values that each token adds to the KV cache."""
    window: int = 0
    """How many tokens it attends to, or 0 for all."""
    state_bytes: int = 0
    """The recurrent state of one sequence."""


@dataclass(frozen=True, kw_only=True)
class GgmlModel:
    """The sizes that decide llama.cpp's buffers."""

    dimensions: Dimensions
    layers: tuple[GgmlLayer, ...]
    input_bytes: int
    output_bytes: int
    """The head and the last norm, without the embedding if the head is tied to it."""
    tied_bytes: int
    """The embedding, if it is also the head. A GPU then gets a copy."""
    assumed_type: str | None = None
    """The file type, if the sizes are not those of a real GGUF."""

    @property
    def weights_bytes(self) -> int:
        """The size of all the weights."""
        in_layers = sum(layer.dense_bytes + layer.expert_bytes for layer in self.layers)
        return self.input_bytes + in_layers + self.output_bytes


def read_ggml_model(source: CheckpointSource, quantize: str) -> GgmlModel:
    """Return a model's sizes in llama.cpp, from its headers or its config."""
    if not isinstance(source, GgufSource):
        return _as_converted(read_dimensions(source), quantize)
    if quantize != "none":
        raise InputError(f"{source.name} is a GGUF, and is planned as it is. Leave out --quantize.")
    return _GgufReader(source.metadata, source.stored_tensors()).read(source.name)


class _GgufReader:
    """Works a model's sizes out of a GGUF's keys and tensors, by llama.cpp's rules."""

    def __init__(self, metadata: GgufMetadata, tensors: Mapping[str, GgufTensor]) -> None:
        self._metadata = metadata
        self._tensors = tensors
        self._architecture = metadata.get("general.architecture", str)
        self._hidden = metadata.count(f"{self._architecture}.embedding_length")
        num_blocks = metadata.count(f"{self._architecture}.block_count")
        # The last blocks may predict further tokens, and are not loaded unless asked for.
        self._num_layers = num_blocks - self._number("nextn_predict_layers")
        if self._num_layers < 1 or self._num_layers > len(tensors):
            raise metadata.invalid(f"{self._architecture}.block_count")
        if "token_embd.weight" not in tensors:
            raise InputError(
                f"{metadata.path} has no token_embd.weight, so it is no language model."
            )

    def read(self, name: str) -> GgmlModel:
        """Return the whole model."""
        by_layer: dict[int, dict[str, int]] = defaultdict(dict)
        outside_layers = {}
        for tensor in self._tensors.values():
            if match := _LAYER_NAME.fullmatch(tensor.name):
                by_layer[int(match[1])][match[2]] = tensor.num_bytes
            else:
                outside_layers[tensor.name] = tensor.num_bytes
        layers = tuple(self._layer(index, by_layer[index]) for index in range(self._num_layers))
        input_bytes = sum(outside_layers.get(name, 0) for name in _INPUT_TENSORS)
        return GgmlModel(
            dimensions=self._dimensions(name, layers),
            layers=layers,
            input_bytes=input_bytes,
            output_bytes=sum(outside_layers.values()) - input_bytes,
            tied_bytes=0
            if "output.weight" in outside_layers
            else outside_layers[_INPUT_TENSORS[0]],
        )

    def _number(self, key: str, layer: int | None = None) -> int:
        """Return a key's value, or 0 if it is missing. Of a list, take `layer`'s or the largest."""
        full_key = f"{self._architecture}.{key}"
        value: Any = self._metadata.values.get(full_key, 0)
        if isinstance(value, GgufArray):
            values = list(self._metadata.array(full_key)) or [0]
            value = max(values) if layer is None else values[layer % len(values)]
        if not isinstance(value, int) or value < 0:
            raise self._metadata.invalid(full_key)
        return value

    def _layer(self, index: int, sizes: Mapping[str, int]) -> GgmlLayer:
        expert_bytes = sum(size for name, size in sizes.items() if "_exps" in name)
        window = self._window(index)
        borrows_cache = index >= self._num_layers - self._number("attention.shared_kv_layers")
        has_cache = "attn_output.weight" in sizes and not borrows_cache
        return GgmlLayer(
            dense_bytes=sum(sizes.values()) - expert_bytes,
            expert_bytes=expert_bytes,
            kv_values=self._kv_values(index, is_sliding=window > 0) if has_cache else 0,
            window=window,
            state_bytes=_STATE_VALUE_BYTES * self._state_values(sizes),
        )

    def _window(self, index: int) -> int:
        window = self._number("attention.sliding_window")
        if self._architecture == "llama4":
            window = _LLAMA_4_CHUNK_TOKENS
        key = "attention.sliding_window_pattern"
        if isinstance(self._metadata.values.get(f"{self._architecture}.{key}"), GgufArray):
            return window if self._number(key, index) else 0
        period = self._number(key) or _WINDOW_PERIODS.get(self._architecture, 1)
        return window if (index + 1) % period else 0

    def _kv_values(self, index: int, *, is_sliding: bool) -> int:
        num_heads = self._number("attention.head_count", index)
        num_kv_heads = num_heads
        if f"{self._architecture}.attention.head_count_kv" in self._metadata.values:
            num_kv_heads = self._number("attention.head_count_kv", index)
        sizes = []
        for key in ("attention.key_length", "attention.value_length"):
            size = self._number(f"{key}_swa") if is_sliding else 0
            sizes.append(size or self._number(key) or self._hidden // max(1, num_heads))
        key_size, value_size = sizes
        if self._number("attention.key_length_mla"):  # The values are a part of the latent keys.
            value_size = self._number("attention.indexer.key_length")
        return num_kv_heads * (key_size + value_size)

    def _state_values(self, sizes: Mapping[str, int]) -> int:
        if "shortconv.conv.weight" in sizes:
            return self._hidden * (self._number("shortconv.l_cache") - 1)
        num_earlier = self._number("ssm.conv_kernel") - 1
        if "ssm_conv1d_q.weight" in sizes:  # Kimi's delta attention
            head_size = self._number("kda.head_dim")
            return self._number("attention.head_count") * head_size * (3 * num_earlier + head_size)
        if "ssm_conv1d.weight" not in sizes:
            return 0
        inner_size = self._number("ssm.inner_size")
        state_size = self._number("ssm.state_size")
        num_channels = inner_size + 2 * self._number("ssm.group_count") * state_size
        return num_earlier * num_channels + state_size * inner_size

    def _dimensions(self, name: str, layers: tuple[GgmlLayer, ...]) -> Dimensions:
        num_heads = self._number("attention.head_count")
        routed_experts = self._number("expert_used_count")
        ffn = self._number("feed_forward_length")
        if routed_experts:
            ffn = routed_experts * (self._number("expert_feed_forward_length") or ffn)
        return Dimensions(
            name=name,
            model_type=self._architecture,
            dtype="float16",
            layers=self._num_layers,
            hidden=self._hidden,
            heads=num_heads,
            kv_heads=self._number("attention.head_count_kv") or num_heads,
            head_dim=self._number("attention.key_length") or self._hidden // max(1, num_heads),
            ffn=ffn,
            vocabulary=self._tensors["token_embd.weight"].shape[0],
            context=self._number("context_length") or None,
            tensors=tuple(
                TensorDimensions(each.name, each.shape) for each in self._tensors.values()
            ),
            full_layers=sum(1 for layer in layers if layer.kv_values and not layer.window),
            experts=self._number("expert_count"),
            routed_experts=routed_experts,
        )


def _as_converted(model: Dimensions, quantize: str) -> GgmlModel:
    """Return the sizes of the GGUF that a checkpoint would become, with all its layers equal."""
    file_type, bits = _FILE_TYPES[quantize]
    if model.quantization and quantize == "none":
        file_type = f"{model.quantization.method}-sized"

    sizes: dict[str, int] = defaultdict(int)
    state_values = 0
    for tensor in model.tensors:
        if re.search(r"visual|vision|audio|projector", tensor.name):  # These go in another file.
            continue
        part = "output"
        if tensor.is_in_block:
            part = "experts" if "experts" in tensor.name and len(tensor.shape) == 3 else "dense"
        elif re.search(r"embed|wte", tensor.name):
            part = "input"
        num_bytes = int(prod(tensor.shape) * bits / 8)
        if quantize == "none":
            num_bytes = model.tensor_bytes(tensor, value_bytes=2)
        sizes[part] += num_bytes * tensor.copies
        if tensor.name.endswith("conv1d.weight"):
            state_values += _STATE_VALUES_PER_CHANNEL * tensor.shape[0] * tensor.copies

    kv_values = model.latent or 2 * model.kv_heads * model.head_dim
    layers = []
    for index in range(model.layers):
        # This spreads the layers with full attention evenly, and then the sliding ones.
        rank = index * model.full_layers % model.layers
        is_full = rank + model.full_layers >= model.layers
        is_sliding = not is_full and model.sliding_layers > 0
        layer = GgmlLayer(
            dense_bytes=sizes["dense"] // model.layers,
            expert_bytes=sizes["experts"] // model.layers,
            kv_values=kv_values if is_full or is_sliding else 0,
            window=model.window if is_sliding else 0,
            state_bytes=_STATE_VALUE_BYTES * state_values // model.layers,
        )
        layers.append(layer)
    is_tied = not any("head" in tensor.name and not tensor.is_in_block for tensor in model.tensors)
    return GgmlModel(
        dimensions=model,
        layers=tuple(layers),
        input_bytes=sizes["input"],
        output_bytes=sizes["output"],
        tied_bytes=sizes["input"] if is_tied else 0,
        assumed_type=file_type,
    )
