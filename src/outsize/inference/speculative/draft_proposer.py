"""Runs the draft model, to grow trees of guesses."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from outsize.inference.kv_cache_manager import common_length
from outsize.inference.model_runner import ModelRunner
from outsize.inference.speculative.draft_tree import DraftNode, branches
from outsize.memory.kv_cache.page_pool import PagePool, SequenceCache
from outsize.model.chunk import Chunk, Span
from outsize.planner.plan import Plan

SOURCE = "draft"
MAX_TIPS = 6
_CHILDREN = 8
_MIN_TEMPERATURE = (
    0.6  # at which the draft's probabilities are about the chances of the model's likeliest token
)


@dataclass(eq=False)
class _Lane:
    """What the draft has cached of one answer."""

    seq_cache: SequenceCache
    token_ids: list[int] = field(default_factory=list)


class DraftProposer:
    """It takes over `runner`, whose plan has room for a `batch` of sequences."""

    def __init__(
        self, runner: ModelRunner, plan: Plan, vocabulary: int, own_vocabulary: int
    ) -> None:
        self.runner, self.lanes, self.context_tokens = runner, plan.batch, plan.context_tokens
        self._vocabulary, self._own_vocabulary, self._chunk_tokens = (
            vocabulary,
            own_vocabulary,
            plan.layout.chunk_tokens,
        )
        self._pool, self._caches = PagePool(plan.layout.kv.pools), runner.hf_caches
        self._lanes: list[_Lane] = []  # the one in use is last
        self._twin: SequenceCache | None = None

    @property
    def takes_trees(self) -> bool:
        return not self._caches

    def begin(self, token_ids: Sequence[int], root: DraftNode, temperature: float) -> None:
        """Catches up with an answer, and adds the children of its root."""
        self._forget_twin()
        self._temperature = _MIN_TEMPERATURE + (1 - _MIN_TEMPERATURE) * min(temperature, 1)
        tokens = [token if token < self._own_vocabulary else 0 for token in token_ids]
        lane = self._lane_for(tokens)
        while new := tokens[len(lane.token_ids) :][: self._chunk_tokens]:
            start, known, lane.token_ids = (
                len(lane.token_ids),
                lane.token_ids,
                [],
            )  # until the pass has ended well
            self._pool.extend(lane.seq_cache, start + len(new))
            self._run(
                Span(lane.seq_cache, new, start, len(tokens), 1),
                [root] * (start + len(new) == len(tokens)),
            )
            lane.token_ids = known + new
            self._pool.drop_unseen(lane.seq_cache, len(lane.token_ids) - 1)

    def extend(self, root: DraftNode, tips: Sequence[DraftNode]) -> None:
        """Adds the children of these. Unless it `takes_trees`, there is one, and it follows the last."""
        seq_cache, known = self._lanes[-1].seq_cache, self._lanes[-1].token_ids
        if self._caches:
            self._twin = self._twin or self._caches.copy(seq_cache)
            return self._run(
                Span(self._twin, self._tokens(tips), len(known) + tips[0].depth - 1, len(known), 1),
                tips,
            )
        # No guess is cached, so each step runs the way to its tips again. That costs a small model little.
        guesses = [
            *dict.fromkeys(guess for tip in tips for guess in tip.path() if guess not in tips),
            *tips,
        ]
        tokens, parents = known[-1:] + self._tokens(guesses), branches(root, [], guesses, 1)
        self._run(Span(seq_cache, tokens, len(known) - 1, len(known), len(tips), parents), tips)

    def _tokens(self, guesses: Sequence[DraftNode]) -> list[int]:
        return [guess.token if guess.token < self._own_vocabulary else 0 for guess in guesses]

    def _run(self, span: Span, parents: Sequence[DraftNode]) -> None:
        def add_children(_: Chunk, logits: torch.Tensor) -> None:
            scores = logits[:, : self._vocabulary].float() / self._temperature
            claims, tokens = scores.softmax(-1).nan_to_num().topk(min(_CHILDREN, scores.shape[1]))
            for parent, own_tokens, own_claims in zip(
                parents, tokens.tolist(), claims.tolist(), strict=False
            ):
                parent.is_drafted = True
                for token, claim in zip(own_tokens, own_claims, strict=True):
                    parent.add(token, SOURCE, claim)

        self.runner.executor.run([Chunk((span,))], add_children)

    def _lane_for(self, tokens: list[int]) -> _Lane:
        """The one that this answer had, or a new one, or the one that has waited longest."""
        own = [
            lane
            for lane in self._lanes
            if lane.token_ids and tokens[: len(lane.token_ids)] == lane.token_ids
        ]
        if own or len(self._lanes) == self.lanes:
            self._lanes.remove(
                lane := max(own, key=lambda lane: len(lane.token_ids), default=self._lanes[0])
            )
        else:
            lane = _Lane(self.runner.inference_model.new_seq_cache())
        self._lanes.append(lane)
        kept = common_length(lane.token_ids, tokens, len(tokens) - 1)
        if self._caches and not 0 < kept == len(lane.token_ids):
            self._caches.release(lane.seq_cache)
            lane.seq_cache, kept = self._caches.new(), 0
        elif not (kept and self._pool.holds_prefix(lane.seq_cache, kept)):
            self._pool.release(lane.seq_cache)
            kept = 0
        self._pool.reserve(lane.seq_cache, self.context_tokens)
        del lane.token_ids[kept:]
        return lane

    def _forget_twin(self) -> None:
        if self._caches and self._twin:
            self._caches.release(self._twin)
        self._twin = None
