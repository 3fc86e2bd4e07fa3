"""Traces a model once, and derives from that trace each form in which a job may load it."""

import gc
from typing import Self

import torch

from outsize.backend.device import host
from outsize.checkpoint.quantizer.on_load import UNWRITTEN_CACHE
from outsize.checkpoint.quantizer.scheme import QuantScheme
from outsize.errors import InputError
from outsize.inference.startup.bundle import ModelBundle
from outsize.inference.startup.environment import Environment
from outsize.model import config as model_config
from outsize.model.compatibility import ParallelSupport
from outsize.model.traced_model import TracedModel
from outsize.model.weight_variants import WeightVariants, typical_stored_dtype
from outsize.options import Options
from outsize.planner.inputs import ShardSpec
from outsize.planner.planner import slab_bytes
from outsize.utils.reporter import Reporter


class ModelTraces:
    """A cache of traced models: the whole one for each --quantize, and the latest tensor shard."""

    def __init__(self, bundle: ModelBundle, variants: WeightVariants) -> None:
        self.variants = variants
        self._bundle = bundle
        self._points_at_the_hub = bundle.was_remote
        self._tensor_shards: dict[tuple[ShardSpec, str], TracedModel] = {}
        self._rounded_on_load: TracedModel | None = None

    @classmethod
    def trace(
        cls,
        bundle: ModelBundle,
        environment: Environment,
        options: Options,
        dtype: torch.dtype,
        reporter: Reporter,
    ) -> Self:
        """Run the model on fake tensors, and match its weights to the checkpoint's."""
        is_published = environment.machine is not None or bundle.is_bundled
        stored_dtype = None
        if is_published and not options.random_weights:
            stored_dtype = model_config.stated_dtype(bundle.config)
        scheme = None if bundle.has_weights else QuantScheme.stated(bundle.source.config_fields())
        plain = TracedModel(
            bundle.source.name,
            bundle.config,
            bundle.index(),
            dtype,
            bundle.modes,
            slab_bytes(environment.hardware),
            bundle.adapter.lora if bundle.adapter else None,
            stored_dtype,
            scheme,
        )
        if bundle.has_weights:
            bundle.source.check_tensors_used(plain.tensor_names)
        variants = WeightVariants(plain, environment.scratch, reporter)
        variants.traced_model(options.quantize)  # This refuses a model that cannot be quantized.
        return cls(bundle, variants)

    def shard(self, shard_spec: ShardSpec, quantize: str) -> TracedModel:
        """Return one rank's shard. That of a single rank is the whole model."""
        whole = self.variants.traced_model(quantize)
        if shard_spec.blocks:
            with_embeddings = ParallelSupport.of(whole.config.model_type).embeddings
            return whole.for_shard(shard_spec, with_embeddings)
        if not (shard_spec.is_slice or shard_spec.has_mtp_head):
            return whole
        key = (shard_spec, quantize)
        if key not in self._tensor_shards:
            known = self._tensor_shards.values()
            same_shard = next((each for each in known if each.shard_spec == shard_spec), None)
            self._tensor_shards = {key: whole.for_shard(shard_spec, traced=same_shard)}
        return self._tensor_shards[key]

    def rounded_on_load(self) -> TracedModel:
        """Return the whole model in int8, to be rounded as it is loaded, with no cache on disk."""
        if self._rounded_on_load is None:
            plain = self.variants.traced_model("none")
            self._rounded_on_load = plain.quantized(QuantScheme.asked("int8"), UNWRITTEN_CACHE)
        return self._rounded_on_load

    def download(self, quantize: str) -> None:
        """Fetch the weights, write any quantized cache of them, and point the traces there."""
        bundle = self._bundle
        has_moved = False
        if bundle.has_weights:
            # Another process may have done the downloading since the model was opened.
            has_moved = bundle.source.download() or self._points_at_the_hub
        if has_moved:
            self._points_at_the_hub = False
            self.variants.locate(bundle.index(afresh=True))
        has_cache = self.variants.provide_cache(quantize)
        if has_moved or has_cache:
            self._tensor_shards.clear()
            self._rounded_on_load = None
            gc.collect()
            host.trim_heap()


def inference_dtype(
    bundle: ModelBundle, environment: Environment, options: Options, reporter: Reporter
) -> torch.dtype:
    """Return the dtype to generate in."""
    dtype = _preferred_dtype(bundle, options)
    gpu = environment.gpu_info
    if options.dtype == "auto" and dtype is torch.bfloat16 and gpu and not gpu.supports_bfloat16:
        reporter.warn(
            f"The {gpu.name} has no bfloat16, so it computes in float32, which cannot overflow."
        )
        return torch.float32
    return dtype


def training_dtype(bundle: ModelBundle, environment: Environment, options: Options) -> torch.dtype:
    """Return the dtype to train in. float16 needs loss scaling, so bfloat16 is preferred."""
    gpu = environment.gpu_info
    lacks_bfloat16 = gpu is not None and not gpu.supports_bfloat16
    if gpu and lacks_bfloat16 and options.dtype == "bfloat16":
        raise InputError(f"The {gpu.name} has no bfloat16. Use --dtype float16 or float32.")
    dtype = _preferred_dtype(bundle, options)
    if options.dtype != "auto" or dtype is torch.float32:
        return dtype
    return torch.float16 if lacks_bfloat16 else torch.bfloat16


def _preferred_dtype(bundle: ModelBundle, options: Options) -> torch.dtype:
    """Return --dtype, or else the config's, or else that of the weights if it has 16 bits."""
    if options.dtype != "auto":
        asked: torch.dtype = getattr(torch, options.dtype)
        return asked
    stated = model_config.stated_dtype(bundle.config)
    if stated:
        return stated
    if not bundle.has_weights and bundle.source.config_fields().get("quantization_config"):
        return torch.bfloat16  # What is not quantized is stored so in gpt-oss, which states none.
    stored = typical_stored_dtype(bundle.tensors)
    return stored if stored in (torch.bfloat16, torch.float16) else torch.float32
