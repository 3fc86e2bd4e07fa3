"""`outsize train` from its data to its folder: resumes, steps, validates and saves."""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from outsize.checkpoint.atomic_io import writing
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.inference.startup.environment import nearest_folder
from outsize.planner.plan import Tier, total
from outsize.planner.training.plan import StateKind
from outsize.train.config import LoopConfig
from outsize.train.data.token_dataset import TokenDataset, TokenRow
from outsize.train.engine import Step, TrainEngine, require_same
from outsize.train.output import OutputFolder
from outsize.train.planning import plan_training, require_trainable_plan
from outsize.train.plot import loss_plot
from outsize.train.setup import TrainSetup
from outsize.train.strategy import TrainBatch
from outsize.utils.units import format_size

_SAVE_SECONDS = 1800
_VALIDATION_ROWS = 16
_WORSE_LOSS = 0.25


class Interrupted(Exception):
    """The user or the scheduler asked for a stop."""


class TrainLoop:
    """Every rank reads the same rows and takes its share, so the data's position does not depend on their number."""

    def __init__(
        self,
        setup: TrainSetup,
        data: str | int,
        loop_config: LoopConfig,
        folder: OutputFolder,
    ) -> None:
        self._setup, self._loop_config, self._folder, self._ranks = (
            setup,
            loop_config,
            folder,
            setup.ranks,
        )
        train_config, validation = (
            setup.train_config,
            0 if isinstance(data, int) else loop_config.validation,
        )
        if isinstance(data, str) and folder.path.resolve().is_relative_to(
            Path(data).expanduser().resolve()
        ):
            raise InputError(
                f"{folder.path} is inside {data}, and would be read as data. Choose another --out."
            )
        self._dataset = dataset = TokenDataset(
            data,
            setup.tokenizer,
            setup.traced_model.vocabulary_size,
            seq_len=setup.seq_len,
            seed=train_config.seed,
            validation=validation,
            reporter=setup.reporter,
        )
        tokenizer = hashlib.sha256(json.dumps(setup.tokenizer.identity()).encode()).hexdigest()[:32]
        self._settings = {
            "data": dataset.identity(),
            "tokenizer": tokenizer,
            "validation": validation,
        }
        self._settings |= {
            "batch": train_config.batch,
            "seq_len": setup.seq_len,
            "seed": train_config.seed,
        }
        mark, self.checkpoint = folder.check(), folder.checkpoints.latest()
        saved = self.checkpoint.fields if self.checkpoint else {}
        if self.checkpoint:
            require_same(saved["settings"], self._settings | setup.mode_settings(), folder.path)
        elif mark.get("has_model"):
            raise folder.lacks_checkpoint()
        self.saved_step = self.checkpoint.progress.step if self.checkpoint else 0
        self.plan = plan_training(setup, dataset.held_bytes, saved.get("split"))
        require_trainable_plan(setup, self.plan)
        self._check_space()
        self._num_rows: int | None = (
            None if loop_config.steps else saved.get("epoch_rows") or dataset.count()
        )
        self.steps = loop_config.steps or math.ceil(
            (loop_config.epochs or 1) * (self._num_rows or 0) / train_config.batch
        )
        self._rows = dataset.rows(saved.get("position"))
        self._position = self._rows.position
        self.summary: dict[str, Any] = {"loss": None, "validation_loss": None} | saved.get(
            "summary", {}
        )
        self._good_batch: TrainBatch | None = None
        self._timed_steps, self._seconds, self._saved_at = 0, 0.0, 0.0

    def _shares_disk(self) -> bool:
        """Whether --scratch is on the disk of --out. The state then lies there, where a rename can save it."""
        return (
            len(
                {
                    nearest_folder(path).stat().st_dev
                    for path in (self._setup.environment.scratch, self._folder.path)
                }
            )
            == 1
        )

    def _check_space(self) -> None:
        plan, folder = self.plan, self._folder.path
        result_bytes = 4 * plan.trained_parameters if self._setup.units.lora else plan.weights_bytes
        passing = [
            part
            for part in plan.parts
            if part.name in (StateKind.GRADIENTS, StateKind.INPUTS) and self._shares_disk()
        ]
        checkpoint_bytes = (1 if self.checkpoint else 2) * plan.checkpoint_bytes
        needed_bytes = checkpoint_bytes + result_bytes + total(passing, Tier.DISK)
        if needed_bytes > (free_bytes := shutil.disk_usage(nearest_folder(folder)).free):
            raise BudgetError(
                f"Training needs {format_size(needed_bytes)} on the disk of {folder}, for the result and for two "
                f"checkpoints at a time; it has {format_size(free_bytes)} free. Choose another --out, or use --lora 16."
            )

    def start(self) -> TrainEngine:
        """The folder must be claimed, and the weights local."""
        checkpoints = self._folder.checkpoints.folder
        run = TrainEngine(
            self._setup,
            self.plan,
            self.checkpoint,
            checkpoints if self._shares_disk() else None,
        )
        if self._ranks.place.rank == 0:
            self._folder.rewind_metrics(self.saved_step)
        return run

    def _own(self, rows: Sequence[TokenRow]) -> TrainBatch:
        place, seq_len = self._ranks.place, self._setup.seq_len
        own = rows[
            len(rows) * place.rank // place.world_size : len(rows)
            * (place.rank + 1)
            // place.world_size
        ]
        empty = torch.empty(0, dtype=torch.long)
        return TrainBatch(
            *(
                torch.cat([empty, *(row[field] for row in own)]).view(len(own), seq_len)
                for field in (0, 1)
            )
        )

    def _validate(self, run: TrainEngine, poll: Callable[[], None]) -> float | None:
        rows = list(
            self._dataset.validation_rows(max(_VALIDATION_ROWS, self._setup.train_config.batch))
        )
        return run.evaluate(self._own(rows), poll) if rows else None

    def train(
        self, run: TrainEngine, should_stop: Callable[[], bool], on_step: Callable[[Step], None]
    ) -> None:
        """Raises `Interrupted` once all that was done is saved."""

        def poll() -> None:
            if self._ranks.sum(should_stop())[0]:
                raise Interrupted

        try:
            if not run.progress.step:
                self.summary["first_validation_loss"] = self._validate(run, poll)
            self._saved_at = time.monotonic()
            while run.progress.step < self.steps:
                on_step(self._step(run, poll))
        except Interrupted:
            self._save(run)
            raise
        run.export(self._folder.path)
        if self._ranks.place.rank == 0:
            self._folder.note(has_model=True)
            self._plot()

    @property
    def tokens_per_second(self) -> float:
        """The first step has no earlier update to apply, so it counts only while there is no other."""
        return (
            self._seconds
            and max(1, self._timed_steps - 1) * self.plan.batch * self.plan.seq_len / self._seconds
        )

    def _step(self, run: TrainEngine, poll: Callable[[], None]) -> Step:
        train_config, every, start = (
            self._setup.train_config,
            self._loop_config.save_every,
            time.perf_counter(),
        )
        lr = train_config.peak_lr * self._loop_config.lr_share(run.progress.step + 1, self.steps)
        step = run.step(batch := self._own(list(islice(self._rows, train_config.batch))), lr, poll)
        self._good_batch = self._good_batch if step.skipped else batch
        self._position, seconds = self._rows.position, time.perf_counter() - start
        self._seconds = seconds + (self._seconds if self._timed_steps > 1 else 0)
        self._timed_steps += 1
        self.summary |= {} if step.skipped else {"loss": step.loss}
        is_due = (
            step.step % every == 0
            if every
            else self._ranks.sum(time.monotonic() - self._saved_at > _SAVE_SECONDS)[0]
        )
        saves, fields = (
            is_due or step.step == self.steps,
            asdict(step) | {"seconds": round(seconds, 4)},
        )
        try:
            if saves and (loss := self._validate(run, poll)) is not None:
                fields["validation_loss"] = self.summary["validation_loss"] = loss
        finally:
            if self._ranks.place.rank == 0:
                self._folder.add_metrics(fields)
        if saves:
            self._save(run)
        return step

    def _require_sound_weights(self, run: TrainEngine) -> None:
        """A loss that is not finite may be the rows' fault. It is the weights' if rows that passed now fail."""
        in_doubt = run.progress.skipped_in_a_row or not math.isfinite(
            self.summary["validation_loss"] or 0
        )
        # Ruined weights can still give a finite loss, so it is compared with the one that those rows had.
        if (
            in_doubt
            and self._good_batch
            and not run.evaluate(self._good_batch) <= self.summary["loss"] + _WORSE_LOSS
        ):
            raise OutsizeError(
                f"Training had diverged by step {run.progress.step}, so that is not saved. Try a lower --lr."
            )

    def _save(self, run: TrainEngine) -> None:
        if run.progress.step > self.saved_step:
            self._require_sound_weights(run)
            fields = {
                "position": self._position,
                "epoch_rows": self._num_rows,
                "summary": self.summary,
            }
            run.save_checkpoint(self._folder.checkpoints, self._settings, **fields)
            self.saved_step, self._saved_at = run.progress.step, time.monotonic()
            if self._ranks.place.rank == 0:
                self._plot()

    def _plot(self) -> None:
        picture = loss_plot(self._folder.metrics(), max(self.steps, self.saved_step))
        with writing(self._folder.path):
            (self._folder.path / "loss.svg").write_text(picture)
