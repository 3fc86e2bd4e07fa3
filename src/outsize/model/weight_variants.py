"""A model's weights as its files have them, and as each --quantize would."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

from outsize.checkpoint.quantizer.cache import QuantCache, max_file_bytes
from outsize.checkpoint.quantizer.scheme import (
    QuantScheme,
    plain_dtype,
    quantized_formats,
    require_unquantized,
)
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.model.traced_model import TracedModel
from outsize.utils.reporter import Reporter

Index = Mapping[str, StoredTensor]


def typical_stored_dtype(index: Index) -> torch.dtype | None:
    """Of the tensors that are not quantized."""
    sizes = Counter[torch.dtype]()
    for extent in (extent for tensor in index.values() for extent in tensor.extents):
        if dtype := plain_dtype(extent):
            sizes[dtype] += extent.num_bytes
    return max(sizes, key=sizes.__getitem__, default=None)


def sample_digest(index: Index) -> str:
    """Of a little of each tensor."""
    samples, data = hashlib.sha256(), torch.empty(64, dtype=torch.uint8)
    extents = [
        raw for key in sorted(index) for extent in index[key].extents for raw, _ in extent.reads
    ]
    with WeightFiles({extent.file for extent in extents}) as files:
        for extent in extents:
            sample = data[: (extent.num_bytes + 1) // 2]
            files[extent.file].read(extent.offset + extent.num_bytes // 2, sample)
            samples.update(sample.numpy().data)
    return samples.hexdigest()


class WeightVariants:
    """Its blueprints share one trace. `quantize` is the option's value."""

    def __init__(self, plain: TracedModel, scratch: Path, reporter: Reporter) -> None:
        self._plain, self._scratch, self._reporter = plain, scratch, reporter
        self._traced_models = {"none": plain}

    def cache(self, quantize: str) -> QuantCache:
        return QuantCache(self._scratch, self._plain.name, quantize, self._reporter)

    def traced_model(self, quantize: str) -> TracedModel:
        if quantize not in self._traced_models:
            require_unquantized(self._plain.name, self.formats("none"))
            self._traced_models[quantize] = self._plain.quantized(
                QuantScheme.asked(quantize), str(self.cache(quantize).path)
            )
            if not self.formats(quantize):
                self._reporter.warn(
                    "--quantize has no effect, since no matrix has a multiple of 32 inputs."
                )
        return self._traced_models[quantize]

    def formats(self, quantize: str) -> list[str]:
        """Of the quantized weights. Those that only a config describes go by its word."""
        traced_model = self.traced_model(quantize)
        if traced_model is self._plain and traced_model.scheme and not traced_model.sources:
            return [traced_model.scheme.name]
        return quantized_formats(traced_model.stored)

    def cache_bytes(self, quantize: str) -> int:
        if quantize == "none":
            return 0
        extents = {
            extent
            for tensor in self.traced_model(quantize).stored.values()
            for extent in tensor.extents
        }
        return max_file_bytes(extent.num_bytes for extent in extents if not plain_dtype(extent))

    def locate(self, index: Index | None) -> None:
        for traced_model in self._traced_models.values():
            traced_model.locate(index)

    def provide_cache(self, quantize: str) -> bool:
        """Whether the blueprint has changed."""
        traced_model = self.traced_model(quantize)
        if not (traced_model.cached and traced_model.sources):
            return False
        traced_model.use_cache()
        traced_model.use_cache(
            self.cache(quantize).provide(traced_model.cached, traced_model.sources)
        )
        return True
