"""Works out the buffers that llama.cpp allocates on each device, for one choice of its flags.

It assumes flash attention and a physical batch of 512 tokens, which are llama.cpp's defaults.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outsize.tools.estimators.ggml_model import GgmlLayer, GgmlModel
from outsize.utils.integers import round_up

STEP_TOKENS = 512
CONTEXT_ROUNDING_TOKENS = 256

_HIDDEN_STATE_COPIES = 5
_FLOAT_BYTES = 4
_MASK_VALUE_BYTES = 2
_F16_VALUE_BYTES = 2.0
_Q8_0_VALUE_BYTES = 34 / 32


@dataclass(frozen=True, kw_only=True)
class LlamaCppSettings:
    """The flags that decide llama.cpp's memory."""

    context_tokens: int
    """The context of each sequence."""
    num_sequences: int = 1
    packs_kv: bool = False
    """Whether the KV cache is in q8_0."""
    gpu_layers: int = 0
    """The value of --n-gpu-layers. It counts the head, and then the layers from the last."""
    cpu_expert_layers: int = 0
    """The value of --n-cpu-moe: how many of the first layers keep their experts in RAM."""


@dataclass
class DeviceBuffers:
    """What one device holds."""

    weights_bytes: int = 0
    cache_bytes: int = 0
    compute_bytes: int = 0
    num_layers: int = 0
    read_bytes: float = 0
    """The weights that it reads for each new token."""

    @property
    def total_bytes(self) -> int:
        """The size of all its buffers."""
        return self.weights_bytes + self.cache_bytes + self.compute_bytes


def kv_token_bytes(layer: GgmlLayer, settings: LlamaCppSettings) -> int:
    """Return what one token takes in a layer's KV cache."""
    return int(layer.kv_values * (_Q8_0_VALUE_BYTES if settings.packs_kv else _F16_VALUE_BYTES))


def allocate(
    model: GgmlModel, settings: LlamaCppSettings, num_gpus: int
) -> tuple[DeviceBuffers, list[DeviceBuffers]]:
    """Return the buffers in RAM, and those on each GPU. The GPUs get about equal bytes."""
    dimensions = model.dimensions
    used_share = dimensions.routed_experts / dimensions.experts if dimensions.experts else 1
    host = DeviceBuffers(weights_bytes=model.input_bytes)
    offloaded = []
    first_gpu_layer = len(model.layers) + 1 - settings.gpu_layers
    for index, layer in enumerate(model.layers):
        device = host
        if index >= first_gpu_layer:
            device = DeviceBuffers(num_layers=1)
            offloaded.append(device)
        device.weights_bytes += layer.dense_bytes
        device.read_bytes += layer.dense_bytes
        device.cache_bytes += _cache_bytes(layer, settings)
        expert_device = host if index < settings.cpu_expert_layers else device
        expert_device.weights_bytes += layer.expert_bytes
        expert_device.read_bytes += layer.expert_bytes * used_share

    head_bytes = model.output_bytes + model.tied_bytes
    if settings.gpu_layers:
        offloaded.append(DeviceBuffers(head_bytes, num_layers=1, read_bytes=head_bytes))
    else:
        host.weights_bytes += model.output_bytes
        host.read_bytes += head_bytes

    gpus = _divide(offloaded, num_gpus) if offloaded else []
    for gpu in gpus:
        gpu.compute_bytes = _compute_bytes(model, settings, has_head=gpu is gpus[-1])
    host.compute_bytes = _compute_bytes(model, settings, has_head=not gpus)
    host.compute_bytes += settings.num_sequences * dimensions.vocabulary * _FLOAT_BYTES
    if gpus and host.read_bytes:
        # For a prompt, the first GPU multiplies by the host's weights too, a matrix at a time.
        largest_layer_bytes = max(layer.dense_bytes + layer.expert_bytes for layer in model.layers)
        gpus[0].compute_bytes += largest_layer_bytes // 2
    return host, gpus


def _cache_bytes(layer: GgmlLayer, settings: LlamaCppSettings) -> int:
    num_tokens = settings.context_tokens
    if layer.window:
        num_tokens = min(num_tokens, layer.window + STEP_TOKENS)
    num_cells = round_up(num_tokens, CONTEXT_ROUNDING_TOKENS)
    sequence_bytes = num_cells * kv_token_bytes(layer, settings) + layer.state_bytes
    return settings.num_sequences * sequence_bytes


def _compute_bytes(model: GgmlModel, settings: LlamaCppSettings, *, has_head: bool) -> int:
    """Return the size of a compute buffer, in which the head reuses the memory of the layers."""
    dimensions = model.dimensions
    num_values = 3 * dimensions.ffn + dimensions.routed_experts * dimensions.hidden
    if has_head:
        num_values = max(num_values, dimensions.vocabulary)
    num_values += _HIDDEN_STATE_COPIES * dimensions.hidden
    token_bytes = num_values * _FLOAT_BYTES + settings.context_tokens * _MASK_VALUE_BYTES
    return min(STEP_TOKENS, settings.context_tokens * settings.num_sequences) * token_bytes


def _divide(layers: Sequence[DeviceBuffers], num_gpus: int) -> list[DeviceBuffers]:
    """Give each GPU a run of layers, with about the same bytes. A GPU with none is left out."""
    gpus = [DeviceBuffers() for _ in range(num_gpus)]
    total_bytes = sum(layer.total_bytes for layer in layers) + 1
    earlier_bytes = 0
    for layer in layers:
        middle_bytes = earlier_bytes + layer.total_bytes // 2
        gpu = gpus[middle_bytes * num_gpus // total_bytes]
        gpu.weights_bytes += layer.weights_bytes
        gpu.cache_bytes += layer.cache_bytes
        gpu.read_bytes += layer.read_bytes
        gpu.num_layers += 1
        earlier_bytes += layer.total_bytes
    return [gpu for gpu in gpus if gpu.num_layers]
