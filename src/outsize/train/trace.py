"""Trains on one row of fake tensors, to learn how much memory it takes and its order of loads."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import masking_utils

from outsize.model.ops import WeightProxy
from outsize.model.tracing.memory_tracker import MemoryTracker
from outsize.model.tracing.tracer import TensorSpec, build_of
from outsize.model.training_model import TrainingModel
from outsize.planner.training.plan import TrainShapes, UnitShape
from outsize.train.linear_ops import LinearOps
from outsize.train.loss import TableRows, Tile, TileShape, tile_bytes
from outsize.train.objectives import BackwardSettings, NextTokenObjective
from outsize.train.offload.frozen_weights import FrozenWeights
from outsize.train.offload.layerwise_pass import LayerwisePass
from outsize.train.offload.paused_call import PausedCall, tensors_in
from outsize.train.offload.stages import Gradients, KeptOutputs
from outsize.train.offload.unit_prefetcher import UnitBuffer, UnitLoad
from outsize.train.strategy import MicroBatch
from outsize.train.unit_layout import Unit
from outsize.train.units import Units
from outsize.utils.units import KiB, TiB

_BLOCK_CALL_BYTES = 8 * KiB  # The Python objects of one micro-batch's call of one block.
_PAUSED_FORWARD_BYTES = 128 * KiB  # The frames of one paused forward.

# A matmul takes 2 FLOPs for each weight and token. Each is done in the forward pass and again when
# its block is recomputed. Then it takes one more for its input's gradient, and one for its weight's
# unless that is frozen.
_LORA_FLOPS_PER_WEIGHT = 6.0
_FULL_FLOPS_PER_WEIGHT = 7.5
_ATTENTION_FLOPS_PER_KEY_VALUE = 20


class TrainTrace(NamedTuple):
    """What tracing found out about a model, for one length of row."""

    shapes: TrainShapes
    load_order: list[UnitLoad]
    """The loads of one forward and backward pass."""
    skippable_matmuls: frozenset[str]
    """The weights whose matmuls can be left out when a block is recomputed."""


def trace(units: Units, seq_len: int, device: torch.device, on_gpu: bool) -> TrainTrace:
    """Trace a forward and backward pass over one row of `seq_len` tokens.

    `device` decides which of torch's attention kernels is traced. `on_gpu` says where training will
    run, which differs when planning for another machine.
    """
    training_model = units.build_model()
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        _assuming_one_sequence_per_row(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        tracer = _Tracer(units, training_model, device, on_gpu)
        tracer.run_one_row(seq_len)
    shapes = _describe_shapes(units, training_model, tracer, seq_len=seq_len, on_gpu=on_gpu)
    return TrainTrace(shapes, tracer.load_order, tracer.skippable_matmuls)


@contextmanager
def _assuming_one_sequence_per_row() -> Iterator[None]:
    """Stop transformers from looking for packed sequences in a row, until the block ends.

    A real row has one sequence, and so needs no mask. transformers cannot see that in a fake row,
    and takes no argument that says so.
    """
    original = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = original


def _skip_tiles(
    parts: Iterable[TableRows], num_tokens: int, tile_shape: TileShape
) -> Iterator[Tile]:
    """Load each part of the head, but yield no tiles: they are many, and their size is known."""
    for _ in parts:
        yield from ()


class _NoKernels:
    """Kernels that compute nothing, since fake tensors have no values."""

    def prepare(self, weight: torch.Tensor) -> None:
        """Do nothing."""

    def matmul(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing."""


class _TracedBlock(NamedTuple):
    """The first block of its kind, and its output with a `TensorSpec` for each tensor."""

    name: str
    output: Any


