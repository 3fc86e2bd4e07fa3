"""Runs a model on fake tensors, to learn which weights it uses and how much memory a chunk takes.

Blocks that are built and called alike behave alike, so only the first of each kind is run. For
the others, its trace is replayed.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig

from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotShape
from outsize.model.attention.interface import MaskRule
from outsize.model.chunk import Chunk, Span
from outsize.model.compatibility import ExecutionMode
from outsize.model.inference_model import InferenceModel
from outsize.model.lora import Lora
from outsize.model.meta_model import MetaModel, ParamRef
from outsize.model.ops import NeedsValues
from outsize.model.tracing.memory_tracker import MemoryTracker, tensors_in
from outsize.model.tracing.tracing_ops import TracingOps
from outsize.model.tracing.weight_usage import BlockCall, CacheWork, WeightUsage, WeightUse, list_of
from outsize.planner.inputs import ChunkShape, ShardSpec

_PROMPT_TOKENS = 3  # enough for a model to take its prefill path


@dataclass(frozen=True)
class ChunkMeasurement:
    """The memory that one chunk's forward takes."""

    chunk: ChunkShape
    cache_bytes: int
    """What is in the model's own cache, once the chunk is through."""
    layer_bytes: list[int]
    """The same for each block, if the cache has one layer for each."""
    cache_work: dict[int | SlotArrayId, CacheWork]


