"""The engine, the model and the machine that a log names."""

import re
from contextlib import suppress

from outsize.errors import InputError
from outsize.planner.catalog.machines import Machine, find_machine
from outsize.planner.catalog.models import KnownModel, find_model
from outsize.tools.explain.lines import phrase

# Those that are built on others come first.
_ENGINES = {
    "FlexGen": r"flexgen|flexllmgen|flex_opt|--gpu-batch-size",
    "metaseq": r"metaseq",
    "ColossalAI": r"colossal",
    "LitGPT": r"lit[-_]?gpt|lit[-_]llama",
    "SGLang": r"sglang|mem-fraction-static",
    "TGI": r"text[-_]generation[-_](server|launcher|inference)|lorax|max-batch-prefill-tokens",
    "llama.cpp": r"ggml_|llama[._]cpp|llama-(server|cli)|llama_(model_load|kv_cache)",
    "vLLM": r"vllm|gpu[-_]memory[-_]utilization|max[-_]model[-_]len|llm engine|desired gpu memory"
    r"|reserved for kv cache|(stored in|available) kv cache",
    "DeepSpeed": r"deepspeed(?![=:'\"]+(none|null))|exits with return code",
    "transformers": r"transformers|from_pretrained|loading checkpoint shards|per_device_train",
}
_SIZED_NAME = re.compile(r"(?i)(?<![\w./-])[\w./-]{0,200}?\d[bm](?![a-z0-9])[\w./-]{0,100}")
_SPACED_NAME = re.compile(r"(?i)\b[a-z]{3,12}(?: ?\d(?:\.\d)?)? \d{1,3}(?:\.\d)?b\b")
_INSTANCE = re.compile(r"\b[gp]\d[a-z]{0,3}\.\d{0,2}xlarge\b")
_GPU = re.compile(
    r"(?i)(?:\b(\d{1,2}) ?[x*] ?|\b)(?:nvidia |tesla |geforce )*"
    r"(gh200|[ahv]100|h200|a10g?|l40s|(?-i:[TL]4)|a6000|rtx[ -]?\d0[69]0)\b"
    r"(?:[- ](?:sxm\d?|pcie))?(?:[- ](\d\d) ?gi?b?\b)?"
)
_LISTED_GPU = re.compile(r"(?m)^(?:GPU (\d{1,2}): |(\d{1,2}) +)(?:NVIDIA|Tesla)")
_MAX_NAMES = 30


def find_engine(squeezed: str) -> str | None:
    return next(
        (engine for engine, pattern in _ENGINES.items() if phrase(pattern).search(squeezed)), None
    )


def find_named_model(stated: list[str], text: str) -> tuple[str | None, KnownModel | None]:
    """Its name and its entry in the catalogue. If no setting states it, any word that is a known model's name."""
    guesses = (
        []
        if stated
        else [*dict.fromkeys(_SIZED_NAME.findall(text) + _SPACED_NAME.findall(text))][:_MAX_NAMES]
    )
    for name in stated or guesses:
        # A model in the hub's cache is in a folder called models--OWNER--NAME.
        for part in reversed(re.sub(r"models--[^/]*?--", "", name).rstrip(".").split("/")):
            if known := find_model(part):
                return (name if stated or "/" in name else known.entry), known
    return (stated[0] if stated else None), None


def find_named_machine(text: str) -> Machine | None:
    with suppress(InputError):
        if instance := _INSTANCE.search(text):
            return find_machine(instance[0])
    with suppress(InputError):
        if gpu := _GPU.search(text):
            count = gpu[1] or len({"".join(numbers) for numbers in _LISTED_GPU.findall(text)}) or 1
            return find_machine(f"{count}x{gpu[2]}" + (f"-{gpu[3]}gb" if gpu[3] else ""))
    return None
