"""`outsize.Trainer`, the Python interface to training, for those who keep their own loop."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import torch

from outsize.distributed.rank_info import find_rank_info
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.options import Options
from outsize.planner.inputs import MemoryUsage
from outsize.planner.training.plan import TrainPlan
from outsize.train.checkpoints import Checkpoint
from outsize.train.config import TrainConfig, require_number
from outsize.train.data.token_dataset import NO_LOSS
from outsize.train.engine import Step, TrainEngine, require_same_settings
from outsize.train.output import OutputFolder
from outsize.train.planning import plan_training, require_trainable_plan
from outsize.train.ranks import joined
from outsize.train.setup import TrainSetup, prepare_training
from outsize.train.strategy import TrainBatch
from outsize.utils.reporter import Reporter
from outsize.utils.units import format_size


class Trainer:
    """AdamW on a model inside its budget. Close it, or use it in a `with` block.

    It takes the options of `load`, and `lr`, `weight_decay`, `betas`, `eps`, `max_grad_norm`,
    `lora`, `lora_alpha`, `lora_targets`, `from_scratch`, `seed`, `objective` and `beta`. `batch`
    and `seq_len` say what to plan for, and other sizes work too. `quantize` goes with `lora`.
    `resume` is a folder from `save_checkpoint` or `outsize train`.

    Under torchrun the state is sharded. Each rank then makes every call, and passes its own rows.
    """

    def __init__(
        self, model: str | Path, *, resume: str | Path | None = None, **options: Any
    ) -> None:
        train_config, job_options = _split_keywords(options)
        rank_info = find_rank_info()
        world_size = rank_info.world_size if rank_info else 1
        if job_options.ranks not in (None, world_size):
            raise InputError(
                "A Trainer cannot start ranks, since each has to run your loop. "
                "Start it with torchrun."
            )
        checkpoint = _latest_checkpoint(resume) if resume else None
        with ExitStack() as stack:
            ranks = stack.enter_context(joined(rank_info, job_options.device))
            self._setup = prepare_training(model, job_options, train_config, Reporter(), ranks)
            self._engine: TrainEngine | None = _start_engine(self._setup, checkpoint)
            self._resources = stack.pop_all()

    @property
    def plan(self) -> TrainPlan:
        """Return the plan in force. Longer rows may replace it, inside the same budget."""
        return self._open_engine().plan

    @property
    def steps(self) -> int:
        """Return how many steps have been taken, counting those before a resume."""
        return self._open_engine().progress.step

    def step(self, input_ids: Any, labels: Any = None, *, lr: float | None = None) -> Step:
        """Make one update from `input_ids`, which is [rows, tokens], with any padding on the right.

        `labels` are as transformers takes them: not shifted, and -100 where there is no loss. By
        default they are the ids. `lr` is for this step alone, so a schedule is the caller's.

        With DPO, each chosen row is followed by its rejected one, and only answers have labels.
        """
        require_number("lr", lr, at_least=0)
        if lr is None:
            lr = self._setup.train_config.peak_lr
        batch = self._prepare_batch(input_ids, labels)
        return self._open_engine().step(batch, lr)

    def evaluate(self, input_ids: Any, labels: Any = None) -> float:
        """Return the mean loss, with no dropout and no update."""
        batch = self._prepare_batch(input_ids, labels)
        return self._open_engine().evaluate(batch)

    def save(self, folder: str | Path) -> None:
        """Write the model for `from_pretrained` or, with `lora`, the adapter for PEFT."""
        with self._writing_to(folder) as output:
            self._open_engine().export(output.path)

    def save_checkpoint(self, folder: str | Path) -> None:
        """Write all that `resume` needs, and then remove the folder's earlier checkpoint."""
        with self._writing_to(folder) as output:
            self._open_engine().save_checkpoint(output.checkpoints, {})

    def measured_peak(self) -> MemoryUsage:
        """Return the most RAM, VRAM and disk that training has taken so far."""
        return self._open_engine().measured_peak()

    def close(self) -> None:
        """Free the memory, and remove the scratch files. It saves nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None
        self._resources.__exit__(*exception_info)

    def _open_engine(self) -> TrainEngine:
        if self._engine is None:
            raise OutsizeError("This trainer is closed.")
        return self._engine

    @contextmanager
    def _writing_to(self, folder: str | Path) -> Iterator[OutputFolder]:
        """Claim a folder that is empty, or that a trainer of the same model and mode wrote."""
        output = OutputFolder(folder, "outsize.Trainer")
        ranks = self._setup.ranks
        settings = self._open_engine().settings
        with output.claimed(ranks, self._setup.bundle.source.path):
            stored_settings = output.check().get("settings", {})
            require_same_settings(stored_settings, settings, output.path)
            if ranks.place.rank == 0:
                output.note(settings=settings)
            yield output

    def _prepare_batch(self, input_ids: Any, labels: Any) -> TrainBatch:
        """Check the caller's rows, and plan again if they are longer than the plan allows."""
        batch = _make_batch(input_ids, labels, self._setup.traced_model.vocabulary_size)
        num_rows, seq_len = batch.input_ids.shape
        if num_rows % self._setup.train_config.rows_per_example:
            raise InputError(
                f"DPO takes pairs of rows, the chosen and then the rejected, and got {num_rows}."
            )
        if seq_len > self.plan.seq_len:
            with torch.inference_mode(False):
                self._make_room(seq_len)
        return batch

    def _make_room(self, seq_len: int) -> None:
        """Move to a plan for longer rows, with the state in a temporary checkpoint meanwhile.

        If that fails, the old plan stays in force.
        """
        engine = self._open_engine()
        # Before the first step there is nothing to save, since the state can be made again.
        checkpoint_bytes = engine.plan.checkpoint_bytes if engine.progress.step else 0
        disk_bytes = engine.plan.budget.disk - checkpoint_bytes
        self._require_can_replan(seq_len, checkpoint_bytes)

        scratch = self._setup.environment.scratch
        scratch.mkdir(parents=True, exist_ok=True)
        temporary = OutputFolder(tempfile.mkdtemp(prefix="training-", dir=scratch))
        try:
            if checkpoint_bytes:
                engine.save_checkpoint(temporary.checkpoints, {})
            self._restart_engine(seq_len, disk_bytes, temporary)
        finally:
            holds_the_only_state = self._engine is None and checkpoint_bytes > 0
            if holds_the_only_state:
                self._setup.reporter.warn(
                    "The trainer could not start again. "
                    f"Give resume={str(temporary.path)!r} to go on."
                )
            else:
                shutil.rmtree(temporary.path)

    def _require_can_replan(self, seq_len: int, checkpoint_bytes: int) -> None:
        """Raise unless the model takes such rows, and the disk has room to set the state aside."""
        context_limit = self._setup.context_limit
        if seq_len > context_limit:
            raise InputError(
                f"A row has {seq_len:,} tokens, and the model takes {context_limit:,}."
            )
        plan = self.plan
        too_long = f"A row has {seq_len:,} tokens, and the plan is for {plan.seq_len:,}"
        if plan.ranks > 1:
            raise InputError(f"{too_long}. Give the trainer a larger seq_len.")
        if plan.planned_peak.disk + checkpoint_bytes > plan.budget.disk:
            raise BudgetError(
                f"{too_long}. A new plan needs {format_size(checkpoint_bytes)} more of scratch "
                "disk for a while, which the budget does not have. "
                "Give the trainer a larger seq_len."
            )

    def _restart_engine(self, seq_len: int, disk_bytes: int, temporary: OutputFolder) -> None:
        """Close the engine, and start one on a new plan or, failing that, on the old one."""
        old_engine = self._open_engine()
        self._engine = None
        old_engine.close()  # Planning measures the process, so the memory is freed first.
        try:
            plan = self._plan_for(seq_len, disk_bytes)
            self._engine = TrainEngine(self._setup, plan, temporary.checkpoints.latest())
        except BaseException:
            self._engine = TrainEngine(self._setup, old_engine.plan, temporary.checkpoints.latest())
            raise

    def _plan_for(self, seq_len: int, disk_bytes: int) -> TrainPlan:
        """Return a plan for rows of `seq_len`, or for twice that if the budget allows."""
        setup = self._setup.with_options(replace(self._setup.options, disk=disk_bytes))
        roomy_seq_len = min(2 * seq_len, setup.context_limit)
        plan = plan_training(setup.with_sizes(seq_len=roomy_seq_len))
        if not plan.fits:
            plan = plan_training(setup.with_sizes(seq_len=seq_len))
        require_trainable_plan(setup, plan)
        return plan


