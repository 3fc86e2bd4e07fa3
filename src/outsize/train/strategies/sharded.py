"""Training on several ranks with FSDP2. No rank ever holds more of the state than its own shard."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from outsize.checkpoint.scratch_file import ScratchFile
from outsize.errors import InputError
from outsize.model.loaded_ops import load_whole_tensors
from outsize.model.training_model import TrainingModel
from outsize.planner.training.plan import TrainPlan
from outsize.train.initial_state import InitialState
from outsize.train.linear_ops import LinearOps
from outsize.train.loss import HeadRows, LMHead, summed_loss
from outsize.train.setup import TrainSetup
from outsize.train.strategy import (
    SECTIONS,
    AdamWStep,
    MicroBatch,
    StateEntry,
    TensorValues,
    TrainBatch,
    seed_dropout,
    sum_of_squares,
)

_RUN_VALUES = 1 << 20
_HEAD_ROWS = 8192


class _Objective(nn.Module):
    """The loss is inside FSDP2's root, so that the head's weight is whole while it is needed."""

    def __init__(self, training_model: TrainingModel) -> None:
        super().__init__()
        self.model, self._training_model = training_model.meta_model.model, training_model

    def forward(self, chunk: MicroBatch) -> torch.Tensor:
        logits, weight = (
            self._training_model.forward(chunk.input_ids),
            self._training_model.head.weight,
        )
        gradients: list[torch.Tensor] = []

        def parts(backward: bool) -> Iterator[HeadRows]:
            gradients.extend(
                [torch.empty_like(weight)] if backward and weight.requires_grad else []
            )
            for first in range(0, len(weight), _HEAD_ROWS):
                rows = weight.detach()[first : first + _HEAD_ROWS]
                total = torch.zeros_like(rows, dtype=torch.float32) if gradients else None
                yield HeadRows(first, rows, total)
                if total is not None:
                    gradients[0][first : first + _HEAD_ROWS] = total

        head = LMHead(
            parts, LinearOps(None), weight.is_cuda, lambda: gradients.pop() if gradients else None
        )
        return summed_loss(head, weight, self._training_model.head.bias, [chunk], [logits])


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 hooks a block's output, and a view would lose the hook if the model changed it in place."""
    output = checkpoint(forward, *args, use_reentrant=False, **kwargs)
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.clone() if tensor._is_view() else tensor, output
    )


