"""Writes the trained model as transformers or PEFT would, a few MiB at a time."""

import json
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outsize.checkpoint.atomic_io import copy_files, sync_folder, write_json, writing
from outsize.checkpoint.safetensors_writer import SafetensorsWriter
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model import adapter
from outsize.model.lora import linear_modules
from outsize.model.meta_model import MetaModel
from outsize.model.saving import SIDE_FILES, as_stored, labelled, meta, saved_config
from outsize.model.weight_mapping import match_tensors
from outsize.train.initial_state import InitialState
from outsize.train.setup import TrainSetup
from outsize.train.strategy import TensorValues

DRAFT_FOLDER = ".partial"
_RUN_VALUES = 1 << 18


def export(
    setup: TrainSetup, origin: InitialState, masters: Iterator[TensorValues], folder: Path
) -> None:
    """The config goes first and comes back last, so a folder that loads is whole."""
    draft, meta_model = folder / DRAFT_FOLDER, setup.units.new_student().meta_model
    with writing(folder):
        draft.mkdir()
        try:
            if setup.units.lora:
                config_name, config = (
                    adapter.CONFIG_FILE,
                    _write_adapter(setup, meta_model, masters, draft),
                )
            else:
                config_name, config = (
                    "config.json",
                    _write_model(setup, origin, meta_model, masters, draft),
                )
            setup.tokenizer.save(draft)
            earlier = (
                "config.json",
                adapter.CONFIG_FILE,
                adapter.WEIGHTS_FILE,
                "model*.safetensors*",
            )
            for path in [path for pattern in earlier for path in folder.glob(pattern)]:
                path.unlink()
            for path in list(draft.iterdir()):
                path.replace(folder / path.name)
            write_json(folder / config_name, config, 2)
            sync_folder(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _write_adapter(
    setup: TrainSetup, meta_model: MetaModel, masters: Iterator[TensorValues], folder: Path
) -> dict[str, Any]:
    units, train_config, source = setup.units, setup.train_config, setup.bundle.source
    assert units.lora
    tensors = {
        adapter.PREFIX + name: meta(shape, torch.float32) for name, shape in units.trained.items()
    }
    with SafetensorsWriter(folder, tensors, adapter.WEIGHTS_FILE) as writer:
        for name, first, values in masters:
            writer.write_run(writer.index[adapter.PREFIX + name], first, values)
    # PEFT matches a name's end, so a short one will do unless a module that we left alone has it too.
    others = {
        n.rpartition(".")[2]
        for n, _ in meta_model.model.named_modules()
        if n not in units.lora.modules
    }
    targets = {
        name if (short := name.rpartition(".")[2]) in others else short
        for name in units.lora.modules
    }
    linears = linear_modules(meta_model.model)
    given = Path(source.name)  # a GGUF file is the whole model, and its folder may hold others
    local = source.path / given.name if given.suffix == ".gguf" else source.path
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(local) if given.exists() else source.name,
        "r": train_config.lora,
        "lora_alpha": train_config.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(targets),
        "fan_in_fan_out": not any(
            isinstance(linears[name], torch.nn.Linear) for name in units.lora.modules
        ),
        "inference_mode": True,
    }


def _write_model(
    setup: TrainSetup,
    origin: InitialState,
    meta_model: MetaModel,
    masters: Iterator[TensorValues],
    folder: Path,
) -> dict[str, Any]:
    """In the names and layout of the source, so that whatever read that reads this. Untrained tensors are copied."""
    units, source = setup.units, setup.bundle.source
    aliases = [alias for name in units.trained for alias in units.ties[name]]

    def match(index: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        if origin.initializer:
            return {name: index[name] for name in units.trained}
        return match_tensors(meta_model, index, aliases, source.name)

    saved = {
        name: place.meta
        for name, place in meta_model.places.items()
        if place.is_saved and units.ties[name][0] == name
    }
    tensors = saved if origin.initializer else as_stored(origin.index)
    by_key = match(labelled(tensors))
    dtypes = {
        extent.file: meta_model.dtype_of(name)
        for name, stored in by_key.items()
        for extent in stored.extents
    }
    with SafetensorsWriter(
        folder, {key: tensor.to(dtypes.get(key)) for key, tensor in tensors.items()}
    ) as writer:
        places = match(writer.index)
        for name, first, values in masters:
            for stored in {places[alias] for alias in units.ties[name] if alias in places}:
                writer.write_run(stored, first, values)
        for key in tensors.keys() - dtypes.keys():
            if origin.initializer:
                read = partial(origin.initializer.read, key)
            else:
                read = partial(origin.files.load_run, origin.index[key])
            for first in range(0, tensors[key].numel(), _RUN_VALUES):
                values = torch.empty(
                    min(_RUN_VALUES, tensors[key].numel() - first), dtype=tensors[key].dtype
                )
                read(first, values)
                writer.write_run(writer.index[key], first, values)
    is_changed = origin.initializer and (setup.options.context or setup.options.tokenizer)
    copy_files(source.path, () if is_changed else SIDE_FILES, folder)
    config = (
        json.loads(setup.bundle.config.to_json_string(False))
        if is_changed
        else source.config_fields()
    )
    return saved_config(config, meta_model, units.traced_model.dtype)
