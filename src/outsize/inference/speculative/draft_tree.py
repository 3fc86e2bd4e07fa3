"""The tree of draft tokens for one request, and the record of how often they are accepted.

A *source* is whatever proposes draft tokens: n-gram matching, or the draft model. Each gives a
*confidence* with a token, which is its own estimate that the token follows its parent.
`AcceptanceStats` corrects those estimates by how the source has fared so far.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from outsize.inference.request import Request
from outsize.model.chunk import Span

NGRAM_SOURCE = "n-grams"

_DECAY_PER_STEP = 0.96  # The share of a source's record that carries over to the next step.
_PRIOR_HITS = 0.5  # A source starts out as if it had promised this many hits, and had them.
_MAX_PROBABILITY = 0.99


@dataclass(eq=False)
class DraftNode:
    """A draft token, and those that may follow it. The root stands for the last known token."""

    token: int = -1
    parent: "DraftNode | None" = None
    depth: int = 0
    confidences: dict[str, float] = field(default_factory=dict)
    """The confidence of each source that proposed the token."""
    children: dict[int, "DraftNode"] = field(default_factory=dict)
    """The nodes that may follow, by their token."""
    probability: float = 1.0
    """The probability that the whole path to this node is accepted, as it was last estimated."""
    is_expanded: bool = False
    """Whether the draft model has added the node's children."""

    def add_child(self, token: int, source: str, confidence: float) -> "DraftNode":
        """Record that `source` proposes `token` after this node, and return the token's node."""
        child = self.children.setdefault(token, DraftNode(token, self, self.depth + 1))
        child.confidences[source] = confidence
        return child

    def rate(self, stats: "AcceptanceStats", chain_only: bool) -> Iterator["DraftNode"]:
        """Estimate the `probability` of the nodes below this one, and yield each after its parent.

        With `chain_only`, follow only the likeliest child of each node.
        """
        for child in self.children.values():
            conditional = max(
                _chance(source, confidence, stats[source])
                for source, confidence in child.confidences.items()
            )
            child.probability = self.probability * min(_MAX_PROBABILITY, conditional)
        children = likeliest_first(self.children.values())
        if chain_only:
            children = children[:1]
        for child in children:
            yield child
            yield from child.rate(stats, chain_only)

    def path(self) -> list["DraftNode"]:
        """Return the nodes that lead from the root to this one, without the root."""
        if self.parent is None:
            return []
        return [*self.parent.path(), self]


def _chance(source: str, confidence: float, reliability: float) -> float:
    """Return the probability that a token is accepted, given its source's confidence in it.

    A good record raises only the odds of n-grams. Otherwise one lucky guess would make a whole
    chain look certain, which is costly where each token brings its own experts.
    """
    scaled = reliability * confidence
    if source == NGRAM_SOURCE and reliability > 1:
        return scaled / (scaled + 1 - confidence)
    return scaled


class AcceptanceStats:
    """How often each source's tokens were accepted in one request, beside how often it expected."""

    def __init__(self) -> None:
        self._hits: dict[str, float] = {}
        self._expected_hits: dict[str, float] = {}

    def __getitem__(self, source: str) -> float:
        """Return the source's reliability: the factor by which to scale its confidences."""
        hits = self._hits.get(source, 0) + _PRIOR_HITS
        expected_hits = self._expected_hits.get(source, 0) + _PRIOR_HITS
        return hits / expected_hits

    def update(self, root: DraftNode, actual_tokens: Iterable[int]) -> None:
        """Score the tree of one forward step against the tokens that really followed its root.

        Earlier steps fade, so a source that goes unused is slowly trusted again.
        """
        for source in self._expected_hits:
            self._hits[source] *= _DECAY_PER_STEP
            self._expected_hits[source] *= _DECAY_PER_STEP
        node = root
        for token in actual_tokens:
            for child in node.children.values():
                self._record(child, is_hit=child.token == token)
            if token not in node.children:
                break
            node = node.children[token]

    def _record(self, node: DraftNode, *, is_hit: bool) -> None:
        for source, confidence in node.confidences.items():
            self._expected_hits[source] = self._expected_hits.get(source, 0) + confidence
            self._hits.setdefault(source, 0)
            if is_hit:
                self._hits[source] += 1


class DraftTree:
    """The draft tokens that one forward step verifies for one request.

    `nodes` come likeliest first, and each after its parent. Their likeliest path, the *trunk*, is
    written to the KV cache as if it were certain. The other nodes are *branches*, and are not
    cached. A branch token that is accepted is run again in the next step, which costs less than
    moving its keys on every rank and in every tier.
    """

    def __init__(self, request: Request, root: DraftNode, nodes: Sequence[DraftNode]) -> None:
        self.root = root
        self.known_tokens = len(request.token_ids)
        """The request's length before the step."""
        self.trunk, branches = _split_off_trunk(root, nodes)
        self.kept = 0
        """The number of the trunk's tokens that have been accepted."""

        uncomputed_ids = request.token_ids[request.num_computed :]
        draft_nodes = [*self.trunk, *branches]
        self.span = Span(
            seq_cache=request.seq_cache,
            token_ids=uncomputed_ids + [node.token for node in draft_nodes],
            start=request.num_computed,
            known_tokens=self.known_tokens,
            num_logits=1 + len(draft_nodes),
            branches=parent_indices(root, self.trunk, branches, root_index=len(uncomputed_ids) - 1),
        )
        self._logit_rows = {node: row for row, node in enumerate([root, *draft_nodes])}
        self._last_accepted = root

    def follow(self, token: int) -> int | None:
        """Move down the tree by the token that the model itself chose.

        Return the row of the span's logits that predicts the token after it, or None if it was not
        among the verified draft tokens.
        """
        node = self._last_accepted.children.get(token)
        if node is None or node not in self._logit_rows:
            return None
        self._last_accepted = node
        if node in self.trunk:
            self.kept += 1
        return self._logit_rows[node]


def likeliest_first(nodes: Iterable[DraftNode]) -> list[DraftNode]:
    """Sort nodes by falling probability. Ties keep their order."""
    return sorted(nodes, key=lambda node: -node.probability)


def parent_indices(
    root: DraftNode, trunk: Sequence[DraftNode], branches: Sequence[DraftNode], *, root_index: int
) -> tuple[int, ...]:
    """Return the index of each branch's parent, as `Span.branches` needs them.

    The span's tokens are the known ones, which end with the root, then the trunk, and then the
    branches.
    """
    indices: dict[DraftNode | None, int] = {
        node: index for index, node in enumerate([root, *trunk, *branches], root_index)
    }
    return tuple(indices[node.parent] for node in branches)


def _split_off_trunk(
    root: DraftNode, nodes: Sequence[DraftNode]
) -> tuple[list[DraftNode], list[DraftNode]]:
    """Return the path that takes the first child of each node, and all the other nodes."""
    trunk = []
    branches = []
    trunk_end = root
    for node in nodes:
        if node.parent is trunk_end:
            trunk.append(node)
            trunk_end = node
        else:
            branches.append(node)
    return trunk, branches
