"""Finds the engine, the model and the machine that a log names."""

import re
from collections.abc import Sequence
from contextlib import suppress

from outsize.errors import InputError
from outsize.planner.catalog.machines import Machine, find_machine
from outsize.planner.catalog.models import KnownModel, find_model
from outsize.tools.explain.lines import any_of, phrase

# The first that matches wins, so engines that are built on others come first.
_ENGINE_PATTERNS = {
    "FlexGen": r"flexgen|flexllmgen|flex_opt|--gpu-batch-size",
    "metaseq": r"metaseq",
    "ColossalAI": r"colossal",
    "LitGPT": r"lit[-_]?gpt|lit[-_]llama",
    "SGLang": r"sglang|mem-fraction-static",
    "TGI": r"text[-_]generation[-_](server|launcher|inference)|lorax|max-batch-prefill-tokens",
    "LM Studio": r"lm-?studio|lms load|insufficient system resources|vram_recommended_capacity",
    "Ollama": r"ollama|requires more system memory|llama runner|memory layout|model runner has",
    "Unsloth": any_of(
        r"unsloth(_zoo|_compiled|:|[/\\](models|kernels)|20\d\d\.)",
        r"(import|from) unsloth|fast(language|vision)model",
    ),
    "TRL": r"[/\\]trl[/\\]|from trl|(sft|dpo|grpo|ppo|kto|orpo)_?(trainer|config)",
    "MLX": r"mlx[-_](lm|vlm)|mlx\.core|/mlx/|\[metal(::\w+)?\]",
    "llama.cpp": r"ggml[-_]|llama[._]cpp|llama-(server|cli)|llama_(model_load|kv_cache)",
    "vLLM": any_of(
        r"vllm|gpu[-_]memory[-_]utilization|max[-_]model[-_]len|llm engine",
        r"desired gpu memory|reserved for kv cache|(stored in|available) kv cache",
    ),
    "DeepSpeed": r"deepspeed(?![=:'\"]+(none|null))|exits with return code",
    "bitsandbytes": r"bitsandbytes([/\\]|config)|quantizer_bnb|dispatched on the cpu|csrc/ops",
    "transformers": r"transformers|from_pretrained|loading checkpoint shards|per_device_train",
}

# A word with a model's size in it, such as "facebook/opt-30b".
_SIZED_NAME = re.compile(r"(?i)(?<![\w./-])[\w./-]{0,200}?\d[bm](?![a-z0-9])[\w./-]{0,100}")
# A name as prose has it, such as "Llama 3.1 8B".
_SPACED_NAME = re.compile(r"(?i)\b[a-z]{3,12}(?: ?\d(?:\.\d)?)? \d{1,3}(?:\.\d)?b\b")
# A model in the hub's cache is in a folder called models--OWNER--NAME.
_HUB_CACHE_PREFIX = re.compile(r"models--[^/]*?--")
_MAX_CANDIDATE_NAMES = 30

_AWS_INSTANCE = re.compile(r"\b[gp]\d[a-z]{0,3}\.\d{0,2}xlarge\b")
_GPU = re.compile(
    r"(?i)(?:\b(?P<count>\d{1,2}) ?[x*] ?|\b)(?:nvidia |tesla |geforce )*"
    r"(?P<name>gh200|[ahv]100|h200|a10g?|l40s|(?-i:[TL]4)|a6000|b200|"
    r"rtx[ -]?\d0[5-9]0(?: ?ti)?(?: super)?(?: laptop)?)\b"
    r"(?:[- ](?:sxm\d?|pcie))?(?:[- ](?P<gigabytes>\d\d) ?gi?b?\b)?"
)
# A GPU's number, in either of the ways that nvidia-smi lists them.
_LISTED_GPU = re.compile(r"(?m)^(?:GPU (\d{1,2}): |(\d{1,2}) +)(?:NVIDIA|Tesla)")


def find_engine(squeezed_text: str) -> str | None:
    """Return the name of the engine that wrote a log, if it can be told."""
    for engine, pattern in _ENGINE_PATTERNS.items():
        if phrase(pattern).search(squeezed_text):
            return engine
    return None


def find_named_model(
    stated_names: Sequence[str], text: str
) -> tuple[str | None, KnownModel | None]:
    """Return the model's name and its entry in the catalog, as far as each is known.

    `stated_names` are the values of the log's settings that name a model. If there are none, any
    word of `text` that is a known model's name is taken.
    """
    if stated_names:
        for name in stated_names:
            if known := _find_model_in_path(name):
                return name, known
        return stated_names[0], None

    candidates = list(dict.fromkeys(_SIZED_NAME.findall(text) + _SPACED_NAME.findall(text)))
    for name in candidates[:_MAX_CANDIDATE_NAMES]:
        if known := _find_model_in_path(name):
            hub_id = name if "/" in name else known.entry
            return hub_id, known
    return None, None


def find_named_machine(text: str) -> Machine | None:
    """Return the cloud instance that a log names or else its GPUs, if the catalog has them."""
    if instance := _AWS_INSTANCE.search(text):
        with suppress(InputError):
            return find_machine(instance[0])
    if gpu := _GPU.search(text):
        listed_numbers = {"".join(groups) for groups in _LISTED_GPU.findall(text)}
        count = gpu["count"] or len(listed_numbers) or 1
        size = f"-{gpu['gigabytes']}gb" if gpu["gigabytes"] else ""
        with suppress(InputError):
            return find_machine(f"{count}x{gpu['name']}{size}")
    return None


def _find_model_in_path(path: str) -> KnownModel | None:
    """Return the known model that is named by the last part of a path that names any."""
    parts = _HUB_CACHE_PREFIX.sub("", path).rstrip(".").split("/")
    for part in reversed(parts):
        if known := find_model(part):
            return known
    return None
