"""Runs one row of training on fake tensors, to learn the order of its visits and the memory that it takes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from outsize.model.ops import WeightProxy
from outsize.model.tracing.memory_tracker import MemoryTracker
from outsize.model.tracing.tracer import TensorSpec, build_of
from outsize.model.training_model import TrainingModel
from outsize.planner.training.plan import TrainShapes, UnitShape
from outsize.train.linear_ops import LinearOps
from outsize.train.loss import tile_bytes
from outsize.train.offload.frozen_weights import FrozenWeights
from outsize.train.offload.layerwise_pass import LayerwisePass
from outsize.train.offload.stages import PausedCall
from outsize.train.offload.unit_prefetcher import UnitBuffer, UnitLoad
from outsize.train.strategy import MicroBatch
from outsize.train.units import Unit, Units
from outsize.utils.units import KiB, TiB

_CALL_BYTES = 8 * KiB  # of Python objects, for each chunk's call of each block
_FORWARD_BYTES = 128 * KiB  # the frames of a paused forward


class TrainTrace(NamedTuple):
    shapes: TrainShapes
    order: list[UnitLoad]
    unneeded: frozenset[str]


class _NoKernels:
    def prepare(self, weight: torch.Tensor) -> None: ...
    def matmul(self, *_: Any) -> None: ...


class _Twin(NamedTuple):
    """The first block of its kind, and what it returned."""

    name: str
    output: Any


class _Tracer(LayerwisePass):
    """Blocks that are built and called alike behave alike, so only the first of each kind is run."""

    def __init__(
        self, units: Units, training_model: TrainingModel, device: torch.device, on_gpu: bool
    ) -> None:
        self.training_model, self.tracker = training_model, MemoryTracker()
        meta_model = self.training_model.meta_model
        self._builds = {name: build_of(name, meta_model.blocks[name]) for name in units.blocks}
        kernels: Any = _NoKernels()
        super().__init__(
            units, self.training_model, LinearOps(kernels), device, on_gpu, self._note_visit
        )
        for name in units.fixed:
            place = meta_model.places[name]
            place.put(torch.empty(place.meta.shape, dtype=meta_model.dtype_of(name), device=device))
        memory = torch.empty(TiB, dtype=torch.uint8, device=device)
        self.bay = UnitBuffer(memory, torch.empty(TiB, device=device), torch.empty_like(memory))
        self.order: list[UnitLoad] = []
        self.input_bytes: dict[Unit, int] = {}
        self.chunk_bytes = 0
        self._twins: dict[Any, _Twin] = {}
        self._last_products: dict[str, str | None] = {}
        self._last_product: str | None = None
        self.twin_of: dict[str, str] = {}

    @contextmanager
    def _note_visit(self, visit: UnitLoad) -> Iterator[UnitBuffer]:
        self.order.append(visit)
        self.bay.input_bytes = 0
        with self._apart() if visit.unit in self._units.tables[self._units.head] else nullcontext():
            yield self.bay
        self.input_bytes.setdefault(visit.unit, self.bay.input_bytes)

    @contextmanager
    def _visiting(self, unit: Unit, backward: bool) -> Iterator[UnitBuffer]:
        """Fake views are slow to make, so only a block that is run gets its weights."""
        with self._note_visit(UnitLoad(unit, backward)) as bay:
            yield bay

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """What is taken and given back in here is one chunk's or one tile's, and not the pass's."""
        tracker = self.tracker
        earlier_peak, tracker.peak_bytes = tracker.peak_bytes, tracker.live_bytes
        start_bytes = tracker.live_bytes
        yield
        self.chunk_bytes = max(
            self.chunk_bytes, tracker.peak_bytes - max(start_bytes, tracker.live_bytes)
        )
        tracker.peak_bytes = max(earlier_peak, tracker.live_bytes)

    def run_block(
        self, name: str, first_rows: Sequence[int], index: int, call: PausedCall, slopes: Any = None
    ) -> Any:
        leaves = tree_leaves((call.args, call.kwargs))
        kind = (
            self._builds[name],
            *(leaf.shape if isinstance(leaf, torch.Tensor) else type(leaf) for leaf in leaves),
        )
        twin = self._twins.get(kind)
        self.twin_of[name] = twin.name if twin else name
        if twin and twin.name != name:
            for leaf in leaves if slopes else ():
                if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                    leaf.grad = torch.empty_like(leaf)
            return tree_map_only(
                TensorSpec,
                lambda b: torch.empty(b.shape, dtype=b.dtype, device=self._device),
                twin.output,
            )
        noting_saved = torch.autograd.graph.saved_tensors_hooks(
            self._note_saved, lambda tensor: tensor
        )
        with self._binding(self._units.blocks[name], self.bay), self._apart(), noting_saved:
            output = super().run_block(name, first_rows, index, call, slopes)
        if slopes:
            self._last_products[name] = self._last_product
        else:
            self._twins[kind] = _Twin(
                name, tree_map_only(torch.Tensor, lambda t: TensorSpec(t.shape, t.dtype), output)
            )
        return output

    def _note_saved(self, tensor: torch.Tensor) -> torch.Tensor:
        self._last_product = None  # the way back may need what it gave
        return tensor.detach()

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        out = super().linear(x, weight, bias)
        self._last_product = weight.name
        return out

    def mode(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        """The worst case: every token on the same experts."""
        return [len(choices)] * choices.shape[1]

    def last_products(self) -> frozenset[str]:
        uses = Counter(use.name for use in self._units.traced_model.usage.uses)
        lasts = (
            (name, twin, self._last_products.get(twin) or "") for name, twin in self.twin_of.items()
        )
        return frozenset(
            name + last.removeprefix(twin)
            for name, twin, last in lasts
            if last.startswith(f"{twin}.") and uses[last] < 2
        )


def trace(units: Units, seq_len: int, device: torch.device, on_gpu: bool) -> TrainTrace:
    """`device` decides which of torch's attention kernels is taken."""
    training_model = units.new_student()
    # A real row has one sequence, and so needs no mask. transformers cannot see that in a fake one.
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        tracer, ids = (
            _Tracer(units, training_model, device, on_gpu),
            torch.zeros((1, seq_len), dtype=torch.long, device=device),
        )
        with tracer.tracker, mock.patch("outsize.train.loss._tiles", _parts_only):
            tracer.run(
                [MicroBatch(ids.clone(), ids[0].clone(), ids[0].clone(), 0)], tracer.bay, 1.0, 0
            )
    meta_model, loads = (
        tracer.training_model.meta_model,
        Counter(visit.unit for visit in tracer.order if visit.needs_weights),
    )
    frozen = FrozenWeights(units.stored(), units.piece_bytes)
    held = {unit: frozen.held_bytes(unit) for unit in units.all}
    dtype_bytes = units.traced_model.dtype.itemsize
    shapes = TrainShapes(
        parameters=sum(
            p.meta.numel()
            for n, p in meta_model.places.items()
            if p.is_parameter and units.ties[n][0] == n
        ),
        trained=sum(shape.numel() for shape in units.trained.values()),
        dtype_bytes=dtype_bytes,
        units=tuple(
            UnitShape(
                u.num_trained,
                held[u],
                u.loaded_bytes,
                loads[u] or 1,
                tracer.input_bytes.get(u, 0),
                u.num_packed,
            )
            for u in units.all
        ),
        fixed_bytes=sum(map(meta_model.bytes_of, units.fixed)),
        pass_row_bytes=tracer.tracker.peak_bytes + _FORWARD_BYTES + len(units.blocks) * _CALL_BYTES,
        chunk_row_bytes=tracer.chunk_bytes,
        loss_bytes=tile_bytes(on_gpu, tracer.training_model.reworks_logits),
        flops_per_token=_flops_per_token(units, seq_len),
        spared_bytes=sum(u.num_packed * dtype_bytes - (held[u] - u.plain_bytes) for u in units.all),
    )
    return TrainTrace(shapes, tracer.order, tracer.last_products())


def _parts_only(head: Any, num_tokens: int, backward: bool) -> Iterator[Any]:
    """The loss's tiles have a known size, and tracing them all would take long."""
    for _ in head.parts(backward):
        yield from ()


def _flops_per_token(units: Units, seq_len: int) -> float:
    """Each product is made on the way forward and again on the way back, with one or two more for its gradients."""
    traced_model = units.traced_model
    weights = sum(
        share * slab.shape[0] * slab.shape[1] for slab, share in traced_model.shares.items()
    )
    width = getattr(traced_model.config.get_text_config(decoder=True), "hidden_size", 0)
    return (6.0 if units.lora else 7.5) * weights + 20 * width * seq_len * len(units.blocks) / 2
