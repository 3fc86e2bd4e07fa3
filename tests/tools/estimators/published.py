"""Figures that others measured and published, beside our estimates of them."""

import json
from pathlib import Path

from outsize.planner.catalog.models import find_model
from outsize.tools.estimators.transformers_memory import TrainerStep, training_parts
from outsize.tools.estimators.vllm_memory import VllmSettings, allocate
from outsize.utils.units import GiB

# Every other key of a figure is a field of `VllmSettings`.
_DESCRIPTIVE_KEYS = ("model", "card_gib", "measured", "value", "source", "note")


def vllm_figures():
    """Yield each figure that vLLM printed as it started, with our estimate of it added."""
    for line in Path(__file__).with_name("vllm_figures.jsonl").read_text().splitlines():
        figure = json.loads(line)
        model = find_model(figure["model"]).dimensions()
        settings = {key: value for key, value in figure.items() if key not in _DESCRIPTIVE_KEYS}
        settings.setdefault("context_tokens", model.context)
        if "version" in settings:
            settings["version"] = tuple(settings["version"])

        gpu_bytes = int(figure.get("card_gib", 80) * GiB)
        allocation = allocate(model, gpu_bytes, VllmSettings(**settings))
        estimates = {
            "weights_gib": allocation.weights_bytes / GiB,
            "kv_cache_gib": allocation.pool_bytes / GiB,
            "kv_cache_tokens": allocation.kv_cache_tokens,
        }
        yield figure | {"estimate": estimates[figure["measured"]]}


def training_gib(name, rows, seq_len, **step_fields):
    """Return the estimated peak of training a bundled model in bfloat16."""
    step = TrainerStep(rows, seq_len, value_bytes=2, **step_fields)
    return sum(training_parts(find_model(name).dimensions(), step).values()) / GiB
