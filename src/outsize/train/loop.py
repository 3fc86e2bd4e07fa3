"""The loop of `outsize train`: it resumes, takes steps, validates and saves."""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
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
from outsize.train.checkpoints import Checkpoint
from outsize.train.config import LoopConfig
from outsize.train.data.shapes import DATA_VERSION, DataRules
from outsize.train.data.token_dataset import NO_LOSS, TokenDataset, TokenRow
from outsize.train.engine import Poll, Step, TrainEngine, require_same_settings
from outsize.train.output import OutputFolder
from outsize.train.planning import plan_training, require_trainable_plan
from outsize.train.plot import loss_plot
from outsize.train.setup import TrainSetup
from outsize.train.strategy import TrainBatch
from outsize.utils.units import format_size

_DEFAULT_SAVE_INTERVAL_SECONDS = 1800
_MIN_VALIDATION_ROWS = 16
_MAX_LOSS_RISE = 0.25  # If the loss of the same rows rises by more, the weights are ruined.
_FLOAT32_BYTES = 4


class Interrupted(Exception):
    """The user or the cluster's scheduler asked for a stop."""


class TrainLoop:
    """A run of training into a folder. Making one plans the run, and writes nothing.

    `data` is a path or a hub id, or else a number of synthetic rows. Every rank reads the same rows
    and takes its share, so the position in the data does not depend on the number of ranks.
    `fields` maps the usual names of a record's fields to the data's own.
    """

    def __init__(
        self,
        setup: TrainSetup,
        data: str | int,
        fields: Mapping[str, str],
        loop_config: LoopConfig,
        folder: OutputFolder,
    ) -> None:
        self._setup = setup
        self._loop_config = loop_config
        self._folder = folder
        self._ranks = setup.ranks
        self._is_first_rank = setup.ranks.place.rank == 0

        _require_outside_of_data(folder.path, data)
        self._checkpoint = self._find_checkpoint()
        saved = self._checkpoint.fields if self._checkpoint else {}
        self.saved_step = self._checkpoint.progress.step if self._checkpoint else 0

        self._data_rules = DataRules(
            fields=fields,
            takes_pairs=setup.train_config.is_dpo,
            has_chat_template=setup.tokenizer.has_chat_template,
            version=saved.get("data_version", 1) if saved else DATA_VERSION,
        )
        validation_share = 0 if isinstance(data, int) else loop_config.validation
        self._dataset = TokenDataset(
            data,
            setup.tokenizer,
            setup.traced_model.vocabulary_size,
            self._data_rules,
            seq_len=setup.seq_len,
            seed=setup.train_config.seed,
            validation=validation_share,
            reporter=setup.reporter,
        )
        self._data_settings = _data_settings(setup, self._dataset, fields, validation_share)
        if saved:
            require_same_settings(saved["settings"], self._data_settings, folder.path)

        self.survey = None
        """What a new run found in its data. A run that resumes has passed that check."""
        if not saved and not isinstance(data, int):
            self.survey = self._dataset.survey()
            self.survey.require_usable()

        self.plan = plan_training(setup, self._dataset.held_bytes, saved.get("split"))
        require_trainable_plan(setup, self.plan)
        self._require_disk_space()

        self._epoch_rows: int | None = None  # Counting reads all the data, so --steps spares it.
        if loop_config.steps:
            self.total_steps = loop_config.steps
        else:
            epoch_rows = saved.get("epoch_rows") or self._dataset.count()
            num_epochs = loop_config.epochs or 1
            self.total_steps = math.ceil(num_epochs * epoch_rows / setup.train_config.batch)
            self._epoch_rows = epoch_rows

        self._rows = self._dataset.rows(saved.get("position"))
        # This is the position after the last whole step. An abandoned step has read past it.
        self._data_position = self._rows.position
        self.losses: dict[str, Any] = {"loss": None, "validation_loss": None}
        self.losses.update(saved.get("summary", {}))
        self._last_good_batch: TrainBatch | None = None
        self._step_timer = _StepTimer()
        self._saved_at = 0.0

    def _find_checkpoint(self) -> Checkpoint | None:
        """Return the folder's checkpoint, if it has one. Refuse what this run cannot go on from."""
        mark = self._folder.check()
        checkpoint = self._folder.checkpoints.latest()
        if checkpoint:
            if checkpoint.fields.get("data_version", 1) not in range(1, DATA_VERSION + 1):
                raise InputError(f"{self._folder.path} holds a run of a later outsize. Upgrade it.")
            settings = self._setup.mode_settings()
            require_same_settings(checkpoint.fields["settings"], settings, self._folder.path)
        elif mark.get("has_model"):
            raise self._folder.lacks_checkpoint()
        return checkpoint

    def _scratch_shares_the_disk(self) -> bool:
        """Return whether --scratch is on the disk of --out.

        The state on disk then lies beside the checkpoints, where a rename can save it.
        """
        scratch = nearest_folder(self._setup.environment.scratch)
        out = nearest_folder(self._folder.path)
        return scratch.stat().st_dev == out.stat().st_dev

    def _require_disk_space(self) -> None:
        """Raise unless the disk of --out has room for the result and for two checkpoints."""
        plan = self.plan
        if self._setup.units.lora:
            result_bytes = _FLOAT32_BYTES * plan.trained_parameters
        else:
            result_bytes = plan.weights_bytes
        num_new_checkpoints = 1 if self._checkpoint else 2
        needed_bytes = result_bytes + num_new_checkpoints * plan.checkpoint_bytes

        # The rest of the state on disk is part of a checkpoint, and so is counted already.
        temporary_kinds = (StateKind.GRADIENTS, StateKind.INPUTS)
        temporary_parts = [part for part in plan.parts if part.name in temporary_kinds]
        if temporary_parts and self._scratch_shares_the_disk():
            needed_bytes += total(temporary_parts, Tier.DISK)

        free_bytes = shutil.disk_usage(nearest_folder(self._folder.path)).free
        if needed_bytes > free_bytes:
            raise BudgetError(
                f"Training needs {format_size(needed_bytes)} on the disk of {self._folder.path}, "
                "for the result and for two checkpoints at a time; "
                f"it has {format_size(free_bytes)} free. Choose another --out, or use --lora 16."
            )

    def start(self) -> TrainEngine:
        """Return an engine for the caller to close. Claim the folder and download first."""
        state_folder = self._folder.checkpoints.folder if self._scratch_shares_the_disk() else None
        engine = TrainEngine(self._setup, self.plan, self._checkpoint, state_folder)
        if self._is_first_rank:
            self._folder.rewind_metrics(self.saved_step)
        return engine

    def train(
        self, engine: TrainEngine, should_stop: Callable[[], bool], on_step: Callable[[Step], None]
    ) -> None:
        """Take the steps that are left, and write the result.

        If `should_stop` says so on any rank, save all that is done, and raise `Interrupted`.
        """

        def poll() -> None:
            if self._on_any_rank(should_stop()):
                raise Interrupted

        try:
            if engine.progress.step == 0:
                self.losses["first_validation_loss"] = self._validate(engine, poll)
            self._saved_at = time.monotonic()
            while engine.progress.step < self.total_steps:
                on_step(self._step_and_record(engine, poll))
        except Interrupted:
            self._save(engine)
            raise
        engine.export(self._folder.path)
        if self._is_first_rank:
            self._folder.note(has_model=True)
            self._write_plot()

    @property
    def tokens_per_second(self) -> float:
        """Return the speed of the steps that this process has taken, or 0 if it has taken none."""
        return self._step_timer.rate()

    def _step_and_record(self, engine: TrainEngine, poll: Poll) -> Step:
        """Take a step and log its metrics. Validate and save too, if that is due."""
        started_at = time.perf_counter()
        rows = list(islice(self._rows, self._setup.train_config.batch))
        step = self._step(engine, rows, poll)
        seconds = time.perf_counter() - started_at
        num_rows = len(rows) * self._setup.train_config.rows_per_example
        self._step_timer.add(num_rows * self._used_length(rows), seconds)

        is_save_due = self._is_save_due(step.step)
        metrics = asdict(step) | {"seconds": round(seconds, 4)}
        try:
            validation_loss = self._validate(engine, poll) if is_save_due else None
            if validation_loss is not None:
                metrics["validation_loss"] = validation_loss
                self.losses["validation_loss"] = validation_loss
        finally:  # The step counts even if its validation is interrupted.
            if self._is_first_rank:
                self._folder.add_metrics(metrics)
        if is_save_due:
            self._save(engine)
        return step

    def _step(self, engine: TrainEngine, rows: Sequence[TokenRow], poll: Poll) -> Step:
        train_config = self._setup.train_config
        lr_share = self._loop_config.lr_share(engine.progress.step + 1, self.total_steps)
        batch = self._own_share(rows)
        step = engine.step(batch, train_config.peak_lr * lr_share, poll)
        self._data_position = self._rows.position
        if not step.skipped:
            self._last_good_batch = batch
            self.losses["loss"] = step.loss
        return step

    def _is_save_due(self, step_number: int) -> bool:
        """Return whether to save after a step. All the ranks get the same answer."""
        if self._loop_config.save_every:
            is_due = step_number % self._loop_config.save_every == 0
        else:
            unsaved_seconds = time.monotonic() - self._saved_at
            is_due = self._on_any_rank(unsaved_seconds > _DEFAULT_SAVE_INTERVAL_SECONDS)
        return is_due or step_number == self.total_steps

    def _on_any_rank(self, condition: bool) -> bool:
        """Return whether a condition holds on any rank. All of them must call it."""
        [num_ranks] = self._ranks.sum(condition)
        return num_ranks > 0

    def _own_share(self, rows: Sequence[TokenRow]) -> TrainBatch:
        """Return this rank's share of the rows, which may be none of them."""
        rank_info = self._ranks.place
        start = len(rows) * rank_info.rank // rank_info.world_size
        stop = len(rows) * (rank_info.rank + 1) // rank_info.world_size
        own_rows = rows[start:stop]
        input_ids = _stack([row.input_ids for row in own_rows], self._setup.seq_len)
        labels = _stack([row.labels for row in own_rows], self._setup.seq_len)
        length = self._used_length(rows)
        return TrainBatch(input_ids[:, :length].contiguous(), labels[:, :length].contiguous())

    def _used_length(self, rows: Sequence[TokenRow]) -> int:
        """Return the length to train on. Pairs are not packed, so most end in padding."""
        if not self._setup.train_config.is_dpo:
            return self._setup.seq_len
        labels = _stack([row.labels for row in rows], self._setup.seq_len)
        return int((labels != NO_LOSS).any(0).nonzero().max()) + 1

    def _validate(self, engine: TrainEngine, poll: Poll) -> float | None:
        """Return the loss of the first rows that are held out, or None if there are none."""
        num_rows = max(_MIN_VALIDATION_ROWS, self._setup.train_config.batch)
        rows = list(self._dataset.validation_rows(num_rows))
        if not rows:
            return None
        return engine.evaluate(self._own_share(rows), poll)

    def _save(self, engine: TrainEngine) -> None:
        """Write a checkpoint, unless the latest one is of this step."""
        if engine.progress.step <= self.saved_step:
            return
        self._require_sound_weights(engine)
        engine.save_checkpoint(
            self._folder.checkpoints,
            self._data_settings,
            data_version=self._data_rules.version,
            position=self._data_position,
            epoch_rows=self._epoch_rows,
            summary=self.losses,
        )
        self.saved_step = engine.progress.step
        self._saved_at = time.monotonic()
        if self._is_first_rank:
            self._write_plot()

    def _require_sound_weights(self, engine: TrainEngine) -> None:
        """Raise if training has diverged, so that ruined weights never replace a good checkpoint.

        A loss that is not finite may be the fault of its rows. It is the fault of the weights if
        rows that did well before fail too.
        """
        is_validation_finite = math.isfinite(self.losses["validation_loss"] or 0)
        is_in_doubt = engine.progress.skipped_in_a_row > 0 or not is_validation_finite
        if not is_in_doubt or self._last_good_batch is None:
            return
        # Ruined weights can still give a finite loss, so it is compared with the rows' earlier one.
        loss = engine.evaluate(self._last_good_batch)
        is_sound = loss <= self.losses["loss"] + _MAX_LOSS_RISE  # This is false for NaN.
        if not is_sound:
            raise OutsizeError(
                f"Training had diverged by step {engine.progress.step}, so that is not saved. "
                "Try a lower --lr."
            )

    def _write_plot(self) -> None:
        svg = loss_plot(self._folder.metrics(), max(self.total_steps, self.saved_step))
        with writing(self._folder.path):
            (self._folder.path / "loss.svg").write_text(svg)


