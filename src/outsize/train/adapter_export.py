"""Writes a trained adapter's weights and config as PEFT would."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from outsize.checkpoint.safetensors_writer import SafetensorsWriter
from outsize.model import adapter, expert_lora
from outsize.model.lora import Lora, linear_modules
from outsize.model.meta_model import MetaModel
from outsize.model.saving import meta
from outsize.train.config import TrainConfig
from outsize.train.strategy import TensorValues
from outsize.train.units import Units

# In a mixture, PEFT takes a bare name of these to mean the experts too, as in older checkpoints.
_EXPERT_LAYER_NAMES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def write_adapter_weights(units: Units, masters: Iterator[TensorValues], folder: Path) -> None:
    """Write the factors in float32, with those of experts flattened as PEFT has them."""
    lora = units.lora
    assert lora
    keys = {name: adapter.PREFIX + name for name in units.trained}
    shapes: dict[str, tuple[int, ...]] = dict(units.trained)
    for stack, module in expert_lora.peft_modules(lora.stacks).items():
        for factor in "AB":
            name = expert_lora.factor_name(stack, factor)
            keys[name] = f"{adapter.PREFIX}{module}.lora_{factor}.weight"
            shapes[name] = expert_lora.peft_shape(factor, units.trained[name])

    tensors = {key: meta(shapes[name], torch.float32) for name, key in keys.items()}
    with SafetensorsWriter(folder, tensors, adapter.WEIGHTS_FILE) as writer:
        targets = {name: writer.index[key] for name, key in keys.items()}
        for stack, weights in lora.stacks.items():
            for factor in "AB":
                name = expert_lora.factor_name(stack, factor)
                targets[name] = expert_lora.as_stack(factor, targets[name], weights.rank)
        for name, first, values in masters:
            writer.write_run(targets[name], first, values)


def adapter_config(
    lora: Lora, meta_model: MetaModel, train_config: TrainConfig, base_model_name: str
) -> dict[str, Any]:
    """Return the contents of PEFT's config file."""
    linears = linear_modules(meta_model.model)
    is_plain = [isinstance(linears[name], torch.nn.Linear) for name in lora.modules]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model_name,
        "r": train_config.lora,
        "lora_alpha": train_config.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(meta_model, lora),
        "fan_in_fan_out": bool(is_plain) and not any(is_plain),
        "inference_mode": True,
    }
    if lora.stacks:
        config["target_parameters"] = list(lora.stacks)
    return config


def _target_modules(meta_model: MetaModel, lora: Lora) -> list[str]:
    """Return the names by which PEFT finds the adapted modules, and no others.

    PEFT matches the end of a name, so the last part will do unless something else shares it.
    """
    model = meta_model.model
    shared_names = {
        _short_name(name) for name, _ in model.named_modules() if name not in lora.modules
    }
    if expert_lora.expert_stacks(model):
        shared_names.update(_EXPERT_LAYER_NAMES)
    targets = set()
    for name in lora.modules:
        short_name = _short_name(name)
        targets.add(name if short_name in shared_names else short_name)
    return sorted(targets)


def _short_name(module_name: str) -> str:
    return module_name.rpartition(".")[2]
