"""Drafts tokens with the model's own head for multi-token prediction."""

import sys
from collections.abc import Sequence

import torch

from outsize.inference.generation_request import GenerationRequest
from outsize.inference.kv_cache.manager import KVCacheManager
from outsize.inference.model_runner import ModelRunner
from outsize.inference.speculative.draft_proposer import add_top_tokens
from outsize.inference.speculative.draft_tree import DraftNode
from outsize.model.chunk import Chunk, Span
from outsize.planner.speculation import MAX_MTP_TOKENS


class MtpProposer:
    """Implements `Proposer`. The head writes to the request's own pages, ahead of the model."""

    supports_trees = False
    context_tokens = sys.maxsize
    max_depth = MAX_MTP_TOKENS
    max_num_sequences = MAX_MTP_TOKENS  # More would find no spare slot for their states.

    def __init__(self, runner: ModelRunner, cache_manager: KVCacheManager) -> None:
        self._runner = runner
        self._cache_manager = cache_manager
        self._request: GenerationRequest | None = None
        self._hidden: torch.Tensor | None = None

    def begin(self, request: GenerationRequest, root: DraftNode) -> None:
        """Add the children of `root`, unless the model has more than one token to catch up on."""
        self._request = request
        self._hidden = None
        root.is_expanded = True
        if request.num_computed == len(request.token_ids) - 1:
            self._expand(root, request.token_ids[-1])

    def extend(self, root: DraftNode, tips: Sequence[DraftNode]) -> None:
        """Add the children of the one tip, which is a child of the last one."""
        [tip] = tips
        tip.is_expanded = True
        if self._hidden is not None:
            self._expand(tip, tip.token)

    def _expand(self, node: DraftNode, token: int) -> None:
        request = self._request
        assert request
        position = request.num_computed + node.depth
        if not self._cache_manager.grow_to(request, position + 1):
            self._hidden = None
            return
        span = Span(
            seq_cache=request.seq_cache,
            token_ids=[token],
            start=position,
            known_tokens=len(request.token_ids),
            num_logits=1,
            state_source=request.seq_cache.state_slot,
        )
        logits, self._hidden = self._runner.executor.run_mtp_head(Chunk((span,)), self._hidden)
        add_top_tokens([node], logits, request.temperature)

    def close(self) -> None:
        """Do nothing, since the head belongs to the model."""
