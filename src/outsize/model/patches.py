"""Every patch of transformers: its registries, its private switches, and its functions' globals.

Look here first when transformers is upgraded. Callers pass in the functions to install. Other
modules only wrap or replace the `forward` of a module in a model that we built ourselves.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, masking_utils
from transformers.initialization import TORCH_INIT_FUNCTIONS
from transformers.integrations.moe import ExpertsInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward, use_gqa_in_sdpa

_IMPLEMENTATION_NAME = "outsize"
_REPEATING_SDPA_NAME = "outsize_repeating_sdpa"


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


def with_eager_attention(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of a config that names transformers' plain attention."""
    config = copy.copy(config)
    config._attn_implementation_internal = "eager"
    return config


def mask_rule_on_cpu(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Return a mask's rule for positions on the CPU.

    The rule of chunked attention holds each row's padding on the model's device. We never pad.
    """
    maker, _, _ = rule.__qualname__.partition(".")
    if maker == "and_masks":
        rules = inspect.getclosurevars(rule).nonlocals["mask_functions"]
        return masking_utils.and_masks(*map(mask_rule_on_cpu, rules))
    if maker == "chunked_overlay":
        chunk_size = inspect.getclosurevars(rule).nonlocals["chunk_size"]
        return masking_utils.chunked_overlay(chunk_size, torch.zeros(1, dtype=torch.long))
    return rule


def repeat_keys_for_sdpa(model: nn.Module) -> None:
    """Have SDPA get a key for each head, on a GPU where flash attention cannot run.

    No other fused kernel takes grouped heads, so torch would build whole matrices of scores.
    """

    def use_gqa(mask: torch.Tensor | None, key: torch.Tensor, value: torch.Tensor) -> bool:
        has_flash = key.itemsize == 2 and torch.cuda.get_device_capability(key.device) >= (8, 0)
        return has_flash and use_gqa_in_sdpa(mask, key, value)

    attention: Any = sdpa_attention_forward
    repeating = with_global_replaced(attention, "use_gqa_in_sdpa", use_gqa)
    AttentionInterface.register(_REPEATING_SDPA_NAME, repeating)
    AttentionMaskInterface.register(_REPEATING_SDPA_NAME, masking_utils.sdpa_mask)
    for module in model.modules():
        config = module.__dict__.get("config")
        is_grouped = module.__dict__.get("num_key_value_groups", 1) != 1
        if is_grouped and config and config._attn_implementation == "sdpa":
            config._attn_implementation_internal = _REPEATING_SDPA_NAME


def ignore_optional_packages(model: nn.Module) -> None:
    """Keep transformers from handing a GPU's tensors to `fla`, `mamba_ssm` or `causal_conv1d`.

    Tracing runs on the CPU, so it cannot count their memory. This holds for the whole process.
    """
    for module_name in {type(module).__module__ for module in model.modules()}:
        for function in vars(sys.modules[module_name]).values():
            if isinstance(function, nn.Module):  # The `kernels` package has wrapped it.
                function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
            if type(function) is FunctionType and function.__closure__:
                cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
                if "supported_devices" in cells and cells["supported_devices"].cell_contents:
                    cells["supported_devices"].cell_contents = ()


def set_experts(
    model: nn.Module, experts_forward: Callable[..., Any], name: str = _IMPLEMENTATION_NAME
) -> None:
    """Have every mixture of experts in `model` run through the function that is called `name`."""
    ExpertsInterface.register(name, experts_forward)
    for config in module_configs(model):
        config._experts_implementation_internal = name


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


def replace_functions(
    module: nn.Module, functions: Mapping[str, object], method: str = "forward"
) -> None:
    """Have a module's method find `functions` under those of their names that it calls."""
    original = inspect.unwrap(getattr(type(module), method))
    patched = original
    for name in functions.keys() & original.__code__.co_names:
        patched = with_global_replaced(patched, name, functions[name])
    if patched is not original:
        setattr(module, method, partial(patched, module))


def function_beside(module: nn.Module, name: str) -> Any:
    """Return a function of the file that defines a module's class."""
    return getattr(sys.modules[type(module).__module__], name)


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
