"""A model's weights as its files have them, and as each value of --quantize would make them."""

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
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.model.traced_model import TracedModel
from outsize.utils.reporter import Reporter

Index = Mapping[str, StoredTensor]

_SAMPLE_BYTES = 64


def typical_stored_dtype(index: Index) -> torch.dtype | None:
    """Return the dtype that holds most bytes, among the tensors that are not quantized."""
    bytes_by_dtype = Counter[torch.dtype]()
    for tensor in index.values():
        for extent in tensor.extents:
            if dtype := plain_dtype(extent):
                bytes_by_dtype[dtype] += extent.num_bytes
    return max(bytes_by_dtype, key=bytes_by_dtype.__getitem__, default=None)


def sample_digest(index: Index) -> str:
    """Hash a few bytes from the middle of each tensor, to tell checkpoints apart cheaply."""
    file_runs: list[Extent] = []
    for key in sorted(index):
        for extent in index[key].extents:
            file_runs += [run for run, _ in extent.reads]
    digest = hashlib.sha256()
    buffer = torch.empty(_SAMPLE_BYTES, dtype=torch.uint8)
    with WeightFiles({run.file for run in file_runs}) as files:
        for run in file_runs:
            middle = run.num_bytes // 2
            sample = buffer[: run.num_bytes - middle]
            files[run.file].read(run.offset + middle, sample)
            digest.update(sample.numpy().data)
    return digest.hexdigest()


class WeightVariants:
    """A `TracedModel` for each way to store one model. They share one trace.

    The argument `quantize` is always a value of the option, of which "none" means as in the files.
    """

    def __init__(self, plain: TracedModel, scratch: Path, reporter: Reporter) -> None:
        self._plain = plain
        self._scratch = scratch
        self._reporter = reporter
        self._traced_models = {"none": plain}

    def traced_model(self, quantize: str) -> TracedModel:
        """Return the model with its weights stored in this way. Its cache need not exist yet."""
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
        """Return the names of the formats that the quantized weights are in."""
        traced_model = self.traced_model(quantize)
        if traced_model is self._plain and traced_model.scheme and not traced_model.sources:
            return [traced_model.scheme.name]  # There are no files, so go by the config's word.
        return quantized_formats(traced_model.stored)

    def cache(self, quantize: str) -> QuantCache:
        """Return the cache on disk that holds, or would hold, the quantized weights."""
        return QuantCache(self._scratch, self._plain.name, quantize, self._reporter)

    def cache_bytes(self, quantize: str) -> int:
        """Return the most disk space that this variant's cache takes."""
        if quantize == "none":
            return 0
        tensors = self.traced_model(quantize).stored.values()
        extents = {extent for tensor in tensors for extent in tensor.extents}
        return max_file_bytes(extent.num_bytes for extent in extents if not plain_dtype(extent))

    def locate(self, index: Index | None) -> None:
        """Find every variant's tensors in `index`, as after a download."""
        for traced_model in self._traced_models.values():
            traced_model.locate(index)

    def provide_cache(self, quantize: str) -> bool:
        """Make or find the variant's cache, if it needs one. Return whether its tensors moved."""
        traced_model = self.traced_model(quantize)
        if not (traced_model.cached and traced_model.sources):
            return False
        traced_model.use_cache()  # Start from the layout that a new cache would have.
        layout = self.cache(quantize).provide(traced_model.cached, traced_model.sources)
        traced_model.use_cache(layout)
        return True
