"""Takes steps of AdamW with any strategy: it clips, scales the loss, and skips bad steps."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from outsize.errors import InputError, OutsizeError
from outsize.options import flag
from outsize.planner.inputs import MemoryUsage
from outsize.planner.training.plan import TrainPlan
from outsize.train.checkpoints import Checkpoint, Checkpoints, Progress
from outsize.train.data.token_dataset import NO_LOSS
from outsize.train.export import export
from outsize.train.host_memory import measured_peak
from outsize.train.initial_state import InitialState
from outsize.train.objectives import (
    BackwardSettings,
    NextTokenObjective,
    Objective,
    PreferenceObjective,
)
from outsize.train.setup import TrainSetup
from outsize.train.strategies.replicated import ReplicatedStrategy
from outsize.train.strategies.sharded import ShardedStrategy
from outsize.train.strategies.streamed import StreamedStrategy
from outsize.train.strategy import AdamWStep, TrainBatch, TrainStrategy

_MAX_SKIPPED_STEPS = 10  # So many in a row end the run.
_CLIPPING_EPS = 1e-6  # torch's `clip_grad_norm_` adds the same to the norm.

# float16's loss scale shrinks whenever the gradients overflow, and grows after a quiet while.
_LOSS_SCALE_BACKOFF = 4
_LOSS_SCALE_GROWTH = 2
_LOSS_SCALE_GROWTH_STEPS = 500

# These settings are stored as digests, which would mean nothing in a message.
_DIGEST_MISMATCH_WORDS = {
    "model": "a different model",
    "data": "different data",
    "tokenizer": "a different tokenizer",
}
# They date from before these were stored.
_SETTINGS_OF_OLD_CHECKPOINTS = {"quantize": "none", "objective": "sft", "fields": None}

Poll = Callable[[], None]
"""Is called now and then during a step, and may raise to abandon the step."""


def _never_stop() -> None:
    """Be a `Poll` that lets every step finish."""


@dataclass(frozen=True)
class Step:
    """What one training step did."""

    step: int
    loss: float
    """The mean over the tokens that have labels, or with DPO over the pairs, before the update."""
    grad_norm: float
    """The norm of the gradients before clipping."""
    lr: float
    skipped: bool
    """Whether the loss or a gradient was not finite, and so the weights were left as they were."""


@dataclass(frozen=True)
class PreferenceStep(Step):
    """What one step of DPO did. An answer's reward is `beta` times its gain in log-probability."""

    reward_margin: float
    """The mean of the chosen answer's reward less the rejected one's."""
    reward_accuracy: float
    """The share of the pairs in which that is more than 0."""


@dataclass(frozen=True)
class _BackwardResult:
    """What a forward and a backward pass found. The totals are of all the ranks."""

    own_row_losses: torch.Tensor
    total_loss: float
    scaled_squared_norm: float
    """The squared norm of the gradients, which are `loss_scale` times too large."""
    loss_scale: float

    @property
    def grad_norm(self) -> float:
        """Return the norm of the true gradients."""
        return math.sqrt(self.scaled_squared_norm) / self.loss_scale

    @property
    def is_finite(self) -> bool:
        """Return whether the loss and all the gradients are finite."""
        return math.isfinite(self.total_loss + self.scaled_squared_norm)


