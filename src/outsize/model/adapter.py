"""Reads a LoRA adapter in PEFT's format."""

import math
import re
from typing import Any

from outsize.checkpoint.source import CheckpointSource, read_json
from outsize.errors import InputError
from outsize.model.lora import Lora, LoraWeights

CONFIG_FILE, WEIGHTS_FILE, PREFIX = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "base_model.model.",
)
_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
# These change the model in ways that the tensors' names do not show.
_UNREAD_SETTINGS = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga")


class Adapter:
    def __init__(self, source: CheckpointSource) -> None:
        names, self._name = source.names(), source.name
        file = next((name for name in (WEIGHTS_FILE, "adapter_model.bin") if name in names), None)
        if CONFIG_FILE not in names or not file:
            raise InputError(
                f"{source.name} is not a PEFT adapter: it has no {CONFIG_FILE if file else WEIGHTS_FILE}."
            )
        self._config = read_json(source.path / CONFIG_FILE)
        self._check_settings()
        source.choose(file)
        source.download()
        self.index = {key.removeprefix(PREFIX): stored for key, stored in source.index().items()}
        """Its tensors, by the names that they have in the model."""
        modules = {}
        for key, stored in self.index.items():
            if not (match := _FACTOR.fullmatch(key)) or len(stored.shape) != 2 or 0 in stored.shape:
                raise InputError(
                    f"{source.name} holds {key}. outsize reads adapters of plain LoRA on linear layers."
                )
            rank = stored.shape[key.endswith("B.weight")]
            divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
            modules[match[1]] = LoraWeights(rank, self._alpha(match[1]) / divisor)
        if not modules:
            raise InputError(f"{source.path / file} holds no tensors.")
        self.lora = Lora(modules)

    def _check_settings(self) -> None:
        config = self._config
        if str(config.get("peft_type", "LORA")).upper() != "LORA":
            raise InputError(
                f"{self._name} is a {config['peft_type']} adapter, and outsize reads LoRA."
            )
        unread = [name for name in _UNREAD_SETTINGS if config.get(name)]
        unread += ["init_lora_weights"] * bool(
            _CHANGES_THE_BASE.match(str(config.get("init_lora_weights")))
        )
        if unread:
            raise InputError(
                f"{self._name} sets {unread[0]} to {config[unread[0]]}, and outsize reads plain LoRA."
            )

    def _alpha(self, module: str) -> float:
        alpha: Any = self._config.get("lora_alpha", 8)
        try:
            patterns = (self._config.get("alpha_pattern") or {}).items()
            alpha = next(
                (own for key, own in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), alpha
            )
        except (AttributeError, re.error):
            raise InputError(
                f"The alpha_pattern in the {CONFIG_FILE} of {self._name} is not valid."
            ) from None
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise InputError(
                f"The {CONFIG_FILE} of {self._name} has a lora_alpha of {alpha!r}, which is no number."
            )
        return float(alpha)
