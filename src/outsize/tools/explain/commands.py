"""Writes the outsize command that does the same job as the one that failed.

Capitals stand for what the log does not say. Every word is quoted, since some come from the log.
"""

import shlex

from outsize.tools.explain.failed_job import LOCAL_ENGINES, SERVERS, FailedJob
from outsize.tools.explain.fitting import FLEXGEN_DEFAULT_NEW_TOKENS, FLEXGEN_DEFAULT_PROMPT_TOKENS
from outsize.tools.explain.startup import read_kv_pool
from outsize.tools.explain.verdict import Cause

# Changing the engine does nothing for these.
_CAUSES_OUTSIDE_THE_ENGINE = (Cause.NOT_MEMORY, Cause.SHARED_MEMORY, Cause.UNKNOWN)

_DEFAULT_LORA_RANK = 16
_METASEQ_DEFAULT_PORT = 6010
_FLEXGEN_DEFAULT_BATCH_SIZE = 4


def outsize_command(job: FailedJob, cause: Cause) -> str | None:
    """Return the command line for the job, or None if outsize would not help with `cause`."""
    if cause in _CAUSES_OUTSIDE_THE_ENGINE:
        return None
    model = job.model_name or "MODEL"
    if job.trains:
        words = _train_command(job, model)
    elif job.engine == "FlexGen":
        words = _batch_command(job, model)
    elif job.engine in SERVERS:
        words = _serve_command(job, model)
    elif job.engine in LOCAL_ENGINES:
        words = _local_command(job, model)
    else:
        words = ["outsize", "run", model]
    return shlex.join(words)


def _flag(name: str, value: float | None) -> list[str]:
    """Return the words of a flag, or none if it has no value."""
    return [name, str(value)] if value else []


def _serve_command(job: FailedJob, model: str) -> list[str]:
    context_tokens = read_kv_pool(job).context_tokens or job.settings.count("seq_len")
    port = job.settings.count("port")
    if port is None and job.engine == "metaseq":
        port = _METASEQ_DEFAULT_PORT
    return ["outsize", "serve", model, *_flag("--context", context_tokens), *_flag("--port", port)]


def _local_command(job: FailedJob, model: str) -> list[str]:
    if job.engine == "Ollama":
        is_tag = job.model_name and not model.startswith(("/", ".")) and "\\" not in model
        model = f"ollama:{model}" if is_tag else "ollama:NAME:TAG"
    is_served = job.mentions(r"llama-server|mlx_lm\.server|/api/(chat|generate)|/v1/chat")
    context_tokens = (job.local.context_tokens or 0) // job.local.num_sequences
    return ["outsize", "serve" if is_served else "run", model, *_flag("--context", context_tokens)]


def _train_command(job: FailedJob, model: str) -> list[str]:
    words = ["outsize", "train", model, "--data", "DATA", "--out", "DIR"]
    words += _flag("--seq-len", job.settings.count("seq_len"))
    if job.has_adapter:
        words += _flag("--lora", job.settings.count("lora_rank") or _DEFAULT_LORA_RANK)
    if job.mentions(r"dpo_?(trainer|config)"):
        words += ["--objective", "dpo"]
    if job.mentions(r"litgpt pretrain|litgpt/pretrain\.py"):
        words.append("--from-scratch")
    if job.num_hosts == 1:
        return words

    launcher = ["torchrun"]
    launcher += _flag("--nnodes", job.num_hosts)
    launcher += _flag("--nproc-per-node", job.local_ranks)
    launcher += ["--node-rank", "NODE", "--master-addr", "FIRST_HOST"]
    return [*launcher, "-m", *words]


def _batch_command(job: FailedJob, model: str) -> list[str]:
    """Return the command for a job in FlexGen, or in H2O's fork of it."""
    settings = job.settings
    prompt_tokens = settings.count("seq_len") or FLEXGEN_DEFAULT_PROMPT_TOKENS
    new_tokens = settings.count("new_tokens") or FLEXGEN_DEFAULT_NEW_TOKENS

    words = ["outsize", "batch", model]
    if job.mentions("_dummy_"):  # FlexGen's benchmarks run on random weights.
        batch_size = settings.count("batch_size") or _FLEXGEN_DEFAULT_BATCH_SIZE
        words += ["--random-weights", "--ignore-eos"]
        words += _flag("--synthetic", batch_size * (settings.count("micro_batches") or 1))
        words += _flag("--prompt-tokens", prompt_tokens)
        words += _flag("--context", prompt_tokens + new_tokens)
    else:
        words.append("PROMPTS.jsonl")
    words += _flag("--max-new-tokens", new_tokens)

    # H2O keeps its ratio of the prompt twice: as heavy hitters, and as recent tokens.
    ratio = settings.number("heavy_hitter_ratio")
    if ratio and ratio < 0.5:
        words += _flag("--kv-keep", round(2 * ratio, 4))
    return [*words, "-o", "OUT.jsonl"]