class _StepTimer:
    """Measures the speed of training.

    The first step has no earlier update to apply, so it counts only while there is no other.
    """

    def __init__(self) -> None:
        self._num_steps = 0
        self._num_tokens = 0
        self._seconds = 0.0

    def add(self, num_tokens: int, seconds: float) -> None:
        """Count a step of so many tokens that took so long."""
        if self._num_steps == 1:
            self._num_tokens = 0
            self._seconds = 0.0
        self._num_tokens += num_tokens
        self._seconds += seconds
        self._num_steps += 1

    def rate(self) -> float:
        """Return the tokens a second, or 0 before any step."""
        return self._num_tokens / self._seconds if self._seconds else 0.0


def _require_outside_of_data(out: Path, data: str | int) -> None:
    if isinstance(data, str) and out.resolve().is_relative_to(Path(data).expanduser().resolve()):
        raise InputError(
            f"{out} is inside {data}, and would be read as data. Choose another --out."
        )


def _data_settings(
    setup: TrainSetup, dataset: TokenDataset, fields: Mapping[str, str], validation_share: float
) -> dict[str, Any]:
    """Return what decides the rows of each step. A checkpoint holds it, and resuming checks it."""
    tokenizer_identity = json.dumps(setup.tokenizer.identity())
    return {
        "data": dataset.identity(),
        "tokenizer": hashlib.sha256(tokenizer_identity.encode()).hexdigest()[:32],
        "fields": ",".join(f"{name}={fields[name]}" for name in sorted(fields)) or None,
        "validation": validation_share,
        "batch": setup.train_config.batch,
        "seq_len": setup.seq_len,
        "seed": setup.train_config.seed,
    }


def _stack(rows: list[torch.Tensor], seq_len: int) -> torch.Tensor:
    """Return rows of token ids as one tensor of shape [rows, seq_len], even if there are none."""
    if not rows:
        return torch.empty((0, seq_len), dtype=torch.long)
    return torch.stack(rows).view(-1, seq_len)
