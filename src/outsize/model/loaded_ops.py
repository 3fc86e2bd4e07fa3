"""Puts real weights, pages and kernels behind a blueprint's seams."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from outsize.backend.kernels.base import Kernels, ScoreParams
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.distributed.communicator import Communicator
from outsize.memory.kv_cache.cache_offloader import CacheOffloader
from outsize.memory.weights.weight_ops import WeightOps
from outsize.model import fused_ops
from outsize.model.attention.interface import MaskRule
from outsize.model.attention.paged import PagedAttention
from outsize.model.chunk import Chunk
from outsize.model.inference_model import InferenceModel
from outsize.model.matmul_batcher import MatmulBatcher
from outsize.model.meta_model import MetaModel
from outsize.model.ops import ModelOps, WeightProxy
from outsize.model.traced_model import TracedModel


class LoadedOps(ModelOps):
    def __init__(
        self,
        traced_model: TracedModel,
        weights: WeightOps,
        paged: PagedAttention | None,
        kernels: Kernels,
        links: Communicator | None,
    ) -> None:
        self._links, self._experts = links, dict[str, list[Extent]]()
        self._matrices, self._weights, self._paged, self._kernels = (
            traced_model.matrices,
            weights,
            paged,
            kernels,
        )
        self._joiner = MatmulBatcher(weights, traced_model.cycle)
        self.multiply = weights.linear if paged else self._joiner.linear

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if weight.name not in self._matrices:
            return _unneeded(x.shape[:-1], weight.shape[0], x.dtype, x.device)
        return self.multiply(x, self._matrices[weight.name][weight.expert], weight.transposed, bias)

    def lookup(self, ids: torch.Tensor, weight: WeightProxy) -> torch.Tensor:
        if weight.name not in self._matrices:
            return _unneeded(ids.shape, weight.shape[1], weight.dtype, ids.device)
        return self._weights.lookup(ids, self._matrices[weight.name][weight.expert], weight.dtype)

    def mode(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        num_experts = weights[0].shape[0] if weights else None
        counts: list[int] = torch.bincount(choices.flatten(), minlength=num_experts or 0)[
            :num_experts
        ].tolist()
        if weights and weights[0].name in self._matrices:
            stacks = [self._matrices[weight.name] for weight in weights]
            if (name := weights[0].name) not in self._experts:
                self._experts[name] = [
                    slab for stack in stacks for matrix in stack for slab in matrix.slabs
                ]
            chosen = [
                stack[expert] for expert, count in enumerate(counts) if count for stack in stacks
            ]
            self._joiner.expect(chosen, self._experts[name])
        return counts

    def append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Any:
        assert self._paged
        return self._paged.append(self.chunk, layer, keys, values)

    def attend(
        self,
        queries: torch.Tensor,
        keys: Any,
        values: Any,
        mask: MaskRule,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        if self._paged:
            return self._paged.attend(
                self.chunk, queries, keys, values, mask, score_params, log_sums
            )
        metadata = mask.cached(self.chunk, keys.shape[2])
        return self._kernels.attend(queries, keys[0], values[0], metadata, score_params, log_sums)

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        assert self._links
        return self._joiner.exchange(x, self._links.sum)

    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        assert self._links
        return self._joiner.exchange(
            x, partial(self._links.gather, widths=widths, everywhere=everywhere)
        )

    def join(
        self, chunks: Sequence[Chunk], forward: Callable[[Chunk], torch.Tensor]
    ) -> list[torch.Tensor]:
        return self._joiner.run(
            [(partial(setattr, self, "chunk", c), partial(forward, c)) for c in chunks]
        )


def _unneeded(
    lead: Sequence[int], width: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """For what a later stage computes before its blocks. If the model used it after all, the logits would say so."""
    return torch.full((*lead, width), torch.nan, dtype=dtype, device=device)


def load_inference_model(
    traced_model: TracedModel,
    weights: WeightOps,
    paged: PagedAttention | None,
    kernels: Kernels,
    device: torch.device,
    offloader: CacheOffloader | None,
    links: Communicator | None,
) -> InferenceModel:
    meta_model = MetaModel(
        traced_model.config, traced_model.dtype, traced_model.lora, traced_model.shard_spec
    )
    ops = LoadedOps(traced_model, weights, paged, kernels, links)
    load_whole_tensors(
        meta_model, traced_model.whole, traced_model.stored, weights.weight_store.files, device
    )
    inference_model = InferenceModel(
        meta_model, traced_model.mode, ops, traced_model.handled, device
    )
    fused_ops.call_linears_directly(meta_model.model, ops.multiply, traced_model.matrices)
    if isinstance(kernels, CompiledKernels):
        fused_ops.fuse(meta_model.model, kernels)
    if offloader:
        _park_between_blocks(inference_model, offloader)
    if links and traced_model.shard_spec.blocks:
        inference_model.become_stage(traced_model.stack, traced_model.shard_spec.blocks, links)
    return inference_model


def _park_between_blocks(inference_model: InferenceModel, offloader: CacheOffloader) -> None:
    def run(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seq_cache = inference_model.ops.chunk.spans[0].seq_cache
        offloader.fetch(seq_cache, layer)
        output = forward(*args, **kwargs)
        offloader.park(seq_cache, layer)
        return output

    for layer, block in enumerate(inference_model.blocks.values()):
        if layer in offloader.layers:
            block.forward = partial(run, layer, block.forward)


def load_whole_tensors(
    meta_model: MetaModel,
    names: Sequence[str],
    stored: Mapping[str, StoredTensor],
    files: WeightFiles,
    device: torch.device,
) -> None:
    """The model's own initialiser fills in what no checkpoint holds, such as RoPE's frequencies."""
    tensors = {
        name: torch.zeros(
            meta_model.places[name].meta.shape, dtype=meta_model.dtype_of(name), device=device
        )
        for name in names
    }
    unsaved = [name for name in tensors if name not in stored]
    for name in unsaved:
        meta_model.places[name].put(tensors[name])
    owners = {meta_model.places[name].module for name in unsaved}
    for (
        module
    ) in meta_model.model.modules():  # running the initialiser on meta tensors would only take time
        module.__dict__["_is_hf_initialized"] = bool(module._parameters) and module not in owners
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        meta_model.model.initialize_weights()
    for name, tensor in tensors.items():
        if name in stored:
            files.load(stored[name], tensor)
            meta_model.places[name].put(tensor)