class ShardedStrategy:
    """Implements `Learner`."""

    is_whole = True

    def __init__(self, setup: TrainSetup, plan: TrainPlan, origin: InitialState) -> None:
        self._units, self._plan, self._ranks, self._gpu = (
            setup.units,
            plan,
            setup.ranks,
            setup.environment.gpu,
        )
        self._device, units = setup.device, setup.units
        if self._gpu:
            self._gpu.limit(plan.budget.vram[0])
        training_model = units.new_student()
        load_whole_tensors(
            training_model.meta_model, units.fixed, origin.stored, origin.files, self._device
        )
        self._objective: Any = self._shard(training_model)
        home = torch.device("cpu") if plan.layout.offloads else self._device
        self._objective._apply(
            lambda t: torch.empty_like(t, device=home) if isinstance(t, DTensor) else t
        )
        places, names = (
            training_model.meta_model.places,
            {units.ties[name][0]: None for name in units.matrices + units.vectors},
        )
        self._shards: dict[str, Any] = {
            name: getattr(places[name].module, places[name].attribute) for name in names
        }
        self._moments: dict[str, list[torch.Tensor]] = {name: [] for name in units.trained}
        self._load(origin, setup)

    def _shard(self, training_model: TrainingModel) -> nn.Module:
        """Master weights are float32. What the text never passes through, such as a vision tower, stays unloaded."""
        units, meta_model, sharded = self._units, training_model.meta_model, set[nn.Parameter]()
        for name in {units.ties[name][0] for name in units.matrices + units.vectors}:
            meta, is_trained = meta_model.places[name].meta, name in units.trained
            if not meta.ndim:
                raise InputError(
                    f"FSDP2 cannot shard {name}, which is a single number. Use --ranks 1."
                )
            sharded.add(
                parameter := nn.Parameter(
                    meta.float() if is_trained else meta, requires_grad=is_trained
                )
            )
            for alias in units.ties[name]:
                meta_model.places[alias].put(parameter)
        objective, dtype = _Objective(training_model), units.traced_model.dtype
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(self._device.type, (self._ranks.place.world_size,)),
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            # torch would round each pinned tensor up to a power of two.
            offload_policy=CPUOffloadPolicy(pin_memory=False)
            if self._plan.layout.offloads
            else OffloadPolicy(),
        )
        unloaded = set(objective.parameters()) - sharded
        shared = {
            meta_model.places[m.name].module._parameters[meta_model.places[m.name].attribute]
            for m in units.outer.members
        }
        for name in units.blocks:
            block = meta_model.blocks[name]
            block.forward = partial(_recomputed, block.forward)
            shard(block, ignored_params=unloaded | shared)
        shard(objective, ignored_params=unloaded)
        return objective

    def _local(self, name: str) -> torch.Tensor:
        values: torch.Tensor = self._shards[name].detach().to_local().view(-1)
        return values

    def _span(self, name: str, rank: int) -> range:
        """The values that a rank has: FSDP2 deals out whole rows."""
        rows, *rest = self._shards[name].shape
        each = -(-rows // self._ranks.place.world_size)
        return range(min(rank * each, rows) * prod(rest), min((rank + 1) * each, rows) * prod(rest))

    def _load(self, origin: InitialState, setup: TrainSetup) -> None:
        total_bytes, buffer = (
            sum(self._local(name).nbytes for name in self._shards),
            torch.empty(_RUN_VALUES),
        )
        with setup.reporter.progress("Loading", total_bytes) as advance:
            for name in self._shards:
                first = self._span(name, self._ranks.place.rank).start
                sections = self._sections(name) if origin.sections > 1 else [self._local(name)]
                for section, values in enumerate(sections):
                    for start in range(0, len(values), _RUN_VALUES):
                        run = buffer[: len(values) - start]
                        if name in self._moments:
                            origin.read(section, name, first + start, run)
                        else:
                            origin.files.load_run(origin.stored[name], first + start, run)
                        values[start : start + len(run)] = run
                advance(sections[0].nbytes)

    def _sections(self, name: str) -> list[torch.Tensor]:
        """Moments are made when they are first needed."""
        if self._moments.get(name) == []:
            self._moments[name] += [
                torch.zeros_like(self._local(name)) for _ in range(SECTIONS - 1)
            ]
        return [self._local(name), *self._moments.get(name, ())]

    def _chunks(self, batch: TrainBatch) -> list[MicroBatch]:
        """Every rank must make as many calls, so one with fewer rows adds some that have nothing to learn."""
        rows = self._plan.layout.chunk_rows * self._plan.rows_per_row(batch.labels.shape[1])
        chunks = batch.chunks(rows, self._device)
        return chunks + [MicroBatch.blank(self._device)] * (
            max(self._ranks.gather(len(chunks))) - len(chunks)
        )

    def gradients(
        self, batch: TrainBatch, weight: float, seed: int, poll: Callable[[], None]
    ) -> tuple[float, float]:
        self._objective.train()
        self._objective.zero_grad()
        place, losses = self._ranks.place, []
        for chunk in self._chunks(batch):
            poll()
            seed_dropout(self._device, seed, place.rank, chunk.first_row)
            with torch.enable_grad():
                loss = self._objective(chunk)
                loss.backward(
                    torch.full_like(loss, weight * place.world_size)
                )  # FSDP2 averages over the ranks
            losses.append(loss.detach())
        squares = [sum_of_squares(gradient) for _, gradient in self._gradients()]
        return float(torch.stack(losses).double().sum()), float(torch.stack(squares).sum())

    def _gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        found = ((name, self._shards[name].grad) for name in self._moments)
        return (
            (name, gradient.to_local().view(-1)) for name, gradient in found if gradient is not None
        )

    @torch.no_grad()
    def loss(self, batch: TrainBatch, poll: Callable[[], None]) -> float:
        self._objective.eval()
        loss = 0.0
        for chunk in self._chunks(batch):
            poll()
            loss += float(self._objective(chunk))
            self._objective.reshard()
        return loss

    @torch.no_grad()
    def update(self, update: AdamWStep) -> None:
        for name, gradient in self._gradients():
            if len(gradient):
                master, first, second = self._sections(name)
                update.apply(master, first, second, gradient, decays=self._shards[name].ndim > 1)

    def masters(self) -> Iterator[TensorValues]:
        place, buffer = self._ranks.place, torch.empty(_RUN_VALUES, device=self._device)
        for name in self._moments:
            for rank in range(place.world_size):
                span = self._span(name, rank)
                for first in span[::_RUN_VALUES]:
                    run = buffer[: span.stop - first]
                    if rank == place.rank:
                        run.copy_(self._local(name)[first - span.start :][: len(run)])
                    dist.broadcast(run, rank)
                    if place.rank == 0:
                        yield TensorValues(name, first, run.cpu())

    def write_state(self, path: Path) -> tuple[list[StateEntry], int]:
        entries, position = [], 0
        for name in self._moments:
            span = self._span(name, self._ranks.place.rank)
            entries += [StateEntry(name, span.start, len(span), position)] * bool(span)
            position += len(span)
        with closing(ScratchFile(path.parent, SECTIONS * 4 * position, name=path.name)) as file:
            for entry in entries:
                for section, values in enumerate(self._sections(entry.name)):
                    for start in range(0, len(values), _RUN_VALUES):
                        run = values[start : start + _RUN_VALUES].cpu().view(torch.uint8)
                        file.write(4 * (section * position + entry.position + start), run)
            file.flush()
        return entries, position

    def disk_bytes(self) -> int:
        return 0

    def close(self) -> None:
        del self._objective, self._shards, self._moments
        gc.collect()
        if self._gpu:
            self._gpu.release()
