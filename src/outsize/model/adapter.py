"""Reads a LoRA adapter in PEFT's format."""

import math
import re
from collections.abc import Collection
from typing import Any

import torch
from transformers import PreTrainedConfig

from outsize.checkpoint.source import CheckpointSource, read_json
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError
from outsize.model import expert_lora
from outsize.model.adapter_names import find_names
from outsize.model.lora import Lora, LoraWeights
from outsize.model.meta_model import MetaModel

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""What PEFT puts before the name that a tensor has in the model."""

_PICKLED_WEIGHTS_FILE = "adapter_model.bin"
_DEFAULTS = {"lora_alpha": 8, "r": 8}  # PEFT's
_PATTERN_SETTINGS = {"lora_alpha": "alpha_pattern", "r": "rank_pattern"}
_FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# These change the model in ways that the tensors' names do not show.
_UNSUPPORTED_SETTINGS = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "kasa_config",
    "use_bdlora",
)
_INITS_THAT_KEEP_THE_BASE = (
    "true",
    "false",
    "none",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)
"""Others, such as PiSSA, take the adapter's first values out of the model's own weights."""


class Adapter:
    """A PEFT adapter that has been checked, and downloaded if it is on the hub.

    Its layers get the names that they have in the model of `config`.
    """

    def __init__(self, source: CheckpointSource, config: PreTrainedConfig) -> None:
        self._name = source.name
        weights_file = _find_weights_file(source)
        self._config = read_json(source.path / CONFIG_FILE)
        self._check_settings()
        source.choose(weights_file)
        source.download()
        self.index = {key.removeprefix(PREFIX): stored for key, stored in source.index().items()}
        """Its tensors, by the names that they have in the model."""
        if not self.index:
            raise InputError(f"{source.path / weights_file} holds no tensors.")
        modules = dict(self._describe_factor(key, stored) for key, stored in self.index.items())
        stacks = {}
        for stack, module in self._find_stacks(modules).items():
            del modules[module]
            stacks[stack] = self._take_stack(stack, module)
        self.lora = self._rename(Lora(modules, stacks), config)

    def _rename(self, lora: Lora, config: PreTrainedConfig) -> Lora:
        """Return `lora` under the model's own names, and give `index` those too."""
        weights = [f"{module}.weight" for module in lora.modules]
        names = find_names(MetaModel(config, torch.float32).model, [*weights, *lora.stacks])
        modules = {}
        stacks = {}
        new_keys = {}
        for module, lora_weights in lora.modules.items():
            if name := names[f"{module}.weight"]:
                new_module = name.removesuffix(".weight")
                modules[new_module] = lora_weights
                for suffix in (".lora_A.weight", ".lora_B.weight"):
                    new_keys[module + suffix] = new_module + suffix
        for stack, lora_weights in lora.stacks.items():
            if name := names[stack]:
                stacks[name] = lora_weights
                for factor in "AB":
                    new_key = expert_lora.factor_name(name, factor)
                    new_keys[expert_lora.factor_name(stack, factor)] = new_key
        self.index = {
            new_keys[key]: stored for key, stored in self.index.items() if key in new_keys
        }
        return Lora(modules, stacks)

    def _check_settings(self) -> None:
        config = self._config
        if str(config.get("peft_type", "LORA")).upper() != "LORA":
            raise InputError(
                f"{self._name} is a {config['peft_type']} adapter, and outsize reads LoRA."
            )
        unsupported = [name for name in _UNSUPPORTED_SETTINGS if config.get(name)]
        if str(config.get("init_lora_weights")).lower() not in _INITS_THAT_KEEP_THE_BASE:
            unsupported.append("init_lora_weights")
        if unsupported:
            name = unsupported[0]
            raise InputError(
                f"{self._name} sets {name} to {config[name]}, and outsize reads plain LoRA."
            )

    def _describe_factor(self, key: str, stored: StoredTensor) -> tuple[str, LoraWeights]:
        """Return the layer that one of the adapter's tensors changes, with its rank and scale."""
        match = _FACTOR_KEY.fullmatch(key)
        if not match or len(stored.shape) != 2 or 0 in stored.shape:
            raise InputError(
                f"{self._name} holds {key}. outsize reads adapters of plain LoRA on linear layers."
            )
        rank = stored.shape[0] if match["factor"] == "A" else stored.shape[1]
        module = match["module"]
        return module, self._weights_of(module, rank)

    def _weights_of(self, name: str, rank: int) -> LoraWeights:
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        return LoraWeights(rank, self._setting_of(name, "lora_alpha") / divisor)

    def _find_stacks(self, modules: Collection[str]) -> dict[str, str]:
        """Return the stacks of experts that the config targets, each with its module in PEFT."""
        targets = self._config.get("target_parameters") or []
        if not isinstance(targets, list) or not all(
            str(target).rpartition(".")[2] in expert_lora.STACK_NAMES for target in targets
        ):
            raise InputError(
                f"{self._name} sets target_parameters to {targets}, and outsize reads only "
                f"those of experts: {', '.join(expert_lora.STACK_NAMES)}."
            )
        suffixes = tuple(f".{target}" for target in targets)
        stacks = [
            f"{module}.{attribute}"
            for module in modules
            for attribute in expert_lora.STACK_NAMES
            if module.endswith("experts") and f".{module}.{attribute}".endswith(suffixes)
        ]
        peft_modules = expert_lora.peft_modules(stacks)
        for stack, module in peft_modules.items():
            if module not in modules:
                raise InputError(f"{self._name} targets {stack}, and holds no tensors for it.")
        return peft_modules

    def _take_stack(self, stack: str, module: str) -> LoraWeights:
        """Give a stack's factors, which PEFT stores under `module`, their names and shapes here."""
        rank = int(self._setting_of(stack, "r"))
        for factor, rank_dim in (("A", 0), ("B", 1)):
            key = f"{module}.lora_{factor}.weight"
            matrix = self.index.pop(key, None)
            if matrix is None or rank < 1 or matrix.shape[rank_dim] % rank:
                raise InputError(f"{self._name} has no {key} of rank {rank} for each expert.")
            name = expert_lora.factor_name(stack, factor)
            self.index[name] = expert_lora.as_stack(factor, matrix, rank)
        return self._weights_of(stack, rank)

    def _setting_of(self, name: str, setting: str) -> float:
        """Return a layer's `lora_alpha` or `r`: its first matching pattern's, or the adapter's."""
        value: Any = self._config.get(setting, _DEFAULTS[setting])
        patterns = _PATTERN_SETTINGS[setting]
        try:
            for pattern, own_value in (self._config.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", name):
                    value = own_value
                    break
        except (AttributeError, re.error):
            raise InputError(
                f"The {patterns} in the {CONFIG_FILE} of {self._name} is not valid."
            ) from None
        if type(value) not in (int, float) or not math.isfinite(value):
            raise InputError(
                f"The {CONFIG_FILE} of {self._name} has a {setting} of {value!r}, "
                "which is no number."
            )
        return float(value)


def _find_weights_file(source: CheckpointSource) -> str:
    """Return the name of the adapter's weights. Raise if they or its config are missing."""
    names = source.names()
    weights_files = [name for name in (WEIGHTS_FILE, _PICKLED_WEIGHTS_FILE) if name in names]
    if not weights_files:
        raise InputError(f"{source.name} is not a PEFT adapter: it has no {WEIGHTS_FILE}.")
    if CONFIG_FILE not in names:
        raise InputError(f"{source.name} is not a PEFT adapter: it has no {CONFIG_FILE}.")
    return weights_files[0]