def _split_keywords(keywords: dict[str, Any]) -> tuple[TrainConfig, Options]:
    """Sort a trainer's keywords into the settings of training and the options of any job."""
    training_names = {setting.name for setting in fields(TrainConfig)}
    training = {name: value for name, value in keywords.items() if name in training_names}
    others = {name: value for name, value in keywords.items() if name not in training_names}
    return TrainConfig(**training), Options(**others)


def _latest_checkpoint(folder: str | Path) -> Checkpoint:
    checkpoint = OutputFolder(folder).checkpoints.latest()
    if not checkpoint:
        raise InputError(f"{folder} has no checkpoint to resume.")
    return checkpoint


def _start_engine(setup: TrainSetup, checkpoint: Checkpoint | None) -> TrainEngine:
    """Plan, download the weights, and load them or the checkpoint."""
    split = None
    if checkpoint:
        require_same_settings(checkpoint.fields["settings"], setup.mode_settings(), checkpoint.path)
        split = checkpoint.fields["split"]
    plan = plan_training(setup, split=split)
    require_trainable_plan(setup, plan)
    setup.download()
    return TrainEngine(setup, plan, checkpoint)


def _make_batch(input_ids: Any, labels: Any, vocabulary_size: int) -> TrainBatch:
    """Return the caller's ids and labels as a batch, or say what is wrong with them."""
    input_ids = _as_rows("input_ids", input_ids)
    labels = input_ids if labels is None else _as_rows("labels", labels)
    if labels.shape != input_ids.shape:
        raise InputError(
            f"labels has shape {list(labels.shape)}, and input_ids {list(input_ids.shape)}."
        )
    _require_in_vocabulary("input_ids", input_ids, vocabulary_size)
    _require_in_vocabulary("labels", labels[labels != NO_LOSS], vocabulary_size)
    return TrainBatch(input_ids, labels)


def _require_in_vocabulary(name: str, token_ids: torch.Tensor, vocabulary_size: int) -> None:
    unknown_ids = token_ids[(token_ids < 0) | (token_ids >= vocabulary_size)]
    if len(unknown_ids):
        raise InputError(
            f"{name} has token {int(unknown_ids[0])}, and the model has {vocabulary_size:,}."
        )


def _as_rows(name: str, values: Any) -> torch.Tensor:
    """Return one row or several as a tensor on the CPU, of shape [rows, tokens]."""
    try:
        rows = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be rows of token ids, all of one length.") from None
    if rows.is_floating_point() or rows.ndim not in (1, 2) or not rows.numel():
        raise InputError(
            f"{name} must be whole numbers of shape [rows, tokens], "
            f"not {rows.dtype} {list(rows.shape)}."
        )
    return rows.to("cpu", torch.long).reshape(-1, rows.shape[-1])
