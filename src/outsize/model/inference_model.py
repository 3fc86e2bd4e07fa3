"""Runs a chunk through a model's own forward, with our ops in place."""

import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from transformers import DynamicCache

from outsize.distributed.communicator import Communicator
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.model import packed_layers, patches, rope
from outsize.model.attention.interface import attention_forward, make_mask, mpt_attention_forward
from outsize.model.attention.paged_cache import PagedCache, view_at_span
from outsize.model.captured_steps import CapturedSteps
from outsize.model.chunk import Chunk
from outsize.model.compatibility import ExecutionMode
from outsize.model.experts import use_our_experts
from outsize.model.meta_model import MetaModel
from outsize.model.mtp_runner import MtpRunner
from outsize.model.ops import ModelOps, UnsupportedModel, WeightProxy
from outsize.model.parallel.pipeline_stage import PipelineStage
from outsize.model.recorded_steps import RecordedSteps


class InferenceModel:
    """Takes over a `MetaModel`, and makes its forward call `ops`.

    The weights named in `proxied` become proxies. The caller fills in all others that are used.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        mode: ExecutionMode,
        ops: ModelOps,
        proxied: Collection[str],
        device: torch.device,
    ) -> None:
        self.mode = mode
        self.ops = ops
        self.device = device
        self.blocks = meta_model.blocks
        """The blocks that this rank runs, by name."""
        self.recorded_steps: RecordedSteps | CapturedSteps | None = None
        """Set if decode steps can be replayed. They point at the weights, which must stay put."""
        self._model = model = meta_model.model
        self._stage: PipelineStage | None = None
        self._accepted_arguments = inspect.signature(model.forward).parameters.keys()
        self._cache_argument = _find_cache_argument(self._accepted_arguments)

        ops.attach(model)
        for name in proxied:
            ref = meta_model.places[name]
            ref.put(WeightProxy(ops, name, ref.meta.shape, meta_model.dtype_of(name), device))
        use_our_experts(model)
        if mode in (ExecutionMode.PACKED, ExecutionMode.GENERAL):
            patches.set_attention(model, attention_forward, make_mask, mpt_attention_forward)
        if mode is ExecutionMode.PACKED:
            packed_layers.adapt_layers(model)
        self._latent_layers = packed_layers.latent_layers(model)
        self.mtp: MtpRunner | None = None
        if meta_model.mtp_head:
            self.mtp = MtpRunner(model, meta_model.mtp_head, ops, self._latent_layers)

        ropes = rope.length_dependent_ropes(model)
        for module in ropes:
            rope.compute_per_sequence(module)
        self.depends_on_length = bool(ropes)
        """Whether a prefix's keys differ with the length of the prompt that they were part of."""
        self.plain_length = min(map(rope.max_unscaled_tokens, ropes), default=sys.maxsize)
        """The length up to which they do not."""
        self.recompute_past = rope.recompute_threshold(model) if ropes else None
        """Phi-3 and its kin compute their whole cache again when a sequence grows past this."""

    def become_stage(
        self, block_names: Sequence[str], own_blocks: range, communicator: Communicator
    ) -> None:
        """Run only `own_blocks`, as one stage of a pipeline. `block_names` has all stages'."""
        all_blocks = [self.blocks[name] for name in block_names]
        self._stage = PipelineStage(all_blocks, own_blocks, self.ops, communicator)
        self.blocks = {block_names[index]: all_blocks[index] for index in own_blocks}

    def new_seq_cache(self) -> SequenceCache:
        """Return the empty cache of a new sequence."""
        if self.mode in (ExecutionMode.GENERAL, ExecutionMode.OWN_ATTENTION):
            return SequenceCache(cache=DynamicCache(config=self._model.config))
        # It gets pages, or in unchunked mode the cache that the model makes.
        return SequenceCache()

    def forward(
        self, chunk: Chunk, *, alone: bool = True, may_replay: bool = False
    ) -> torch.Tensor:
        """Return the logits that the chunk's spans ask for, as [rows, vocabulary].

        `alone` says that no other chunk is partway through the model, and `may_replay` that
        nothing depends on the hooks of the model's modules.
        """
        # Only packed mode can put several sequences through one call of the model.
        is_one_call = len(chunk.spans) == 1 or self.mode is ExecutionMode.PACKED
        parts = [chunk] if is_one_call else [Chunk((span,)) for span in chunk.spans]

        # A cache cannot tell its sequence's length while other chunks are partway through it, or
        # in a later pipeline stage, where its first layers are empty.
        needs_view = (is_one_call and not alone) or self._stage is not None
        call_model: Callable[[Chunk], torch.Tensor]
        call_model = partial(self._call_model, needs_view=needs_view, may_replay=may_replay)
        if self._stage:
            call_model = partial(self._stage.through_own_blocks, call_model)

        def run_parts() -> torch.Tensor:
            if is_one_call:
                return call_model(chunk)
            return torch.cat(self.ops.forward_together(parts, call_model))

        return self._stage.run(parts, run_parts) if self._stage else run_parts()

    def _call_model(self, chunk: Chunk, needs_view: bool, may_replay: bool) -> torch.Tensor:
        self.ops.chunk = chunk
        input_ids, positions, logit_rows = _input_tensors(chunk, self.device)
        arguments: dict[str, Any] = {"input_ids": input_ids}
        if self.mode is ExecutionMode.PACKED or "position_ids" in self._accepted_arguments:
            arguments["position_ids"] = positions
        if self.mode is ExecutionMode.PACKED:
            cache = PagedCache(self.ops, self._latent_layers, arguments["position_ids"])
        else:
            cache = self._own_cache(chunk, needs_view)
        arguments[self._cache_argument] = cache
        run_model = partial(self._run_model, chunk, arguments, logit_rows)
        if self.recorded_steps and may_replay:
            return self.recorded_steps.run(chunk, arguments, run_model)
        return run_model()

    def _run_model(
        self, chunk: Chunk, arguments: dict[str, Any], logit_rows: torch.Tensor
    ) -> torch.Tensor:
        selects_logits = "logits_to_keep" in self._accepted_arguments
        if selects_logits:
            arguments = {**arguments, "logits_to_keep": logit_rows}

        output = self._model(**arguments, use_cache=True, return_dict=True)

        if self.mode is ExecutionMode.UNCHUNKED and not self._stage:
            chunk.spans[0].seq_cache.cache = output[self._cache_argument]
        logits: torch.Tensor = output.logits[0]
        return logits if selects_logits else logits[logit_rows]

    def _own_cache(self, chunk: Chunk, needs_view: bool) -> Any:
        """Return the transformers cache of a chunk's one sequence."""
        span = chunk.spans[0]
        seq_cache = span.seq_cache
        if self._stage and self.mode is ExecutionMode.UNCHUNKED and seq_cache.cache is None:
            # An early stage ends the forward before the model could return a cache of its own.
            seq_cache.cache = DynamicCache(config=self._model.config)
        return view_at_span(seq_cache.cache, span) if needs_view else seq_cache.cache


def _input_tensors(chunk: Chunk, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return the token ids, positions and logit rows, which reach a GPU in one copy and no wait."""
    lists = (chunk.token_ids(), chunk.positions(), chunk.logit_rows())
    joined = torch.tensor(list(chain(*lists))).to(device, non_blocking=True)
    token_ids, positions, logit_rows = joined.split([len(each) for each in lists])
    input_ids: Any = token_ids[None]
    input_ids.are_token_ids = True  # `LoadedOps.lookup` looks for this.
    return input_ids, positions[None], logit_rows


def _find_cache_argument(accepted_arguments: Collection[str]) -> str:
    """Return the name under which a model's forward takes its cache."""
    for name in ("cache", "past_key_values"):
        if name in accepted_arguments:
            return name
    raise UnsupportedModel("The model keeps no cache that transformers' generation could use.")
