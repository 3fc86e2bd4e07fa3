"""Describes a traced model to the planner: its sizes, its caches and its working memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from outsize.backend.kernels.native_weights import has_native_format
from outsize.memory.kv_cache.kv_cache import KEY_STATS_BYTES
from outsize.memory.kv_cache.slot_cache import SlotArrayId
from outsize.model.compatibility import ExecutionMode
from outsize.model.traced_model import TracedModel
from outsize.model.tracing.chunk_sizes import estimate_chunks
from outsize.model.tracing.weight_usage import CacheWork
from outsize.options import Options
from outsize.planner.inputs import ChunkShape, KVLayer, ModelShapes, SlabShape
from outsize.planner.kv import PAGE_TOKENS
from outsize.utils.units import KiB

_PAUSED_FORWARD_BYTES = 256 * KiB  # its frames and cache objects
_BYTES_PER_LOGIT = 12  # Some heads rework their logits in float32.
_ATTENTION_FLOPS_PER_VALUE = 4  # a multiply and an add, for the key and for the value
_STATE_FLOPS_PER_VALUE = 8  # the same to decay a state, recall from it, write to it and read it


def model_shapes(
    model: TracedModel,
    context_tokens: int,
    chunk_tokens: range,
    options: Options,
    *,
    batched: bool = False,
    scores: bool = False,
) -> ModelShapes:
    """Return what the planner needs to know of one rank's part of a model.

    Args:
        model: That part.
        context_tokens: The longest that a sequence gets.
        chunk_tokens: The sizes that a chunk may be.
        options: For how the KV cache is stored.
        batched: Whether several sequences run at once.
        scores: Whether every token of a prompt may need its logits.
    """
    is_packed = model.mode is ExecutionMode.PACKED
    chunks = estimate_chunks(model.tracer, context_tokens, chunk_tokens, all_logits=scores)
    largest = model.tracer.measure(chunk_tokens[-1], context_tokens, all_logits=scores)
    if is_packed:
        kv_layers = _paged_layers(model, context_tokens, options, largest.cache_work)
        kv_bytes_per_token = sum(layer.token_bytes for layer in kv_layers)
        unspilled_bytes = largest.cache_bytes
        attention_flops = 0
    else:
        kv_layers = _own_cache_layers(model, largest.layer_bytes)
        kv_bytes_per_token = _own_cache_bytes_per_token(model)
        unspilled_bytes = largest.cache_bytes - sum(largest.layer_bytes)
        attention_flops = _attention_flops_per_key(model) if kv_bytes_per_token else 0

    sequence_bytes = _BYTES_PER_LOGIT * model.vocabulary_size
    has_forward_per_sequence = batched and not is_packed
    if has_forward_per_sequence:
        sequence_bytes += _paused_forward_bytes(model, context_tokens)
    chunks = [_with_copies(model, chunk, has_forward_per_sequence) for chunk in chunks]

    parameters = model.unsharded_model.model.parameters()
    expert_parts = [extent for layer in model.expert_layers for _, extent in layer.parts(0)]
    collective_widths = _collective_widths(model)
    return ModelShapes(
        parameters=sum(parameter.numel() for parameter in parameters),
        weights_bytes=model.weights_bytes,
        slabs=tuple(
            SlabShape(slab.num_bytes, prod(slab.shape), share)
            for slab, share in model.shares.items()
        ),
        experts=tuple(layer.shape() for layer in model.expert_layers),
        block_slabs=tuple(len(set(model.block_slabs[name])) for name, _ in model.usage.blocks),
        fixed_bytes=sum(model.meta_model.bytes_of(name) for name in model.whole),
        kv_bytes_per_token=kv_bytes_per_token,
        kv_layers=tuple(kv_layers),
        chunks=tuple(chunks),
        attention_flops=attention_flops,
        unspilled_bytes=max(0, unspilled_bytes),
        sequence_bytes=sequence_bytes,
        layer_major=not has_forward_per_sequence,
        block_bytes=tuple(_block_bytes(model, name) for name, _ in model.usage.decoder_blocks),
        exchanges=len(collective_widths),
        suits_cpu=all(has_native_format(slab) for slab in (*model.cycle, *expert_parts)),
        has_state_slots=model.has_state_slots,
        verifies_trees=model.verifies_trees,
        exchanged_bytes=sum(collective_widths) * model.dtype.itemsize,
    )


def _paged_layers(
    model: TracedModel,
    context_tokens: int,
    options: Options,
    work: Mapping[int | SlotArrayId, CacheWork],
) -> list[KVLayer]:
    """Describe the layers of keys and values, and then the indexes and the states."""
    layers = []
    for index, shape in model.kv_shapes(context_tokens, options.kv_dtype == "int8").items():
        flops_per_key, max_keys = work.get(index, CacheWork())
        evicts = options.evicts and shape.window is None
        layer = KVLayer(
            token_bytes=shape.row_bytes if evicts or shape.int8 else shape.num_bytes,
            row_bytes=shape.row_bytes,
            window=shape.window,
            tally_bytes=shape.heads * KEY_STATS_BYTES if evicts else 0,
            flops_per_key=flops_per_key,
            max_keys=max_keys,
        )
        layers.append(layer)
    for array, slot_shape in model.usage.slot_arrays.items():
        if slot_shape.group_tokens:
            token_bytes = slot_shape.planned_bytes // PAGE_TOKENS
            layer = KVLayer(token_bytes, token_bytes, flops_per_key=work[array].flops_per_key)
        else:
            flops = _STATE_FLOPS_PER_VALUE * prod(slot_shape.shape)
            layer = KVLayer(sequence_bytes=slot_shape.planned_bytes, flops_per_token=flops)
        layers.append(layer)
    return layers


def _own_cache_layers(model: TracedModel, layer_bytes: Sequence[int]) -> list[KVLayer]:
    """Describe the model's own cache, where the layers of other pipeline stages stay empty."""
    return [
        KVLayer(sequence_bytes=num_bytes if name in model.block_slabs else 0)
        for name, num_bytes in zip(model.meta_model.blocks, layer_bytes, strict=False)
    ]


