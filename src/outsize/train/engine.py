"""Steps of AdamW on a learner: clipping, loss scaling, and what to do about numbers that are not finite."""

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
from outsize.train.setup import TrainSetup
from outsize.train.strategies.replicated import ReplicatedStrategy
from outsize.train.strategies.sharded import ShardedStrategy
from outsize.train.strategies.streamed import StreamedStrategy
from outsize.train.strategy import AdamWStep, TrainBatch, TrainStrategy

MAX_SKIPPED = 10
_DIGESTS = {
    "model": "a different model",
    "data": "different data",
    "tokenizer": "a different tokenizer",
}
_UNSTATED = {"quantize": "none"}  # by runs from before there was such a setting
_STEPS_TO_RAISE_SCALE = 500


@dataclass(frozen=True)
class Step:
    """What one step did."""

    step: int
    loss: float
    """The mean over the tokens that have labels, before the update."""
    grad_norm: float
    """Before clipping."""
    lr: float
    skipped: bool
    """Whether the loss or a gradient was not finite, and so the weights were left as they were."""


def require_same(found: Mapping[str, Any], wanted: Mapping[str, Any], place: Path) -> None:
    found = {**_UNSTATED, **found} if found else found
    for name, value in wanted.items():
        if found.get(name, value) != value:
            earlier, now = (
                " ".join(map(str, v)) if isinstance(v, list) else v for v in (found[name], value)
            )
            cause = _DIGESTS.get(name) or f"{flag(name)} {earlier}, not {now}"
            raise InputError(
                f"{place} holds a run with {cause}. Train into another folder, or delete it."
            )


class TrainEngine:
    """The weights must be local. With several ranks, all of them make each call."""

    def __init__(
        self,
        setup: TrainSetup,
        plan: TrainPlan,
        checkpoint: Checkpoint | None,
        working: Path | None = None,
    ) -> None:
        self.plan, self._setup, self._ranks = plan, setup, setup.ranks
        self.settings = setup.resume_settings()
        self._scales = setup.traced_model.dtype is torch.float16
        self.progress = Progress()
        if checkpoint:
            require_same(checkpoint.fields["settings"], self.settings, checkpoint.path)
            self.progress = replace(checkpoint.progress)
        with ExitStack() as stack:
            self._origin = origin = stack.enter_context(InitialState(setup, checkpoint))
            with checkpoint.opened(setup.units.trained) if checkpoint else nullcontext():
                self.strategy = stack.enter_context(closing(self._start(origin, working)))
            self._resources = stack.pop_all()

    def _start(self, origin: InitialState, working: Path | None) -> TrainStrategy:
        if not self.plan.layout.tiers:
            return ShardedStrategy(self._setup, self.plan, origin)
        if self.plan.ranks > 1:
            return ReplicatedStrategy(self._setup, self.plan, origin)
        return StreamedStrategy(self._setup, self.plan, origin, working)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Leaves the caller's random numbers as they were."""
        if not self.strategy.is_whole:
            raise OutsizeError(
                "An earlier failure left an update half done. Resume from the last checkpoint."
            )
        device = self._setup.device
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.inference_mode(False),
        ):
            yield

    def step(self, batch: TrainBatch, lr: float, poll: Callable[[], None] = lambda: None) -> Step:
        train_config, progress = self._setup.train_config, self.progress
        [count] = self._ranks.sum(_count_targets(batch))
        if not count:
            raise InputError("No token after the first has a label, so there is nothing to learn.")
        with self._working():
            scale = progress.loss_scale if self._scales else 1.0
            while True:
                own = self.strategy.gradients(
                    batch, scale / count, train_config.seed * 2**32 + progress.step, poll
                )
                loss, squares = self._ranks.sum(*own)
                if math.isfinite(squares) or not math.isfinite(loss) or scale <= 1:
                    break
                scale /= 4  # it overflowed, so try again
            norm, is_finite = math.sqrt(squares) / scale, math.isfinite(loss + squares)
            if is_finite:
                progress.updates += 1
                if self._scales and scale < progress.loss_scale:
                    progress.loss_scale, progress.scaled_at = scale, progress.step
                excess = (
                    max(1.0, (norm + 1e-6) / train_config.max_grad_norm)
                    if train_config.max_grad_norm
                    else 1.0
                )
                self.strategy.update(
                    AdamWStep(
                        progress.updates,
                        lr,
                        train_config.betas,
                        train_config.eps,
                        train_config.weight_decay,
                        scale * excess,
                    )
                )
        progress.step += 1
        progress.skipped_in_a_row = 0 if is_finite else progress.skipped_in_a_row + 1
        if self._scales and progress.step - progress.scaled_at >= _STEPS_TO_RAISE_SCALE:
            progress.loss_scale, progress.scaled_at = 2 * progress.loss_scale, progress.step
        if not is_finite:
            self._report_skip("gradient" if math.isfinite(loss) else "loss")
        return Step(progress.step, loss / count, norm, lr, not is_finite)

    def _report_skip(self, what: str) -> None:
        step = self.progress.step
        if self.progress.skipped_in_a_row >= MAX_SKIPPED:
            advice = "a lower --lr" + " or --dtype float32" * (
                self._setup.traced_model.dtype is not torch.float32
            )
            raise OutsizeError(
                f"The {what} was not finite for {MAX_SKIPPED} steps in a row, up to step {step}. Try {advice}."
            )
        self._setup.reporter.warn(
            f"The {what} of step {step} is not finite, so that step is skipped."
        )

    def evaluate(self, batch: TrainBatch, poll: Callable[[], None] = lambda: None) -> float:
        """The mean loss, without dropout."""
        with self._working():
            loss, count = self._ranks.sum(self.strategy.loss(batch, poll), _count_targets(batch))
        return loss / count if count else math.nan

    def save_checkpoint(
        self, checkpoints: Checkpoints, settings: Mapping[str, Any], **fields: Any
    ) -> None:
        """`settings` are those that the caller must have to resume, and `fields` whatever else it will need."""
        split = self.plan.layout.chunk_rows, self.plan.layout.pass_rows
        fields |= {
            "settings": self.settings | dict(settings),
            "progress": asdict(self.progress),
            "split": split,
        }
        with self._working():
            checkpoints.write(self.strategy, self.progress.step, fields, self._ranks)

    def export(self, folder: Path) -> None:
        with self._working():
            if self._ranks.place.rank == 0:
                export(self._setup, self._origin, self.strategy.masters(), folder)
            else:
                list(self.strategy.masters())
        self._ranks.barrier()

    def measured_peak(self) -> MemoryUsage:
        peak = measured_peak(self._ranks, self._setup.environment.gpu, self.strategy.disk_bytes())
        return replace(peak, disk=peak.disk + self._setup.made_quant_cache_bytes)

    def close(self) -> None:
        self._resources.close()


def _count_targets(batch: TrainBatch) -> int:
    return int((batch.labels[:, 1:] != NO_LOSS).sum())
