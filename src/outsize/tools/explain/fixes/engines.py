"""Suggests what to change in the engine that the user already has.

Each engine has a function that yields its fixes for a cause, as the rest of a sentence that starts
"In ENGINE, ".
"""

from collections.abc import Callable, Iterator

from outsize.tools.estimators.vllm_memory import DEFAULT_UTILIZATION
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import find_count
from outsize.tools.explain.fitting import (
    FLEXGEN_VALUE_BYTES,
    fitting_vllm_settings,
    larger_gpu_count,
    lower_batch_size,
    read_flexgen_job,
)
from outsize.tools.explain.fixes import desktop, hugging_face
from outsize.tools.explain.fixes.general import general_fixes
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.startup import read_kv_pool, read_startup_memory
from outsize.tools.explain.verdict import BATCH_CAUSES, HOST_CAUSES, MODEL_CAUSES, Cause
from outsize.utils.integers import ceil_div
from outsize.utils.units import format_size

# The engines' defaults, for settings that the log does not give.
_VLLM_DEFAULT_SEQUENCES = 256
_VLLM_DEFAULT_STEP_TOKENS = 2048
_METASEQ_DEFAULT_STEP_TOKENS = 3072
_TGI_DEFAULT_STEP_TOKENS = 4096


def engine_fixes(job: FailedJob, cause: Cause) -> list[str]:
    """Return the fixes for a cause in the job's engine, and then those that work in any.

    If the log names no engine, it assumes transformers, which most scripts are built on.
    """
    engine = job.engine or "transformers"
    fixes = [f"In {engine}, {fix}" for fix in _FIXES_BY_ENGINE[engine](job, cause)]
    fixes += general_fixes(job, cause)
    return fixes


def _vllm(job: FailedJob, cause: Cause) -> Iterator[str]:
    utilization = job.settings.number("utilization") or DEFAULT_UTILIZATION
    if cause is Cause.KV_CACHE:
        yield _vllm_kv_cache(job, utilization)
    elif cause is Cause.WEIGHTS:
        yield from _vllm_weights(job, utilization)
    elif cause in BATCH_CAUSES:
        yield from _vllm_batch(job, utilization)
    elif cause is Cause.OTHER_PROCESS:
        memory = read_startup_memory(job)
        if memory and memory.free_bytes > memory.total_bytes / 4:
            safe_percent = 100 * memory.free_bytes // memory.total_bytes - 1
            yield f"take only what is free, with --gpu-memory-utilization {safe_percent / 100}."
    elif cause is Cause.PEER_ACCESS:
        yield (
            "set NCCL_P2P_DISABLE=1, so that the GPUs talk through host memory. "
            "Add --disable-custom-all-reduce too."
        )
    elif cause in HOST_CAUSES and job.num_shards > 1:
        yield "set --max-parallel-loading-workers 1 and --swap-space 0, if your version has them."


def _vllm_kv_cache(job: FailedJob, utilization: float) -> str:
    if fitting_tokens := read_kv_pool(job).fitting_tokens:
        return (
            f"set --max-model-len {fitting_tokens}, "
            "or keep about twice that with --kv-cache-dtype fp8 (lossy)."
        )
    if job.message_kind is MessageKind.SHORT_POOL:
        return "lower --max-model-len."
    return (
        "which fills its share of memory with KV cache, "
        f"set --gpu-memory-utilization {0.8 * utilization:.2f}."
    )


def _vllm_weights(job: FailedJob, utilization: float) -> Iterator[str]:
    if job.message_kind is MessageKind.NO_POOL and utilization < 0.95:
        yield "set --gpu-memory-utilization 0.95 --max-num-seqs 16, to leave more for the KV cache."

    settings = fitting_vllm_settings(job)
    if settings is None or settings.tensor_ranks <= job.num_shards:
        yield (
            "use more GPUs with --tensor-parallel-size, a quantized checkpoint, "
            "or host RAM with --cpu-offload-gb."
        )
        return
    fix = (
        f"split the weights with --tensor-parallel-size {settings.tensor_ranks} "
        f"--max-model-len {settings.context_tokens}."
    )
    if job.machine is None or job.machine.gpus < settings.tensor_ranks:
        fix += f" That takes {settings.tensor_ranks} such GPUs."
    yield fix


