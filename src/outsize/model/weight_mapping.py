"""Matches a checkpoint's tensors to a model's parameters by transformers' own rules.

No tensor is read. The rules run on `StoredTensor`s, which only rearrange ranges of the files.
"""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedModel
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
from outsize.model.expert_stacking import stack_experts
from outsize.model.meta_model import MetaModel, ParamRef


def match_tensors(
    meta_model: MetaModel,
    index: Mapping[str, StoredTensor],
    needed: Collection[str],
    model_name: str,
) -> dict[str, StoredTensor]:
    """Return the stored form of each needed parameter and saved buffer, with its shape checked."""
    tied_names = meta_model.ties()
    wanted = {alias for name in needed for alias in tied_names[name]}
    found = _rename_and_convert(meta_model, index, wanted, model_name)
    matched = {}
    missing = []
    for name in needed:
        ref = meta_model.places[name]
        if not ref.is_saved:
            continue
        aliases = [alias for alias in (name, *tied_names[name]) if alias in found]
        if not aliases:
            if ref.is_parameter or not _may_be_missing(meta_model.model, name):
                missing.append(name)
            continue
        stored = found[aliases[0]]
        if isinstance(ref.module, Conv1D) and _is_stored_as_linear(stored):
            stored = stored.transpose(0, 1)
        _check_shape(name, ref, stored, model_name)
        _check_has_scales(name, ref, stored)
        matched[name] = stored
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(
            f"{model_name} lacks the tensor {missing[0]}{others}, which its config calls for."
        )
    return matched


def _may_be_missing(model: PreTrainedModel, name: str) -> bool:
    patterns = model._keys_to_ignore_on_load_missing or ()
    return any(re.search(pattern, name) for pattern in patterns)


def _is_stored_as_linear(stored: StoredTensor) -> bool:
    """Return whether it is GPTQ or AWQ, which store a Conv1D as the Linear that does the same."""
    return any(
        isinstance(extent, PackedExtent) and extent.packing.name in ("GPTQ", "AWQ")
        for extent in stored.extents
    )


def _check_shape(name: str, ref: ParamRef, stored: StoredTensor, model_name: str) -> None:
    if stored.shape != tuple(ref.meta.shape):
        source = stored.extents[0].file if stored.extents else model_name
        raise InputError(
            f"{name} has shape {list(stored.shape)} in {source}, "
            f"but the config calls for {list(ref.meta.shape)}. Are they from the same model?"
        )


def _check_has_scales(name: str, ref: ParamRef, stored: StoredTensor) -> None:
    """Refuse a weight that is bare integers or 8-bit floats, which mean nothing without scales."""
    if not (ref.is_parameter and ref.meta.is_floating_point()):
        return
    for extent in stored.extents:
        if not extent.dtype.is_floating_point or extent.dtype.itemsize == 1:
            raise InputError(
                f"{extent.file} stores {name} as {extent.dtype}, without the scales or the "
                "quantization_config that would give its values."
            )


def _rename_and_convert(
    meta_model: MetaModel, index: Mapping[str, StoredTensor], wanted: set[str], model_name: str
) -> dict[str, StoredTensor]:
    """Return the checkpoint's tensors under the model's names, split or joined as it has them."""
    model = meta_model.model
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_by_pattern = {
        pattern: converter for converter in converters for pattern in converter.source_patterns
    }
    saved = {name: ref.meta for name, ref in meta_model.places.items() if ref.is_saved}

    found: dict[str, StoredTensor] = {}
    unclaimed: dict[str, StoredTensor] = {}
    pending: dict[str, Any] = {}  # For each name, a converter that is collecting its sources.
    for key in sorted(index, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, saved
        )
        stored = index[key]
        if name not in saved:
            if key in saved:  # It is in the model's own layout already.
                found.setdefault(key, stored)
            else:
                unclaimed[key] = stored
        elif pattern is None:
            found.setdefault(name, stored)
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(converter_by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, lambda stored=stored: stored)
    # A part that is never run, such as a vision tower, may be stored in any layout.
    wanted_modules = {_grandparent(name) for name in wanted}
    for name, converter in pending.items():
        if _grandparent(name) in wanted_modules:
            found |= _run_converter(converter, name, model, model_name)

    def rename(key: str) -> str:
        return str(rename_source_key(key, renamings, converters, model.base_model_prefix, saved)[0])

    return stack_experts(unclaimed, rename, saved, model_name) | found


def _grandparent(name: str) -> str:
    """Return the module above a tensor's own, which holds all that one converter makes."""
    return name.rsplit(".", 2)[0]


def _run_converter(
    converter: Any, name: str, model: PreTrainedModel, model_name: str
) -> dict[str, StoredTensor]:
    try:
        converted = converter.convert(name, model=model, config=model.config)
    except ValueError as error:
        raise InputError(
            f"{model_name} lacks a part of {name}, or has a wrong one: {first_line(error)}."
        ) from None
    except (NotImplementedError, AttributeError, TypeError):  # The rule needs the values.
        operations = " and ".join(type(operation).__name__ for operation in converter.operations)
        raise InputError(
            f"{model_name} stores {name} in a layout ({operations}) that cannot be read in place."
        ) from None
    return {
        target: value[0] if isinstance(value, list) else value
        for target, value in converted.items()
    }