class _Tracer(LayerwisePass):
    """A layerwise pass on fake tensors, which records its loads and its memory.

    Blocks that are built and called alike behave alike, so only the first of each kind is run. It
    is the representative of the others.
    """

    def __init__(
        self, units: Units, training_model: TrainingModel, device: torch.device, on_gpu: bool
    ) -> None:
        meta_model = training_model.meta_model
        # This comes first, because the pass replaces the blocks' weights with proxies.
        self._block_builds = {
            name: build_of(name, meta_model.blocks[name]) for name in units.blocks
        }
        kernels: Any = _NoKernels()
        super().__init__(
            units,
            training_model,
            LinearOps(kernels),
            device=device,
            on_gpu=on_gpu,
            load_unit=self._record_load,
            tiling=_skip_tiles,
        )
        for name in units.fixed_names:
            param_ref = meta_model.places[name]
            dtype = meta_model.dtype_of(name)
            param_ref.put(torch.empty(param_ref.meta.shape, dtype=dtype, device=device))
        self._buffer = UnitBuffer(  # Fake memory is free, so one huge buffer serves every unit.
            weights=torch.empty(TiB, dtype=torch.uint8, device=device),
            gradients=torch.empty(TiB, device=device),
            inputs=torch.empty(TiB, dtype=torch.uint8, device=device),
        )
        self.tracker = MemoryTracker()
        self.load_order: list[UnitLoad] = []
        self.input_bytes: dict[Unit, int] = {}
        """The size of the inputs that each unit saves for the backward pass."""
        self.temporary_bytes = 0
        """The most that the row takes, and gives back, inside one block or one part of the head."""
        self._traced_blocks: dict[tuple[Any, ...], _TracedBlock] = {}
        self._representatives: dict[str, str] = {}
        # The weight of the latest matmul, as long as autograd has saved no tensor since.
        self._trailing_matmul: str | None = None
        self._trailing_matmuls: dict[str, str | None] = {}
        self._running_block = ""
        # For each block that is run, and each of its weights: what keeping the outputs would take.
        self._keepable_bytes: dict[str, Counter[str]] = defaultdict(Counter)
        self._keepable_flops: dict[str, Counter[str]] = defaultdict(Counter)

    def run_one_row(self, seq_len: int) -> None:
        """Run a forward and backward pass over one row in which every token has a target."""
        input_ids = torch.zeros((1, seq_len), dtype=torch.long, device=self._device)
        with self.tracker:
            micro_batch = MicroBatch(
                input_ids=input_ids.clone(),
                target_positions=input_ids[0].clone(),
                targets=input_ids[0].clone(),
                first_row=0,
            )
            backward = BackwardSettings(NextTokenObjective(), loss_weight=1.0, dropout_seed=0)
            self.run([micro_batch], self._buffer, backward)

    @contextmanager
    def _record_load(self, load: UnitLoad) -> Iterator[UnitBuffer]:
        self.load_order.append(load)
        self._buffer.input_bytes = 0
        is_head = load.unit in self._units.tables[self._units.head_name]
        with self._measuring_temporaries() if is_head else nullcontext():
            yield self._buffer
        self.input_bytes.setdefault(load.unit, self._buffer.input_bytes)

    @contextmanager
    def _load_block(self, unit: Unit, backward: bool) -> Iterator[UnitBuffer]:
        """Record the load, but bind no weights.

        Fake views are slow to make, so only a block that is really run gets its weights.
        """
        with self._record_load(UnitLoad(unit, backward)) as buffer:
            yield buffer

    @contextmanager
    def _measuring_temporaries(self) -> Iterator[None]:
        """Count what is taken and given back in the block apart from the peak of the whole pass.

        Only one micro-batch or tile needs such memory at a time.
        """
        tracker = self.tracker
        earlier_peak_bytes = tracker.peak_bytes
        start_bytes = tracker.live_bytes
        tracker.peak_bytes = start_bytes
        yield
        lasting_bytes = max(start_bytes, tracker.live_bytes)
        self.temporary_bytes = max(self.temporary_bytes, tracker.peak_bytes - lasting_bytes)
        tracker.peak_bytes = max(earlier_peak_bytes, tracker.live_bytes)

    def run_block(
        self,
        call: PausedCall,
        first_row: int,
        kept: KeptOutputs,
        output_gradients: Gradients | None,
    ) -> Any:
        """Run a block if it is the first of its kind, and otherwise only allocate its results."""
        name = call.name
        self._running_block = name
        kind = self._block_kind(call)
        traced = self._traced_blocks.get(kind)
        self._representatives[name] = traced.name if traced else name
        if traced and traced.name != name:
            return self._imitate(traced, call, backward=output_gradients is not None)
        with (
            self._binding(self._units.blocks[name], self._buffer),
            self._measuring_temporaries(),
            torch.autograd.graph.saved_tensors_hooks(self._record_saved, lambda tensor: tensor),
        ):
            output = super().run_block(call, first_row, kept, output_gradients)
        if output_gradients is None:
            output_specs = tree_map_only(torch.Tensor, _spec_of, output)
            self._traced_blocks[kind] = _TracedBlock(name, output_specs)
        else:
            self._trailing_matmuls[name] = self._trailing_matmul
        return output

    def _block_kind(self, call: PausedCall) -> tuple[Any, ...]:
        """Return a key that is the same for blocks that are built and called alike."""
        kind: list[Any] = [self._block_builds[call.name]]
        for leaf in tree_leaves((call.args, call.kwargs)):
            kind.append(leaf.shape if isinstance(leaf, torch.Tensor) else type(leaf))
        return tuple(kind)

    def _imitate(self, traced: _TracedBlock, call: PausedCall, backward: bool) -> Any:
        """Allocate the outputs and input gradients that running the block would have left."""
        if backward:
            for tensor in tensors_in(call):
                if tensor.requires_grad:
                    tensor.grad = torch.empty_like(tensor)

        def allocate(spec: TensorSpec) -> torch.Tensor:
            return torch.empty(spec.shape, dtype=spec.dtype, device=self._device)

        return tree_map_only(TensorSpec, allocate, traced.output)

    def _record_saved(self, tensor: torch.Tensor) -> torch.Tensor:
        self._trailing_matmul = None  # The backward pass may need that matmul's output.
        return tensor.detach()

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Run a matmul, and record it as the latest."""
        output = super().linear(x, weight, bias)
        self._trailing_matmul = weight.name
        if self._kept and not self._is_recomputing:
            is_kept = self._is_worth_keeping(x, weight)
            if is_kept:
                self._keepable_bytes[self._running_block][weight.name] += output.nbytes
            if is_kept or weight.name in self._mixture_stacks:
                flops = 2 * output.numel() * x.shape[-1]
                self._keepable_flops[self._running_block][weight.name] += flops
        return output

    def _run_mixture(
        self, stack: str, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        output = super()._run_mixture(stack, forward, *args, **kwargs)
        if not self._is_recomputing:
            self._keepable_bytes[self._running_block][stack] += output.nbytes
        return output

    def keepable(self, block: str) -> tuple[int, int]:
        """Return the bytes of the outputs that a block could keep, and the FLOPs they spare."""
        representative = self._representatives.get(block, block)
        unused = self._trailing_matmuls.get(representative)
        if unused not in self.skippable_matmuls or unused in self._mixture_stacks:
            unused = None
        num_bytes = self._keepable_bytes[representative]
        flops = self._keepable_flops[representative]
        return num_bytes.total() - num_bytes[unused or ""], flops.total() - flops[unused or ""]

    def route(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        """Return the worst case for memory, in which every token chooses the same experts."""
        num_tokens, top_k = choices.shape
        return [num_tokens] * top_k

    @cached_property
    def skippable_matmuls(self) -> frozenset[str]:
        """Return the weight of each block's last matmul, where no gradient depends on its output.

        A weight that the model uses more than once is never among them.
        """
        uses = self._units.traced_model.usage.uses
        use_counts = Counter(use.name for use in uses)
        use_counts.update(use.name for use in uses if use.is_routed)  # Each expert is a use.
        skippable = set()
        for block, representative in self._representatives.items():
            weight = self._trailing_matmuls.get(representative)
            if weight and weight.startswith(f"{representative}.") and use_counts[weight] < 2:
                skippable.add(block + weight.removeprefix(representative))
        return frozenset(skippable)


def _spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tensor.shape, tensor.dtype)


def _describe_shapes(
    units: Units, training_model: TrainingModel, tracer: _Tracer, seq_len: int, on_gpu: bool
) -> TrainShapes:
    """Put what the tracer recorded into the form that the planners take."""
    meta_model = training_model.meta_model
    dtype_bytes = units.traced_model.dtype.itemsize
    frozen_weights = FrozenWeights(units.stored(), units.piece_bytes)
    load_counts = Counter(load.unit for load in tracer.load_order if load.needs_weights)

    keepable = {unit: tracer.keepable(name) for name, unit in units.blocks.items()}
    unit_shapes = []
    spared_bytes = 0
    for unit in units.all:
        frozen_bytes = frozen_weights.resident_bytes(unit)
        output_bytes, _ = keepable.get(unit, (0, 0))
        unit_shape = UnitShape(
            num_trained=unit.state_values,
            frozen_bytes=frozen_bytes,
            loaded_bytes=unit.weights_bytes,
            loads=load_counts[unit] or 1,  # The outer unit's one load is not in the order.
            input_bytes=tracer.input_bytes.get(unit, 0),
            num_packed=unit.packed_values,
            output_bytes=output_bytes,
        )
        unit_shapes.append(unit_shape)
        packed_bytes = frozen_bytes - unit.plain_bytes
        spared_bytes += unit.packed_values * dtype_bytes - packed_bytes

    num_parameters = sum(
        param_ref.meta.numel()
        for name, param_ref in meta_model.places.items()
        if param_ref.is_parameter and units.canonical_name(name) == name
    )
    python_bytes = _PAUSED_FORWARD_BYTES + len(units.blocks) * _BLOCK_CALL_BYTES
    return TrainShapes(
        parameters=num_parameters,
        trained=sum(shape.numel() for shape in units.trained.values()),
        dtype_bytes=dtype_bytes,
        units=tuple(unit_shapes),
        fixed_bytes=sum(meta_model.bytes_of(name) for name in units.fixed_names),
        pass_row_bytes=tracer.tracker.peak_bytes + python_bytes,
        chunk_row_bytes=tracer.temporary_bytes,
        loss_bytes=tile_bytes(on_gpu, training_model.reworks_logits),
        flops_per_token=_flops_per_token(units, seq_len),
        spared_bytes=spared_bytes,
        keepable_flops_per_token=sum(flops for _, flops in keepable.values()) / seq_len,
    )


def _flops_per_token(units: Units, seq_len: int) -> float:
    """Estimate the arithmetic of training on one token, in matmuls and in attention."""
    traced_model = units.traced_model
    num_active_weights = traced_model.num_active_weights
    flops_per_weight = _LORA_FLOPS_PER_WEIGHT if units.lora else _FULL_FLOPS_PER_WEIGHT
    hidden_size = getattr(traced_model.config.get_text_config(decoder=True), "hidden_size", 0)
    mean_num_keys = seq_len / 2  # Attention is causal.
    num_key_values = mean_num_keys * hidden_size * len(units.blocks)
    return flops_per_weight * num_active_weights + _ATTENTION_FLOPS_PER_KEY_VALUE * num_key_values
