"""Runs the draft model, to add its likeliest next tokens to draft trees."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from outsize.backend.kernels.recurrent import NO_SLOT
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.kv_cache.manager import common_length
from outsize.inference.model_runner import ModelRunner
from outsize.inference.speculative.draft_tree import DraftNode, parent_indices
from outsize.memory.kv_cache.page_pool import PagePool, SequenceCache
from outsize.model.chunk import Chunk, Span
from outsize.planner.plan import Plan

DRAFT_MODEL_SOURCE = "draft"
MAX_TIPS = 6
"""The most nodes that one forward step of the draft model expands. Such nodes are called tips."""

_CHILDREN_PER_NODE = 8
# At this temperature, the draft model's probability for a token is about the probability that it is
# the main model's likeliest one. So it suits greedy requests.
_MIN_TEMPERATURE = 0.6


class Proposer(Protocol):
    """Grows draft trees with a model. `begin` starts on a request, and `extend` goes on with it."""

    max_num_sequences: int
    context_tokens: int
    max_depth: int

    @property
    def supports_trees(self) -> bool:
        """Whether several nodes can be expanded at once. Otherwise only a chain can be grown."""

    def begin(self, request: GenerationRequest, root: DraftNode) -> None:
        """Add the children of `root`, which stands for the request's last token."""

    def extend(self, root: DraftNode, tips: Sequence[DraftNode]) -> None:
        """Add the children of `tips`."""

    def close(self) -> None:
        """Free whatever the proposer has loaded."""


@dataclass(eq=False)
class _CachedSequence:
    """The draft model's KV cache for one request, and the tokens that it holds."""

    seq_cache: SequenceCache
    token_ids: list[int] = field(default_factory=list)


