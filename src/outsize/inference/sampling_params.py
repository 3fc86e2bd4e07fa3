"""The settings that decide how tokens are chosen, and when an answer stops.

The command line reads its flags from here, so this module imports torch for type checking alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self

from outsize.errors import InputError
from outsize.options import CliFlag, flag, require_positive

if TYPE_CHECKING:
    import torch

    from outsize.inference.factual_nucleus import FactualNucleus

_UPPER_BOUNDS = {
    "temperature": math.inf,
    "top_p": 1,
    "top_k": math.inf,
    "min_p": 1,
    "repetition_penalty": math.inf,
}
_FILTERS = frozenset({"top_p", "top_k", "min_p"})
_TRANSFORMERS_DEFAULT_TOP_K = 50
THINKING_LEVELS = ("on", "off", "low", "medium", "high")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The sampling settings of the command line and the Python API.

    The fields and their defaults are public, and a batch's results file holds a digest of them.
    A model's generation_config.json replaces these defaults, and the user's settings replace those.
    """

    max_new_tokens: Annotated[
        int | None,
        CliFlag("Answer", "Default: the model's, or 512.", metavar="N"),
    ] = None
    """With None, an answer may fill the context."""
    temperature: Annotated[
        float,
        CliFlag("Answer", "0 is greedy. Default: the model's.", metavar="T"),
    ] = 0.0
    top_p: Annotated[
        float,
        CliFlag("Answer", "Sample from the likeliest tokens that sum to P.", metavar="P"),
    ] = 1.0
    top_k: Annotated[
        int,
        CliFlag("Answer", "Sample from the K likeliest tokens; 0 is all.", metavar="K"),
    ] = 0
    min_p: Annotated[
        float,
        CliFlag("Answer", "Drop tokens under P times the likeliest.", metavar="P"),
    ] = 0.0
    repetition_penalty: Annotated[
        float,
        CliFlag("Answer", "1 is none. Default: the model's.", metavar="X"),
    ] = 1.0
    seed: Annotated[
        int | None,
        CliFlag("Answer", "Makes sampling repeat.", metavar="N"),
    ] = None
    stop: Annotated[
        str | Sequence[str],
        CliFlag(
            "Answer",
            "End before this text. May be given again.",
            metavar="TEXT",
            parse_as=list[str],
        ),
    ] = ()
    ignore_eos: Annotated[
        bool,
        CliFlag("Answer", "Go on past the end-of-text token."),
    ] = False
    no_think: Annotated[
        bool,
        CliFlag("Answer", "The same as --think off."),
    ] = False
    think: Annotated[
        str | bool | None,
        CliFlag(
            "Answer", "Reasoning: on, off, low, medium or high.", metavar="LEVEL", parse_as=str
        ),
    ] = None
    """None leaves it as the chat template has it. Python may write True and False."""

    def __post_init__(self) -> None:
        require_positive("max_new_tokens", self.max_new_tokens)
        for name, upper_bound in _UPPER_BOUNDS.items():
            _require_in_range(name, getattr(self, name), upper_bound)
        if self.repetition_penalty == 0:
            raise InputError("--repetition-penalty is 0, and must be more. 1 turns it off.")
        if not isinstance(self.seed, int | None):
            raise InputError(f"--seed is {self.seed!r}, and must be a whole number.")
        for name in ("ignore_eos", "no_think"):
            value = getattr(self, name)
            if not isinstance(value, bool):
                raise InputError(f"{flag(name)} is {value!r}, and must be true or false.")
        if not isinstance(self.stop, Sequence) or not all(map(_is_text, self.stop_strings)):
            raise InputError("--stop must be text, and not empty.")
        if self.thinking_level not in (None, *THINKING_LEVELS):
            levels = ", ".join(THINKING_LEVELS)
            raise InputError(f"--think is {self.think!r}, and must be one of {levels}.")

    @property
    def thinking_level(self) -> str | None:
        """Return one of `THINKING_LEVELS`, or None if it is left to the chat template."""
        if isinstance(self.think, bool):
            return "on" if self.think else "off"
        if self.think is None and self.no_think:
            return "off"
        return self.think

    @property
    def stop_strings(self) -> Sequence[str]:
        """Return `stop` as a list, even if it is one string."""
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a model's defaults from its generation_config.json, as transformers does."""
        names = ("max_new_tokens", *_UPPER_BOUNDS)
        stated = {name: config[name] for name in names if config.get(name) is not None}
        if config.get("do_sample"):
            stated.setdefault("temperature", 1.0)
            stated.setdefault("top_k", _TRANSFORMERS_DEFAULT_TOP_K)
        else:
            stated["temperature"] = 0.0
        stated["top_k"] = max(0, stated.get("top_k", 0))
        return cls(**stated, stop=config.get("stop_strings") or ())

    def overridden(self, settings: Mapping[str, Any]) -> Self:
        """Return these params with the user's `settings` applied. None keeps a default.

        Asking for a filter such as `top_p` on a greedy model turns sampling on.
        """
        unknown = settings.keys() - {each.name for each in fields(self)}
        if unknown:
            raise TypeError(f"unknown sampling setting: {', '.join(sorted(unknown))}")
        given = {name: value for name, value in settings.items() if value is not None}
        if self.temperature == 0 and given.keys() & _FILTERS:
            given.setdefault("temperature", 1.0)
        return replace(self, **given)


class TokenConstraint(Protocol):
    """Limits which tokens may come next in one answer, as a grammar does."""

    def mask(self, logits: "torch.Tensor") -> None:
        """Set the logits of forbidden tokens to minus infinity, in place."""

    def accept(self, token: int) -> None:
        """Move on past the token that was chosen."""


@dataclass(frozen=True)
class Penalties:
    """What is subtracted from a token's logit if it has appeared, and for each appearance."""

    presence: float = 0.0
    frequency: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ExtraSamplingParams:
    """The further settings that the HTTP APIs offer. The defaults change nothing."""

    top_logprobs: int | None = None
    """How many alternatives to report beside each token's logprob. None reports no logprobs."""
    scores_prompt: bool = False
    """Whether logprobs are reported for the prompt's tokens too."""
    penalties: Penalties = Penalties()
    """For the tokens of the answer so far."""
    prompt_penalties: Penalties = Penalties()
    num_penalized_prompt_tokens: int | None = None
    """How many of the prompt's first tokens count for `prompt_penalties`. None is all."""
    biases: Mapping[int, float] = field(default_factory=dict)
    banned_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end the answer, and stay in its text."""
    min_new_tokens: int = 0
    make_constraint: Callable[[], TokenConstraint | None] | None = None
    """Called once for each answer, on the engine's thread."""
    nucleus: "FactualNucleus | None" = None
    """Turns on metaseq's temperature and top-p, which come before those of `SamplingParams`."""


NO_EXTRAS = ExtraSamplingParams()


def _require_in_range(name: str, value: object, upper_bound: float) -> None:
    if isinstance(value, int | float) and math.isfinite(value) and 0 <= value <= upper_bound:
        return
    wanted = "0 or more" if upper_bound == math.inf else f"from 0 to {upper_bound}"
    raise InputError(f"{flag(name)} is {value!r}, and must be a number {wanted}.")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""
