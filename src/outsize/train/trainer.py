"""`outsize.Trainer`, for those who keep their own loop."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import torch

from outsize.distributed.rank_info import RankInfo, find_rank_info
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.options import Options
from outsize.planner.inputs import MemoryUsage
from outsize.planner.training.plan import TrainPlan
from outsize.train.config import TrainConfig, require_number
from outsize.train.data.token_dataset import NO_LOSS
from outsize.train.engine import Step, TrainEngine, require_same
from outsize.train.output import OutputFolder
from outsize.train.planning import plan_training, require_trainable_plan
from outsize.train.ranks import joined
from outsize.train.setup import prepare_training
from outsize.train.strategy import TrainBatch
from outsize.utils.reporter import Reporter
from outsize.utils.units import format_size


class Trainer:
    """AdamW on a model inside its budget. Close it, or use it in a `with` block.

    It takes the options of `load`, and `lr`, `weight_decay`, `betas`, `eps`, `max_grad_norm`, `lora`, `lora_alpha`,
    `lora_targets`, `from_scratch` and `seed`. `batch` and `seq_len` say what to plan for; other sizes work too.
    `quantize` goes with `lora`. `resume` is a folder from `save_checkpoint` or `outsize train`.

    Under torchrun the state is sharded. Each rank then makes every call, and passes its own rows.
    """

    def __init__(
        self, model: str | Path, *, resume: str | Path | None = None, **options: Any
    ) -> None:
        train_config = TrainConfig(
            **{
                field.name: options.pop(field.name)
                for field in fields(TrainConfig)
                if field.name in options
            }
        )
        budget = Options(**options)
        if budget.ranks not in (None, (find_rank_info() or RankInfo()).world_size):
            raise InputError(
                "A Trainer cannot start ranks, since each has to run your loop. Start it with torchrun."
            )
        checkpoint = OutputFolder(resume).checkpoints.latest() if resume else None
        if resume and not checkpoint:
            raise InputError(f"{resume} has no checkpoint to resume.")
        with ExitStack() as stack:
            ranks = stack.enter_context(joined(find_rank_info(), budget.device))
            self._setup = setup = prepare_training(model, budget, train_config, Reporter(), ranks)
            if checkpoint:
                require_same(checkpoint.fields["settings"], setup.mode_settings(), checkpoint.path)
            plan = plan_training(setup, split=checkpoint.fields["split"] if checkpoint else None)
            require_trainable_plan(setup, plan)
            setup.download()
            self._run: TrainEngine | None = TrainEngine(setup, plan, checkpoint)
            self._resources = stack.pop_all()

    @property
    def plan(self) -> TrainPlan:
        """The plan in force. Longer rows may replace it, inside the same budget."""
        return self._open().plan

    @property
    def steps(self) -> int:
        """Taken so far, those before a resume included."""
        return self._open().progress.step

    def step(self, input_ids: Any, labels: Any = None, *, lr: float | None = None) -> Step:
        """One update from `input_ids`, which is [rows, tokens], with any padding on the right.

        `labels` are as transformers takes them: not shifted, and -100 where there is no loss. By default they are the
        ids. `lr` is for this step alone, so a schedule is the caller's.
        """
        require_number("lr", lr, 0)
        batch = self._batch(input_ids, labels)
        return self._open().step(batch, self._setup.train_config.peak_lr if lr is None else lr)

    def evaluate(self, input_ids: Any, labels: Any = None) -> float:
        """The mean loss, with no dropout and no update."""
        batch = self._batch(input_ids, labels)
        return self._open().evaluate(batch)

    def save(self, folder: str | Path) -> None:
        """Writes the model for `from_pretrained` or, with `lora`, the adapter for PEFT."""
        with self._writing_to(folder) as output:
            self._open().export(output.path)

    def save_checkpoint(self, folder: str | Path) -> None:
        """Writes all that `resume` needs, and then removes the folder's earlier checkpoint."""
        with self._writing_to(folder) as output:
            self._open().save_checkpoint(output.checkpoints, {})

    @contextmanager
    def _writing_to(self, folder: str | Path) -> Iterator[OutputFolder]:
        """It replaces only what a trainer of the same model and mode wrote."""
        output, ranks, settings = (
            OutputFolder(folder, "outsize.Trainer"),
            self._setup.ranks,
            self._open().settings,
        )
        with output.claimed(ranks, self._setup.bundle.source.path):
            require_same(output.check().get("settings", {}), settings, output.path)
            if ranks.place.rank == 0:
                output.note(settings=settings)
            yield output

    def measured_peak(self) -> MemoryUsage:
        return self._open().measured_peak()

    def _batch(self, input_ids: Any, labels: Any) -> TrainBatch:
        vocabulary = self._setup.traced_model.vocabulary_size
        ids = _as_rows("input_ids", input_ids)
        batch = TrainBatch(ids, ids if labels is None else _as_rows("labels", labels))
        if batch.labels.shape != ids.shape:
            raise InputError(
                f"labels has shape {list(batch.labels.shape)}, and input_ids {list(ids.shape)}."
            )
        for name, values in (("input_ids", ids), ("labels", batch.labels[batch.labels != NO_LOSS])):
            if len(bad := values[(values < 0) | (values >= vocabulary)]):
                raise InputError(
                    f"{name} has token {int(bad[0])}, and the model has {vocabulary:,}."
                )
        if ids.shape[1] > self.plan.seq_len:
            with torch.inference_mode(False):
                self._make_room(ids.shape[1])
        return batch

    def _make_room(self, num_tokens: int) -> None:
        """Plans again, with the state in a checkpoint meanwhile. If that fails, the old plan goes on."""
        setup, run = self._setup, self._open()
        if num_tokens > setup.context_limit:
            raise InputError(
                f"A row has {num_tokens:,} tokens, and the model takes {setup.context_limit:,}."
            )
        saved_bytes, plan = run.plan.checkpoint_bytes * bool(run.progress.step), run.plan
        too_long = f"A row has {num_tokens:,} tokens, and the plan is for {plan.seq_len:,}"
        if plan.ranks > 1:
            raise InputError(f"{too_long}. Give the trainer a larger seq_len.")
        disk_bytes = plan.budget.disk - saved_bytes
        if plan.planned_peak.disk > disk_bytes:
            raise BudgetError(
                f"{too_long}. A new plan needs {format_size(saved_bytes)} more of scratch disk for a while, which the "
                "budget does not have. Give the trainer a larger seq_len."
            )
        setup.environment.scratch.mkdir(parents=True, exist_ok=True)
        aside = OutputFolder(tempfile.mkdtemp(prefix="training-", dir=setup.environment.scratch))
        try:
            if saved_bytes:
                run.save_checkpoint(aside.checkpoints, {})
            self._run = None
            run.close()
            try:
                self._run = TrainEngine(
                    setup, self._plan_for(num_tokens, disk_bytes), aside.checkpoints.latest()
                )
            except BaseException:
                self._run = TrainEngine(setup, plan, aside.checkpoints.latest())
                raise
        finally:
            if self._run or not saved_bytes:
                shutil.rmtree(aside.path)
            else:
                setup.reporter.warn(
                    f"The trainer could not start again. Give resume={str(aside.path)!r} to go on."
                )

    def _plan_for(self, num_tokens: int, disk_bytes: int) -> TrainPlan:
        setup = self._setup.with_options(replace(self._setup.options, disk=disk_bytes))
        for seq_len in (min(2 * num_tokens, setup.context_limit), num_tokens):
            plan = plan_training(setup.with_sizes(seq_len=seq_len))
            if plan.fits:
                break
        require_trainable_plan(setup, plan)
        return plan

    def _open(self) -> TrainEngine:
        if self._run is None:
            raise OutsizeError("This trainer is closed.")
        return self._run

    def close(self) -> None:
        """Returns the memory, and removes the scratch files. It saves nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._run:
            self._run.close()
            self._run = None
        self._resources.__exit__(*error)


def _as_rows(name: str, values: Any) -> torch.Tensor:
    try:
        rows = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be rows of token ids, all of one length.") from None
    if rows.is_floating_point() or rows.ndim not in (1, 2) or not rows.numel():
        raise InputError(
            f"{name} must be whole numbers of shape [rows, tokens], not {rows.dtype} {list(rows.shape)}."
        )
    return rows.to("cpu", torch.long).reshape(-1, rows.shape[-1])
