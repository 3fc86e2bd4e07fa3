"""A model and its checkpoint, matched and traced: all that is known before a weight is read."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf, prod
from typing import Self

import torch
from transformers import PreTrainedConfig

from outsize.checkpoint.ggml_blocks import BlockLayout
from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.quantizer.layout import PlacedTensor, cache_layout, random_layout
from outsize.checkpoint.quantizer.scheme import QuantScheme
from outsize.checkpoint.slabs import SlabMatrix, matrices
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError, first_line
from outsize.memory.kv_cache.kv_cache import TALLY_BYTES
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.model.compatibility import ExecutionMode
from outsize.model.lora import Lora
from outsize.model.meta_model import MetaModel
from outsize.model.tracing.matrix_kinds import MatrixKindTracer
from outsize.model.tracing.tracer import ChunkMeasurement, Tracer
from outsize.model.tracing.weight_usage import WeightUsage, WeightUse
from outsize.model.weight_mapping import match_tensors
from outsize.options import Options
from outsize.planner.inputs import ChunkShape, KVLayer, ModelShapes, ShardSpec, SlabShape
from outsize.utils.units import KiB

_FORWARD_BYTES = 256 * KiB  # the frames and cache objects of a paused forward


class TracedModel:
    """With no `index`, the weights are random, or else imagined as stored in `stored_dtype` and by `scheme`."""

    def __init__(
        self,
        name: str,
        config: PreTrainedConfig,
        index: Mapping[str, StoredTensor] | None,
        dtype: torch.dtype,
        modes: Sequence[ExecutionMode],
        slab_bytes: int,
        lora: Lora | None = None,
        stored_dtype: torch.dtype | None = None,
        scheme: QuantScheme | None = None,
    ) -> None:
        self.name, self.config, self.dtype, self._slab_bytes = name, config, dtype, slab_bytes
        self.lora, self.shard_spec, self._stored_dtype = lora, ShardSpec(), stored_dtype or dtype
        self._meta_model = self._unsliced = MetaModel(config, dtype, lora)
        self.mode, tracer, usage = self._trace(modes)
        self._tracer: Tracer = tracer
        self.kinds, self.scheme, self._cache_file = (
            tracer.kinds(self._meta_model, usage),
            scheme,
            "",
        )
        self.stack = [name for name, _ in usage.stack]
        self._use(usage)
        self.handled = self.streamed
        """The weights that a `Handle` stands in for. A stage streams only some of them."""
        self.locate(index)

    def for_shard(
        self, shard_spec: ShardSpec, with_embeddings: bool = False, traced: Self | None = None
    ) -> Self:
        """One rank's part of a whole model. `with_embeddings`: whether a later stage's blocks need them.

        `traced` is the same slice, stored in another way.
        """
        part = copy.copy(self)
        part.shard_spec = shard_spec
        if shard_spec.blocks:
            part._use(self.usage.of_stage(shard_spec.blocks, with_embeddings))
        elif traced:
            part._meta_model, part._tracer = traced._meta_model, traced._tracer
            part._use(traced.usage)
        else:
            part._meta_model = MetaModel(self.config, self.dtype, self.lora, shard_spec)
            part._tracer = Tracer(self.config, self.dtype, self.mode, self.lora, shard_spec)
            part._use(part._tracer.usage())
        part._take(self._found)
        return part

    def quantized(self, scheme: QuantScheme, cache_file: str) -> Self:
        """The same whole model, with its matrices where a cache has them, or will."""
        other = copy.copy(self)
        other.scheme, other._cache_file = scheme, cache_file
        other.use_cache()
        return other

    def _use(self, usage: WeightUsage) -> None:
        self.usage = usage
        self.streamed = list(dict.fromkeys(use.name for use in usage.uses if use.kind != "whole"))
        used = {use.name for use in usage.uses if use.kind == "whole"}
        # A buffer can be read without any operation on it, as by `tolist`, so all that are not saved count as used.
        self.whole = [
            name
            for name, place in self._meta_model.places.items()
            if name in used or not place.is_saved
        ]

    def _trace(
        self, modes: Sequence[ExecutionMode]
    ) -> tuple[ExecutionMode, MatrixKindTracer, WeightUsage]:
        for mode in modes:
            try:
                tracer = MatrixKindTracer(self.config, self.dtype, mode, self.lora, self.shard_spec)
                return mode, tracer, tracer.usage()
            except Exception as error:  # the model's own code met a seam that it cannot use
                failure = error
        raise InputError(
            f"outsize cannot run this {self.config.model_type} model: {first_line(failure)}"
        ) from failure

    def locate(self, index: Mapping[str, StoredTensor] | None) -> None:
        """Finds each tensor's bytes. Locating again, once the files are local, leaves `shapes` as it was."""
        self.sources = index and match_tensors(
            self._unsliced, index, self.streamed + self.whole, self.name
        )
        """The tensors in the checkpoint itself."""
        self.use_cache()

    def use_cache(self, layout: Mapping[str, PlacedTensor] | None = None) -> None:
        """With no `layout`, that of a cache that is yet to be made, if there is to be one."""
        if layout is None and self._cache_file and self.sources and self.scheme:
            layout = cache_layout(self.sources, self.kinds, self.scheme)
        self.cached = layout or {}
        tensors = {placed: placed.tensor(self._cache_file) for placed in self.cached.values()}
        self._found = self.sources and {
            **self.sources,
            **{name: tensors[at] for name, at in self.cached.items()},
        }
        self._take(self._found)

    def _take(self, found: Mapping[str, StoredTensor] | None) -> None:
        """This rank's part of the whole model's tensors, as slabs."""
        places, slicing = self._meta_model.places, self._meta_model.slicing
        cuts = {
            name: cut
            for name in places
            if slicing and (cut := slicing.cuts.get(id(places[name].meta)))
        }
        if found is None:
            ties = self._meta_model.ties()
            shapes = {ties[name][0]: tuple(places[name].meta.shape) for name in self.handled}
            kinds = {ties[name][0]: kind for name, kind in self.kinds.items()}
            layout = random_layout(shapes, self._stored_dtype, kinds, self.scheme)
            self.stored = {name: layout[ties[name][0]] for name in self.streamed}
        else:
            own = [name for name in self.streamed + self.whole if name in found]
            self.stored = {
                name: cuts[name].of(found[name]) if name in cuts else found[name] for name in own
            }
        made: dict[StoredTensor, tuple[SlabMatrix, ...]] = {}
        self.matrices = {
            name: made.setdefault(
                self.stored[name],
                matrices(self.stored[name], self._slab_bytes, is_slice=name in cuts),
            )
            for name in self.streamed
        }
        self.cycle = self._multiplied(self.usage.uses)
        self.block_slabs = {
            name: self._multiplied(self.usage.uses[stretch]) for name, stretch in self.usage.blocks
        }
        self.shares = dict.fromkeys(self.cycle, 0.0)
        """Every slab, with the share of tokens that are multiplied by it."""
        for use in self.usage.uses:
            for slab in self.matrices[use.name][use.expert].slabs if use.kind != "whole" else ():
                self.shares[slab] = max(self.shares.get(slab, 0.0), use.share)

    def _multiplied(self, uses: Iterable[WeightUse]) -> list[Extent]:
        return [
            slab
            for use in uses
            if use.kind == "product"
            for slab in self.matrices[use.name][use.expert].slabs
        ]

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.get_text_config(decoder=True).vocab_size)

    @property
    def weights_bytes(self) -> int:
        whole = (name for name in self.whole if self._meta_model.places[name].is_parameter)
        return sum(slab.num_bytes for slab in self.shares) + sum(
            map(self._meta_model.bytes_of, whole)
        )

    def kv_shapes(self, context_tokens: int, int8: bool) -> dict[int, KVShape]:
        """Of each layer on the packed path. A window that no sequence fills is as good as none."""
        return {
            layer: shape._replace(
                int8=int8, window=shape.window if (shape.window or inf) < context_tokens else None
            )
            for layer, shape in self.usage.kv.items()
        }

    def shapes(
        self,
        context_tokens: int,
        chunk_tokens: range,
        options: Options,
        *,
        batched: bool = False,
        scores: bool = False,
    ) -> ModelShapes:
        """`chunk_tokens` has the sizes that a chunk may be."""
        meta_model, packed = self._meta_model, self.mode is ExecutionMode.PACKED
        chunks, largest = self._chunks(context_tokens, chunk_tokens, scores)
        sequence_bytes = 12 * self.vocabulary_size  # its logits, which some heads rework in float32
        if packed:
            layers = self._paged_layers(context_tokens, options)
            per_token = sum(layer.token_bytes for layer in layers)
        else:
            sizes = zip(meta_model.blocks, largest.layer_bytes, strict=False)
            layers = [
                KVLayer(sequence_bytes=num_bytes * (name in self.block_slabs))
                for name, num_bytes in sizes
            ]
            short, long = (
                self._tracer.measure(num_tokens, num_tokens).cache_bytes for num_tokens in (4, 8)
            )
            per_token = (long - short) // 4
        if (
            batched and not packed
        ):  # each sequence has its own forward, and their rows are copied together
            alone = self._tracer.measure(
                1, 1 if self.mode is ExecutionMode.UNCHUNKED else context_tokens
            ).chunk
            sequence_bytes += 2 * alone.working_bytes + _FORWARD_BYTES
            chunks = tuple(
                replace(chunk, working_bytes=2 * chunk.working_bytes) for chunk in chunks
            )
        if self.shard_spec.blocks:  # one state may be on its way out while the next comes in
            chunks = tuple(
                replace(c, working_bytes=c.working_bytes + 2 * c.paused_bytes) for c in chunks
            )
        text, widths = self.config.get_text_config(decoder=True), self._exchanges()
        heads_width = getattr(text, "hidden_size", 0) // (
            self.shard_spec.ranks if self.shard_spec.is_slice else 1
        )
        return ModelShapes(
            parameters=sum(parameter.numel() for parameter in self._unsliced.model.parameters()),
            weights_bytes=self.weights_bytes,
            slabs=tuple(
                SlabShape(slab.num_bytes, prod(slab.shape), share)
                for slab, share in self.shares.items()
            ),
            block_slabs=tuple(len(set(self.block_slabs[name])) for name, _ in self.usage.blocks),
            fixed_bytes=sum(meta_model.bytes_of(name) for name in self.whole),
            kv_bytes_per_token=per_token,
            kv_layers=tuple(layers),
            chunks=chunks,
            attention_flops=4 * heads_width * len(self.usage.blocks) if per_token else 0,
            unspilled_bytes=max(
                0, largest.cache_bytes - (0 if packed else sum(largest.layer_bytes))
            ),
            sequence_bytes=sequence_bytes,
            layer_major=packed or not batched,
            block_bytes=tuple(
                sum(slab.num_bytes for slab in set(self.block_slabs[name]))
                for name, _ in self.usage.stack
            ),
            exchanges=len(widths),
            suits_cpu=all(
                isinstance(s.packing, BlockLayout)
                for s in self.cycle
                if isinstance(s, PackedExtent)
            ),
            exchanged_bytes=sum(widths) * self.dtype.itemsize,
        )

    def _exchanges(self) -> list[int]:
        """The values that each has for a token."""
        if slicing := self._meta_model.slicing:
            used = {self._meta_model.places[name].module for name in self.streamed}
            return [width for module, width in slicing.exchanges.items() if module in used]
        return [getattr(self.config.get_text_config(decoder=True), "hidden_size", 0)] * (
            self.shard_spec.ranks > 1
        )

    def _paged_layers(self, context_tokens: int, options: Options) -> list[KVLayer]:
        layers = []
        for shape in self.kv_shapes(context_tokens, options.kv_dtype == "int8").values():
            evicts = options.evicts and shape.window is None
            token_bytes = shape.row_bytes if evicts or shape.int8 else shape.num_bytes
            layers.append(
                KVLayer(
                    token_bytes, shape.row_bytes, shape.window, evicts * shape.heads * TALLY_BYTES
                )
            )
        return layers

    def _chunks(
        self, context_tokens: int, allowed: range, scores: bool
    ) -> tuple[tuple[ChunkShape, ...], ChunkMeasurement]:
        """Traces the smallest and largest size. Memory is convex in the size, so the line between them bounds it."""
        sizes = [size for power in range(16) if (size := allowed[0] << power) < allowed[-1]] + [
            allowed[-1]
        ]
        largest = self._tracer.measure(sizes[-1], context_tokens, scores)
        if len(sizes) == 1:
            return (largest.chunk,), largest
        low, high = self._tracer.measure(sizes[0], context_tokens, scores).chunk, largest.chunk

        def between(size: int, at_low: int, at_high: int) -> int:
            return at_low + -(
                -max(0, at_high - at_low) * (size - sizes[0]) // (sizes[-1] - sizes[0])
            )

        working, paused = (
            (low.working_bytes, high.working_bytes),
            (low.paused_bytes, high.paused_bytes),
        )
        return tuple(
            ChunkShape(size, between(size, *working), between(size, *paused)) for size in sizes
        ), largest
