"""Suggests a draft model for speculative decoding: a small one with the same vocabulary."""

import re

# A pattern for each well-known family's larger models, and the hub id of its draft model.
_DRAFT_MODELS = {
    r"smollm2-(360m|1\.7b)": "HuggingFaceTB/SmolLM2-135M{tuning}",
    r"llama-?3(\.[13])?-(8|70|405)b": "meta-llama/Llama-3.2-1B{tuning}",
    r"llama-(2-)?(13|30|65|70)b": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    r"qwen2(\.5)?-(7|14|32|72)b": "Qwen/Qwen2.5-0.5B{tuning}",
    r"qwen3-(8|14|30|32|235)b": "Qwen/Qwen3-0.6B",
    r"\bopt-(6\.7|13|30|66|175)b": "facebook/opt-125m",
}


def typical_draft(model: str) -> str | None:
    """Return the hub id of a draft model for `model`, or None if its family is not known."""
    name = model.lower()
    tuning = "-Instruct" if "instruct" in name else ""
    for family, draft_model in _DRAFT_MODELS.items():
        if re.search(family, name):
            return draft_model.format(tuning=tuning)
    return None