def _vllm_batch(job: FailedJob, utilization: float) -> Iterator[str]:
    if job.site is SiteKind.GRAPHS:
        yield "set --enforce-eager, which captures no graphs."
        return
    num_sequences = job.settings.count("sequences") or _VLLM_DEFAULT_SEQUENCES
    step_tokens = job.settings.count("step_tokens") or _VLLM_DEFAULT_STEP_TOKENS
    yield (
        f"halve each step with --max-num-seqs {ceil_div(num_sequences, 2)} "
        f"--max-num-batched-tokens {ceil_div(step_tokens, 2)}."
    )
    if job.gpu and job.allocation:
        # Leave room for the tensor and one copy of it, unless that gives up half the GPU.
        lower_utilization = utilization - 2 * job.allocation.num_bytes / job.gpu.total_bytes
        if lower_utilization > 0.5:
            yield f"leave room for it with --gpu-memory-utilization {lower_utilization:.2f}."


def _flexgen(job: FailedJob, cause: Cause) -> Iterator[str]:
    if cause in BATCH_CAUSES:
        yield _flexgen_batch(job)
        yield (
            "move the KV cache to host RAM, "
            "with 0 100 as the third and fourth numbers of --percent."
        )
    elif cause is Cause.WEIGHTS:
        gpu_percent = 0
        if job.model and job.vram_bytes:
            weights_bytes = job.model.weights_bytes(FLEXGEN_VALUE_BYTES)
            gpu_percent = min(90, 50 * job.vram_bytes // weights_bytes)
        yield (
            "leave half the GPU free of weights, "
            f"with {gpu_percent} {100 - gpu_percent} as the first numbers of --percent."
        )
    elif cause in HOST_CAUSES:
        yield (
            "set --pin-weight 0, or lower the second number of --percent, "
            "which sends the rest to disk."
        )


def _flexgen_batch(job: FailedJob) -> str:
    """Return the largest batch that fits, if that can be worked out and is less than failed."""
    flexgen = read_flexgen_job(job)
    if flexgen and job.vram_bytes:
        max_rows = flexgen.max_rows(job.vram_bytes)
        failed_rows = job.settings.count("batch_size")
        if max_rows and (failed_rows is None or max_rows < failed_rows):
            return (
                f"set --gpu-batch-size {max_rows}, the most that fits: "
                f"{format_size(flexgen.fixed_bytes)} of weights, "
                f"and {format_size(flexgen.row_bytes)} for each sequence."
            )
    return f"{lower_batch_size(job, '--gpu-batch-size')}."


def _metaseq(job: FailedJob, cause: Cause) -> Iterator[str]:
    if cause is Cause.WEIGHTS:
        num_gpus = larger_gpu_count(job)
        yield (
            f"which cannot offload, use {num_gpus} such GPUs. Reshard with "
            f"`python -m metaseq.scripts.reshard_mp --num-output-parts {num_gpus}`, "
            f"and set MODEL_PARALLEL and TOTAL_WORLD_SIZE to {num_gpus}."
        )
    elif cause in BATCH_CAUSES:
        step_tokens = job.settings.count("step_tokens") or _METASEQ_DEFAULT_STEP_TOKENS
        yield f"set MAX_BATCH_TOKENS to {step_tokens // 2} in its constants.py."


def _colossalai(job: FailedJob, cause: Cause) -> Iterator[str]:
    if cause in HOST_CAUSES:
        yield (
            "build the model inside `with LazyInitContext():`, "
            "so that no rank makes a whole copy in RAM."
        )
        yield (
            "if it is lazy already, lower GeminiPlugin's offload_optim_frac, "
            "which puts optimizer state in RAM."
        )
    elif cause in MODEL_CAUSES:
        yield (
            "use GeminiPlugin(offload_optim_frac=1.0), "
            "and if that is not enough, offload_param_frac=1.0 too."
        )
    elif cause in BATCH_CAUSES:
        lower_batch = lower_batch_size(job, "--batch_size")
        yield f"call model.gradient_checkpointing_enable(), and {lower_batch}."


def _litgpt(job: FailedJob, cause: Cause) -> Iterator[str]:
    if cause in BATCH_CAUSES and job.trains:
        lower_batch = "set --train.micro_batch_size 1"
        if job.settings.count("batch_size"):
            lower_batch = lower_batch_size(job, "--train.micro_batch_size")
        yield f"{lower_batch}, or lower --train.max_seq_length."
    elif cause in MODEL_CAUSES and job.trains:
        yield (
            "set --precision bf16-true, which halves the state, or shard it with more --devices. "
            "It cannot offload."
        )
    elif cause is Cause.WEIGHTS:
        yield "set --precision bf16-true, or --quantize bnb.nf4 (lossy)."


def _deepspeed(job: FailedJob, cause: Cause) -> Iterator[str]:
    if cause is Cause.OPTIMIZER_STATE:
        yield 'under zero_optimization, set "stage": 3 and "offload_optimizer": {"device": "cpu"}.'
    elif cause is Cause.WEIGHTS:
        yield 'under zero_optimization, set "stage": 3 and "offload_param": {"device": "cpu"}.'
    elif cause is Cause.HOST_RAM_DUPLICATE_LOAD:
        yield (
            "with stage 3, build the model inside `with deepspeed.zero.Init():`, "
            "which shards it as it is made."
        )
    elif cause is Cause.HOST_RAM:
        yield (
            'give offload_optimizer and offload_param "pin_memory": false, '
            'or "device": "nvme" with an "nvme_path".'
        )
    elif cause in BATCH_CAUSES:
        lower_batch = lower_batch_size(job, "train_micro_batch_size_per_gpu")
        yield f"{lower_batch}, and checkpoint the activations."


def _tgi(job: FailedJob, cause: Cause) -> Iterator[str]:
    if cause in BATCH_CAUSES:
        step_tokens = (
            find_count(job.message, "{} prefill")
            or job.settings.count("step_tokens")
            or _TGI_DEFAULT_STEP_TOKENS
        )
        yield (
            f"set --max-batch-prefill-tokens {step_tokens // 2}, and --max-input-length no higher."
        )
    elif cause is Cause.WEIGHTS:
        num_gpus = larger_gpu_count(job)
        yield f"split the weights with --num-shard {num_gpus}, or use --quantize (lossy)."


def _sglang(job: FailedJob, cause: Cause) -> Iterator[str]:
    if cause is Cause.WEIGHTS:
        fix = f"split the weights with --tp-size {larger_gpu_count(job)}."
        if job.message_kind is MessageKind.NO_POOL:
            fix = f"set --mem-fraction-static 0.92, or {fix}"
        yield fix
    elif cause is Cause.KV_CACHE and job.message_kind is MessageKind.STATED:
        yield "raise --mem-fraction-static, or lower --max-running-requests or --context-length."
    elif job.site is SiteKind.GRAPHS and cause in BATCH_CAUSES:
        yield "lower --mem-fraction-static by 0.05, which leaves more for the CUDA graphs."
    elif cause in BATCH_CAUSES:
        yield "set --chunked-prefill-size 2048, or lower --mem-fraction-static."
    elif cause is Cause.HOST_RAM and job.mentions("enough host memory"):
        yield "lower --hicache-ratio or --hicache-size."


_FIXES_BY_ENGINE: dict[str, Callable[[FailedJob, Cause], Iterator[str]]] = {
    "vLLM": _vllm,
    "FlexGen": _flexgen,
    "metaseq": _metaseq,
    "ColossalAI": _colossalai,
    "LitGPT": _litgpt,
    "DeepSpeed": _deepspeed,
    "transformers": hugging_face.transformers,
    "TRL": hugging_face.trl,
    "Unsloth": hugging_face.unsloth,
    "bitsandbytes": hugging_face.bitsandbytes,
    "llama.cpp": desktop.llama_cpp,
    "Ollama": desktop.ollama,
    "LM Studio": desktop.lm_studio,
    "MLX": desktop.mlx,
    "TGI": _tgi,
    "SGLang": _sglang,
}
