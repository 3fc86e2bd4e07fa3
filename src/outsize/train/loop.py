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

from outsize.basis import nearest_folder
from outsize.data.corpus import Corpus, Row
from outsize.errors import BudgetError, InputError
from outsize.planner.plan import Tier
from outsize.planner.training import Kind
from outsize.train.checkpoints import writing
from outsize.train.learner import Batch
from outsize.train.output import OutputFolder
from outsize.train.plot import loss_plot
from outsize.train.preparation import TrainPreparation
from outsize.train.recipe import Course
from outsize.train.run import Run, Step, require_same
from outsize.train.state import WORKING_FILE
from outsize.units import format_size

_SAVE_SECONDS = 1800
_VALIDATION_ROWS = 16


class Interrupted(Exception):
    """The user or the scheduler asked for a stop."""


class Loop:
    """Every rank reads the same rows and takes its share, so the data's position does not depend on their number."""

    def __init__(self, preparation: TrainPreparation, data: str | int, course: Course, folder: OutputFolder) -> None:
        self._preparation, self._course, self._folder, self._ranks = preparation, course, folder, preparation.ranks
        recipe, validation = preparation.recipe, 0 if isinstance(data, int) else course.validation
        if isinstance(data, str) and folder.path.resolve().is_relative_to(Path(data).expanduser().resolve()):
            raise InputError(f"{folder.path} is inside {data}, and would be read as data. Choose another --out.")
        self._corpus = corpus = Corpus(
            data, preparation.tokenizer, preparation.blueprint.vocabulary_size, seq_len=preparation.seq_len,
            seed=recipe.seed, validation=validation, reporter=preparation.reporter,
        )  # fmt: skip
        tokenizer = hashlib.sha256(json.dumps(preparation.tokenizer.identity()).encode()).hexdigest()[:32]
        self._settings = {"data": corpus.identity(), "tokenizer": tokenizer, "validation": validation}
        self._settings |= {"batch": recipe.batch, "seq_len": preparation.seq_len, "seed": recipe.seed}
        mark, self.checkpoint = folder.check(), folder.checkpoints.latest()
        saved = self.checkpoint.fields if self.checkpoint else {}
        if self.checkpoint:
            require_same(saved["settings"], self._settings, folder.path)
        elif mark.get("has_model"):
            raise folder.lacks_checkpoint()
        self.saved_step = self.checkpoint.progress.step if self.checkpoint else 0
        self.plan = preparation.plan(corpus.held_bytes, saved.get("split"))
        preparation.require(self.plan)
        self._check_space()
        self._num_rows: int | None = None if course.steps else saved.get("epoch_rows") or corpus.count()
        self.steps = course.steps or math.ceil((course.epochs or 1) * (self._num_rows or 0) / recipe.batch)
        self._rows = corpus.rows(saved.get("position"))
        self._position = self._rows.position
        self.summary: dict[str, Any] = {"loss": None, "validation_loss": None} | saved.get("summary", {})
        self._timed_steps, self._seconds = 0, 0.0

    def working_folder(self) -> Path | None:
        """State on disk goes beside the checkpoints, where a rename can save it, unless --scratch is another disk."""
        preparation, folder = self._preparation, self._folder.checkpoints.folder
        same_disk = nearest_folder(preparation.scratch).stat().st_dev == nearest_folder(folder).stat().st_dev
        return folder if same_disk else None

    def _check_space(self) -> None:
        plan, folder = self.plan, self._folder.path
        state_bytes, is_lora = 12 * plan.trained_parameters, self._preparation.units.lora
        needed_bytes = (1 if self.checkpoint else 2) * state_bytes + (
            state_bytes // 3 if is_lora else plan.weights_bytes
        )
        if self.working_folder():
            needed_bytes += sum(
                n for tier, name, n in plan.parts if tier is Tier.DISK and name in (Kind.GRADIENTS, Kind.INPUTS)
            )
        left = self._folder.checkpoints.folder / WORKING_FILE  # by a run that was killed
        free_bytes = shutil.disk_usage(nearest_folder(folder)).free + (left.stat().st_size if left.exists() else 0)
        if needed_bytes > free_bytes:
            raise BudgetError(
                f"Training needs {format_size(needed_bytes)} on the disk of {folder}, for the result and for two "
                f"checkpoints at a time; it has {format_size(free_bytes)} free. Choose another --out, or use --lora 16."
            )

    def prepare_folder(self) -> None:
        if self._ranks.place.rank == 0:
            with writing(self._folder.path):
                self._folder.checkpoints.folder.mkdir(exist_ok=True)
                (self._folder.checkpoints.folder / WORKING_FILE).unlink(missing_ok=True)
                self._folder.checkpoints.tidy()
            self._folder.rewind_metrics(self.saved_step)

    def _own(self, rows: Sequence[Row]) -> Batch:
        place, seq_len = self._ranks.place, self._preparation.seq_len
        own = rows[len(rows) * place.rank // place.world_size : len(rows) * (place.rank + 1) // place.world_size]
        empty = torch.empty(0, dtype=torch.long)
        return Batch(*(torch.cat([empty, *(row[field] for row in own)]).view(len(own), seq_len) for field in (0, 1)))

    def validate(self, run: Run) -> float | None:
        rows = list(self._corpus.validation_rows(max(_VALIDATION_ROWS, self._preparation.recipe.batch)))
        return run.evaluate(self._own(rows)) if rows else None

    def train(self, run: Run, should_stop: Callable[[], bool], on_step: Callable[[Step], None]) -> None:
        """Raises `Interrupted` once all that was done is saved."""

        def poll() -> None:
            if self._ranks.sum(should_stop())[0]:
                raise Interrupted

        recipe, course, saved_at = self._preparation.recipe, self._course, time.monotonic()
        try:
            if not run.progress.step:
                self.summary["first_validation_loss"] = self.validate(run)
            while run.progress.step < self.steps:
                start, lr = time.perf_counter(), recipe.peak_lr * course.lr_share(run.progress.step + 1, self.steps)
                step = run.step(self._own(list(islice(self._rows, recipe.batch))), lr, poll)
                self._position, seconds = self._rows.position, time.perf_counter() - start
                self._seconds = seconds + (self._seconds if self._timed_steps > 1 else 0)
                self._timed_steps += 1
                is_late = self._ranks.sum(time.monotonic() - saved_at > _SAVE_SECONDS)[0]
                is_due = step.step == self.steps or (
                    step.step % course.save_every == 0 if course.save_every else is_late
                )
                self._record(run, step, seconds, validates=bool(is_due))
                on_step(step)
                if is_due:
                    self._save(run)
                    saved_at = time.monotonic()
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
        return self._seconds and max(1, self._timed_steps - 1) * self.plan.batch * self.plan.seq_len / self._seconds

    def _record(self, run: Run, step: Step, seconds: float, *, validates: bool) -> None:
        fields = asdict(step) | {"seconds": round(seconds, 4)}
        if validates and (loss := self.validate(run)) is not None:
            fields["validation_loss"] = loss
        self.summary |= {
            name: fields[name] for name in ("loss", "validation_loss") if name in fields and not step.skipped
        }
        if self._ranks.place.rank == 0:
            self._folder.add_metrics(fields)

    def _save(self, run: Run) -> None:
        if run.progress.step > self.saved_step:
            fields = {"position": self._position, "epoch_rows": self._num_rows, "summary": self.summary}
            run.save_checkpoint(self._folder.checkpoints, self._settings, **fields)
            self.saved_step = run.progress.step
            if self._ranks.place.rank == 0:
                self._plot()

    def _plot(self) -> None:
        with writing(self._folder.path):
            (self._folder.path / "loss.svg").write_text(
                loss_plot(self._folder.metrics(), max(self.steps, self.saved_step))
            )
