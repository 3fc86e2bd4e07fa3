"""A tree of guesses at an answer's next tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from outsize.inference.request import Request
from outsize.model.chunk import Span

_MEMORY = 0.96  # of a source's record, from one pass to the next
_BENEFIT = 0.5  # of the doubt, in hits
_MAX_CHANCE = 0.99


class AcceptanceStats:
    """How often each source has been right in one answer, beside how often it claimed that it would be."""

    def __init__(self) -> None:
        self._hits, self._claims = dict[str, float](), dict[str, float]()

    def __getitem__(self, source: str) -> float:
        return (self._hits.get(source, 0) + _BENEFIT) / (self._claims.get(source, 0) + _BENEFIT)

    def learn(self, root: "DraftNode", tokens: Iterable[int]) -> None:
        """From the tokens that really followed. A source that goes unused is slowly trusted again."""
        for source in self._claims:
            self._hits[source] *= _MEMORY
            self._claims[source] *= _MEMORY
        for token in tokens:
            for guess in root.children.values():
                for source, claim in guess.claims.items():
                    self._claims[source] = self._claims.get(source, 0) + claim
                    self._hits[source] = self._hits.get(source, 0) + (guess.token == token)
            if token not in root.children:
                break
            root = root.children[token]


@dataclass(eq=False)
class DraftNode:
    """The root stands for the answer's last token."""

    token: int = -1
    parent: "DraftNode | None" = None
    depth: int = 0
    claims: dict[str, float] = field(default_factory=dict)
    """By source: its chance of following its parent."""
    children: dict[int, "DraftNode"] = field(default_factory=dict)
    chance: float = 1.0
    """That the answer goes this way, when it was last rated."""
    is_drafted: bool = False
    """Whether the draft has said what may follow it."""

    def add(self, token: int, source: str, claim: float) -> "DraftNode":
        child = self.children.setdefault(token, DraftNode(token, self, self.depth + 1))
        child.claims[source] = claim
        return child

    def rate(self, trust: AcceptanceStats, as_chain: bool) -> Iterator["DraftNode"]:
        """Yields all below it, each after its parent."""
        for child in self.children.values():
            child.chance = self.chance * min(
                _MAX_CHANCE, max(trust[s] * claim for s, claim in child.claims.items())
            )
        children = sorted(self.children.values(), key=lambda child: -child.chance)
        for child in children[:1] if as_chain else children:
            yield child
            yield from child.rate(trust, as_chain)

    def path(self) -> list["DraftNode"]:
        """From below the root."""
        return [*self.parent.path(), self] if self.parent else []


def branches(
    root: DraftNode, before: Sequence[DraftNode], branching: Sequence[DraftNode], num_known: int
) -> tuple[int, ...]:
    """As a `Span` has them, where so many known tokens come before all the guesses."""
    numbers: dict[DraftNode | None, int] = {
        guess: n for n, guess in enumerate([root, *before, *branching], num_known - 1)
    }
    return tuple(numbers[guess.parent] for guess in branching)


class DraftTree:
    """Some guesses on their way through a pass. They come likeliest first, and each after its parent.

    Their likeliest path, the trunk, is cached as if it were certain. A token from another is run again in the next
    pass, which costs less than moving its keys on every rank and in every tier.
    """

    def __init__(self, request: Request, root: DraftNode, guesses: Sequence[DraftNode]) -> None:
        self.root, self.known_tokens, self.trunk, others = (
            root,
            len(request.token_ids),
            list[DraftNode](),
            list[DraftNode](),
        )
        for guess in guesses:
            (
                self.trunk if guess.parent is (self.trunk[-1] if self.trunk else root) else others
            ).append(guess)
        self._rows = {guess: row for row, guess in enumerate([root, *self.trunk, *others])}
        self._reached, known = root, request.token_ids[request.num_computed :]
        self.span = Span(
            request.seq_cache,
            known + [guess.token for guess in (*self.trunk, *others)],
            request.num_computed,
            self.known_tokens,
            1 + len(guesses),
            branches(root, self.trunk, others, len(known)),
        )
        self.kept = 0
        """How much of the trunk came true."""

    def follow(self, token: int) -> int | None:
        """Given the token that the model itself chose, the row of logits that comes after it, if it was guessed."""
        guess = self._reached.children.get(token)
        if guess is None or guess not in self._rows:
            return None
        self._reached = guess
        self.kept += guess in self.trunk
        return self._rows[guess]
