"""Finds the class of transformers that generates text for each model type."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

# A type that is in several takes the first, which for some leaves out all but the text model.
_AUTO_CLASSES = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}


def auto_class(model_type: str) -> Any:
    """Return the auto class that builds a type. A multimodal model is then given only text."""
    name = next(name for name, types in _AUTO_CLASSES.items() if model_type in types)
    return getattr(transformers, name)


def generating_types() -> set[str]:
    """Return the types that `auto_class` takes, including those with an encoder and a decoder."""
    return {model_type for types in _AUTO_CLASSES.values() for model_type in types}