class DraftProposer:
    """Implements `Proposer` with a draft model, whose `runner` it takes over.

    It keeps caches for as many requests as the batch in `plan` has room for.
    """

    max_depth = sys.maxsize

    def __init__(
        self,
        runner: ModelRunner,
        plan: Plan,
        target_vocabulary_size: int,
        draft_vocabulary_size: int,
    ) -> None:
        self.runner = runner
        self.max_num_sequences = plan.batch
        self.context_tokens = plan.context_tokens
        self._chunk_tokens = plan.layout.chunk_tokens
        # The two sizes may differ by padding, and by a few special tokens.
        self._target_vocabulary_size = target_vocabulary_size
        self._draft_vocabulary_size = draft_vocabulary_size
        self._page_pool = PagePool(plan.layout.kv.pools)
        self._hf_caches = runner.hf_caches
        self._sequences: list[_CachedSequence] = []  # The most recently used is last.
        self._scratch_cache: SequenceCache | None = None
        self._temperature = 0.0

    @property
    def supports_trees(self) -> bool:
        """Whether several nodes can be expanded at once. Otherwise only a chain can be grown."""
        return self.runner.verifies_trees

    def begin(self, request: GenerationRequest, root: DraftNode) -> None:
        """Bring the cache up to date with a request's tokens, and add the children of `root`."""
        self._release_scratch_cache()
        self._temperature = request.temperature
        token_ids = self._in_draft_vocabulary(request.token_ids)
        sequence = self._take_sequence(token_ids)
        self._keep_common_prefix(sequence, token_ids)
        own_slot = sequence.seq_cache.state_slot

        for start in range(len(sequence.token_ids), len(token_ids), self._chunk_tokens):
            stop = min(start + self._chunk_tokens, len(token_ids))
            sequence.token_ids = []  # If the step fails, nothing in the cache can be trusted.
            self._page_pool.extend(sequence.seq_cache, stop)
            span = Span(
                seq_cache=sequence.seq_cache,
                token_ids=token_ids[start:stop],
                start=start,
                known_tokens=len(token_ids),
                num_logits=1,
                state_source=own_slot if start else NO_SLOT,
                state_targets=((stop, own_slot),),
            )
            is_last_chunk = stop == len(token_ids)
            self._run_and_expand(span, [root] if is_last_chunk else [])
            sequence.token_ids = token_ids[:stop]
            self._page_pool.drop_unseen(sequence.seq_cache, stop - 1)

    def extend(self, root: DraftNode, tips: Sequence[DraftNode]) -> None:
        """Add the children of `tips`, which are in the tree of the request that was last begun.

        Without `supports_trees` there must be one tip, and it must be a child of the last one.
        """
        sequence = self._sequences[-1]
        if self.supports_trees:
            span = self._tree_span(sequence, root, tips)
        else:
            span = self._chain_span(sequence, tips)
        self._run_and_expand(span, tips)

    def close(self) -> None:
        """Unload the draft model."""
        self.runner.close()

    def _tree_span(
        self, sequence: _CachedSequence, root: DraftNode, tips: Sequence[DraftNode]
    ) -> Span:
        """Return a span of the last known token, the tips' ancestors, and then the tips.

        No draft token is cached, so each step runs the paths to its tips again. That costs a small
        model little.
        """
        on_paths = dict.fromkeys(node for tip in tips for node in tip.path())
        ancestors = [node for node in on_paths if node not in tips]
        nodes = [*ancestors, *tips]
        draft_ids = self._in_draft_vocabulary(node.token for node in nodes)
        num_known = len(sequence.token_ids)
        return Span(
            seq_cache=sequence.seq_cache,
            token_ids=sequence.token_ids[-1:] + draft_ids,
            start=num_known - 1,
            known_tokens=num_known,
            num_logits=len(tips),
            branches=parent_indices(root, trunk=[], branches=nodes, root_index=0),
        )

    def _chain_span(self, sequence: _CachedSequence, tips: Sequence[DraftNode]) -> Span:
        """Return a span of the one tip.

        Neither a recurrent state nor a transformers cache can be rolled back. So draft tokens go
        into a spare slot, or into a scratch copy of the cache.
        """
        num_known = len(sequence.token_ids)
        depth = tips[0].depth
        if self._hf_caches and self._scratch_cache is None:
            self._scratch_cache = self._hf_caches.copy(sequence.seq_cache)
        self._page_pool.extend(sequence.seq_cache, num_known + depth)
        spare_slot = self.max_num_sequences
        return Span(
            seq_cache=self._scratch_cache or sequence.seq_cache,
            token_ids=self._in_draft_vocabulary(tip.token for tip in tips),
            start=num_known + depth - 1,
            known_tokens=num_known,
            num_logits=1,
            state_source=sequence.seq_cache.state_slot if depth == 1 else spare_slot,
            state_targets=((num_known + depth, spare_slot),),
        )

    def _run_and_expand(self, span: Span, parents: Sequence[DraftNode]) -> None:
        """Run one forward step, and give each parent the top tokens of its row of the logits."""

        def add_children(_: Chunk, logits: torch.Tensor) -> None:
            add_top_tokens(parents, logits[:, : self._target_vocabulary_size], self._temperature)

        self.runner.executor.run([Chunk((span,))], add_children)

    def _in_draft_vocabulary(self, token_ids: Iterable[int]) -> list[int]:
        """Return the tokens, with 0 in place of any that the draft model lacks."""
        vocabulary_size = self._draft_vocabulary_size
        return [token if token < vocabulary_size else 0 for token in token_ids]

    def _take_sequence(self, token_ids: list[int]) -> _CachedSequence:
        """Return the request's own cached sequence, or a new one, or the least recently used."""
        prefixes = [
            sequence
            for sequence in self._sequences
            if sequence.token_ids and token_ids[: len(sequence.token_ids)] == sequence.token_ids
        ]
        if prefixes:
            sequence = max(prefixes, key=lambda prefix: len(prefix.token_ids))
            self._sequences.remove(sequence)
        elif len(self._sequences) == self.max_num_sequences:
            sequence = self._sequences.pop(0)
        else:
            sequence = _CachedSequence(self.runner.inference_model.new_seq_cache())
            sequence.seq_cache.state_slot = len(self._sequences)
        self._sequences.append(sequence)
        return sequence

    def _keep_common_prefix(self, sequence: _CachedSequence, token_ids: list[int]) -> None:
        """Cut a cached sequence back to what `token_ids` can reuse.

        The last token is never reused, since its logits are needed.
        """
        num_kept = common_length(sequence.token_ids, token_ids, len(token_ids) - 1)
        keeps_everything = 0 < num_kept == len(sequence.token_ids)
        if self.runner.has_state_slots and not keeps_everything:  # It cannot be cut short.
            num_kept = 0
        if self._hf_caches and not keeps_everything:
            self._hf_caches.release(sequence.seq_cache)
            sequence.seq_cache = self._hf_caches.new()
            num_kept = 0
        elif num_kept == 0 or not self._page_pool.holds_prefix(sequence.seq_cache, num_kept):
            self._page_pool.release(sequence.seq_cache)
            num_kept = 0
        self._page_pool.reserve(sequence.seq_cache, self.context_tokens)
        del sequence.token_ids[num_kept:]

    def _release_scratch_cache(self) -> None:
        if self._hf_caches and self._scratch_cache:
            self._hf_caches.release(self._scratch_cache)
        self._scratch_cache = None


def add_top_tokens(parents: Sequence[DraftNode], logits: torch.Tensor, temperature: float) -> None:
    """Give each parent the top tokens of its row of `logits`, for a request's `temperature`."""
    scores = logits.float() / (_MIN_TEMPERATURE + (1 - _MIN_TEMPERATURE) * min(temperature, 1))
    num_children = min(_CHILDREN_PER_NODE, scores.shape[1])
    top = scores.softmax(-1).nan_to_num().topk(num_children)  # [rows, num_children]
    rows = zip(parents, top.indices.tolist(), top.values.tolist(), strict=False)
    for parent, tokens, confidences in rows:
        parent.is_expanded = True
        for token, confidence in zip(tokens, confidences, strict=True):
            parent.add_child(token, DRAFT_MODEL_SOURCE, confidence)
