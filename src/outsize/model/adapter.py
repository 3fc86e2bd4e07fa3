"""Reads a LoRA adapter in PEFT's format."""

import math
import re
from typing import Any

from outsize.checkpoint.source import CheckpointSource, read_json
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError
from outsize.model.lora import Lora, LoraWeights

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""What PEFT puts before the name that a tensor has in the model."""

_PICKLED_WEIGHTS_FILE = "adapter_model.bin"
_DEFAULT_ALPHA = 8  # PEFT's
_FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# These change the model in ways that the tensors' names do not show.
_UNSUPPORTED_SETTINGS = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)
_INITS_THAT_CHANGE_THE_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga")


class Adapter:
    """A PEFT adapter that has been checked, and downloaded if it is on the hub."""

    def __init__(self, source: CheckpointSource) -> None:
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
        self.lora = Lora(modules)

    def _check_settings(self) -> None:
        config = self._config
        if str(config.get("peft_type", "LORA")).upper() != "LORA":
            raise InputError(
                f"{self._name} is a {config['peft_type']} adapter, and outsize reads LoRA."
            )
        unsupported = [name for name in _UNSUPPORTED_SETTINGS if config.get(name)]
        if _INITS_THAT_CHANGE_THE_BASE.match(str(config.get("init_lora_weights"))):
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
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        module = match["module"]
        return module, LoraWeights(rank, self._alpha_of(module) / divisor)

    def _alpha_of(self, module: str) -> float:
        """Return a layer's alpha: that of the first pattern that matches it, or the adapter's."""
        alpha: Any = self._config.get("lora_alpha", _DEFAULT_ALPHA)
        try:
            for pattern, own_alpha in (self._config.get("alpha_pattern") or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    alpha = own_alpha
                    break
        except (AttributeError, re.error):
            raise InputError(
                f"The alpha_pattern in the {CONFIG_FILE} of {self._name} is not valid."
            ) from None
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise InputError(
                f"The {CONFIG_FILE} of {self._name} has a lora_alpha of {alpha!r}, "
                "which is no number."
            )
        return float(alpha)


def _find_weights_file(source: CheckpointSource) -> str:
    """Return the name of the adapter's weights. Raise if they or its config are missing."""
    names = source.names()
    weights_files = [name for name in (WEIGHTS_FILE, _PICKLED_WEIGHTS_FILE) if name in names]
    if not weights_files:
        raise InputError(f"{source.name} is not a PEFT adapter: it has no {WEIGHTS_FILE}.")
    if CONFIG_FILE not in names:
        raise InputError(f"{source.name} is not a PEFT adapter: it has no {CONFIG_FILE}.")
    return weights_files[0]
