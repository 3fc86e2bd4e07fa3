"""How the next token is chosen, and when to stop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch

from outsize.errors import InputError, OutsizeError
from outsize.inference.request import NOT_FINITE
from outsize.options import flag, require_positive

BYTES_PER_VOCABULARY_ENTRY = 48  # of the logits and the sampler's sorted copies


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """With no `max_new_tokens`, an answer may fill the context."""

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    no_think: bool = False
    """Has the chat template tell a reasoning model to answer at once."""

    def __post_init__(self) -> None:
        require_positive("max_new_tokens", self.max_new_tokens)
        ranges = {
            "temperature": math.inf,
            "top_p": 1,
            "top_k": math.inf,
            "min_p": 1,
            "repetition_penalty": math.inf,
        }
        for name, most in ranges.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not (
                0 <= value <= most and math.isfinite(value)
            ):
                wanted = "0 or more" if most == math.inf else f"from 0 to {most}"
                raise InputError(f"{flag(name)} is {value!r}, and must be a number {wanted}.")
        if self.repetition_penalty == 0:
            raise InputError("--repetition-penalty is 0, and must be more. 1 turns it off.")
        if not isinstance(self.seed, int | None) or not all(
            isinstance(on, bool) for on in (self.ignore_eos, self.no_think)
        ):
            raise InputError(
                "--seed must be a whole number, and --ignore-eos and --no-think true or false."
            )
        if not isinstance(self.stop, Sequence) or not all(
            isinstance(stop, str) and stop for stop in self.stop_strings
        ):
            raise InputError("--stop must be text, and not empty.")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> Self:
        names = "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
        stated = {name: config[name] for name in names if config.get(name) is not None}
        stated["top_k"] = max(
            0, stated.get("top_k", 50 if config.get("do_sample") else 0)
        )  # transformers' default
        stated["temperature"] = stated.get("temperature", 1.0) if config.get("do_sample") else 0.0
        return cls(**stated, stop=config.get("stop_strings") or ())

    def overridden(self, settings: Mapping[str, Any]) -> Self:
        """None keeps the model's default. Asking for a filter on a greedy model asks for sampling."""
        given = {name: value for name, value in settings.items() if value is not None}
        if unknown := settings.keys() - {field.name for field in fields(self)}:
            raise TypeError(f"unknown sampling setting: {', '.join(sorted(unknown))}")
        if self.temperature == 0 and given.keys() & {"top_p", "top_k", "min_p"}:
            given.setdefault("temperature", 1.0)
        return replace(self, **given)


class Sampler:
    """One sequence's stream of choices. It leaves torch's global generator alone."""

    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling, self._generator = sampling, torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed % 2**64)

    @property
    def takes_the_best(self) -> bool:
        """Whether `choose` gives the token with the highest logit."""
        return self._sampling.temperature == 0 and self._sampling.repetition_penalty == 1

    def choose(self, logits: torch.Tensor, token_ids: Sequence[int]) -> int:
        logits = self._penalised(logits, token_ids)
        best = logits.max(0)
        if not best.values.isfinite():
            raise OutsizeError(NOT_FINITE)
        if self._sampling.temperature == 0:
            return int(best.indices)
        weights, tokens = self.candidates(logits)
        return int(tokens[torch.multinomial(weights, 1, generator=self._generator)])

    def _penalised(self, logits: torch.Tensor, token_ids: Sequence[int]) -> torch.Tensor:
        penalty = self._sampling.repetition_penalty
        if penalty == 1:
            return logits
        seen = torch.tensor(list(set(token_ids)))
        return logits.index_put(
            (seen,), torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        )

    def candidates(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The probabilities of the tokens that pass top-k, top-p and min-p, in that order, and those tokens."""
        sampling, tokens = self._sampling, torch.arange(len(logits))
        if sampling.top_k >= 1 or sampling.top_p < 1:
            logits, tokens = logits.topk(min(int(sampling.top_k) or len(logits), len(logits)))
        weights = ((logits - logits.max()) / max(sampling.temperature, 1e-6)).softmax(0)
        keep = weights >= sampling.min_p * weights.max()
        if sampling.top_p < 1:
            keep[1:] &= weights.cumsum(0)[:-1] < sampling.top_p
        return weights[keep] / weights[keep].sum(), tokens[keep]
