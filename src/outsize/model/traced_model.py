"""A model and its checkpoint, matched and traced: all that is known before a weight is read."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Self

import torch
from transformers import PreTrainedConfig

from outsize.checkpoint.expert_layer import ExpertLayer
from outsize.checkpoint.quantizer.layout import PlacedTensor, cache_layout, random_layout
from outsize.checkpoint.quantizer.scheme import QuantScheme
from outsize.checkpoint.slabs import SlabMatrix, matrices
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError, first_line
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.model import mtp
from outsize.model.compatibility import ExecutionMode
from outsize.model.lora import Lora
from outsize.model.meta_model import MetaModel
from outsize.model.parallel.tensor_parallel import ShardRanges
from outsize.model.rope import length_dependent_ropes
from outsize.model.tracing.matrix_kinds import classify_matrices
from outsize.model.tracing.tracer import Tracer
from outsize.model.tracing.weight_usage import UseKind, WeightUsage, WeightUse
from outsize.model.weight_mapping import match_tensors
from outsize.planner.inputs import ShardSpec


class TracedModel:
    """Which weights a model uses, where their bytes are, and how they are cut into slabs.

    Args:
        name: What messages call the model.
        config: The model's config.
        index: The checkpoint's tensors. With none, the weights are random, or only planned for.
        dtype: What the model computes in.
        modes: The execution modes to try. The first in which the model can be traced is taken.
        slab_bytes: The most that a slab should take.
        lora: An adapter to attach.
        stored_dtype: With no `index`, the dtype that the weights are taken to be stored in.
        scheme: With no `index`, how they are taken to be quantized.
    """

    usage: WeightUsage
    streamed: list[str]
    """The weights that this rank multiplies by or looks up, and so keeps as slabs."""
    whole: list[str]
    """The tensors that this rank loads whole."""
    sources: Mapping[str, StoredTensor] | None
    """The whole model's tensors in the checkpoint itself, if there is one."""
    _unsharded_tensors: Mapping[str, StoredTensor] | None
    cached: Mapping[str, PlacedTensor]
    """Where the cache of --quantize has those of them that it replaces."""
    stored: dict[str, StoredTensor]
    """This rank's part of each tensor, wherever it is to be read from."""
    matrices: dict[str, tuple[SlabMatrix, ...]]
    """Each streamed weight but the experts' as slabs: one matrix, or one for each of a stack."""
    expert_layers: list[ExpertLayer]
    """The modules of experts, in the order of their use. They have no slabs."""
    cycle: list[Extent]
    """The slabs, in the order in which a forward step multiplies by them."""
    block_slabs: dict[str, list[Extent]]
    """The same for each block."""
    shares: dict[Extent, float]
    """Every slab, with the share of tokens that are multiplied by it."""

    def __init__(
        self,
        name: str,
        config: PreTrainedConfig,
        index: Mapping[str, StoredTensor] | None,
        dtype: torch.dtype,
        modes: Sequence[ExecutionMode],
        slab_bytes: int,
        lora: Lora | None = None,
        stored_dtype: torch.dtype | None = None,
        scheme: QuantScheme | None = None,
    ) -> None:
        self.name = name
        self.config = config
        self.dtype = dtype
        self.lora = lora
        self.scheme = scheme
        self.shard_spec = ShardSpec()
        self._slab_bytes = slab_bytes
        self._stored_dtype = stored_dtype or dtype
        self._cache_file = ""
        self.unsharded_model = MetaModel(config, dtype, lora)
        self.meta_model = self.unsharded_model

        self.mode, self.tracer, usage = self._trace_first_mode(modes)
        self._set_usage(usage)
        self._all_slot_shapes = set(usage.slot_arrays.values())
        self._matrix_kinds = classify_matrices(self.meta_model, usage, self.tracer.orientations)
        self.decoder_blocks = [block.name for block in usage.decoder_blocks]
        """The names of the whole model's decoder blocks, which pipeline stages divide."""
        self.proxied_names = self.streamed
        """The weights that get a `WeightProxy`. A pipeline stage streams only some of them."""
        self.locate(index)

    def _trace_first_mode(
        self, modes: Sequence[ExecutionMode]
    ) -> tuple[ExecutionMode, Tracer, WeightUsage]:
        for mode in modes:
            try:
                tracer = Tracer(self.config, self.dtype, mode, self.lora, self.shard_spec)
                return mode, tracer, tracer.trace_usage()
            except Exception as error:  # The model's own code met an op that it cannot use.
                failure = error
        raise InputError(
            f"outsize cannot run this {self.config.model_type} model: {first_line(failure)}"
        ) from failure

    def _set_usage(self, usage: WeightUsage) -> None:
        self.usage = usage
        self.streamed = usage.streamed_names
        used_whole = {use.name for use in usage.uses if use.kind is UseKind.WHOLE}
        # A buffer can be read without any operation on it, as by `tolist`, so all that are not
        # saved count as used.
        self.whole = [
            name
            for name, ref in self.meta_model.places.items()
            if name in used_whole or not ref.is_saved
        ]

    def for_shard(
        self, shard_spec: ShardSpec, with_embeddings: bool = False, traced: Self | None = None
    ) -> Self:
        """Return one rank's part of this whole model.

        Args:
            shard_spec: Which part.
            with_embeddings: Whether the blocks of a later pipeline stage need the embeddings.
            traced: The same tensor-parallel slice, stored in another way, to save tracing again.
        """
        part = copy.copy(self)
        part.shard_spec = shard_spec
        if shard_spec.blocks:
            part._set_usage(self.usage.of_stage(shard_spec.blocks, with_embeddings))
        elif traced:
            part.meta_model = traced.meta_model
            part.tracer = traced.tracer
            part._set_usage(traced.usage)
        else:
            part.meta_model = MetaModel(self.config, self.dtype, self.lora, shard_spec)
            part.tracer = Tracer(self.config, self.dtype, self.mode, self.lora, shard_spec)
            part._set_usage(part.tracer.trace_usage())
        if shard_spec.has_mtp_head:
            part._add_mtp_head()
        part._cut_into_slabs()
        return part

    def _add_mtp_head(self) -> None:
        """Find the tensors of the head that has just been traced. --quantize leaves them alone."""
        self.proxied_names = self.streamed
        self._all_slot_shapes = set(self.usage.slot_arrays.values())
        if self._unsharded_tensors:
            needed = [name for name in self.streamed + self.whole if name.startswith(mtp.PREFIX)]
            head = match_tensors(self.meta_model, self._mtp_index, needed, self.name)
            self._unsharded_tensors = {**self._unsharded_tensors, **head}

    @property
    def stores_mtp_head(self) -> bool:
        """Whether the checkpoint has a head for multi-token prediction that we can run."""
        return bool(self._mtp_index)

    def quantized(self, scheme: QuantScheme, cache_file: str) -> Self:
        """Return this whole model, with its matrices where a cache has them, or will."""
        other = copy.copy(self)
        other.scheme = scheme
        other._cache_file = cache_file
        other.use_cache()
        return other

    def locate(self, index: Mapping[str, StoredTensor] | None) -> None:
        """Find each tensor's bytes. Doing so again, once the files are local, changes no shape."""
        self.sources = index
        self._mtp_index = mtp.head_tensors(self.config, index or {})
        if index:
            needed = self.streamed + self.whole
            self.sources = match_tensors(self.unsharded_model, index, needed, self.name)
        self.use_cache()

    def use_cache(self, layout: Mapping[str, PlacedTensor] | None = None) -> None:
        """Read quantized matrices from where `layout` has them in the cache file.

        With no `layout`, take that of a cache that is yet to be made, if there is to be one.
        """
        if layout is None and self._cache_file and self.sources and self.scheme:
            layout = cache_layout(self.sources, self._matrix_kinds, self.scheme)
        self.cached = layout or {}
        self._unsharded_tensors = self.sources
        if self.sources:
            # Tied names have to get the very same tensor, so that they share their slabs.
            tensors = {placed: placed.tensor(self._cache_file) for placed in self.cached.values()}
            in_cache = {name: tensors[placed] for name, placed in self.cached.items()}
            self._unsharded_tensors = {**self.sources, **in_cache}
        self._cut_into_slabs()

    def _cut_into_slabs(self) -> None:
        """Work out this rank's part of each tensor, its slabs, and the order of their use."""
        if self._unsharded_tensors is None:
            self.stored = self._lay_out_random_weights()
        else:
            self.stored = self._take_own_parts(self._unsharded_tensors)

        self.expert_layers = self._find_expert_layers()
        stacks = {name for layer in self.expert_layers for name in layer.stacks}
        self.matrices = {}
        matrices_by_tensor: dict[StoredTensor, tuple[SlabMatrix, ...]] = {}
        for name in self.streamed:
            if name in stacks:
                continue
            stored = self.stored[name]
            if stored not in matrices_by_tensor:  # Tied weights share their matrices.
                is_slice = self._shard_of(name) is not None
                matrices_by_tensor[stored] = matrices(stored, self._slab_bytes, is_slice=is_slice)
            self.matrices[name] = matrices_by_tensor[stored]

        uses = self.usage.uses
        self.cycle = self._multiplied_slabs(uses)
        self.block_slabs = {
            block.name: self._multiplied_slabs(uses[block.uses]) for block in self.usage.blocks
        }
        self.shares = dict.fromkeys(self.cycle, 0.0)
        for use in uses:
            if use.kind is not UseKind.WHOLE:
                for slab in self._slabs_of(use):
                    self.shares[slab] = max(self.shares.get(slab, 0.0), use.share)

    def _find_expert_layers(self) -> list[ExpertLayer]:
        stacks = defaultdict[tuple[str, float], dict[str, StoredTensor]](dict)
        for use in self.usage.uses:
            if use.is_routed:
                module_name, _, _ = use.name.rpartition(".")
                stacks[module_name, use.share][use.name] = self.stored[use.name]
        return [
            ExpertLayer(name, own_stacks, share, self._slab_bytes)
            for (name, share), own_stacks in stacks.items()
        ]

    def _lay_out_random_weights(self) -> dict[str, StoredTensor]:
        refs = self.meta_model.places
        first_name = {name: names[0] for name, names in self.meta_model.ties().items()}
        shapes = {first_name[name]: tuple(refs[name].meta.shape) for name in self.proxied_names}
        kinds = {first_name[name]: kind for name, kind in self._matrix_kinds.items()}
        layout = random_layout(shapes, self._stored_dtype, kinds, self.scheme)
        return {name: layout[first_name[name]] for name in self.streamed}

    def _take_own_parts(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        parts = {}
        for name in self.streamed + self.whole:
            if name in tensors:
                shard = self._shard_of(name)
                parts[name] = shard.take_from(tensors[name]) if shard else tensors[name]
        return parts

    def _shard_of(self, name: str) -> ShardRanges | None:
        if tensor_parallel := self.meta_model.tensor_parallel:
            return tensor_parallel.shard_of(self.meta_model.places[name].meta)
        return None

    def _slabs_of(self, use: WeightUse) -> tuple[Extent, ...]:
        return () if use.is_routed else self.matrices[use.name][use.expert].slabs

    def _multiplied_slabs(self, uses: Iterable[WeightUse]) -> list[Extent]:
        return [slab for use in uses if use.kind is UseKind.MATMUL for slab in self._slabs_of(use)]

    @property
    def tensor_names(self) -> Collection[str]:
        """The names of all the whole model's parameters and buffers."""
        return self.unsharded_model.places.keys()

    @property
    def vocabulary_size(self) -> int:
        """The number of tokens that the model has logits for."""
        return int(self.config.get_text_config(decoder=True).vocab_size)

    @property
    def weights_bytes(self) -> int:
        """The bytes of this rank's parameters: slabs as they are stored, and the rest as loaded."""
        refs = self.meta_model.places
        whole_parameters = [name for name in self.whole if refs[name].is_parameter]
        whole_bytes = sum(self.meta_model.bytes_of(name) for name in whole_parameters)
        experts_bytes = sum(layer.num_bytes for layer in self.expert_layers)
        return whole_bytes + experts_bytes + sum(slab.num_bytes for slab in self.shares)

    @property
    def num_active_weights(self) -> float:
        """How many weights one token is multiplied by."""
        experts = (layer.shape() for layer in self.expert_layers)
        in_experts = sum(each.num_chosen * each.num_weights for each in experts)
        return in_experts + sum(share * prod(slab.shape) for slab, share in self.shares.items())

    @property
    def depends_on_length(self) -> bool:
        """Whether a prefix's keys differ with the length of the prompt that they were part of."""
        return bool(length_dependent_ropes(self.meta_model.model))

    @property
    def has_state_slots(self) -> bool:
        """Whether any layer of the whole model carries a recurrent state in packed mode."""
        return any(not shape.group_tokens for shape in self._all_slot_shapes)

    @property
    def verifies_trees(self) -> bool:
        """Whether draft tokens may branch, which neither a state nor an index allows."""
        return self.mode is ExecutionMode.PACKED and not self._all_slot_shapes

    def kv_shapes(self, context_tokens: int, int8: bool) -> dict[int, KVShape]:
        """Return the shape of each layer of the paged KV cache."""
        shapes = {}
        for layer, shape in self.usage.kv.items():
            # A window that no sequence fills is as good as none.
            slides = shape.window and shape.window < context_tokens
            shapes[layer] = shape._replace(int8=int8, window=shape.window if slides else None)
        return shapes

    @property
    def hidden_size(self) -> int:
        """The width of the model's hidden states, or 0 if its config has no such field."""
        return getattr(self.config.get_text_config(decoder=True), "hidden_size", 0)
