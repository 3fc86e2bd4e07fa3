"""Gathers what the planners of training need."""

import gc
import hashlib
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outsize.errors import InputError, first_line
from outsize.inference.startup.basis import Basis
from outsize.model.compatibility import require_trainable
from outsize.model.initializer import Initializer
from outsize.model.lora import Lora, LoraWeights, linear_modules
from outsize.model.meta_model import MetaModel
from outsize.options import Options
from outsize.planner.catalog.machines import Machine
from outsize.planner.shortfall import describe_training_shortfall
from outsize.planner.training.plan import TrainJob, TrainPlan, piece_bytes
from outsize.planner.training.sharded import plan_sharded
from outsize.planner.training.streamed import plan_streamed
from outsize.train.config import DEFAULT_SEQ_LEN, TrainConfig
from outsize.train.host_memory import HostMemory, measure_overheads
from outsize.train.ranks import SingleProcess, TrainRanks
from outsize.train.trace import TrainTrace, trace
from outsize.train.units import Units
from outsize.utils import host_limits
from outsize.utils.reporter import Reporter


class TrainPlanner(Basis):
    def __init__(
        self,
        model: str | Path,
        options: Options,
        train_config: TrainConfig,
        reporter: Reporter,
        ranks: TrainRanks | None = None,
        *,
        planning_only: bool = False,
        machine: Machine | None = None,
    ) -> None:
        if options.adapter or options.is_lossy:
            raise InputError("Training takes no --adapter, --kv-dtype, --kv-evict or --kv-keep.")
        if options.quantizes and not train_config.lora:
            raise InputError(
                f"--quantize {options.quantize} freezes the weights, so it needs --lora RANK. "
                "To train all the weights, leave it out."
            )
        if options.parallel != "auto":
            raise InputError(
                "--parallel is for generation. Training shards its state over the ranks."
            )
        self.train_config = train_config = replace(
            train_config, from_scratch=train_config.from_scratch or options.random_weights
        )
        self.ranks, self._traces = ranks or SingleProcess(), dict[tuple[Units, int], TrainTrace]()
        is_first = self.ranks.place.local_rank == 0
        if not is_first:  # so that one rank on each host downloads, and measures speeds undisturbed
            self.ranks.barrier()
        options = replace(options, random_weights=train_config.from_scratch)
        super().__init__(model, options, reporter, planning_only=planning_only, machine=machine)
        if is_first:
            self.ranks.barrier()
        require_trainable(self.config.model_type)
        self.device = self.gpu.torch_device if self.gpu else torch.device("cpu")
        self.seq_len = train_config.seq_len or min(DEFAULT_SEQ_LEN, self.context_limit)
        if self.seq_len > self.context_limit:
            raise InputError(
                f"--seq-len is {self.seq_len:,}, and {model} takes at most {self.context_limit:,} tokens."
            )
        if train_config.from_scratch and options.tokenizer:
            self.config.get_text_config(decoder=True).update(self.tokenizer.special_ids())
        lora = self._choose_lora() if train_config.lora else None
        try:
            self.units = Units(self.traced_model, lora, piece_bytes(self.hardware))
            self.trace(self.seq_len)
        except Exception as error:  # the model's own code met a seam that it cannot use
            raise InputError(
                f"outsize cannot train this {self.config.model_type} model: {first_line(error)}"
            ) from error
        self._units_by_quantize = {options.quantize: self.units}
        self.initializer = (
            Initializer(self.config, train_config.seed % 2**32)
            if train_config.from_scratch
            else None
        )
        if (
            any(use.share < 1 for use in self.traced_model.usage.uses if use.kind == "product")
            and train_config.from_scratch
        ):
            reporter.warn(
                "The loss has no term that balances the experts, so new routers may favour a few."
            )

    def reconsider(
        self, options: Options, machine: Machine | None, train_config: TrainConfig
    ) -> None:
        """Of the recipe, only the batch and the length of a row may change."""
        self.imagine(replace(options, random_weights=self.train_config.from_scratch), machine)
        self.train_config, self.seq_len = (
            replace(self.train_config, batch=train_config.batch),
            train_config.seq_len or self.seq_len,
        )
        if options.quantize not in self._units_by_quantize:
            self._units_by_quantize[options.quantize] = Units(
                self.traced_model, self.units.lora, self.units.piece_bytes
            )
        self.units = self._units_by_quantize[options.quantize]

    def _choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        """float16 needs loss scaling, so it is chosen only where there is no bfloat16."""
        has_bfloat16 = not self.card or self.card.supports_bfloat16
        if self.options.dtype == "bfloat16" and self.card and not has_bfloat16:
            raise InputError(
                f"The {self.card.name} has no bfloat16. Use --dtype float16 or float32."
            )
        dtype = self._typical_dtype(stored)
        if self.options.dtype != "auto" or dtype is torch.float32:
            return dtype
        return torch.bfloat16 if has_bfloat16 else torch.float16

    def _choose_lora(self) -> Lora:
        train_config, meta_model = (
            self.train_config,
            MetaModel(self.config, self.traced_model.dtype),
        )
        assert train_config.lora
        head, streamed = meta_model.model.get_output_embeddings(), set(self.traced_model.streamed)
        linears = [
            n
            for n, m in linear_modules(meta_model.model).items()
            if m is not head and f"{n}.weight" in streamed
        ]
        chosen = {
            target: [n for n in linears if f".{n}".endswith(f".{target}")]
            for target in train_config.targets
        }
        for target in (target for target, names in chosen.items() if not names):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
            raise InputError(
                f"--lora-targets has {target}, and the layers that can be adapted are {known}."
            )
        names = [
            name for name in linears if not chosen or any(name in own for own in chosen.values())
        ]
        return Lora(
            dict.fromkeys(
                names, LoraWeights(train_config.lora, train_config.alpha / train_config.lora)
            )
        )

    def trace(self, seq_len: int) -> TrainTrace:
        if (key := (self.units, seq_len)) not in self._traces:
            device = self.device if torch.cuda.is_initialized() else torch.device("cpu")
            self._traces[key] = trace(self.units, seq_len, device, bool(self.card))
            gc.collect()
        return self._traces[key]

    def plan(
        self, held_bytes: int = 0, split: Any = None, hosts: tuple[int, int] | None = None
    ) -> TrainPlan:
        """`held_bytes` is for reading data. `hosts` imagines so many hosts, of so many ranks like this one."""
        place, shapes = self.ranks.place, self.trace(self.seq_len).shapes
        ranks, local_ranks = (
            (hosts[0] * hosts[1], hosts[1]) if hosts else (place.world_size, place.local_size)
        )
        job = TrainJob(
            self.train_config.batch,
            self.seq_len,
            ranks,
            local_ranks,
            split and (split[0], split[1]),
        )
        memory = HostMemory.of(self.ranks, local_ranks)
        overheads = measure_overheads(
            memory, shapes, job, self.hardware, self.card, held_bytes, self.startup_peak
        )
        if place.world_size > 1:  # what the other ranks hold is ours too
            free_bytes = host_limits.ram_total_and_available()[1] + memory.private_bytes
            self.hardware = replace(
                self.hardware, cpu=replace(self.hardware.cpu, free_bytes=free_bytes)
            )
            self._asked_ram_bytes = self._ram_budget(free_bytes)
        planner = (
            plan_streamed
            if shapes.is_packed or (isinstance(self.ranks, SingleProcess) and ranks == 1)
            else plan_sharded
        )
        plan = self.plan_within_what_is_free(
            partial(planner, shapes, job, self.hardware, overheads), self.budget(), self.free()
        )
        # Each rank keeps to its own host's and GPU's plan, but none goes on if one cannot.
        plan = next((other for other in self.ranks.gather(plan) if not other.fits), plan)
        return replace(plan, download_bytes=self.download_bytes())

    def require(self, plan: TrainPlan) -> None:
        """Raises unless the plan can be carried out."""
        self._require(plan, describe_training_shortfall)

    def settings(self) -> dict[str, Any]:
        """What a checkpoint cannot be resumed without. The weights must be local."""
        config, _, *weights = self.identity()
        model = hashlib.sha256(json.dumps([config, weights], sort_keys=True).encode()).hexdigest()[
            :32
        ]
        return {"model": model, **self.mode()}

    def mode(self) -> dict[str, Any]:
        """Those of the settings that are known before any weight is downloaded or quantized."""
        train_config, lora = self.train_config, self.units.lora
        targets = sorted({name.rpartition(".")[2] for name in lora.modules}) if lora else None
        adapter = {
            "lora": train_config.lora,
            "lora_alpha": train_config.alpha if lora else None,
            "lora_targets": targets,
        }
        return {
            "from_scratch": train_config.from_scratch,
            **adapter,
            "quantize": self.options.quantize,
        }
