"""The settings of training. This module imports no torch, so that mistakes show at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from outsize.distributed.rank_info import too_many_ranks, visible_gpus
from outsize.errors import InputError
from outsize.options import CliFlag, Options, flag, require_positive
from outsize.planner.catalog.machines import Machine

DEFAULT_SEQ_LEN = 512

_FINE_TUNING_LR = 2e-5
_LORA_LR = 2e-4
_FROM_SCRATCH_LR = 3e-4
_DPO_LR_SHARE = 0.05  # DPO's default learning rate, as a share of supervised learning's.
_DEFAULT_BETA = 0.1
_FINAL_LR_SHARE = 0.1  # The last step's learning rate, as a share of the peak.
_STEPS_PER_WARMUP_STEP = 20  # By default, the warm-up takes 5% of the steps.


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """What is trained, and what one step does. `outsize train` and `Trainer` both take these."""

    batch: Annotated[
        int,
        CliFlag("Training", "Rows, or with DPO pairs, in a step. Default: 8.", metavar="N"),
    ] = 8
    seq_len: Annotated[
        int | None,
        CliFlag("Training", "The tokens in a row. Default: 512.", metavar="N"),
    ] = None
    lr: Annotated[
        float | None,
        CliFlag(
            "Training",
            "Default: 2e-5, with LoRA 2e-4, from scratch 3e-4. With DPO, 1e-6 and 1e-5.",
            metavar="X",
        ),
    ] = None
    weight_decay: Annotated[
        float,
        CliFlag("Training", "Of matrices. Default: 0.", metavar="X"),
    ] = 0.0
    """Vectors, such as biases and the weights of norms, never decay."""
    betas: Annotated[
        tuple[float, float],
        CliFlag("Training", "Default: 0.9 0.999.", metavar="B1 B2"),
    ] = (0.9, 0.999)
    eps: float = 1e-8
    max_grad_norm: Annotated[
        float,
        CliFlag("Training", "Default: 1. With 0, no clipping.", metavar="X"),
    ] = 1.0
    lora: Annotated[
        int | None,
        CliFlag("Training", "Train an adapter, and leave the model frozen.", metavar="RANK"),
    ] = None
    lora_alpha: Annotated[
        float | None,
        CliFlag("Training", "Default: twice the rank.", metavar="X"),
    ] = None
    lora_targets: Annotated[
        str | Sequence[str] | None,
        CliFlag(
            "Training",
            "As q_proj,v_proj, experts or everything. Default: all linear.",
            metavar="NAMES",
        ),
    ] = None
    from_scratch: Annotated[
        bool,
        CliFlag("Training", "New weights, from the config."),
    ] = False
    seed: Annotated[
        int,
        CliFlag("Training", "Of shuffling, dropout and new weights. Default: 0.", metavar="N"),
    ] = 0
    objective: Annotated[
        str,
        CliFlag(
            "Training", "Imitate answers, or prefer one of two. Default: sft.", metavar="sft|dpo"
        ),
    ] = "sft"
    beta: Annotated[
        float | None,
        CliFlag("Training", "How near DPO stays to the model. Default: 0.1.", metavar="X"),
    ] = None

    def __post_init__(self) -> None:
        for name in ("batch", "seq_len", "lora"):
            require_positive(name, getattr(self, name))
        for name in ("lr", "weight_decay", "eps", "max_grad_norm", "lora_alpha"):
            require_number(name, getattr(self, name), at_least=0)
        require_number("seq_len", self.seq_len, at_least=2)
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise InputError(
                f"--seed is {self.seed!r}, and must be a whole number from 0 to 2**63 - 1."
            )
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(
                f"--betas is {self.betas!r}, and must be two numbers, such as 0.9 and 0.95."
            )
        for beta in self.betas:
            require_number("betas", beta, at_least=0, below=1)
        if not self.eps:
            raise InputError("--eps is 0, and must be more.")
        if not self.lora and (self.lora_alpha is not None or self.lora_targets):
            raise InputError("--lora-alpha and --lora-targets go with --lora RANK.")
        if self.lora and self.from_scratch:
            raise InputError(
                "--lora adapts a trained model, "
                "so it cannot go with --from-scratch or --random-weights."
            )
        self._check_objective()

    def _check_objective(self) -> None:
        if self.objective not in ("sft", "dpo"):
            raise InputError(f"--objective is {self.objective!r}, and must be sft or dpo.")
        if self.beta is not None and not self.is_dpo:
            raise InputError("--beta goes with --objective dpo. AdamW's are --betas.")
        require_number("beta", self.beta, at_least=1e-6)
        if self.is_dpo and self.from_scratch:
            raise InputError(
                "--objective dpo compares with a trained model, "
                "so it cannot go with --from-scratch or --random-weights."
            )

    def row_length(self, model: str, context_limit: int) -> int:
        """Return `seq_len` or the default. Raise if that is more than the model takes."""
        seq_len = self.seq_len or min(DEFAULT_SEQ_LEN, context_limit)
        if seq_len > context_limit:
            raise InputError(
                f"--seq-len is {seq_len:,}, and {model} takes at most {context_limit:,} tokens."
            )
        return seq_len

    @property
    def is_dpo(self) -> bool:
        """Return whether rows come in pairs, of which the first is preferred."""
        return self.objective == "dpo"

    @property
    def dpo_beta(self) -> float:
        """Return `beta`, or the default."""
        return self.beta or _DEFAULT_BETA

    @property
    def rows_per_example(self) -> int:
        """Return how many rows each of the `batch` examples of a step takes."""
        return 2 if self.is_dpo else 1

    @property
    def peak_lr(self) -> float:
        """Return the learning rate at the top of the schedule: `lr`, or the default."""
        if self.lr is not None:
            return self.lr
        if self.from_scratch:
            return _FROM_SCRATCH_LR
        lr = _LORA_LR if self.lora else _FINE_TUNING_LR
        return lr * _DPO_LR_SHARE if self.is_dpo else lr

    @property
    def alpha(self) -> float:
        """Return `lora_alpha`, or by default twice the adapter's rank."""
        if self.lora_alpha is not None:
            return self.lora_alpha
        return 2 * (self.lora or 0)

    @property
    def targets(self) -> list[str]:
        """Return the names in `lora_targets`, which by default has every linear layer."""
        if isinstance(self.lora_targets, str):
            names = self.lora_targets.replace(",", " ").split()
        else:
            names = list(self.lora_targets or ())
        return names or ["all-linear"]


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """How long `outsize train` goes on, and what it does on the way."""

    steps: Annotated[
        int | None,
        CliFlag("Training", "How many updates. Default: one epoch.", metavar="N"),
    ] = None
    epochs: Annotated[
        float | None,
        CliFlag("Training", "How many times through the data.", metavar="N"),
    ] = None
    warmup_steps: Annotated[
        int | None,
        CliFlag("Training", "Then a cosine to a tenth. Default: 5%.", metavar="N"),
    ] = None
    save_every: Annotated[
        int | None,
        CliFlag("Training", "Steps between checkpoints. Default: 30 min.", metavar="N"),
    ] = None
    validation: Annotated[
        float,
        CliFlag("Training", "The share held out. Default: 0.02.", metavar="SHARE"),
    ] = 0.02

    def __post_init__(self) -> None:
        require_positive("steps", self.steps)
        require_positive("save_every", self.save_every)
        require_number("epochs", self.epochs, at_least=1e-6, below=1e9)
        require_number("warmup_steps", self.warmup_steps, at_least=0)
        require_number("validation", self.validation, at_least=0, below=1)
        if self.steps and self.epochs:
            raise InputError("Give --steps or --epochs, not both.")

    def lr_share(self, step: int, total_steps: int) -> float:
        """Return a step's share of the peak learning rate. Steps count from 1.

        The schedule is a linear warm-up, and then half a cosine.
        """
        warmup_steps = self.warmup_steps
        if warmup_steps is None:
            warmup_steps = total_steps // _STEPS_PER_WARMUP_STEP
        if step <= warmup_steps:
            return step / warmup_steps
        progress = (step - warmup_steps - 1) / max(1, total_steps - warmup_steps - 1)
        return _FINAL_LR_SHARE + (1 - _FINAL_LR_SHARE) * (1 + math.cos(math.pi * progress)) / 2


def training_ranks(options: Options, machine: Machine | None = None) -> int:
    """Return how many ranks train, here or on `machine`: --ranks, or else one for each GPU."""
    if options.device == "cpu":
        num_gpus = 0
    elif machine:
        num_gpus = machine.gpus
    else:
        num_gpus = visible_gpus()
    if options.ranks and num_gpus and options.ranks > num_gpus:
        raise too_many_ranks(options.ranks, num_gpus)
    return options.ranks or num_gpus or 1


def require_number(name: str, value: object, *, at_least: float, below: float = math.inf) -> None:
    """Raise unless the setting `name` is left out, or is a finite number within the bounds."""
    if value is None:
        return
    if isinstance(value, int | float) and not isinstance(value, bool) and at_least <= value < below:
        return
    bounds = f"at least {at_least:g}"
    if below < math.inf:
        bounds += f" and less than {below:g}"
    raise InputError(f"{flag(name)} is {value!r}, and must be a number of {bounds}.")
