"""Runs a chunk through a model's own forward, with our seams in place."""

import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from outsize.distributed.communicator import Communicator
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.model import rope
from outsize.model.attention.interface import attention, make_mask, mpt_attention
from outsize.model.attention.paged_cache import PagedCache, view_from
from outsize.model.chunk import Chunk
from outsize.model.compatibility import ExecutionMode
from outsize.model.experts import use_our_experts
from outsize.model.meta_model import MetaModel
from outsize.model.ops import ModelOps, UnsupportedModel, WeightProxy
from outsize.model.parallel.pipeline_stage import PipelineStage

_OURS = "outsize"


class InferenceModel:
    """Takes over a skeleton. The caller fills in every tensor that is used and not `streamed`."""

    def __init__(
        self,
        meta_model: MetaModel,
        mode: ExecutionMode,
        ops: ModelOps,
        streamed: Collection[str],
        device: torch.device,
    ) -> None:
        self.mode, self.ops, self.blocks, self.device = mode, ops, meta_model.blocks, device
        self._model = model = meta_model.model
        self._stage: PipelineStage | None = None
        self._accepts = inspect.signature(model.forward).parameters.keys()
        self._cache_argument = next(
            (name for name in ("cache", "past_key_values") if name in self._accepts), ""
        )
        if not self._cache_argument:
            raise UnsupportedModel(
                "The model keeps no cache that transformers' generation could use."
            )
        ops.attach(model)
        for name in streamed:
            place = meta_model.places[name]
            place.put(WeightProxy(ops, name, place.meta.shape, meta_model.dtype_of(name), device))
        self._register()
        ropes = rope.length_dependent_ropes(model)
        for module in ropes:
            rope.compute_per_sequence(module)
        self.depends_on_length = bool(ropes)
        """Whether a prefix's keys differ with the length of the prompt that they were part of."""
        self.plain_length = min(map(rope.plain_length, ropes), default=sys.maxsize)
        """Up to which they do not."""
        prepare: Any = model.prepare_inputs_for_generation
        recomputes = ropes and "original_max_position" in inspect.getsource(prepare)
        self.recompute_past: int | None = (
            model.config.original_max_position_embeddings if recomputes else None
        )
        """Phi-3 and its kin compute their whole cache again when a sequence grows past this length."""

    def _register(self) -> None:
        AttentionInterface.register(_OURS, attention)
        AttentionMaskInterface.register(_OURS, make_mask)
        use_our_experts(self._model)
        ours = self.mode in (ExecutionMode.PACKED, ExecutionMode.GENERAL)
        for module in self._model.modules():
            if ours and (config := module.__dict__.get("config")):
                config._attn_implementation_internal = _OURS
            if ours and type(module).__name__ == "MptAttention":
                module.forward = partial(mpt_attention, module)

    def become_stage(self, names: Sequence[str], own: range, links: Communicator) -> None:
        """Of a pipeline. `names` has the blocks of all stages."""
        self._stage = PipelineStage([self.blocks[name] for name in names], own, self.ops, links)
        self.blocks = {name: self.blocks[name] for name in names[own.start : own.stop]}

    def new_seq_cache(self) -> SequenceCache:
        own_cache = self.mode in (ExecutionMode.GENERAL, ExecutionMode.OWN_ATTENTION)
        return SequenceCache(cache=DynamicCache(config=self._model.config) if own_cache else None)

    def forward(self, chunk: Chunk, *, alone: bool = True) -> torch.Tensor:
        """The logits that the spans ask for, [rows, vocabulary]. `alone`: no other chunk is under way."""
        is_whole = len(chunk.spans) == 1 or self.mode is ExecutionMode.PACKED
        parts = [chunk] if is_whole else [Chunk((span,)) for span in chunk.spans]
        # In a later stage the first layers' caches are empty, and so cannot tell a sequence's length.
        each: Callable[[Chunk], torch.Tensor] = partial(
            self._forward, alone=(alone or not is_whole) and not self._stage
        )
        if self._stage:
            each = partial(self._stage.through_own_blocks, each)

        def together() -> torch.Tensor:
            return each(chunk) if is_whole else torch.cat(self.ops.join(parts, each))

        return self._stage.run(parts, together) if self._stage else together()

    def _forward(self, chunk: Chunk, alone: bool) -> torch.Tensor:
        self.ops.chunk, span = chunk, chunk.spans[0]
        rows = torch.tensor(chunk.logit_rows(), dtype=torch.long, device=self.device)
        arguments: dict[str, Any] = {
            "input_ids": torch.tensor([chunk.token_ids()], device=self.device)
        }
        if self.mode is ExecutionMode.PACKED or "position_ids" in self._accepts:
            arguments["position_ids"] = torch.tensor([chunk.positions()], device=self.device)
        if self._stage and span.seq_cache.cache is None and self.mode is ExecutionMode.UNCHUNKED:
            span.seq_cache.cache = DynamicCache(
                config=self._model.config
            )  # an early stage never sees one returned
        if self.mode is ExecutionMode.PACKED:
            arguments[self._cache_argument] = PagedCache(self.ops)
        else:
            arguments[self._cache_argument] = (
                span.seq_cache.cache if alone else view_from(span.seq_cache.cache, span)
            )
        if "logits_to_keep" in self._accepts:
            arguments["logits_to_keep"] = rows
        output = self._model(**arguments, use_cache=True, return_dict=True)
        if self.mode is ExecutionMode.UNCHUNKED and not self._stage:
            span.seq_cache.cache = output[self._cache_argument]
        logits: torch.Tensor = output.logits[0]
        return logits if "logits_to_keep" in self._accepts else logits[rows]
