"""The fixes in llama.cpp, Ollama, LM Studio and MLX."""

from collections.abc import Iterator

from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.verdict import BATCH_CAUSES, Cause

_SHORT_CONTEXT_TOKENS = 8192
_MIN_CONTEXT_TOKENS = 1024


def llama_cpp(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes in the flags of llama-server and llama-cli."""
    if cause is Cause.KV_CACHE and job.mentions("find a memory slot"):
        yield "raise --ctx-size, or lower --parallel."
    elif cause is Cause.KV_CACHE:
        yield (
            f"lower --ctx-size, say to {_shorter_context(job)}, or halve the cache with "
            "--flash-attn on --cache-type-k q8_0 --cache-type-v q8_0 (lossy)."
        )
    elif cause is Cause.WEIGHTS:
        if job.mentions(r"n_expert = [1-9]|-a\d{1,2}b|mixtral|gpt-oss"):
            yield "keep some layers' experts in RAM with --n-cpu-moe N, or all with --cpu-moe."
        yield (
            "lower --n-gpu-layers, or leave it out so that --fit chooses, "
            "or take a smaller quantization."
        )
    elif cause in BATCH_CAUSES:
        flash = "" if job.local.has_flash_attention else " --flash-attn on"
        yield f"set --ubatch-size 128{flash}, or leave more room with fewer --n-gpu-layers."
    elif cause is Cause.HOST_RAM:
        yield "set --cache-ram 0, and let it map the model's file without locking it."


def ollama(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes in a request's options, and in the server's environment."""
    if cause is Cause.KV_CACHE:
        if job.local.num_sequences > 1:
            num_sequences = job.local.num_sequences
            yield f"set OLLAMA_NUM_PARALLEL=1, since each of {num_sequences} has a whole context."
        num_tokens = _shorter_context(job, job.local.num_sequences)
        yield (
            f"lower num_ctx, say to {num_tokens}. It overrides the server's OLLAMA_CONTEXT_LENGTH. "
            "OLLAMA_FLASH_ATTENTION=1 with OLLAMA_KV_CACHE_TYPE=q8_0 halves the cache (lossy)."
        )
    elif cause is Cause.WEIGHTS:
        if job.local.needed_bytes is None:
            yield "lower num_gpu, the number of layers on the GPU, or leave it unset."
        yield "pull a tag with fewer parameters or a smaller quantization."
    elif cause in BATCH_CAUSES:
        yield (
            "set OLLAMA_FLASH_ATTENTION=1 and num_batch 128, "
            "or keep 1 GiB of each GPU free with OLLAMA_GPU_OVERHEAD=1073741824."
        )
    elif cause in (Cause.HOST_RAM, Cause.OTHER_PROCESS):
        yield "`ollama stop` the models that `ollama ps` lists, and set OLLAMA_MAX_LOADED_MODELS=1."


def lm_studio(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes in a model's load settings."""
    if cause is Cause.KV_CACHE:
        yield (
            f"lower Context Length, as with `lms load --context-length {_shorter_context(job)}`. "
            "With --estimate-only, it prints what that would take."
        )
    elif cause is Cause.WEIGHTS:
        yield "lower GPU Offload, as with `lms load --gpu 0.5`, or download a smaller quantization."
    elif cause in BATCH_CAUSES:
        yield "turn on Flash Attention, and lower Evaluation Batch Size, in the load settings."
    elif cause in (Cause.HOST_RAM, Cause.OTHER_PROCESS):
        yield "free the other models with `lms unload --all`."


def mlx(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes in the flags of mlx_lm."""
    if cause is Cause.WEIGHTS:
        yield (
            "take a smaller quantization, or let the GPU use more of the memory with "
            "`sudo sysctl iogpu.wired_limit_mb=N`."
        )
    elif cause in BATCH_CAUSES and job.trains:
        yield "set --batch-size 1 --grad-checkpoint, or lower --max-seq-length or --num-layers."
    elif cause is Cause.KV_CACHE:
        yield "set --kv-bits 8 (lossy), and in its server lower --prompt-cache-size."
    elif cause in BATCH_CAUSES:
        yield "set --prefill-step-size 512, which reads the prompt in smaller pieces."


def _shorter_context(job: FailedJob, num_sequences: int = 1) -> int:
    """Return a quarter of one sequence's context, or a modest one if the log does not give it."""
    if not job.local.context_tokens:
        return _SHORT_CONTEXT_TOKENS
    quarter = job.local.context_tokens // num_sequences // 4
    return max(_MIN_CONTEXT_TOKENS, min(quarter, 4 * _SHORT_CONTEXT_TOKENS))