class TrainEngine:
    """The state of training, loaded on a plan. The caller closes it.

    The weights must be local. With several ranks, all of them make each call. `working` is a
    folder for the state that is on disk, in place of the scratch folder.
    """

    def __init__(
        self,
        setup: TrainSetup,
        plan: TrainPlan,
        checkpoint: Checkpoint | None,
        working: Path | None = None,
    ) -> None:
        self.plan = plan
        self.settings = setup.resume_settings()
        self.progress = Progress()
        self._setup = setup
        self._ranks = setup.ranks
        self._scales_loss = setup.traced_model.dtype is torch.float16
        if checkpoint:
            require_same_settings(checkpoint.fields["settings"], self.settings, checkpoint.path)
            self.progress = replace(checkpoint.progress)  # This is a copy, since steps change it.
        with ExitStack() as stack:
            self._initial_state = stack.enter_context(InitialState(setup, checkpoint))
            with checkpoint.opened(setup.units.trained) if checkpoint else nullcontext():
                self.strategy = stack.enter_context(closing(self._start_strategy(working)))
            self._resources = stack.pop_all()

    def _start_strategy(self, state_folder: Path | None) -> TrainStrategy:
        is_sharded = not self.plan.layout.tiers
        if is_sharded:
            return ShardedStrategy(self._setup, self.plan, self._initial_state)
        if self.plan.ranks > 1:
            return ReplicatedStrategy(self._setup, self.plan, self._initial_state)
        return StreamedStrategy(self._setup, self.plan, self._initial_state, state_folder)

    @contextmanager
    def _using_state(self) -> Iterator[None]:
        """Refuse a damaged state. Allow gradients, and leave the caller's random numbers alone."""
        if not self.strategy.is_whole:
            raise OutsizeError(
                "An earlier failure left an update half done. Resume from the last checkpoint."
            )
        device = self._setup.device
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.inference_mode(False):
            yield

    def step(self, batch: TrainBatch, lr: float, poll: Poll = _never_stop) -> Step:
        """Update the weights from this rank's rows, unless the loss or a gradient is not finite."""
        [num_targets, num_terms] = self._ranks.sum(_count_targets(batch), self._count_terms(batch))
        if not num_targets:
            raise InputError("No token after the first has a label, so there is nothing to learn.")
        with self._using_state():
            objective = self._objective_for(batch, poll)
            result = self._compute_gradients(batch, objective, num_terms, poll)
            if result.is_finite:
                self._update(result, lr)
        self._count_step(result)
        step = Step(
            step=self.progress.step,
            loss=result.total_loss / num_terms,
            grad_norm=result.grad_norm,
            lr=lr,
            skipped=not result.is_finite,
        )
        if not isinstance(objective, PreferenceObjective):
            return step
        margins = objective.margins(result.own_row_losses)
        total_margin, num_right = self._ranks.sum(float(margins.sum()), int((margins > 0).sum()))
        return PreferenceStep(
            **asdict(step),
            reward_margin=total_margin / num_terms,
            reward_accuracy=num_right / num_terms,
        )

    def _count_terms(self, batch: TrainBatch) -> int:
        """Return how many of the terms of the mean loss are in this rank's rows."""
        if self._setup.train_config.is_dpo:
            return len(batch.labels) // 2
        return _count_targets(batch)

    def _objective_for(self, batch: TrainBatch, poll: Poll) -> Objective:
        """Return what to minimise. For DPO, that takes a forward pass of the reference model."""
        train_config = self._setup.train_config
        if not train_config.is_dpo:
            return NextTokenObjective()
        reference_losses = self.strategy.row_losses(batch, poll, is_reference=True)
        return PreferenceObjective(train_config.dpo_beta, reference_losses)

    def _compute_gradients(
        self, batch: TrainBatch, objective: Objective, num_terms: float, poll: Poll
    ) -> _BackwardResult:
        """Run the forward and backward passes, again with a smaller loss scale if they overflow."""
        train_config = self._setup.train_config
        loss_scale = self.progress.loss_scale if self._scales_loss else 1.0
        dropout_seed = None  # In DPO, dropout would be noise in the comparison with the reference.
        if not train_config.is_dpo:
            dropout_seed = train_config.seed * 2**32 + self.progress.step
        while True:
            settings = BackwardSettings(objective, loss_scale / num_terms, dropout_seed)
            row_losses, own_squared_norm = self.strategy.gradients(batch, settings, poll)
            own_loss = float(objective.summed_loss(row_losses))
            total_loss, squared_norm = self._ranks.sum(own_loss, own_squared_norm)
            has_overflowed = math.isfinite(total_loss) and not math.isfinite(squared_norm)
            if not has_overflowed or loss_scale <= 1:
                return _BackwardResult(row_losses, total_loss, squared_norm, loss_scale)
            loss_scale /= _LOSS_SCALE_BACKOFF

    def _update(self, result: _BackwardResult, lr: float) -> None:
        """Order the update with the latest gradients, unscaled and clipped."""
        train_config = self._setup.train_config
        self.progress.updates += 1
        if self._scales_loss and result.loss_scale < self.progress.loss_scale:
            self._set_loss_scale(result.loss_scale)
        clipping_divisor = 1.0
        if train_config.max_grad_norm:
            excess = (result.grad_norm + _CLIPPING_EPS) / train_config.max_grad_norm
            clipping_divisor = max(1.0, excess)
        adamw_step = AdamWStep(
            number=self.progress.updates,
            lr=lr,
            betas=train_config.betas,
            eps=train_config.eps,
            weight_decay=train_config.weight_decay,
            divisor=result.loss_scale * clipping_divisor,
        )
        self.strategy.update(adamw_step)

    def _count_step(self, result: _BackwardResult) -> None:
        """Move the progress on by one step, whether that was taken or skipped."""
        progress = self.progress
        progress.step += 1
        if self._scales_loss and progress.step - progress.scaled_at >= _LOSS_SCALE_GROWTH_STEPS:
            self._set_loss_scale(_LOSS_SCALE_GROWTH * progress.loss_scale)
        if result.is_finite:
            progress.skipped_in_a_row = 0
        else:
            progress.skipped_in_a_row += 1
            self._report_skip("gradient" if math.isfinite(result.total_loss) else "loss")

    def _set_loss_scale(self, loss_scale: float) -> None:
        self.progress.loss_scale = loss_scale
        self.progress.scaled_at = self.progress.step

    def _report_skip(self, quantity: str) -> None:
        """Warn that a loss or a gradient is not finite, or raise if that keeps happening."""
        step = self.progress.step
        if self.progress.skipped_in_a_row >= _MAX_SKIPPED_STEPS:
            advice = "a lower --lr"
            if self._setup.traced_model.dtype is not torch.float32:
                advice += " or --dtype float32"
            raise OutsizeError(
                f"The {quantity} was not finite for {_MAX_SKIPPED_STEPS} steps in a row, "
                f"up to step {step}. Try {advice}."
            )
        self._setup.reporter.warn(
            f"The {quantity} of step {step} is not finite, so that step is skipped."
        )

    def evaluate(self, batch: TrainBatch, poll: Poll = _never_stop) -> float:
        """Return the mean loss over all the ranks, without dropout. With no labels, it is NaN."""
        with self._using_state():
            objective = self._objective_for(batch, poll)
            own_loss = float(objective.summed_loss(self.strategy.row_losses(batch, poll)))
            total_loss, num_terms = self._ranks.sum(own_loss, self._count_terms(batch))
        return total_loss / num_terms if num_terms else math.nan

    def save_checkpoint(
        self, checkpoints: Checkpoints, settings: Mapping[str, Any], **fields: Any
    ) -> None:
        """Write a checkpoint of the whole state.

        `settings` are those of the caller's that must be the same to resume. `fields` are whatever
        else it will need then.
        """
        manifest = {
            **fields,
            "settings": {**self.settings, **settings},
            "progress": asdict(self.progress),
            "split": (self.plan.layout.chunk_rows, self.plan.layout.pass_rows),
        }
        with self._using_state():
            checkpoints.write(self.strategy, self.progress.step, manifest, self._ranks)

    def export(self, folder: Path) -> None:
        """Write the trained model or adapter in its standard format."""
        with self._using_state():
            if self._ranks.place.rank == 0:
                export(self._setup, self._initial_state, self.strategy.masters(), folder)
            else:
                list(self.strategy.masters())  # This takes part in sending the values to rank 0.
        self._ranks.barrier()

    def measured_peak(self) -> MemoryUsage:
        """Return the most memory that the ranks have held, as they measure it themselves."""
        peak = measured_peak(self._ranks, self._setup.environment.gpu, self.strategy.disk_bytes())
        return replace(peak, disk=peak.disk + self._setup.made_quant_cache_bytes)

    def close(self) -> None:
        """Free the state's memory, and remove its scratch files."""
        self._resources.close()


def require_same_settings(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], folder: Path
) -> None:
    """Raise if the run in `folder` has stored another value for any of the `wanted` settings."""
    if not stored:
        return
    stored = {**_SETTINGS_OF_OLD_CHECKPOINTS, **stored}
    for name, value in wanted.items():
        if name in stored and stored[name] != value:
            difference = _describe_difference(name, stored[name], value)
            raise InputError(
                f"{folder} holds a run with {difference}. Train into another folder, or delete it."
            )


def _describe_difference(name: str, stored_value: object, wanted_value: object) -> str:
    if name in _DIGEST_MISMATCH_WORDS:
        return _DIGEST_MISMATCH_WORDS[name]
    return f"{flag(name)} {_format_setting(stored_value)}, not {_format_setting(wanted_value)}"


def _format_setting(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _count_targets(batch: TrainBatch) -> int:
    """Return how many tokens are predicted. Nothing predicts the first of a row."""
    return int((batch.labels[:, 1:] != NO_LOSS).sum())
