"""A small model with the same vocabulary, for each well-known family."""

import re

_FAMILIES = {
    r"smollm2-(360m|1\.7b)": "HuggingFaceTB/SmolLM2-135M{}",
    r"llama-?3(\.[13])?-(8|70|405)b": "meta-llama/Llama-3.2-1B{}",
    r"llama-(2-)?(13|30|65|70)b": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    r"qwen2(\.5)?-(7|14|32|72)b": "Qwen/Qwen2.5-0.5B{}",
    r"qwen3-(8|14|30|32|235)b": "Qwen/Qwen3-0.6B",
    r"\bopt-(6\.7|13|30|66|175)b": "facebook/opt-125m",
}


def typical_draft(model: str) -> str | None:
    name = model.lower()
    tuning = "-Instruct" * ("instruct" in name)
    return next(
        (draft.format(tuning) for family, draft in _FAMILIES.items() if re.search(family, name)),
        None,
    )
