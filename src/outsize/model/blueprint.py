"""A model and its checkpoint, matched and traced: all that is known before a weight is read."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import torch
from transformers import PreTrainedConfig

from outsize.checkpoint.random import random_layout
from outsize.checkpoint.slabs import Matrix, matrices
from outsize.checkpoint.stored import Extent, StoredTensor
from outsize.errors import InputError, first_line
from outsize.memory.pages import PAGE_TOKENS, pages_for
from outsize.model.naming import match_tensors
from outsize.model.routes import Route
from outsize.model.skeleton import Skeleton
from outsize.model.trace import Tracer, Usage, Use
from outsize.planner.inputs import ChunkShape, Shapes, SlabShape

SMALLEST_CHUNK = 64


class Blueprint:
    """With no `index`, the weights are random."""

    def __init__(
        self,
        name: str,
        config: PreTrainedConfig,
        index: Mapping[str, Extent] | None,
        dtype: torch.dtype,
        routes: Sequence[Route],
        slab_bytes: int,
    ) -> None:
        self.name, self.config, self.dtype, self._slab_bytes = name, config, dtype, slab_bytes
        self._skeleton = Skeleton(config, dtype)
        self.route, self._tracer, self.usage = self._trace(routes)
        self.streamed = list(dict.fromkeys(use.name for use in self.usage.uses if use.kind != "whole"))
        used = {use.name for use in self.usage.uses if use.kind == "whole"}
        # A buffer can be read without any operation on it, as by `tolist`, so all that are not saved count as used.
        self.whole = [name for name, place in self._skeleton.places.items() if name in used or not place.is_saved]
        self.locate(index)

    def _trace(self, routes: Sequence[Route]) -> tuple[Route, Tracer, Usage]:
        for route in routes:
            try:
                tracer = Tracer(self.config, self.dtype, route)
                return route, tracer, tracer.usage()
            except Exception as error:  # the model's own code met a seam that it cannot use
                failure = error
        raise InputError(f"outsize cannot run this {self.config.model_type} model: {first_line(failure)}") from failure

    def locate(self, index: Mapping[str, Extent] | None) -> None:
        """Finds each tensor's bytes. Locating again, once the files are local, leaves `shapes` as it was."""
        if index is None:
            ties, places = self._skeleton.ties(), self._skeleton.places
            layout = random_layout({ties[name][0]: places[name].meta.shape for name in self.streamed}, self.dtype)
            self.stored = {name: layout[ties[name][0]] for name in self.streamed}
        else:
            self.stored = match_tensors(self._skeleton, index, self.streamed + self.whole, self.name)
        cut: dict[StoredTensor, tuple[Matrix, ...]] = {}
        self.matrices = {
            name: cut.setdefault(self.stored[name], matrices(self.stored[name], self._slab_bytes))
            for name in self.streamed
        }
        self.cycle = self._multiplied(self.usage.uses)
        self.block_slabs = {name: self._multiplied(self.usage.uses[stretch]) for name, stretch in self.usage.blocks}
        self.shares = dict.fromkeys(self.cycle, 0.0)
        """Every slab, with the share of tokens that are multiplied by it."""
        for use in self.usage.uses:
            for slab in self.matrices[use.name][use.expert].slabs if use.kind != "whole" else ():
                self.shares[slab] = max(self.shares.get(slab, 0.0), use.share)

    def _multiplied(self, uses: Iterable[Use]) -> list[Extent]:
        return [slab for use in uses if use.kind == "product" for slab in self.matrices[use.name][use.expert].slabs]

    def kv_bytes_per_token(self) -> int:
        if self.route is Route.PACKED:
            return sum(shape.num_bytes for shape in self.usage.kv.values())
        short, long = (self._tracer.measure(num_tokens, num_tokens)[1] for num_tokens in (4, 8))
        return (long - short) // 4

    def shapes(self, context_tokens: int, prompt_tokens: int, most_chunk_tokens: int) -> Shapes:
        skeleton, per_token = self._skeleton, self.kv_bytes_per_token()
        chunks, kv_bytes = self._chunks(context_tokens, prompt_tokens, most_chunk_tokens)
        if self.route is Route.PACKED:
            kv_bytes += per_token * pages_for(context_tokens) * PAGE_TOKENS
        fixed_bytes = sum(skeleton.bytes_of(name) for name in self.whole)
        text = self.config.get_text_config(decoder=True)
        return Shapes(
            parameters=sum(parameter.numel() for parameter in skeleton.model.parameters()),
            weights_bytes=sum(slab.num_bytes for slab in self.shares)
            + sum(skeleton.bytes_of(name) for name in self.whole if skeleton.places[name].is_parameter),
            slabs=tuple(SlabShape(slab.num_bytes, prod(slab.shape), share) for slab, share in self.shares.items()),
            block_slabs=tuple(len(set(self.block_slabs[name])) for name, _ in self.usage.blocks),
            fixed_bytes=fixed_bytes,
            kv_bytes_per_token=per_token,
            kv_bytes=kv_bytes,
            chunks=chunks,
            attention_flops=4 * getattr(text, "hidden_size", 0) * len(self.usage.blocks) if per_token else 0,
        )

    def _chunks(self, context_tokens: int, prompt_tokens: int, most: int) -> tuple[tuple[ChunkShape, ...], int]:
        """Traces the smallest and largest size. Memory is convex in the size, so the line between them bounds it."""
        if self.route is Route.UNCHUNKED:
            sizes = [prompt_tokens]
        else:
            largest = min(prompt_tokens, most)
            sizes = [size for power in range(16) if (size := SMALLEST_CHUNK << power) < largest] + [largest]
        high, cache_bytes = self._tracer.measure(sizes[-1], context_tokens)
        if len(sizes) == 1:
            return (high,), cache_bytes
        low, low_cache_bytes = self._tracer.measure(sizes[0], context_tokens)
        high_bytes = high.working_bytes + cache_bytes - low_cache_bytes

        def between(size: int, at_low: int, at_high: int) -> int:
            return at_low + -(-max(0, at_high - at_low) * (size - sizes[0]) // (sizes[-1] - sizes[0]))

        chunks = (
            ChunkShape(n, between(n, low.working_bytes, high_bytes), between(n, low.paused_bytes, high.paused_bytes))
            for n in sizes
        )
        return tuple(chunks), low_cache_bytes
