"""Runs a model on fake tensors, to learn which weights a pass uses and how much memory a chunk takes.

Blocks that are built and called alike behave alike, so only the first of each kind is run.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig

from outsize.backend.kernels.base import ScoreParams
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.model.attention.interface import MaskRule, PagedKVRef
from outsize.model.chunk import Chunk, Span
from outsize.model.compatibility import ExecutionMode
from outsize.model.inference_model import InferenceModel
from outsize.model.lora import Lora
from outsize.model.meta_model import MetaModel
from outsize.model.ops import ModelOps, NeedsValues, WeightProxy
from outsize.model.tracing.memory_tracker import MemoryTracker
from outsize.model.tracing.weight_usage import WeightUsage, WeightUse
from outsize.planner.inputs import ChunkShape, ShardSpec

_CPU = torch.device("cpu")


class ChunkMeasurement(NamedTuple):
    chunk: ChunkShape
    cache_bytes: int
    """In the model's own cache, once the chunk is through."""
    layer_bytes: list[int]
    """The same for each block, if the cache has one layer for each."""


class _Twin(NamedTuple):
    """The first block of its kind, and what running it did."""

    name: str
    uses: list[WeightUse]
    kv: dict[int, KVShape]
    output: Any
    kept_bytes: int
    extra_bytes: int


@dataclass(frozen=True)
class TensorSpec:
    shape: torch.Size
    dtype: torch.dtype


