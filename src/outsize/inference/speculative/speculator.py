"""Decides how much to draft before a forward step, and which draft tokens the step verifies.

Every decision maximizes the expected tokens per second. It goes by the costs in the plan and by how
each request's drafts have fared, and never by the clock, so that a seeded run repeats.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

from outsize.inference.generation_request import GenerationRequest
from outsize.inference.kv_cache.manager import KVCacheManager
from outsize.inference.model_runner import ModelRunner
from outsize.inference.request import Request
from outsize.inference.speculative.draft_proposer import DRAFT_MODEL_SOURCE, MAX_TIPS, Proposer
from outsize.inference.speculative.draft_tree import (
    AcceptanceStats,
    DraftNode,
    DraftTree,
    likeliest_first,
)
from outsize.inference.speculative.mtp_proposer import MtpProposer
from outsize.inference.speculative.ngrams import add_ngrams
from outsize.planner.plan import VerifyCosts

_MAX_DEPTH = 15
_MIN_PROBABILITY_TO_VERIFY = 0.01
_MIN_PROBABILITY_TO_EXPAND = 0.05
# The tokens that expanding a node adds to a step's expected yield, per unit of its probability.
_YIELD_PER_EXPANSION = 0.8
# At this reliability or below, the draft model rests until its record has faded.
_MIN_RELIABILITY = 0.2
# Verifying draft tokens must beat a plain step by this factor.
_MIN_SPEEDUP = 1.03
# A step of the draft model is priced at no more than this share of a step of the main model, so
# that a draft model that the user named is always tried.
_MAX_DRAFT_COST_SHARE = 0.2


@dataclass(frozen=True)
class _Candidates:
    """The draft tokens that have been proposed for one request, of which some will be verified."""

    request: GenerationRequest
    root: DraftNode
    stats: AcceptanceStats
    max_depth: int
    chain_only: bool

    def rated_nodes(self) -> Iterator[DraftNode]:
        """Yield the nodes with fresh probabilities, each after its parent."""
        return self.root.rate(self.stats, self.chain_only)


@dataclass(frozen=True)
class _Selection:
    """The draft tokens that are worth verifying, and the speed that is expected with them."""

    nodes: set[DraftNode]
    tokens_per_second: float


class _StepDraft:
    """All the candidates for one forward step, and what the step would cost with them.

    `seconds_by_size` has the time of a step for some rising numbers of tokens. `num_known_tokens`
    are in the step whatever is drafted.
    """

    def __init__(
        self,
        candidates: list[_Candidates],
        seconds_by_size: dict[int, float],
        num_known_tokens: int,
    ) -> None:
        self.candidates = candidates
        self.seconds_by_size = seconds_by_size
        self.drafting_seconds = 0.0
        """The planned time of the draft model's steps so far."""
        self._sizes = list(seconds_by_size)
        self._num_known_tokens = num_known_tokens

    def select(self) -> _Selection:
        """Select the likeliest nodes of all requests, as many as give the most tokens a second."""
        nodes = likeliest_first(
            node
            for candidates in self.candidates
            for node in candidates.rated_nodes()
            if node.probability > _MIN_PROBABILITY_TO_VERIFY
        )
        # Item n is the yield of a step with the first n nodes. Each request gains one token anyway.
        probabilities = (node.probability for node in nodes)
        expected_tokens = list(accumulate(probabilities, initial=float(len(self.candidates))))

        def tokens_per_second(num_nodes: int) -> float:
            speed = expected_tokens[num_nodes] / self._total_seconds(num_nodes)
            return speed * _MIN_SPEEDUP if num_nodes == 0 else speed

        # A step costs as much as the next priced size, so only counts that fill a size can be best.
        counts = [0]
        for size in self._sizes:
            if size > self._num_known_tokens:
                counts.append(min(size - self._num_known_tokens, len(nodes)))
        best_count = max(counts, key=tokens_per_second)
        return _Selection(set(nodes[:best_count]), tokens_per_second(best_count))

    def _total_seconds(self, num_nodes: int) -> float:
        """Return the time of the drafting so far, and of a step that verifies `num_nodes`."""
        size = self._sizes[bisect_left(self._sizes, self._num_known_tokens + num_nodes)]
        return self.seconds_by_size[size] + self.drafting_seconds


