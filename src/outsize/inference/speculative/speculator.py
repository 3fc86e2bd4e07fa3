"""Decides how much to guess before a pass, and which guesses it verifies.

It goes by the plan's prices and by how each answer's guesses have fared, and never by the clock, so a run repeats.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

from outsize.inference.generation_request import GenerationRequest
from outsize.inference.kv_cache_manager import KVCacheManager
from outsize.inference.model_runner import ModelRunner
from outsize.inference.request import Request
from outsize.inference.speculative.draft_proposer import MAX_TIPS, SOURCE, DraftProposer
from outsize.inference.speculative.draft_tree import AcceptanceStats, DraftNode, DraftTree
from outsize.inference.speculative.ngrams import add_ngrams
from outsize.planner.plan import VerifyCosts

_MAX_DEPTH = 15
_MIN_CHANCE, _MIN_TIP_CHANCE = 0.01, 0.05
_STEP_YIELD = 0.8  # of a tip's chance, that its children add to a pass
_MIN_TRUST = 0.2  # under which the draft rests
_MIN_GAIN = 1.03
_MAX_STEP_SHARE = 0.2  # of a pass, so that a draft that the user named is always tried


class _Tree(NamedTuple):
    root: DraftNode
    trust: AcceptanceStats
    max_depth: int


class _Choice(NamedTuple):
    tokens_per_second: float
    guesses: set[DraftNode]


class Speculator:
    def __init__(
        self, prices: VerifyCosts, runner: ModelRunner, cache_manager: KVCacheManager
    ) -> None:
        self._prices, self._runner, self._cache_manager = prices, runner, cache_manager
        self._as_chain = bool(runner.hf_caches)
        self._trusts: WeakKeyDictionary[Request, AcceptanceStats] = WeakKeyDictionary()
        self.draft_proposer: DraftProposer | None = None

    def propose(self, requests: Sequence[Request]) -> dict[Request, DraftTree]:
        """A trial for each, perhaps of no guesses. A pass that has a prompt in it, or is full, gets none."""
        answers = [
            request
            for request in requests
            if isinstance(request, GenerationRequest) and request.is_decoding
        ]
        self._known = sum(len(answer.token_ids) - answer.num_computed for answer in answers)
        self._seconds = (
            self._prices.warm
            if self._runner.weights.weight_store.disk.is_warm
            else self._prices.cold
        )
        is_shared = (
            self._as_chain and len(answers) > 1
        )  # the plan has room for one cache to go back to
        if len(answers) < len(requests) or is_shared or 2 * self._known > max(self._seconds):
            return {}
        self._spent_seconds, trees = 0.0, {answer: self._plant(answer) for answer in answers}
        if self.draft_proposer and len(answers) <= self.draft_proposer.lanes:
            for answer in answers:
                self._draft(self.draft_proposer, answer, trees)
        chosen, draft_trees = self._choose(trees).guesses, dict[Request, DraftTree]()
        for answer, (root, trust, _) in trees.items():
            guesses = sorted(
                (g for g in root.rate(trust, self._as_chain) if g in chosen),
                key=lambda g: -g.chance,
            )
            draft_tree = draft_trees[answer] = DraftTree(answer, root, guesses)
            if draft_tree.trunk and not self._cache_manager.before_drafts(
                answer, draft_tree.span.positions.stop
            ):
                draft_trees[answer] = DraftTree(answer, root, [])
        return draft_trees

    def learn(self, request: Request, draft_tree: DraftTree) -> None:
        self._trusts[request].learn(draft_tree.root, request.token_ids[draft_tree.known_tokens :])

    def _plant(self, answer: GenerationRequest) -> _Tree:
        room = min(answer.max_num_tokens, self._runner.inference_model.plain_length) - len(
            answer.token_ids
        )
        tree = _Tree(
            DraftNode(), self._trusts.setdefault(answer, AcceptanceStats()), min(room, _MAX_DEPTH)
        )
        add_ngrams(tree.root, answer.token_ids, tree.max_depth)
        return tree

    def _draft(
        self,
        draft_proposer: DraftProposer,
        answer: GenerationRequest,
        trees: Mapping[GenerationRequest, _Tree],
    ) -> None:
        """Takes steps for as long as they should yield tokens faster than the pass does."""
        root, trust, max_depth = trees[answer]
        max_depth = min(max_depth, draft_proposer.context_tokens - len(answer.token_ids))
        step_seconds = min(self._prices.draft_seconds or 0, _MAX_STEP_SHARE * self._seconds[1])
        last = root
        while max_depth > 0 and trust[SOURCE] > _MIN_TRUST:
            rate, chosen = self._choose(trees)
            guesses = (
                root.rate(trust, self._as_chain)
                if draft_proposer.takes_trees
                else last.children.values()
            )
            tips = [g for g in guesses if g in chosen and not g.is_drafted and g.depth < max_depth]
            tips = sorted(
                (tip for tip in tips if tip.chance > _MIN_TIP_CHANCE), key=lambda tip: -tip.chance
            )
            tips = (
                tips[: MAX_TIPS if draft_proposer.takes_trees else 1] if root.is_drafted else [root]
            )
            if _STEP_YIELD * trust[SOURCE] * sum(tip.chance for tip in tips) <= rate * step_seconds:
                return
            if root.is_drafted:
                draft_proposer.extend(root, sorted(tips, key=lambda tip: tip.depth))
            else:
                draft_proposer.begin(answer.token_ids, root, answer.temperature)
            self._spent_seconds, last = self._spent_seconds + step_seconds, tips[0]

    def _choose(self, trees: Mapping[GenerationRequest, _Tree]) -> _Choice:
        """The likeliest guesses of all the answers, as many as give the most tokens in a second."""
        rated = (
            guess for root, trust, _ in trees.values() for guess in root.rate(trust, self._as_chain)
        )
        guesses = sorted(
            (guess for guess in rated if guess.chance > _MIN_CHANCE),
            key=lambda guess: -guess.chance,
        )
        yields = list(accumulate((guess.chance for guess in guesses), initial=float(len(trees))))
        sizes = list(self._seconds)

        def rate(count: int) -> float:
            seconds = self._seconds[sizes[bisect_left(sizes, self._known + count)]]
            return yields[count] / (seconds + self._spent_seconds) * (1 if count else _MIN_GAIN)

        count = max(
            [0, *(min(size - self._known, len(guesses)) for size in sizes if size > self._known)],
            key=rate,
        )
        return _Choice(rate(count), set(guesses[:count]))
