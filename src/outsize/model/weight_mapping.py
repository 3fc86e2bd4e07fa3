"""Matches a checkpoint's tensors to a model's parameters by transformers' own rules, without reading any."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError, first_line
from outsize.model.meta_model import MetaModel


def match_tensors(
    meta_model: MetaModel,
    index: Mapping[str, StoredTensor],
    needed: Collection[str],
    model_name: str,
) -> dict[str, StoredTensor]:
    """The stored form of each needed parameter and saved buffer, with its shape checked."""
    found, ties = _convert(meta_model, index, model_name), meta_model.ties()
    optional = meta_model.model._keys_to_ignore_on_load_missing or ()
    matched, missing = {}, []
    for name in needed:
        place = meta_model.places[name]
        if not place.is_saved:
            continue
        stored = next((found[alias] for alias in (name, *ties[name]) if alias in found), None)
        if stored is None:
            if place.is_parameter or not any(re.search(pattern, name) for pattern in optional):
                missing.append(name)
            continue
        if isinstance(place.module, Conv1D) and _was_made_linear(stored):
            stored = stored.transpose(0, 1)
        if stored.shape != tuple(place.meta.shape):
            raise InputError(
                f"{name} has shape {list(stored.shape)} in {stored.extents[0].file if stored.extents else model_name}, "
                f"but the config calls for {list(place.meta.shape)}. Are they from the same model?"
            )
        for extent in stored.extents:
            needs_scales = not extent.dtype.is_floating_point or extent.dtype.itemsize == 1
            if place.is_parameter and place.meta.is_floating_point() and needs_scales:
                raise InputError(
                    f"{extent.file} stores {name} as {extent.dtype}, without the scales or the quantization_config "
                    "that would give its values."
                )
        matched[name] = stored
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(
            f"{model_name} lacks the tensor {missing[0]}{others}, which its config calls for."
        )
    return matched


def _was_made_linear(stored: StoredTensor) -> bool:
    """GPTQ and AWQ store a Conv1D as they would the Linear that does the same."""
    return any(
        isinstance(extent, PackedExtent) and extent.packing.name in ("GPTQ", "AWQ")
        for extent in stored.extents
    )


def _convert(
    meta_model: MetaModel, index: Mapping[str, StoredTensor], model_name: str
) -> dict[str, StoredTensor]:
    model = meta_model.model
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {
        pattern: converter for converter in converters for pattern in converter.source_patterns
    }
    saved = {name: place.meta for name, place in meta_model.places.items() if place.is_saved}
    found: dict[str, StoredTensor] = {}
    pending: dict[str, Any] = {}
    for key in sorted(index, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, saved
        )
        if name not in saved and key in saved:
            name, pattern = key, None
        if name not in saved:
            continue
        stored = index[key]
        if pattern is None:
            found.setdefault(name, stored)
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(by_pattern[pattern])
        pending[name].add_tensor(name, key, pattern, lambda stored=stored: stored)
    for name, converter in pending.items():
        try:
            converted = converter.convert(name, model=model, config=model.config)
        except ValueError as error:
            raise InputError(
                f"{model_name} lacks a part of {name}, or has a wrong one: {first_line(error)}."
            ) from None
        except (NotImplementedError, AttributeError, TypeError):
            steps = " and ".join(type(operation).__name__ for operation in converter.operations)
            raise InputError(
                f"{model_name} stores {name} in a layout ({steps}) that cannot be read in place."
            ) from None
        found |= {
            target: value[0] if isinstance(value, list) else value
            for target, value in converted.items()
        }
    return found
