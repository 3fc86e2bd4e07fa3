"""Puts real weights, pages and kernels behind a blueprint's seams."""

from collections.abc import Sequence
from typing import Any

import torch

from outsize.checkpoint.files import Files
from outsize.kernels.base import Kernels, Scoring
from outsize.kernels.compiled import CompiledKernels
from outsize.memory.pages import PagePool
from outsize.memory.weights import Weights
from outsize.model import shortcuts
from outsize.model.attention import Mask
from outsize.model.blueprint import Blueprint
from outsize.model.network import Network
from outsize.model.seams import Handle, Seams
from outsize.model.skeleton import Skeleton


class LoadedSeams(Seams):
    def __init__(self, blueprint: Blueprint, weights: Weights, pages: PagePool | None, kernels: Kernels) -> None:
        self._matrices, self._weights, self._pages, self._kernels = blueprint.matrices, weights, pages, kernels

    def linear(self, x: torch.Tensor, weight: Handle, bias: torch.Tensor | None) -> torch.Tensor:
        return self._weights.linear(x, self._matrices[weight.name][weight.expert], weight.transposed, bias)

    def lookup(self, ids: torch.Tensor, weight: Handle) -> torch.Tensor:
        return self._weights.lookup(ids, self._matrices[weight.name][weight.expert], weight.dtype)

    def route(self, choices: torch.Tensor, weights: Sequence[Handle]) -> list[int]:
        num_experts = weights[0].shape[0] if weights else None
        counts: list[int] = torch.bincount(choices.flatten(), minlength=num_experts or 0)[:num_experts].tolist()
        idle = [self._matrices[w.name][expert] for expert, count in enumerate(counts) if not count for w in weights]
        self._weights.skip(idle)
        return counts

    def append(self, layer: int, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> Any:
        assert self._pages
        key_pool, value_pool = self._pages.layers[layer]
        return key_pool.index_copy_(1, slots, keys), value_pool.index_copy_(1, slots, values.to(keys.dtype))

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: Mask, scoring: Scoring,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:  # fmt: skip
        visibility = mask.visibility(self.chunk, None if self._pages else keys.shape[1])
        return self._kernels.attend(queries, keys, values, visibility, scoring, log_sums)


def load_network(
    blueprint: Blueprint, files: Files, weights: Weights, pages: PagePool | None, kernels: Kernels, device: torch.device
) -> Network:
    skeleton = Skeleton(blueprint.config, blueprint.dtype)
    _load_whole_tensors(skeleton, blueprint, files, device)
    network = Network(
        skeleton, blueprint.route, LoadedSeams(blueprint, weights, pages, kernels), blueprint.streamed, device
    )
    shortcuts.call_linears_directly(skeleton.model, weights, blueprint.matrices)
    if isinstance(kernels, CompiledKernels):
        shortcuts.fuse(skeleton.model, kernels)
    return network


def _load_whole_tensors(skeleton: Skeleton, blueprint: Blueprint, files: Files, device: torch.device) -> None:
    """The model's own initialiser fills in what no checkpoint holds, such as RoPE's frequencies."""
    tensors = {
        name: torch.zeros(skeleton.places[name].meta.shape, dtype=skeleton.dtype_of(name), device=device)
        for name in blueprint.whole
    }
    unsaved = [name for name in tensors if name not in blueprint.stored]
    for name in unsaved:
        skeleton.places[name].put(tensors[name])
    owners = {skeleton.places[name].module for name in unsaved}
    for module in skeleton.model.modules():  # running the initialiser on meta tensors would only take time
        module.__dict__["_is_hf_initialized"] = bool(module._parameters) and module not in owners
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        skeleton.model.initialize_weights()
    for name, tensor in tensors.items():
        if name in blueprint.stored:
            files.load(blueprint.stored[name], tensor)
            skeleton.places[name].put(tensor)
