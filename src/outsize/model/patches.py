"""Every patch of transformers: its registries, its private switches, and its functions' globals.

Look here first when transformers is upgraded. Callers pass in the functions to install. Other
modules only wrap or replace the `forward` of a module in a model that we built ourselves.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.initialization import TORCH_INIT_FUNCTIONS
from transformers.integrations.moe import ExpertsInterface

_IMPLEMENTATION_NAME = "outsize"


def forget_implementations(config: PreTrainedConfig) -> None:
    """Clear a config's choice of attention and experts, which may name a kernel on the hub."""
    config._attn_implementation = None
    config._experts_implementation = None


def set_attention(
    model: nn.Module,
    attention: Callable[..., Any],
    make_mask: Callable[..., Any],
    mpt_forward: Callable[..., Any],
) -> None:
    """Have `model` build its masks with `make_mask`, and attend with `attention`.

    MPT predates the attention interface, so its attention modules get `mpt_forward` instead.
    """
    AttentionInterface.register(_IMPLEMENTATION_NAME, attention)
    AttentionMaskInterface.register(_IMPLEMENTATION_NAME, make_mask)
    for config in module_configs(model):
        config._attn_implementation_internal = _IMPLEMENTATION_NAME
    for module in model.modules():
        if type(module).__name__ == "MptAttention":
            module.forward = partial(mpt_forward, module)


def set_experts(model: nn.Module, experts_forward: Callable[..., Any]) -> None:
    """Have every mixture of experts in `model` run through `experts_forward`."""
    ExpertsInterface.register(_IMPLEMENTATION_NAME, experts_forward)
    for config in module_configs(model):
        config._experts_implementation_internal = _IMPLEMENTATION_NAME


def module_configs(model: nn.Module) -> Iterator[Any]:
    """Yield the config of each module that has one. The parts of a model may have their own."""
    for module in model.modules():
        if config := module.__dict__.get("config"):
            yield config


def mark_initialized(module: nn.Module, is_initialized: bool) -> None:
    """Say whether the model's `initialize_weights` is to skip this module."""
    module.__dict__["_is_hf_initialized"] = is_initialized


@contextmanager
def wrapping_init_function(name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send transformers' calls of a `torch.nn.init` function to `wrapper`, within the context.

    The wrapper is given the original function, and then the call's arguments.
    """
    functions: dict[str, Any] = TORCH_INIT_FUNCTIONS
    original = functions[name]
    functions[name] = partial(wrapper, original)
    try:
        yield
    finally:
        functions[name] = original


def with_global_replaced(function: FunctionType, name: str, value: object) -> FunctionType:
    """Return a copy of `function` that finds `value` under one of its global names.

    Its module stays as it is, so other users of transformers see no change.
    """
    patched = FunctionType(
        function.__code__,
        function.__globals__ | {name: value},
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    patched.__kwdefaults__ = function.__kwdefaults__
    return patched
