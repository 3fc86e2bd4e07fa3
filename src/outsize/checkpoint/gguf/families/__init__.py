"""The families of models that outsize reads from GGUF, and writes to it."""

from outsize.checkpoint.gguf.families import (
    cohere,
    deepseek,
    deepseek4,
    gemma,
    gpt_oss,
    granite,
    lfm2,
    llama,
    minimax,
    mistral4,
    muse,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen4,
)
from outsize.checkpoint.gguf.family import GgufFamily

FAMILIES: tuple[GgufFamily, ...] = tuple(
    family
    for module in (
        llama,
        cohere,
        deepseek,
        deepseek4,
        gemma,
        gpt_oss,
        granite,
        lfm2,
        minimax,
        mistral4,
        muse,
        nemotron,
        olmo,
        phi,
        qwen,
        qwen4,
    )
    for family in module.FAMILIES
)
"""A file gets the first that applies to it, so the last of an architecture has no `applies`."""


def architectures() -> list[str]:
    """Return each `general.architecture` that outsize reads, in alphabetical order."""
    return sorted({family.architecture for family in FAMILIES})
