"""The outsize command that does the same job. Every word of it is quoted, since some come from the log."""

import shlex

from outsize.tools.explain.failed_job import SERVERS, FailedJob
from outsize.tools.explain.startup import read_pool
from outsize.tools.explain.verdict import Cause

_BEYOND_AN_ENGINE = Cause.NOT_MEMORY, Cause.SHARED_MEMORY


def outsize_fixes(job: FailedJob, cause: Cause) -> list[str]:
    if cause in _BEYOND_AN_ENGINE:
        return []
    model = job.model_name or "MODEL"
    if job.trains:
        words = _training(job, model)
    elif job.engine == "FlexGen":
        words = _batch(job, model)
    elif job.engine in SERVERS:
        context = read_pool(job).context_tokens or job.settings.count("seq_len")
        port = job.settings.count("port") or (6010 if job.engine == "metaseq" else None)
        words = ["outsize", "serve", model, *_flags({"--context": context, "--port": port})]
    else:
        words = ["outsize", "run", model]
    return [shlex.join(words)]


def _flags(values: dict[str, float | None]) -> list[str]:
    return [word for flag, value in values.items() if value for word in (flag, str(value))]


def _training(job: FailedJob, model: str) -> list[str]:
    lora = job.settings.count("lora") or 16 if job.has_adapter else None
    words = ["outsize", "train", model, "--data", "DATA", "--out", "DIR"]
    words += _flags({"--seq-len": job.settings.count("seq_len"), "--lora": lora})
    words += ["--from-scratch"] * job.mentions(r"litgpt pretrain|litgpt/pretrain\.py")
    if job.hosts == 1:
        return words
    launcher = _flags({"--nnodes": job.hosts, "--nproc-per-node": job.local_ranks})
    return [
        "torchrun",
        *launcher,
        "--node-rank",
        "NODE",
        "--master-addr",
        "FIRST_HOST",
        "-m",
        *words,
    ]


def _batch(job: FailedJob, model: str) -> list[str]:
    count, ratio = job.settings.count, job.settings.number("hh_ratio")
    prompt, new = count("seq_len") or 512, count("new_tokens") or 32
    words = ["outsize", "batch", model]
    if job.mentions("_dummy_"):
        rows = (count("rows") or 4) * (count("micro_batches") or 1)
        words += ["--random-weights", "--ignore-eos"]
        words += _flags({"--synthetic": rows, "--prompt-tokens": prompt, "--context": prompt + new})
    else:
        words.append("PROMPTS.jsonl")
    kept = round(2 * ratio, 4) if ratio and ratio < 0.5 else None
    return [*words, *_flags({"--max-new-tokens": new, "--kv-keep": kept}), "-o", "OUT.jsonl"]
