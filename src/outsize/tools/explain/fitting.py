"""The values of an engine's flags that would have fitted."""

import re
from dataclasses import dataclass, replace

from outsize.planner.catalog.dimensions import Dimensions
from outsize.tools.estimators import vllm
from outsize.tools.explain.failed_job import FailedJob

_USABLE_SHARE = 0.95
_HIDDEN_COPIES = 6  # a block's input, its norm, queries, keys, values and output
_PERCENT = re.compile(r"--percent\s*(\d{1,3})\s+\d+\s+(\d{1,3})\s")


@dataclass(frozen=True)
class FlexGenJob:
    model: Dimensions
    prompt_tokens: int
    cached_tokens: int
    """For each row of a GPU batch, over all the GPU batches."""
    score_bytes: int
    """For each score, over the copies that are held at once."""
    weights_share: float = 1
    cache_share: float = 1

    @property
    def fixed_bytes(self) -> int:
        return int(self.model.weights_bytes(2) * self.weights_share)

    @property
    def row_bytes(self) -> int:
        """At the peak, which is in the prefill."""
        model, tokens = self.model, self.prompt_tokens
        largest = max(model.heads * tokens * self.score_bytes, 2 * model.ffn, 2 * model.vocabulary)
        cache_bytes = int(model.kv_bytes(self.cached_tokens, 2) * self.cache_share)
        return cache_bytes + tokens * (largest + _HIDDEN_COPIES * model.hidden * 2)

    def max_rows(self, vram_bytes: int) -> int:
        return max(0, int(vram_bytes * _USABLE_SHARE - self.fixed_bytes) // self.row_bytes)


def read_flexgen(job: FailedJob) -> FlexGenJob | None:
    """H2O's fork keeps twice its ratio of the prompt, and takes the softmax in float32."""
    if not job.model:
        return None
    prompt, new = job.settings.count("seq_len") or 512, job.settings.count("new_tokens") or 32
    cached, ratio = prompt + new, job.settings.number("hh_ratio")
    if ratio:
        kept = 2 * int(ratio * prompt)
        cached = kept if job.mentions("--hh-all") else min(kept, prompt) + new
    percent = _PERCENT.search(job.excerpt.text)
    shares = [int(share) / 100 for share in percent.groups()] if percent else []
    return FlexGenJob(
        job.model,
        prompt,
        cached * (job.settings.count("micro_batches") or 1),
        8 if ratio else 4,
        *shares,
    )


def fewer_rows(job: FailedJob) -> int | None:
    """A batch whose failed tensor, and one copy of it, fit in what was free. If it was small, half the batch."""
    rows = job.settings.count("rows")
    if not rows or rows == 1:
        return None
    if job.card and job.request and job.asks_for_much:
        return max(1, min(rows // 2, rows * job.card.free_bytes // (2 * job.request.num_bytes)))
    return rows // 2


def vllm_settings(job: FailedJob) -> vllm.VllmSettings | None:
    """The fewest GPUs, no fewer than it had, on which vLLM starts with a useful context, and the longest one there."""
    model, vram_bytes = job.model, job.vram_bytes
    if not (model and vram_bytes) or job.is_quantized:
        return None
    context = job.settings.count("seq_len") or model.context or 2048
    for ranks in (n for n in (1, 2, 4, 8) if n >= job.split and model.heads % n == 0):
        settings = vllm.VllmSettings(min(context, 1 << 20), ranks)
        if (longest := vllm.longest_context(model, vram_bytes, settings)) >= min(context, 2048):
            return replace(settings, context_tokens=longest)
    return None


def more_gpus(job: FailedJob) -> int:
    """At least twice as many, and a power of two on which the weights leave a fifth of each."""
    shares = (
        int(job.weights_bytes / (0.8 * job.vram_bytes))
        if job.weights_bytes and job.vram_bytes
        else 0
    )
    return max(2 * job.split, 1 << shares.bit_length())