class Tracer(ModelOps):
    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        mode: ExecutionMode,
        lora: Lora | None,
        shard_spec: ShardSpec,
    ) -> None:
        self._meta_model = meta_model = MetaModel(config, dtype, lora, shard_spec)
        self._measurements: dict[tuple[int, int, bool], ChunkMeasurement] = {}
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._tracker = MemoryTracker(self._note_input)
        self._names: dict[int, str] = {}
        self._appended: int | None = None
        self._routed: set[str] = set()
        self._twins: dict[Any, _Twin] = {}
        self._usage, self._start_bytes, self._paused_bytes = WeightUsage(), 0, 0
        self._streamed = {
            name
            for name, place in meta_model.places.items()
            if place.is_parameter
            and place.meta.ndim in (2, 3)
            and place.meta.is_floating_point()
            and place.meta.numel()
        }
        self._inference_model = InferenceModel(meta_model, mode, self, self._streamed, _CPU)
        for name in meta_model.places.keys() - self._streamed:
            self._make_whole(name)
        for name, block in meta_model.blocks.items():
            block.forward = partial(self._run_block, name, build_of(name, block), block.forward)

    def usage(self) -> WeightUsage:
        """Prefill's uses in order, then any that only decode has."""
        while True:
            try:
                with self._tracing():
                    seq_cache = self._inference_model.new_seq_cache()
                    prefill, decode = self._run(seq_cache, 0, 3), self._run(seq_cache, 3, 1)
            except NeedsValues as error:
                alike = re.compile(re.sub(r"\d+", r"\\d+", re.escape(error.name)))
                for name in [name for name in self._streamed if alike.fullmatch(name)]:
                    self._streamed.remove(name)
                    self._make_whole(name)
            else:
                seen = set(prefill.uses)
                prefill.uses += [use for use in decode.uses if use not in seen]
                return prefill

    def measure(
        self, chunk_tokens: int, context_tokens: int, all_logits: bool = False
    ) -> ChunkMeasurement:
        """A chunk that ends the context."""
        if (key := (chunk_tokens, context_tokens, all_logits)) not in self._measurements:
            self._measurements[key] = self._measure(*key)
        return self._measurements[key]

    def _measure(
        self, chunk_tokens: int, context_tokens: int, all_logits: bool
    ) -> ChunkMeasurement:
        with self._tracing() as tracker:
            seq_cache, start = (
                self._inference_model.new_seq_cache(),
                max(0, context_tokens - chunk_tokens),
            )
            if self._inference_model.mode is ExecutionMode.UNCHUNKED:
                start = 0
            elif self._inference_model.mode is not ExecutionMode.PACKED:
                # A sliding layer keeps a view of its last call's keys, so that call has to be of the usual size.
                middle = max(0, start - chunk_tokens)
                for first, stop in ((0, middle), (middle, start)):
                    if stop > first:
                        self._run(seq_cache, first, stop - first)
            tracker.peak_bytes = tracker.live_bytes
            self._run(seq_cache, start, chunk_tokens, all_logits)
            peak_bytes, paused_bytes, cache_bytes = (
                tracker.peak_bytes,
                self._paused_bytes,
                tracker.live_bytes,
            )
            by_block = len(getattr(seq_cache.cache, "layers", ())) == len(self._cached_bytes)
            layers = (
                [max(0, num_bytes) for num_bytes in self._cached_bytes.values()] if by_block else []
            )
            if start + chunk_tokens < context_tokens:  # the answer then grows the cache
                grown_bytes = self.measure(context_tokens, context_tokens).cache_bytes
                peak_bytes, cache_bytes = (
                    peak_bytes + max(0, grown_bytes - cache_bytes) * 5 // 4,
                    grown_bytes,
                )
            chunk = ChunkShape(chunk_tokens, max(0, peak_bytes - cache_bytes), paused_bytes)
            return ChunkMeasurement(
                chunk,
                cache_bytes,
                [] if self._inference_model.mode is ExecutionMode.UNCHUNKED else layers,
            )

    @contextmanager
    def _tracing(self) -> Iterator[MemoryTracker]:
        self._tracker = MemoryTracker(self._note_input)
        self._cached_bytes = dict.fromkeys(self._meta_model.blocks, 0)
        with torch.no_grad(), self._fake, self._tracker:
            yield self._tracker

    def _run(
        self, seq_cache: SequenceCache, start: int, num_tokens: int, all_logits: bool = False
    ) -> WeightUsage:
        self._usage, self._twins, self._paused_bytes = WeightUsage(), {}, 0
        self._start_bytes = self._tracker.live_bytes
        span = Span(
            seq_cache, [0] * num_tokens, start, start + num_tokens, num_tokens if all_logits else 1
        )
        self._inference_model.forward(Chunk((span,)))
        return self._usage

    def _make_whole(self, name: str) -> None:
        place = self._meta_model.places[name]
        with self._fake:
            tensor = torch.empty(place.meta.shape, dtype=self._meta_model.dtype_of(name))
        place.put(tensor)
        self._names[id(tensor)] = name

    def _note_input(self, tensor: torch.Tensor) -> None:
        if name := self._names.get(id(tensor)):
            self._usage.uses.append(WeightUse(name, "whole"))

    def _run_block(
        self, name: str, build: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        tracker, usage = self._tracker, self._usage
        if len(usage.blocks) < 2:  # by the second block, a waiting chunk holds all that it will
            self._paused_bytes = max(self._paused_bytes, tracker.live_bytes - self._start_bytes)
        first_use, layers, live_bytes = len(usage.uses), set(usage.kv), tracker.live_bytes
        call = tuple(map(_kind_of, tree_leaves((args, kwargs))))
        twin = self._twins.get((build, call))
        if twin and twin.name != name:
            output = self._repeat(twin, name)
        else:
            earlier_peak, tracker.peak_bytes = tracker.peak_bytes, live_bytes
            output = forward(*args, **kwargs)
            blank = tree_map_only(
                torch.Tensor, lambda tensor: TensorSpec(tensor.shape, tensor.dtype), output
            )
            kv = {layer: shape for layer, shape in usage.kv.items() if layer not in layers}
            kept_bytes, extra_bytes = (
                tracker.live_bytes - live_bytes,
                tracker.peak_bytes - live_bytes,
            )
            self._twins[build, call] = _Twin(
                name, usage.uses[first_use:], kv, blank, kept_bytes, extra_bytes
            )
            tracker.peak_bytes = max(tracker.peak_bytes, earlier_peak)
        output_bytes = sum(
            leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)
        )
        self._cached_bytes[name] += tracker.live_bytes - live_bytes - output_bytes
        usage.kv_blocks |= dict.fromkeys(usage.kv.keys() - layers, name)
        usage.blocks.append((name, slice(first_use, len(usage.uses))))
        return output

    def _repeat(self, twin: _Twin, name: str) -> Any:
        tracker, live_bytes = self._tracker, self._tracker.live_bytes
        for use in twin.uses:
            own = use.name.startswith(twin.name + ".")
            self._usage.uses.append(
                use._replace(name=name + use.name.removeprefix(twin.name)) if own else use
            )
        shift = int(name.rpartition(".")[2]) - int(twin.name.rpartition(".")[2])
        self._usage.kv |= {layer + shift * len(twin.kv): shape for layer, shape in twin.kv.items()}
        tracker.peak_bytes = max(tracker.peak_bytes, live_bytes + twin.extra_bytes)
        output = tree_map_only(
            TensorSpec, lambda blank: torch.empty(blank.shape, dtype=blank.dtype), twin.output
        )
        tracker.add(
            live_bytes + twin.kept_bytes - tracker.live_bytes
        )  # what the block would have put in its cache
        return output

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if bias is not None:
            self._note_input(bias)
        if weight.name not in self._routed:
            self._usage.uses.append(WeightUse(weight.name, "product", weight.expert))
        out = x.contiguous().new_empty((*x.shape[:-1], weight.shape[0]))
        if (
            weight.transposed
        ):  # its slabs each give a part of every sum, which are added up in float32
            torch.empty_like(out, dtype=torch.float32)
        return out

    def lookup(self, ids: torch.Tensor, weight: WeightProxy) -> torch.Tensor:
        self._usage.uses.append(WeightUse(weight.name, "lookup", weight.expert, 0.0))
        return torch.empty((*ids.shape, weight.shape[1]), dtype=torch.float32).to(
            weight.dtype, copy=True
        )

    def mode(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        """The worst case: every token on one expert."""
        for expert in range(weights[0].shape[0] if weights else 0):
            count = getattr(
                self._meta_model.places[weights[0].name].module, "all_experts", weights[0].shape[0]
            )
            share = min(1.0, choices.shape[1] / count)
            self._usage.uses += [
                WeightUse(weight.name, "product", expert, share) for weight in weights
            ]
        self._routed |= {weight.name for weight in weights}
        return [len(choices)]

    def append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Any:
        self._usage.kv[layer] = KVShape(len(keys), keys.shape[2], values.shape[2], keys.dtype)
        self._appended = layer
        return PagedKVRef(keys, layer), PagedKVRef(values, layer)

    def attend(
        self,
        queries: torch.Tensor,
        keys: Any,
        values: Any,
        mask: MaskRule,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        if not isinstance(keys, PagedKVRef):
            return queries.new_empty((queries.shape[1], len(queries), values.shape[3]))
        usage, shape = self._usage, self._usage.kv[keys.layer]
        is_own, self._appended = self._appended == keys.layer, None
        usage.kv[keys.layer] = shape._replace(
            window=mask.window if is_own or mask.window == shape.window else None
        )
        usage.lent_layers |= set() if is_own else {keys.layer}
        usage.has_alibi |= score_params.slopes is not None
        out = queries.new_empty((queries.shape[1], len(queries), shape.value_dim))
        # A layer that is kept in rows takes those, and two parts in float32 to merge.
        torch.empty(
            len(out) * shape.row_bytes + (8 + out.itemsize) * out.numel(), dtype=torch.uint8
        )
        return out

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x).clone()  # the backend has a buffer too

    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        return x.new_empty((2, *x.shape[:-1], sum(widths)))[
            0
        ].clone()  # its buffer, the parts, and their join


def _kind_of(argument: Any) -> Any:
    if isinstance(argument, MaskRule):
        return MaskRule, argument.window
    return argument.shape if isinstance(argument, torch.Tensor) else type(argument)


def build_of(name: str, block: nn.Module) -> tuple[Any, ...]:
    """Everything about a block that could make it behave unlike its neighbours, but its number."""
    traits: list[Any] = [name.rpartition(".")[0]]
    for path, module in block.named_modules():
        settings = [
            (key, value)
            for key, value in module.__dict__.items()
            if isinstance(value, bool | str | None)
            or (isinstance(value, int) and not re.search("layer|id|index", key))
        ]
        shapes = [
            (key, value.shape) for key, value in module._parameters.items() if value is not None
        ]
        traits.append((path, type(module), *settings, *shapes))
    return tuple(traits)
