"""Carries out a model's ops with real weights, KV pages and kernels, and builds such a model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from outsize.backend.kernels.base import Kernels, ScoreParams
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.distributed.communicator import Communicator
from outsize.memory.experts.store import ExpertStore
from outsize.memory.kv_cache.cache_offloader import CacheOffloader
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotCache, SlotShape
from outsize.memory.weights.weight_ops import WeightOps
from outsize.model import experts, fused_ops, gpu_ops, patches
from outsize.model.attention.interface import MaskRule
from outsize.model.attention.paged import PagedAttention
from outsize.model.attention.recorded import RecordedAttention
from outsize.model.captured_steps import CapturedSteps
from outsize.model.chunk import Chunk
from outsize.model.gpu_experts import GpuExperts
from outsize.model.inference_model import InferenceModel
from outsize.model.loaded_experts import LoadedExperts
from outsize.model.matmul_batcher import MatmulBatcher
from outsize.model.meta_model import MetaModel
from outsize.model.ops import ModelOps, PagedKVRef, StateKernel, WeightProxy
from outsize.model.recorded_steps import RecordedSteps, live
from outsize.model.traced_model import TracedModel


class LoadedOps(ModelOps):
    """The ops of a model that is loaded for inference. `ModelOps` says what each one does.

    There is a `paged_attention` only in packed mode, and a `communicator` only with several ranks.
    """

    def __init__(
        self,
        traced_model: TracedModel,
        weights: WeightOps,
        paged_attention: PagedAttention | None,
        kernels: Kernels,
        communicator: Communicator | None,
        slot_cache: SlotCache,
    ) -> None:
        self._slot_cache = slot_cache
        self._matrices = traced_model.matrices
        self._weights = weights
        self._paged_attention = paged_attention
        self.kernels = kernels
        self._communicator = communicator
        self._recorded_attention = None
        if paged_attention and isinstance(kernels, CompiledKernels):
            self._recorded_attention = RecordedAttention(self, paged_attention.cache, kernels)
        self._experts: dict[str, LoadedExperts] = {}
        """Each layer of experts, by the names of its stacks of matrices."""
        self._batcher = MatmulBatcher(weights, traced_model.cycle, self._set_chunk)
        self.multiply = weights.linear if paged_attention else self._batcher.linear
        """`WeightOps.linear`. Packed mode has one forward for a chunk, so nothing to batch."""

    def _set_chunk(self, chunk: Chunk) -> None:
        self.chunk = chunk

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Multiply by the weight's slabs, wherever they are stored."""
        if layer := self._experts.get(weight.name):
            return layer.linear(x, weight, bias)
        if weight.name not in self._matrices:
            return _unused_output((*x.shape[:-1], weight.shape[0]), x.dtype, x.device)
        matrix = self._matrices[weight.name][weight.expert]
        return self.multiply(x, matrix, weight.transposed, bias)

    @live
    def lookup(self, ids: torch.Tensor, weight: WeightProxy) -> torch.Tensor:
        """Gather rows from the weight's slabs, wherever they are stored."""
        if weight.name not in self._matrices:
            return _unused_output((*ids.shape, weight.shape[1]), weight.dtype, ids.device)
        matrix = self._matrices[weight.name][weight.expert]
        # Reading the ids back from a GPU would be a wait.
        are_known = not ids.is_cpu and hasattr(ids, "are_token_ids")
        rows = self.chunk.token_ids() if are_known else None
        return self._weights.lookup(ids, matrix, weight.dtype, rows)

    def route(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        """Count each expert's tokens. Only experts that are loaded whole come this way."""
        return torch.bincount(choices.flatten()).tolist()

    def connect_experts(self, model: nn.Module, store: ExpertStore) -> None:
        """Have each module of experts run on the weights in `store`."""
        previous = None
        for index, stored in enumerate(store.layers):
            module = model.get_submodule(stored.name)
            layer: LoadedExperts
            if isinstance(self.kernels, TritonKernels):
                layer = GpuExperts(module, index, store, self._weights, self.kernels)
            else:
                layer = LoadedExperts(module, index, store, self._weights, self.kernels)
            self._experts |= dict.fromkeys(stored.stacks, layer)
            experts.replace_mixing(module, partial(self._mix_experts, layer))
            if previous and not hasattr(module, "own_experts"):
                parent = model.get_submodule(stored.name.rpartition(".")[0])
                previous.next_router = self._resident_router(parent)
            previous = layer

    def _resident_router(self, parent: nn.Module) -> fused_ops.FusedRouter | None:
        """Return the fused router among a module's children, if using it reads nothing."""
        child: Any
        for child in parent.children():
            if isinstance(child.forward, fused_ops.FusedRouter):
                slabs = self._matrices[child.weight.name][0].slabs
                if all(slab in self._weights.weight_store.resident for slab in slabs):
                    return child.forward
        return None

    def _mix_experts(self, layer: LoadedExperts, *inputs: torch.Tensor) -> torch.Tensor:
        if self.recorder and not layer.is_one_call:
            mixed: torch.Tensor = self.recorder.call_live(layer.mix, *inputs)
            return mixed
        return self._batcher.collective(layer.mix, *inputs)

    def store_kv(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedKVRef, PagedKVRef]:
        """Write the running chunk's keys and values to its pages."""
        if self._recorded_attention and self._recorded_attention.serves(layer):
            return self._recorded_attention.store_kv(layer, keys, values)
        return self._store_kv(layer, keys, values)

    @live
    def _store_kv(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedKVRef, PagedKVRef]:
        assert self._paged_attention
        return self._paged_attention.store_kv(self.chunk, layer, keys, values)

    def attend(
        self,
        queries: torch.Tensor,
        keys: Any,
        values: Any,
        mask: MaskRule,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        """Attend over the KV pages in packed mode, and otherwise over the model's own cache."""
        recorded = self._recorded_attention
        if recorded and isinstance(mask, MaskRule) and recorded.serves(keys.layer):
            return recorded.attend(queries, keys, values, mask, score_params, log_sums)
        return self._attend(queries, keys, values, mask, score_params, log_sums)

    @live
    def _attend(
        self,
        queries: torch.Tensor,
        keys: Any,
        values: Any,
        mask: MaskRule,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        if self._paged_attention:
            return self._paged_attention.attend(
                self.chunk, queries, keys, values, mask, score_params, log_sums
            )
        metadata = mask.own_cache_metadata(self.chunk, num_keys=keys.shape[2])
        return self.kernels.attend(queries, keys[0], values[0], metadata, score_params, log_sums)

    @live
    def matmul_heads(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Multiply each head by its own matrix."""
        self.kernels.matmul_heads(x, weights, out)

    @live
    def update_states(
        self, array: SlotArrayId, shape: SlotShape, kernel: StateKernel, *inputs: Any
    ) -> torch.Tensor:
        """Run a kernel on the states themselves or, if they are spilled, on a copy."""
        with self._slot_cache.editing_states(array, self.chunk.state_segments) as (
            states,
            segments,
        ):
            return kernel(*inputs, states, segments)

    def read_state(self, array: SlotArrayId, slot: int) -> torch.Tensor:
        """Copy a state from wherever it is stored."""
        return self._slot_cache.read(array, torch.tensor([slot]))

    def write_state(self, array: SlotArrayId, slot: int, state: torch.Tensor) -> None:
        """Copy a state to wherever it is stored."""
        self._slot_cache.write(array, torch.tensor([slot]), state)

    def extend_index(
        self,
        array: SlotArrayId,
        shape: SlotShape,
        seq_cache: SequenceCache,
        groups: range,
        keys: torch.Tensor,
    ) -> torch.Tensor:
        """Write the new groups' keys to the sequence's pages, and gather all of its keys."""
        slots = shape.slots_of_groups(seq_cache.pages[None], range(groups.stop))
        self._slot_cache.write(array, slots[groups.start :], keys)
        return self._slot_cache.read(array, slots)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Sum `x` over the ranks."""
        assert self._communicator
        return self._batcher.collective(self._communicator.sum, x)

    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        """Join the ranks' parts of the last dimension."""
        assert self._communicator
        gather = partial(self._communicator.gather, widths=widths, everywhere=everywhere)
        return self._batcher.collective(gather, x)

    def forward_together(
        self, chunks: Sequence[Chunk], forward: Callable[[Chunk], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Run the forwards side by side, so that each weight is read once for all of them."""
        return self._batcher.run(chunks, forward)


def _unused_output(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Stand in for what a later pipeline stage computes before its blocks, and then discards.

    It is NaN, so that if the model used it after all, the logits would say so.
    """
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def load_inference_model(
    traced_model: TracedModel,
    weights: WeightOps,
    expert_store: ExpertStore,
    paged: PagedAttention | None,
    kernels: Kernels,
    device: torch.device,
    offloader: CacheOffloader | None,
    links: Communicator | None,
    slot_cache: SlotCache,
) -> InferenceModel:
    """Build this rank's model, read its small tensors, and connect the rest to `weights`.

    Packed mode needs `paged`, and the other modes an `offloader`.
    """
    shard_spec = traced_model.shard_spec
    meta_model = MetaModel(traced_model.config, traced_model.dtype, traced_model.lora, shard_spec)
    ops = LoadedOps(traced_model, weights, paged, kernels, links, slot_cache)
    load_whole_tensors(
        meta_model,
        names=traced_model.whole,
        stored=traced_model.stored,
        files=weights.weight_store.files,
        device=device,
    )
    inference_model = InferenceModel(
        meta_model, traced_model.mode, ops, proxied=traced_model.proxied_names, device=device
    )
    fused_ops.call_linears_directly(meta_model.model, ops.multiply, traced_model.matrices)
    if isinstance(kernels, CompiledKernels):
        fused_ops.fuse(meta_model.model, kernels, traced_model.dtype)
        if paged and not links and weights.weight_store.holds_all_matrices:
            inference_model.recorded_steps = RecordedSteps(ops, kernels)
    elif isinstance(kernels, TritonKernels):
        gpu_ops.fuse(meta_model.model, kernels, weights, traced_model.matrices, traced_model.dtype)
        gpu = weights.weight_store.gpu
        if gpu and paged and not links and weights.weight_store.holds_all_matrices:
            inference_model.recorded_steps = CapturedSteps(ops, kernels, gpu)
    ops.connect_experts(meta_model.model, expert_store)
    if offloader:
        _offload_between_blocks(inference_model, offloader)
    if links and shard_spec.blocks:
        inference_model.become_stage(traced_model.decoder_blocks, shard_spec.blocks, links)
    return inference_model


def _offload_between_blocks(inference_model: InferenceModel, offloader: CacheOffloader) -> None:
    """Have each offloaded layer of the cache fetched for its block, and sent back afterwards."""

    def run_block(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seq_cache = inference_model.ops.chunk.spans[0].seq_cache
        offloader.fetch(seq_cache, layer)
        output = forward(*args, **kwargs)
        offloader.park(seq_cache, layer)
        return output

    for layer, block in enumerate(inference_model.blocks.values()):
        if layer in offloader.layers:
            block.forward = partial(run_block, layer, block.forward)


def load_whole_tensors(
    meta_model: MetaModel,
    names: Sequence[str],
    stored: Mapping[str, StoredTensor],
    files: WeightFiles,
    device: torch.device,
) -> None:
    """Give the model real tensors for `names`, read from `files` if they are among `stored`.

    The model's own initializer fills in what no checkpoint holds, such as RoPE's frequencies.
    """
    refs = meta_model.places

    def zeros(name: str, device: torch.device | None = None) -> torch.Tensor:
        return torch.zeros(refs[name].meta.shape, dtype=meta_model.dtype_of(name), device=device)

    # On a GPU, a random initializer would use and advance the caller's generator.
    computed = {name: zeros(name) for name in names if name not in stored}
    _initialize(meta_model, computed)
    for name in names:
        if name in stored:
            tensor = zeros(name, device)
            files.load(stored[name], tensor)
        else:
            tensor = computed[name].to(device)
        refs[name].put(tensor)


def _initialize(meta_model: MetaModel, tensors: Mapping[str, torch.Tensor]) -> None:
    """Put these tensors in the model, and have its own initializer fill them."""
    for name, tensor in tensors.items():
        meta_model.places[name].put(tensor)
    owners = {meta_model.places[name].module for name in tensors}
    for module in meta_model.model.modules():
        # Running the initializer on meta tensors would only take time.
        patches.mark_initialized(module, bool(module._parameters) and module not in owners)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        meta_model.model.initialize_weights()
