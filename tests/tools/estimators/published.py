"""Figures that others measured and published, beside our estimates of them."""

import json
from pathlib import Path

from outsize.planner.catalog.models import find_model
from outsize.tools.estimators import transformers, vllm
from outsize.utils.units import GiB

_ABOUT = "model", "card_gib", "measured", "value", "source", "note"


def vllm_figures():
    """Each is a line that vLLM printed as it started, with the estimate added."""
    for line in Path(__file__).with_name("vllm_figures.jsonl").read_text().splitlines():
        figure = json.loads(line)
        model, stated = (
            find_model(figure["model"]).dimensions(),
            {k: v for k, v in figure.items() if k not in _ABOUT},
        )
        settings = (
            {"context_tokens": model.context}
            | stated
            | {"version": tuple(stated.get("version", ())) or None}
        )
        own = vllm.allocate(
            model, int(figure.get("card_gib", 80) * GiB), vllm.VllmSettings(**settings)
        )
        estimates = {
            "weights_gib": own.weights_bytes / GiB,
            "kv_cache_gib": own.pool_bytes / GiB,
            "kv_cache_tokens": own.kv_cache_tokens,
        }
        yield figure | {"estimate": estimates[figure["measured"]]}


def training_gib(name, rows, seq_len, **step):
    """In bfloat16."""
    parts = transformers.training_parts(
        find_model(name).dimensions(), transformers.TrainerStep(rows, seq_len, 2, **step)
    )
    return sum(parts.values()) / GiB
