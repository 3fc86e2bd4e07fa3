"""All that is known before a job is planned: the options, the model, the machine and the trace."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from outsize.backend.device import host
from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.startup.bundle import ModelBundle, TextAssets, fit_context, open_model
from outsize.inference.startup.environment import Environment, describe, detect
from outsize.inference.startup.traces import ModelTraces, inference_dtype, training_dtype
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model.compatibility import ExecutionMode
from outsize.model.traced_model import TracedModel
from outsize.options import Options
from outsize.planner.catalog.machines import Machine
from outsize.planner.inputs import ShardSpec
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB, parse_size

_MAX_IMPORTS_BYTES = 768 * MiB
_MAX_TEXT_IMPORTS_BYTES = 64 * MiB


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The inputs to planning, for generation and training alike. Get one from `prepare`."""

    options: Options
    bundle: ModelBundle
    environment: Environment
    traces: ModelTraces
    reporter: Reporter
    planning_only: bool
    """Whether the job will not be started, so that its budget may be more than is free."""
    startup_peak_bytes: int
    """The most RAM that getting this far took. It is 0 if the caller had taken more before."""
    unshared_bytes: int
    """RAM that another rank would not hold: the caller's own, and the tokenizer's."""

    @property
    def traced_model(self) -> TracedModel:
        """Return the whole model, with its weights stored as --quantize says."""
        return self.shard(ShardSpec())

    def shard(self, shard_spec: ShardSpec) -> TracedModel:
        """Return one rank's shard of `traced_model`."""
        return self.traces.shard(shard_spec, self.options.quantize)

    @property
    def text(self) -> TextAssets:
        """Return the tokenizer and the sampling defaults."""
        assert self.bundle.text, "this rank has not loaded the tokenizer"
        return self.bundle.text

    @property
    def tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer, or the one that --tokenizer names."""
        return self.text.tokenizer

    @cached_property
    def chat(self) -> ChatRenderer:
        """Return the conversation layer, through which all messages reach the model."""
        return ChatRenderer(self.tokenizer, self.traced_model.vocabulary_size, self.text.eos_ids)

    @property
    def context_limit(self) -> int:
        """Return the longest sequence that the job allows."""
        return self.options.context or self.bundle.max_context

    @property
    def quant_formats(self) -> list[str]:
        """Return the names of the formats that the quantized weights are in."""
        return self.traces.variants.formats(self.options.quantize)

    @property
    def quant_cache_bytes(self) -> int:
        """Return the disk that the cache for --quantize takes, whether or not it is made yet."""
        if self.options.random_weights:
            return 0
        return self.traces.variants.cache_bytes(self.options.quantize)

    @property
    def made_quant_cache_bytes(self) -> int:
        """Return the size of that cache if it exists, or else 0."""
        if not self.quant_cache_bytes:
            return 0
        return self.traces.variants.cache(self.options.quantize).disk_bytes()

    @property
    def prompt_cache_bytes(self) -> int:
        """Return the disk that --prompt-cache may take, or 0 if it is off."""
        if self.options.prompt_cache is None:
            return 0
        total_bytes, _ = self.environment.disk_total_and_free()
        return parse_size(
            self.options.prompt_cache, option="--prompt-cache", total_bytes=total_bytes
        )

    def download(self) -> None:
        """Make the weights local, and then any quantized cache of them."""
        self.traces.download(self.options.quantize)

    def with_options(self, options: Options, machine: Machine | None = None) -> Self:
        """Return the setup for other options, and perhaps another machine, without tracing again.

        They must lead to the same dtype and the same kind of device.
        """
        fit_context(self.bundle.source.name, self.bundle.config, options)
        environment = describe(machine, options) if machine else self.environment
        return replace(self, options=options, environment=environment)


def prepare(
    model: str | Path,
    options: Options,
    reporter: Reporter,
    *,
    planning_only: bool = False,
    machine: Machine | None = None,
    loads_text: bool = True,
    for_training: bool = False,
) -> Setup:
    """Open a model, look at this machine or describe `machine`, and trace the model for it."""
    host.steady_allocator()
    callers_peak_bytes = host.peak_resident_bytes()
    unshared_bytes = max(0, host.private_bytes() - _MAX_IMPORTS_BYTES)

    bundle = open_model(
        model,
        options,
        reporter,
        planning_only=planning_only,
        is_elsewhere=machine is not None,
        loads_text=loads_text,
    )
    if bundle.text:
        unshared_bytes += max(0, bundle.text.ram_bytes - _MAX_TEXT_IMPORTS_BYTES)

    environment = describe(machine, options) if machine else detect(options, bundle, reporter)
    _warn_about_the_device(environment, options, reporter)

    if for_training:
        # Training runs the model's own layers, which use some weights unlike packed mode's.
        own_modes = tuple(mode for mode in bundle.modes if mode is not ExecutionMode.PACKED)
        bundle = replace(bundle, modes=own_modes)
        dtype = training_dtype(bundle, environment, options)
    else:
        dtype = inference_dtype(bundle, environment, options, reporter)
    traces = ModelTraces.trace(bundle, environment, options, dtype, reporter)
    return Setup(
        options=options,
        bundle=bundle,
        environment=environment,
        traces=traces,
        reporter=reporter,
        planning_only=planning_only,
        startup_peak_bytes=peak_bytes_above(callers_peak_bytes),
        unshared_bytes=unshared_bytes,
    )


def peak_bytes_above(earlier_peak_bytes: int) -> int:
    """Return the process's peak RAM if it has risen past an earlier one, or else 0."""
    peak_bytes = host.peak_resident_bytes()
    return peak_bytes if peak_bytes > earlier_peak_bytes else 0


def _warn_about_the_device(environment: Environment, options: Options, reporter: Reporter) -> None:
    if environment.gpu_info:
        return
    if options.vram is not None:
        reporter.warn("--vram is ignored, since the job runs on the CPU.")
    if not environment.hardware.kernels:
        reporter.warn(
            "The native kernels are not built, so this is the slower path. "
            "Reinstall with a C++ compiler."
        )
