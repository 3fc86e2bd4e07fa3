"""All that is known before a training job is planned."""

import gc
import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from outsize.errors import InputError, first_line
from outsize.inference.startup.setup import Setup, prepare
from outsize.model.compatibility import require_trainable
from outsize.model.initializer import Initializer
from outsize.model.lora import Lora
from outsize.model.traced_model import TracedModel
from outsize.options import Options
from outsize.planner.catalog.machines import Machine
from outsize.planner.training.plan import piece_bytes
from outsize.train.config import TrainConfig
from outsize.train.lora_targets import choose_lora
from outsize.train.ranks import SingleProcess, TrainRanks
from outsize.train.trace import TrainTrace, trace
from outsize.train.units import Units
from outsize.utils.reporter import Reporter


@dataclass(frozen=True, kw_only=True)
class TrainSetup(Setup):
    """A `Setup` with what training adds. Get one from `prepare_training`."""

    train_config: TrainConfig
    ranks: TrainRanks
    seq_len: int
    lora: Lora | None
    initializer: Initializer | None
    """Set if the weights are new."""
    _units_by_quantize: dict[str, Units] = field(default_factory=dict)
    _train_traces: dict[tuple[Units, int], TrainTrace] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        """Return the device that trains."""
        gpu = self.environment.gpu
        return gpu.torch_device if gpu else torch.device("cpu")

    @property
    def units(self) -> Units:
        """Return the groups of weights that are loaded together."""
        quantize = self.options.quantize
        if quantize not in self._units_by_quantize:
            num_bytes = piece_bytes(self.environment.hardware)
            self._units_by_quantize[quantize] = Units(self.traced_model, self.lora, num_bytes)
        return self._units_by_quantize[quantize]

    def trace(self, seq_len: int) -> TrainTrace:
        """Return the memory that a row of `seq_len` tokens takes. Each length is traced once."""
        key = (self.units, seq_len)
        if key not in self._train_traces:
            device = self.device if torch.cuda.is_initialized() else torch.device("cpu")
            is_for_gpu = self.environment.gpu_info is not None
            self._train_traces[key] = trace(self.units, seq_len, device, is_for_gpu)
            gc.collect()
        return self._train_traces[key]

    def with_options(self, options: Options, machine: Machine | None = None) -> Self:
        """Return the setup for other options, and perhaps another machine."""
        options = replace(options, random_weights=self.train_config.from_scratch)
        return super().with_options(options, machine)

    def with_sizes(self, *, batch: int | None = None, seq_len: int | None = None) -> Self:
        """Return the setup for another batch or another length of row. None keeps either."""
        train_config = replace(self.train_config, batch=batch or self.train_config.batch)
        return replace(self, train_config=train_config, seq_len=seq_len or self.seq_len)

    def resume_settings(self) -> dict[str, Any]:
        """Return what must be the same for a checkpoint to be resumed.

        The weights must be local.
        """
        config, _tokenizer, *weights = self.bundle.identity()
        identity = json.dumps([config, weights], sort_keys=True)
        return {"model": hashlib.sha256(identity.encode()).hexdigest()[:32], **self.mode_settings()}

    def mode_settings(self) -> dict[str, Any]:
        """Return those of the `resume_settings` that are known before any download."""
        lora_targets = None
        if self.lora:
            lora_targets = sorted({name.rpartition(".")[2] for name in self.lora.modules})
            lora_targets += sorted({".".join(name.split(".")[-2:]) for name in self.lora.stacks})
        return {
            "from_scratch": self.train_config.from_scratch,
            "lora": self.train_config.lora,
            "lora_alpha": self.train_config.alpha if self.lora else None,
            "lora_targets": lora_targets,
            "quantize": self.options.quantize,
            "objective": self.train_config.objective,
        }


def prepare_training(
    model: str | Path,
    options: Options,
    train_config: TrainConfig,
    reporter: Reporter,
    ranks: TrainRanks | None = None,
    *,
    planning_only: bool = False,
    machine: Machine | None = None,
) -> TrainSetup:
    """Open a model, look at the machine, and trace a training step. Every rank calls it."""
    _require_training_options(options, train_config)
    from_scratch = train_config.from_scratch or options.random_weights
    train_config = replace(train_config, from_scratch=from_scratch)
    options = replace(options, random_weights=from_scratch)
    ranks = ranks or SingleProcess()

    # One rank on each host goes first, so that it alone downloads, and measures undisturbed.
    goes_first = ranks.place.local_rank == 0
    if not goes_first:
        ranks.barrier()
    base = prepare(
        model, options, reporter, planning_only=planning_only, machine=machine, for_training=True
    )
    if goes_first:
        ranks.barrier()

    config = base.bundle.config
    require_trainable(config.model_type)
    seq_len = train_config.row_length(str(model), base.context_limit)
    if from_scratch and options.tokenizer:
        config.get_text_config(decoder=True).update(base.tokenizer.special_ids())
    setup = TrainSetup(
        **vars(base),
        train_config=train_config,
        ranks=ranks,
        seq_len=seq_len,
        lora=choose_lora(base.traced_model, train_config),
        initializer=None,
    )
    try:
        setup.trace(seq_len)
    except Exception as error:  # The model's own code did something that our ops cannot do.
        raise InputError(
            f"outsize cannot train this {config.model_type} model: {first_line(error)}"
        ) from error
    if not from_scratch:
        return setup
    if _has_experts(setup.traced_model):
        reporter.warn(
            "The loss has no term that balances the experts, so new routers may favour a few."
        )
    return replace(setup, initializer=Initializer(config, train_config.seed % 2**32))


def _require_training_options(options: Options, train_config: TrainConfig) -> None:
    if options.adapter or options.is_lossy:
        raise InputError("Training takes no --adapter, --kv-dtype, --kv-evict or --kv-keep.")
    if options.prompt_cache is not None:
        raise InputError("--prompt-cache is for generation. Training computes every token anew.")
    if options.quantizes and not train_config.lora:
        raise InputError(
            f"--quantize {options.quantize} freezes the weights, so it needs --lora RANK. "
            "To train all the weights, leave it out."
        )
    if options.parallel != "auto":
        raise InputError("--parallel is for generation. Training shards its state over the ranks.")


def _has_experts(traced_model: TracedModel) -> bool:
    return any(use.share < 1 for use in traced_model.usage.uses if use.kind == "product")
