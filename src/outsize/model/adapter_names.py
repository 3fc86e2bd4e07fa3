"""Finds a model's own names for the layers that an adapter names in another way.

An adapter may have been trained with an older layout, or on the multimodal form of the model.
"""

from collections.abc import Collection

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from outsize.checkpoint.gguf.tensors import text_model_names


def find_names(model: PreTrainedModel, names: Collection[str]) -> dict[str, str | None]:
    """Return the model's name for each of the weights that an adapter changes.

    It is None for one outside the text model, such as a vision tower's, that `model` leaves out.
    A name that matches nothing is returned as it is.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    rules = [
        rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)
    ]
    by_text_name = {text_name: name for name, text_name in text_model_names(parameters).items()}
    text_names = text_model_names(names)

    found: dict[str, str | None] = {}
    for name in names:
        renamed, _ = rename_source_key(name, rules, [], model.base_model_prefix, parameters)
        candidates = (name, renamed, by_text_name.get(text_names.get(name, "")))
        unmatched = name if name in text_names else None
        found[name] = next((each for each in candidates if each in parameters), unmatched)
    return found