@dataclass(frozen=True)
class TensorSpec:
    """Describes a tensor without keeping it alive."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class _BlockTrace:
    """What running the first block of a kind did."""

    name: str
    uses: list[WeightUse]
    kv: dict[int, KVShape]
    slot_arrays: dict[SlotArrayId, SlotShape]
    output: Any
    """With a `TensorSpec` for each tensor."""
    kept_bytes: int
    """What was alive after it, beyond what was before: its output and its cache."""
    peak_bytes: int
    """The most that was alive during it, beyond what was before."""


class Tracer:
    """A model of its own on fake tensors, which can be run in one execution mode."""

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        mode: ExecutionMode,
        lora: Lora | None,
        shard_spec: ShardSpec,
    ) -> None:
        self._mode = mode
        self._meta_model = meta_model = MetaModel(config, dtype, lora, shard_spec)
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._ops = TracingOps(meta_model)
        self._measurements: dict[tuple[int, int, bool], ChunkMeasurement] = {}
        # These start afresh with each sequence,
        self._tracker = MemoryTracker()
        self._cache_bytes_by_block: dict[str, int] = {}
        # and these with each forward.
        self._block_traces: dict[Hashable, _BlockTrace] = {}
        self._bytes_before_forward = 0
        self._paused_bytes = 0

        self._proxied = {name for name, ref in meta_model.places.items() if _may_stream(ref)}
        if lora:  # PEFT interleaves these, so one expert's part cannot be read from a file alone.
            self._proxied -= set(lora.stack_factor_names())
        self._model = InferenceModel(
            meta_model, mode, self._ops, proxied=self._proxied, device=torch.device("cpu")
        )
        for name in meta_model.places.keys() - self._proxied:
            self._make_whole(name)
        for name, block in meta_model.blocks.items():
            block.forward = partial(self._run_block, name, build_of(name, block), block.forward)

    @property
    def orientations(self) -> dict[str, set[bool]]:
        """For each matrix of a block that was run, whether it was multiplied transposed or not."""
        return self._ops.orientations

    def trace_usage(self) -> WeightUsage:
        """Return prefill's uses of weights in order, followed by any that only decode has."""
        while True:
            try:
                with self._new_sequence() as seq_cache:
                    prefill = self._forward(seq_cache, start=0, num_tokens=_PROMPT_TOKENS)
                    decode = self._forward(seq_cache, start=_PROMPT_TOKENS, num_tokens=1)
            except NeedsValues as error:
                self._make_whole_in_every_block(error.name)
            else:
                prefill_uses = set(prefill.uses)
                prefill.uses += [use for use in decode.uses if use not in prefill_uses]
                prefill.uses_torch_matmul = self._tracker.has_multiplied
                return prefill

    def measure(
        self, chunk_tokens: int, context_tokens: int, all_logits: bool = False
    ) -> ChunkMeasurement:
        """Return the memory of a chunk of so many tokens, at the end of a context of so many."""
        key = (chunk_tokens, context_tokens, all_logits)
        if key not in self._measurements:
            self._measurements[key] = self._measure(*key)
        return self._measurements[key]

    def _measure(
        self, chunk_tokens: int, context_tokens: int, all_logits: bool
    ) -> ChunkMeasurement:
        is_unchunked = self._mode is ExecutionMode.UNCHUNKED
        start = 0 if is_unchunked else max(0, context_tokens - chunk_tokens)
        with self._new_sequence() as seq_cache:
            if self._mode is not ExecutionMode.PACKED:
                self._fill_own_cache(seq_cache, start, chunk_tokens)
            self._tracker.peak_bytes = self._tracker.live_bytes
            usage = self._forward(seq_cache, start, chunk_tokens, all_logits)
            peak_bytes = self._tracker.peak_bytes
            cache_bytes = self._tracker.live_bytes
            paused_bytes = self._paused_bytes
            layer_bytes = [] if is_unchunked else self._cache_bytes_by_layer(seq_cache)

            if start + chunk_tokens < context_tokens:
                # The answer then grows the cache. A quarter of that growth is added as a margin.
                grown_bytes = self.measure(context_tokens, context_tokens).cache_bytes
                peak_bytes += max(0, grown_bytes - cache_bytes) * 5 // 4
                cache_bytes = grown_bytes
        working_bytes = max(0, peak_bytes - cache_bytes)
        chunk = ChunkShape(chunk_tokens, working_bytes, paused_bytes)
        return ChunkMeasurement(chunk, cache_bytes, layer_bytes, usage.cache_work)

    def _fill_own_cache(self, seq_cache: SequenceCache, num_tokens: int, chunk_tokens: int) -> None:
        """Run a sequence's first `num_tokens`, in at most two calls.

        A sliding layer keeps a view of its last call's keys, so that call is of the usual size.
        """
        last_start = max(0, num_tokens - chunk_tokens)
        if last_start > 0:
            self._forward(seq_cache, start=0, num_tokens=last_start)
        if num_tokens > last_start:
            self._forward(seq_cache, start=last_start, num_tokens=num_tokens - last_start)

    def _cache_bytes_by_layer(self, seq_cache: SequenceCache) -> list[int]:
        num_layers = len(getattr(seq_cache.cache, "layers", ()))
        if num_layers != len(self._cache_bytes_by_block):
            return []
        return [max(0, num_bytes) for num_bytes in self._cache_bytes_by_block.values()]

    @contextmanager
    def _new_sequence(self) -> Iterator[SequenceCache]:
        """Yield an empty cache, in a context where tensors are fake and counted from zero."""
        self._tracker = MemoryTracker(self._ops.record_if_whole)
        self._cache_bytes_by_block = dict.fromkeys(self._meta_model.blocks, 0)
        with torch.no_grad(), self._fake_mode, self._tracker:
            yield self._model.new_seq_cache()

    def _forward(
        self, seq_cache: SequenceCache, start: int, num_tokens: int, all_logits: bool = False
    ) -> WeightUsage:
        """Run one chunk of a sequence, and return what it used."""
        self._ops.usage = WeightUsage()
        self._block_traces = {}
        self._paused_bytes = 0
        self._bytes_before_forward = self._tracker.live_bytes
        span = Span(
            seq_cache=seq_cache,
            token_ids=[0] * num_tokens,
            start=start,
            known_tokens=start + num_tokens,
            num_logits=num_tokens if all_logits else 1,
        )
        self._model.forward(Chunk((span,)))
        return self._ops.usage

    def _make_whole(self, name: str) -> None:
        """Give the model a fake tensor for this weight, in the place of any proxy."""
        ref = self._meta_model.places[name]
        with self._fake_mode:
            tensor = torch.empty(ref.meta.shape, dtype=self._meta_model.dtype_of(name))
        ref.put(tensor)
        self._ops.whole_names[id(tensor)] = name

    def _make_whole_in_every_block(self, name: str) -> None:
        with_any_numbers = re.compile(re.sub(r"\d+", r"\\d+", re.escape(name)))
        for alike in list(filter(with_any_numbers.fullmatch, self._proxied)):
            self._proxied.remove(alike)
            self._make_whole(alike)

    def _run_block(
        self, name: str, signature: Hashable, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for a block's forward: run it, or replay a block of its kind."""
        usage = self._ops.usage
        bytes_before = self._tracker.live_bytes
        if len(usage.blocks) < 2:  # By the second block, a waiting chunk holds all that it will.
            self._paused_bytes = max(self._paused_bytes, bytes_before - self._bytes_before_forward)
        first_use = len(usage.uses)
        cached_before = usage.cache_names

        kind = (signature, tuple(map(_argument_kind, tree_leaves((args, kwargs)))))
        trace = self._block_traces.get(kind)
        if trace and trace.name != name:
            output = self._replay_block(trace, name)
        else:
            output, trace = self._trace_block(name, partial(forward, *args, **kwargs))
            self._block_traces[kind] = trace

        output_bytes = sum(tensor.nbytes for tensor in tensors_in(output))
        self._cache_bytes_by_block[name] += self._tracker.live_bytes - bytes_before - output_bytes
        usage.kv_blocks |= dict.fromkeys(usage.cache_names - cached_before, name)
        usage.blocks.append(BlockCall(name, slice(first_use, len(usage.uses))))
        return output

    def _trace_block(self, name: str, forward: Callable[[], Any]) -> tuple[Any, _BlockTrace]:
        """Run a block, and return its output and what it did."""
        tracker = self._tracker
        usage = self._ops.usage
        first_use = len(usage.uses)
        cached_before = usage.cache_names
        bytes_before = tracker.live_bytes
        earlier_peak_bytes = tracker.peak_bytes
        tracker.peak_bytes = bytes_before

        output = forward()

        trace = _BlockTrace(
            name=name,
            uses=usage.uses[first_use:],
            kv={layer: shape for layer, shape in usage.kv.items() if layer not in cached_before},
            slot_arrays={
                array: shape
                for array, shape in usage.slot_arrays.items()
                if array not in cached_before
            },
            output=tree_map_only(torch.Tensor, _to_spec, output),
            kept_bytes=tracker.live_bytes - bytes_before,
            peak_bytes=tracker.peak_bytes - bytes_before,
        )
        tracker.peak_bytes = max(tracker.peak_bytes, earlier_peak_bytes)
        return output, trace

    def _replay_block(self, trace: _BlockTrace, name: str) -> Any:
        """Record for the block `name` what the traced one did, and return a like output."""
        usage = self._ops.usage
        for use in trace.uses:
            if use.name.startswith(f"{trace.name}."):  # Any other is shared between blocks.
                use = use._replace(name=name + use.name.removeprefix(trace.name))
            usage.uses.append(use)
        block_shift = _block_number(name) - _block_number(trace.name)
        for array, slot_shape in trace.slot_arrays.items():
            own_array = array._replace(layer=array.layer + block_shift)
            usage.slot_arrays[own_array] = slot_shape
            usage.cache_work[own_array] = usage.cache_work.get(array, CacheWork())
        layer_shift = block_shift * len(trace.kv)
        for layer, shape in trace.kv.items():
            usage.kv[layer + layer_shift] = shape
            usage.cache_work[layer + layer_shift] = usage.cache_work.get(layer, CacheWork())

        tracker = self._tracker
        bytes_before = tracker.live_bytes
        tracker.peak_bytes = max(tracker.peak_bytes, bytes_before + trace.peak_bytes)
        output = tree_map_only(TensorSpec, _from_spec, trace.output)
        # What it kept beyond its output is what it would have put in its cache.
        tracker.add(bytes_before + trace.kept_bytes - tracker.live_bytes)
        return output


def _may_stream(ref: ParamRef) -> bool:
    """Return whether a tensor is a matrix of weights, or a stack of them."""
    is_matrix = ref.meta.ndim in (2, 3) and ref.meta.numel() > 0
    return is_matrix and ref.is_parameter and ref.meta.is_floating_point()


def _to_spec(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tensor.shape, tensor.dtype)


def _from_spec(spec: TensorSpec) -> torch.Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype)


def _block_number(name: str) -> int:
    return int(name.rpartition(".")[2])


def _argument_kind(argument: Any) -> object:
    """Return what about a block's argument could change how the block behaves."""
    if isinstance(argument, MaskRule):
        return MaskRule, argument.window
    if isinstance(argument, torch.Tensor):
        return argument.shape
    return type(argument)


def build_of(name: str, block: nn.Module) -> tuple[Any, ...]:
    """Return all that could make a block behave unlike its neighbours, except its number."""
    signature: list[Any] = [list_of(name)]
    for path, module in block.named_modules():
        settings = [item for item in module.__dict__.items() if _is_setting(*item)]
        shapes = [
            (key, value.shape) for key, value in module._parameters.items() if value is not None
        ]
        signature.append((path, type(module), *settings, *shapes))
    return tuple(signature)


def _is_setting(name: str, value: object) -> bool:
    """Return whether a module's attribute is a plain setting, and not its block's number."""
    if isinstance(value, bool | str | None):
        return True
    return isinstance(value, int) and not re.search("layer|id|index", name)