class Speculator:
    """Proposes the draft trees for each forward step, and learns from how they are verified."""

    def __init__(
        self, costs: VerifyCosts, runner: ModelRunner, cache_manager: KVCacheManager
    ) -> None:
        self._costs = costs
        self._runner = runner
        self._cache_manager = cache_manager
        self._chain_only = not runner.verifies_trees
        self._stats: WeakKeyDictionary[Request, AcceptanceStats] = WeakKeyDictionary()
        self.draft_proposer: Proposer | None = None
        """The draft model, if there is one. Without it, only n-grams are proposed."""
        if costs.uses_mtp:
            self.draft_proposer = MtpProposer(runner, cache_manager)

    def propose(self, requests: Sequence[Request]) -> dict[Request, DraftTree]:
        """Return a draft tree for each request of the next step. A tree may have no draft tokens.

        Return no trees at all if the step has a prompt in it, or is too full to gain from them.
        """
        step = self._start_step(requests)
        if step is None:
            return {}
        proposer = self.draft_proposer
        if proposer is not None and len(requests) <= proposer.max_num_sequences:
            for candidates in step.candidates:
                self._run_draft_model(proposer, candidates, step)
        selected = step.select().nodes
        return {
            candidates.request: self._build_tree(candidates, selected)
            for candidates in step.candidates
        }

    def learn(self, request: Request, draft_tree: DraftTree) -> None:
        """Update a request's acceptance statistics, after the step that verified `draft_tree`."""
        new_tokens = request.token_ids[draft_tree.known_tokens :]
        self._stats[request].update(draft_tree.root, new_tokens)

    def _start_step(self, requests: Sequence[Request]) -> _StepDraft | None:
        """Return the requests' n-gram candidates, or None if the step cannot verify any drafts."""
        decoding = [
            request
            for request in requests
            if isinstance(request, GenerationRequest) and request.is_decoding
        ]
        num_known_tokens = sum(
            len(request.token_ids) - request.num_computed for request in decoding
        )
        seconds_by_size = self._costs.warm if self._runner.is_warm else self._costs.cold

        if len(decoding) < len(requests):
            return None
        if self._runner.hf_caches and len(decoding) > 1:
            return None  # The plan has room for only one copy of a cache to roll back to.
        if 2 * num_known_tokens > max(seconds_by_size):
            return None
        candidates = [self._ngram_candidates(request) for request in decoding]
        return _StepDraft(candidates, seconds_by_size, num_known_tokens)

    def _ngram_candidates(self, request: GenerationRequest) -> _Candidates:
        max_length = min(request.max_num_tokens, self._runner.inference_model.plain_length)
        candidates = _Candidates(
            request=request,
            root=DraftNode(),
            stats=self._stats.setdefault(request, AcceptanceStats()),
            max_depth=min(max_length - len(request.token_ids), _MAX_DEPTH),
            chain_only=self._chain_only,
        )
        add_ngrams(candidates.root, request.token_ids, candidates.max_depth)
        return candidates

    def _run_draft_model(
        self, proposer: Proposer, candidates: _Candidates, step: _StepDraft
    ) -> None:
        """Expand one request's tree for as long as that yields tokens faster than the step does."""
        request = candidates.request
        root = candidates.root
        room_tokens = proposer.context_tokens - len(request.token_ids)
        max_depth = min(candidates.max_depth, proposer.max_depth, room_tokens)
        reliability = candidates.stats[DRAFT_MODEL_SOURCE]
        if max_depth <= 0 or reliability <= _MIN_RELIABILITY:
            return
        max_draft_seconds = _MAX_DRAFT_COST_SHARE * step.seconds_by_size[1]
        draft_seconds = min(self._costs.draft_seconds or 0, max_draft_seconds)

        last_tip = root
        while True:
            selection = step.select()
            if not root.is_expanded:
                tips = [root]
            elif proposer.supports_trees:
                tips = _best_tips(candidates.rated_nodes(), selection, max_depth)[:MAX_TIPS]
            else:
                tips = _best_tips(last_tip.children.values(), selection, max_depth)[:1]

            tips_probability = sum(tip.probability for tip in tips)
            tokens_gained = _YIELD_PER_EXPANSION * reliability * tips_probability
            tokens_forgone = selection.tokens_per_second * draft_seconds
            if tokens_gained <= tokens_forgone:
                return

            if root.is_expanded:
                proposer.extend(root, sorted(tips, key=lambda tip: tip.depth))
            else:
                proposer.begin(request, root)
            step.drafting_seconds += draft_seconds
            last_tip = tips[0]

    def _build_tree(self, candidates: _Candidates, selected: set[DraftNode]) -> DraftTree:
        """Return a tree of the request's selected nodes, or of none if its cache has no room."""
        request = candidates.request
        nodes = likeliest_first(node for node in candidates.rated_nodes() if node in selected)
        draft_tree = DraftTree(request, candidates.root, nodes)
        num_cached_tokens = draft_tree.span.positions.stop
        if draft_tree.trunk and not self._cache_manager.before_drafts(request, num_cached_tokens):
            return DraftTree(request, candidates.root, [])
        return draft_tree


def _best_tips(
    nodes: Iterable[DraftNode], selection: _Selection, max_depth: int
) -> list[DraftNode]:
    """Return those of `nodes` that are worth expanding, likeliest first."""
    return likeliest_first(
        node
        for node in nodes
        if node in selection.nodes
        and not node.is_expanded
        and node.depth < max_depth
        and node.probability > _MIN_PROBABILITY_TO_EXPAND
    )