def _own_cache_bytes_per_token(model: TracedModel) -> int:
    """Return how fast the model's own cache grows. A recurrent state cancels out."""
    bytes_at_4 = model.tracer.measure(chunk_tokens=4, context_tokens=4).cache_bytes
    bytes_at_8 = model.tracer.measure(chunk_tokens=8, context_tokens=8).cache_bytes
    return max(0, bytes_at_8 - bytes_at_4) // 4


def _paused_forward_bytes(model: TracedModel, context_tokens: int) -> int:
    """Return what one sequence's own forward holds as it decodes, with its rows' copies."""
    if model.mode is ExecutionMode.UNCHUNKED:
        context_tokens = 1
    one_token = model.tracer.measure(chunk_tokens=1, context_tokens=context_tokens).chunk
    return 2 * one_token.working_bytes + _PAUSED_FORWARD_BYTES


def _with_copies(
    model: TracedModel, chunk: ChunkShape, has_forward_per_sequence: bool
) -> ChunkShape:
    """Add the working memory that a trace of one sequence on one rank does not see."""
    permuted = [each for stack in model.matrices.values() for each in stack if each.permutation]
    permuted_width = max((max(matrix.shape) for matrix in permuted), default=0)
    permuted_bytes = chunk.num_tokens * permuted_width * model.dtype.itemsize
    working_bytes = chunk.working_bytes + permuted_bytes
    if has_forward_per_sequence:  # Their rows are copied together for each matmul.
        working_bytes *= 2
    if model.shard_spec.blocks:  # One state may be on its way out while the next comes in.
        working_bytes += 2 * chunk.paused_bytes
    return replace(chunk, working_bytes=working_bytes)


def _attention_flops_per_key(model: TracedModel) -> int:
    width = model.hidden_size
    if model.shard_spec.is_slice:
        width //= model.shard_spec.ranks
    return _ATTENTION_FLOPS_PER_VALUE * width * len(model.usage.blocks)


def _block_bytes(model: TracedModel, name: str) -> int:
    layers = [layer for layer in model.expert_layers if layer.name.startswith(f"{name}.")]
    experts_bytes = sum(layer.num_bytes for layer in layers)
    return experts_bytes + sum(slab.num_bytes for slab in set(model.block_slabs[name]))


def _collective_widths(model: TracedModel) -> list[int]:
    """Return, for each exchange between ranks in a forward step, its values for one token."""
    if tensor_parallel := model.meta_model.tensor_parallel:
        used_modules = {model.meta_model.places[name].module for name in model.streamed}
        widths = tensor_parallel.collective_widths
        return [width for module, width in widths.items() if module in used_modules]
    return [model.hidden_size] if model.shard_spec.ranks > 1 else []
