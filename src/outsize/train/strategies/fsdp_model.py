"""Wraps a model and its loss in FSDP2, with each block recomputed in the backward pass."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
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

from outsize.errors import InputError
from outsize.model.meta_model import MetaModel
from outsize.model.ops import WeightHooks, WeightProxy
from outsize.model.training_model import TrainingModel
from outsize.train.delta_rule import use_our_delta_rule
from outsize.train.experts import use_training_experts
from outsize.train.linear_ops import LinearOps
from outsize.train.loss import LMHead, TableRows, row_losses
from outsize.train.strategy import MicroBatch
from outsize.train.unit_layout import Unit
from outsize.train.units import Units

_HEAD_PART_ROWS = 8192


class _GatheredHead:
    """The head's weight while FSDP2 has it gathered, served to the loss in parts.

    Each part's gradient is summed in float32 and then rounded, so the whole is never in float32.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight
        self._gradient: torch.Tensor | None = None

    def parts(self, backward: bool) -> Iterator[TableRows]:
        """Yield the weight's rows in order, and collect their gradients in a backward pass."""
        if backward and self._weight.requires_grad:
            self._gradient = torch.empty_like(self._weight)
        for first_row in range(0, len(self._weight), _HEAD_PART_ROWS):
            rows = slice(first_row, first_row + _HEAD_PART_ROWS)
            weight = self._weight.detach()[rows]
            if self._gradient is None:
                yield TableRows(first_row, weight, gradient=None)
            else:
                part_gradient = torch.zeros_like(weight, dtype=torch.float32)
                yield TableRows(first_row, weight, part_gradient)
                self._gradient[rows] = part_gradient

    def take_gradient(self) -> torch.Tensor | None:
        """Return the weight's gradient, if it is trained, and keep no reference to it."""
        gradient = self._gradient
        self._gradient = None
        return gradient


class _PlainWeights(WeightHooks):
    """The hooks of a model that holds real tensors, and so needs only its routes counted."""

    def linear(self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None) -> NoReturn:
        raise AssertionError("a sharded model has no proxies")

    def lookup(self, ids: torch.Tensor, weight: WeightProxy) -> NoReturn:
        raise AssertionError("a sharded model has no proxies")

    def route(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        return torch.bincount(choices.flatten()).tolist()


class _ModelWithLoss(nn.Module):
    """FSDP2's root module. The loss is inside it, so that the head is whole while it is needed."""

    def __init__(self, training_model: TrainingModel) -> None:
        super().__init__()
        self.model = training_model.meta_model.model
        self._training_model = training_model

    def forward(self, micro_batch: MicroBatch) -> torch.Tensor:
        """Return the summed cross-entropy of each of the micro-batch's rows."""
        logits = self._training_model.forward(micro_batch.input_ids)
        head_module = self._training_model.head
        weight = head_module.weight
        gathered = _GatheredHead(weight)
        head = LMHead(
            parts=gathered.parts,
            linear_ops=LinearOps(kernels=None),
            on_gpu=weight.is_cuda,
            is_frozen=not weight.requires_grad,
            take_gradient=gathered.take_gradient,
        )
        return row_losses(head, weight, head_module.bias, [micro_batch], [logits])


def shard_model(
    units: Units,
    training_model: TrainingModel,
    *,
    device: torch.device,
    world_size: int,
    offloaded: Collection[Unit],
) -> nn.Module:
    """Shard a model that is on the meta device, and allocate this rank's shards without values.

    Return a module that takes a micro-batch and gives its rows' losses. The shards of `offloaded`
    units are kept in RAM, and all that is outside the blocks goes where the outer unit does. What
    text never passes through, such as a vision tower, stays unloaded.
    """
    meta_model = training_model.meta_model
    sharded = _install_parameters(units, meta_model)
    if device.type == "cpu":
        use_our_delta_rule(meta_model.model)
    if units.lora and units.lora.stacks:  # transformers' own experts would ignore the adapter.
        _PlainWeights().attach(meta_model.model)
        use_training_experts(meta_model.model)
    root = _ModelWithLoss(training_model)
    shard = partial(
        fully_shard,
        mesh=init_device_mesh(device.type, (world_size,)),
        mp_policy=MixedPrecisionPolicy(
            param_dtype=units.traced_model.dtype,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        ),
    )
    unloaded = set(root.parameters()) - set(sharded.values())
    # These belong to the root, even if a block uses one, as when several blocks share it.
    outer = {sharded[member.name] for member in units.outer.members}
    for name, unit in units.blocks.items():
        block = meta_model.blocks[name]
        block.forward = partial(_recomputed, block.forward)
        shard(block, ignored_params=unloaded | outer, offload_policy=_policy(unit in offloaded))
    shard(root, ignored_params=unloaded, offload_policy=_policy(units.outer in offloaded))

    shard_devices = {}
    for unit in units.all:
        for member in unit.members:
            param_ref = meta_model.places[member.name]
            parameter = getattr(param_ref.module, param_ref.attribute)
            shard_devices[id(parameter)] = torch.device("cpu") if unit in offloaded else device
    root._apply(partial(_allocate_if_shard, shard_devices))  # type: ignore[no-untyped-call]
    return root


def _policy(is_offloaded: bool) -> OffloadPolicy:
    # Nothing is pinned, because torch would round each pinned tensor up to a power of two.
    return CPUOffloadPolicy(pin_memory=False) if is_offloaded else OffloadPolicy()


def _install_parameters(units: Units, meta_model: MetaModel) -> dict[str, nn.Parameter]:
    """Put a new meta parameter in the model for each weight in a unit, and return them by name.

    The trained ones are the master weights, in float32.
    """
    parameters = {}
    for name in units.member_names:
        meta = meta_model.places[name].meta
        if meta.ndim == 0:
            raise InputError(f"FSDP2 cannot shard {name}, which is a single number. Use --ranks 1.")
        is_trained = name in units.trained
        parameter = nn.Parameter(meta.float() if is_trained else meta, requires_grad=is_trained)
        for alias in units.ties[name]:
            meta_model.places[alias].put(parameter)
        parameters[name] = parameter
    return parameters


def _allocate_if_shard(devices: Mapping[int, torch.device], tensor: torch.Tensor) -> torch.Tensor:
    """Give a shard its memory, on the device that `devices` has for its `id`."""
    if not isinstance(tensor, DTensor):
        return tensor
    return torch.empty_like(tensor, device=devices[id(tensor)])


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a block's forward with activation checkpointing."""
    output = checkpoint(forward, *args, use_reentrant=False, **kwargs)
    return tree_map_only(torch.Tensor, _clone_if_view, output)


def _clone_if_view(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a view, which would lose FSDP2's hook on it if the model changed it in place."""
    return tensor.clone() if tensor._is_view() else tensor
