"""Writes the trained model as transformers or PEFT would, a few MiB at a time."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from outsize.checkpoint.atomic_io import copy_files, sync_folder, write_json, writing
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.safetensors_writer import SafetensorsWriter
from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model import adapter
from outsize.model.meta_model import MetaModel
from outsize.model.saving import SIDE_FILES, as_stored, labelled, saved_config
from outsize.model.weight_mapping import match_tensors
from outsize.train.adapter_export import adapter_config, write_adapter_weights
from outsize.train.initial_state import InitialState
from outsize.train.setup import TrainSetup
from outsize.train.strategy import TensorValues
from outsize.train.units import Units

STAGING_FOLDER = ".partial"
_MODEL_CONFIG_FILE = "config.json"
# The files of an earlier export, in the order in which they are removed.
_EARLIER_FILES = (
    _MODEL_CONFIG_FILE,
    adapter.CONFIG_FILE,
    adapter.WEIGHTS_FILE,
    "model*.safetensors*",
)
_COPY_VALUES = 1 << 18  # How many values of an untrained tensor are copied at a time.


def export(
    setup: TrainSetup,
    initial_state: InitialState,
    masters: Iterator[TensorValues],
    folder: Path,
) -> None:
    """Save the master weights in `folder`, as a PEFT adapter with LoRA and otherwise as a model.

    An earlier export there is replaced.
    """
    units = setup.units
    source = setup.bundle.source
    meta_model = units.build_model().meta_model
    staging = folder / STAGING_FOLDER
    with writing(folder):
        staging.mkdir()
        try:
            if units.lora:
                write_adapter_weights(units, masters, staging)
                config_file = adapter.CONFIG_FILE
                base_name = _base_model_name(source)
                config = adapter_config(units.lora, meta_model, setup.train_config, base_name)
            else:
                _write_model_weights(
                    units, meta_model, initial_state, masters, staging, source_name=source.name
                )
                config_file = _MODEL_CONFIG_FILE
                fields = _take_model_settings(setup, staging)
                config = saved_config(fields, meta_model, units.traced_model.dtype)
            setup.tokenizer.save(staging)
            _publish(staging, folder, config_file, config)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, folder: Path, config_file: str, config: Mapping[str, Any]) -> None:
    """Replace the export in `folder` with the staged files.

    The old config is removed first and the new one written last, so a folder that loads is whole.
    """
    for pattern in _EARLIER_FILES:
        for path in list(folder.glob(pattern)):
            path.unlink()
    for path in list(staging.iterdir()):
        path.replace(folder / path.name)
    write_json(folder / config_file, config, indent=2)
    sync_folder(folder)


def _base_model_name(source: CheckpointSource) -> str:
    """Return the hub id of the base model, or its path if it is local."""
    given = Path(source.name)
    if not given.exists():
        return source.name
    if given.is_file() and isinstance(source, GgufSource):  # Its folder may hold other models.
        return str(source.path / given.name)
    return str(source.path)


def _write_model_weights(
    units: Units,
    meta_model: MetaModel,
    initial_state: InitialState,
    masters: Iterator[TensorValues],
    folder: Path,
    source_name: str,
) -> None:
    """Write every tensor, trained or not.

    They keep the keys and layout of the source, so that whatever reads that reads this. A model
    that was trained from scratch has no source, and its keys are the parameters' own names.
    """
    from_scratch = initial_state.initializer is not None
    aliases = [alias for name in units.trained for alias in units.ties[name]]

    def locate_trained(index: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        if from_scratch:
            return {name: index[name] for name in units.trained}
        return match_tensors(meta_model, index, aliases, source_name)

    tensors = _own_tensors(units, meta_model) if from_scratch else as_stored(initial_state.index)
    trained_dtypes = {}
    for name, stored in locate_trained(labelled(tensors)).items():
        for extent in stored.extents:
            key = extent.file  # `labelled` puts each tensor's key there.
            trained_dtypes[key] = meta_model.dtype_of(name)
    saved_tensors = {key: tensor.to(trained_dtypes.get(key)) for key, tensor in tensors.items()}

    with SafetensorsWriter(folder, saved_tensors) as writer:
        targets = locate_trained(writer.index)
        for name, first, values in masters:
            for target in {targets[alias] for alias in units.ties[name] if alias in targets}:
                writer.write_run(target, first, values)
        for key in tensors.keys() - trained_dtypes.keys():
            _copy_untrained(key, tensors[key], initial_state, writer)


def _own_tensors(units: Units, meta_model: MetaModel) -> dict[str, torch.Tensor]:
    """Return a meta tensor for each entry of the model's state dict, with tied ones only once."""
    return {
        name: param_ref.meta
        for name, param_ref in meta_model.places.items()
        if param_ref.is_saved and units.canonical_name(name) == name
    }


def _copy_untrained(
    key: str, tensor: torch.Tensor, initial_state: InitialState, writer: SafetensorsWriter
) -> None:
    """Write a tensor's initial values. `tensor` gives only its size and dtype."""
    for first in range(0, tensor.numel(), _COPY_VALUES):
        values = torch.empty(min(_COPY_VALUES, tensor.numel() - first), dtype=tensor.dtype)
        initial_state.read_untrained(key, first, values)
        writer.write_run(writer.index[key], first, values)


def _take_model_settings(setup: TrainSetup, folder: Path) -> Mapping[str, Any]:
    """Return the fields of the model's config, and copy its other settings files into `folder`.

    A new model with a context or tokenizer of its own has outgrown the source's files.
    """
    options = setup.options
    if setup.initializer and (options.context or options.tokenizer):
        fields: dict[str, Any] = json.loads(setup.bundle.config.to_json_string(use_diff=False))
        return fields
    copy_files(setup.bundle.source.path, SIDE_FILES, folder)
    return setup.bundle.source.config_fields()
