"""What the user asks of training. It imports no torch, so that mistakes show at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outsize.distributed.rank_info import too_many_ranks, visible_gpus
from outsize.errors import InputError
from outsize.options import Options, flag, require_positive
from outsize.planner.catalog.machines import Machine

DEFAULT_BATCH, DEFAULT_SEQ_LEN = 8, 512
_FINAL_SHARE = 0.1  # of the learning rate, at the last step


def training_ranks(options: Options, machine: Machine | None = None) -> int:
    gpus = 0 if options.device == "cpu" else machine.gpus if machine else visible_gpus()
    if options.ranks and options.ranks > gpus > 0:
        raise too_many_ranks(options.ranks, gpus)
    return options.ranks or gpus or 1


def require_number(name: str, value: Any, least: float, below: float = math.inf) -> None:
    if value is not None and (
        type(value) is bool or not isinstance(value, int | float) or not least <= value < below
    ):
        bounds = f"at least {least:g}" + f" and less than {below:g}" * (below < math.inf)
        raise InputError(f"{flag(name)} is {value!r}, and must be a number of {bounds}.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    batch: int = DEFAULT_BATCH
    seq_len: int | None = None
    lr: float | None = None
    weight_decay: float = 0.0
    """Of matrices; vectors never decay."""
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    max_grad_norm: float = 1.0
    """0 turns clipping off."""
    lora: int | None = None
    lora_alpha: float | None = None
    lora_targets: str | Sequence[str] | None = None
    from_scratch: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("batch", "seq_len", "lora"):
            require_positive(name, getattr(self, name))
        for name in ("lr", "weight_decay", "eps", "max_grad_norm", "lora_alpha"):
            require_number(name, getattr(self, name), 0)
        require_number("seq_len", self.seq_len, 2)
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise InputError(
                f"--seed is {self.seed!r}, and must be a whole number from 0 to 2**63 - 1."
            )
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(
                f"--betas is {self.betas!r}, and must be two numbers, such as 0.9 and 0.95."
            )
        for beta in self.betas:
            require_number("betas", beta, 0, 1)
        if not self.eps:
            raise InputError("--eps is 0, and must be more.")
        if not self.lora and (self.lora_alpha is not None or self.lora_targets):
            raise InputError("--lora-alpha and --lora-targets go with --lora RANK.")
        if self.lora and self.from_scratch:
            raise InputError(
                "--lora adapts a trained model, so it cannot go with --from-scratch or --random-weights."
            )

    @property
    def peak_lr(self) -> float:
        return (
            self.lr
            if self.lr is not None
            else 3e-4
            if self.from_scratch
            else 2e-4
            if self.lora
            else 2e-5
        )

    @property
    def alpha(self) -> float:
        return 2 * (self.lora or 0) if self.lora_alpha is None else self.lora_alpha

    @property
    def targets(self) -> list[str]:
        """Empty for every linear layer of the blocks."""
        given = self.lora_targets or ()
        names = given.replace(",", " ").split() if isinstance(given, str) else list(given)
        return [] if names == ["all-linear"] else names


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """How long `outsize train` goes on, and what it does on the way."""

    steps: int | None = None
    epochs: float | None = None
    warmup_steps: int | None = None
    save_every: int | None = None
    validation: float = 0.02

    def __post_init__(self) -> None:
        require_positive("steps", self.steps)
        require_positive("save_every", self.save_every)
        require_number("epochs", self.epochs, 1e-6, 1e9)
        require_number("warmup_steps", self.warmup_steps, 0)
        require_number("validation", self.validation, 0, 1)
        if self.steps and self.epochs:
            raise InputError("Give --steps or --epochs, not both.")

    def lr_share(self, step: int, steps: int) -> float:
        """A linear warm-up, and then half a cosine. Steps count from 1."""
        warmup = steps // 20 if self.warmup_steps is None else self.warmup_steps
        if step <= warmup:
            return step / warmup
        progress = (step - warmup - 1) / max(1, steps - warmup - 1)
        return _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + math.cos(math.pi * progress)) / 2
