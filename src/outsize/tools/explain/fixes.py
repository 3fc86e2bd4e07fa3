"""What to change in the engine that the user already has."""

from collections.abc import Callable, Iterator

from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import find_count
from outsize.tools.explain.fitting import fewer_rows, more_gpus, read_flexgen, vllm_settings
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.startup import read_free_memory, read_pool
from outsize.tools.explain.verdict import Cause
from outsize.utils.units import format_size

_Fixes = Iterator[str]
_OF_THE_BATCH = Cause.ACTIVATIONS, Cause.ATTENTION_SCORES, Cause.LOGITS, Cause.KV_CACHE
_OF_THE_MODEL = Cause.WEIGHTS, Cause.OPTIMIZER_STATE
_OF_THE_HOST = Cause.HOST_RAM, Cause.HOST_RAM_DUPLICATE_LOAD


def own_fixes(job: FailedJob, cause: Cause) -> list[str]:
    """With no engine named, those for transformers, which most scripts are built on."""
    engine = job.engine or "transformers"
    return [
        *(f"In {engine}, {fix}" for fix in _ENGINES[engine](job, cause)),
        *_anywhere(job, cause),
    ]


def _anywhere(job: FailedJob, cause: Cause) -> _Fixes:
    match cause:
        case Cause.OTHER_PROCESS:
            yield "End the other processes that `nvidia-smi` lists, or choose an idle GPU with CUDA_VISIBLE_DEVICES."
        case Cause.FRAGMENTATION if (
            "max_split_size_mb" in job.message or "reservedintotal" in job.message
        ):
            yield "Set PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128, or from PyTorch 2.1 expandable_segments:True."
        case Cause.FRAGMENTATION:
            yield f"Set PYTORCH_{'HIP' if 'hipout' in job.message else 'CUDA'}_ALLOC_CONF=expandable_segments:True."
        case Cause.PEER_ACCESS if job.engine != "vLLM":
            yield "Set NCCL_P2P_DISABLE=1, so that the GPUs talk through host memory."
        case Cause.SHARED_MEMORY:
            yield "Start the container with --shm-size=16g or --ipc=host. In Kubernetes, mount memory at /dev/shm."
        case Cause.HOST_RAM:
            yield "Give it more RAM: raise the limit of its container, job or WSL, or run fewer processes beside it."


def _smaller_batch(job: FailedJob, flag: str) -> str:
    if rows := fewer_rows(job):
        return f"set {flag} {rows}"
    return (
        "shorten the sequences, since the batch is 1 already"
        if job.settings.count("rows")
        else f"lower {flag}"
    )


def _vllm(job: FailedJob, cause: Cause) -> _Fixes:
    utilization = job.settings.number("utilization") or 0.9
    if cause is Cause.KV_CACHE and (tokens := read_pool(job).fitting_tokens):
        yield f"set --max-model-len {tokens}, or keep about twice that with --kv-cache-dtype fp8 (lossy)."
    elif cause is Cause.KV_CACHE and job.kind is not MessageKind.SHORT_POOL:
        yield f"which fills its share of memory with KV cache, set --gpu-memory-utilization {0.8 * utilization:.2f}."
    elif cause is Cause.KV_CACHE:
        yield "lower --max-model-len."
    elif cause is Cause.WEIGHTS:
        yield from _vllm_weights(job, utilization)
    elif cause in _OF_THE_BATCH and job.site is SiteKind.GRAPHS:
        yield "set --enforce-eager, which captures no graphs."
    elif cause in _OF_THE_BATCH:
        sequences, tokens = (
            job.settings.count("sequences") or 256,
            job.settings.count("step_tokens") or 2048,
        )
        yield f"halve each step with --max-num-seqs {-(-sequences // 2)} --max-num-batched-tokens {-(-tokens // 2)}."
        if job.card and job.request:
            lower = utilization - 2 * job.request.num_bytes / job.card.total_bytes
            yield from [f"leave room for it with --gpu-memory-utilization {lower:.2f}."] * (
                lower > 0.5
            )
    elif (
        cause is Cause.OTHER_PROCESS
        and (sizes := read_free_memory(job))
        and sizes[0] > sizes[1] / 4
    ):
        yield f"take only what is free, with --gpu-memory-utilization {(100 * sizes[0] // sizes[1] - 1) / 100}."
    elif cause is Cause.PEER_ACCESS:
        yield "set NCCL_P2P_DISABLE=1, so that the GPUs talk through host memory. Add --disable-custom-all-reduce too."
    elif cause in _OF_THE_HOST and job.split > 1:
        yield "set --max-parallel-loading-workers 1 and --swap-space 0, if your version has them."


def _vllm_weights(job: FailedJob, utilization: float) -> _Fixes:
    if job.kind is MessageKind.NO_POOL and utilization < 0.95:
        yield "set --gpu-memory-utilization 0.95 --max-num-seqs 16, to leave more for the KV cache."
    if (settings := vllm_settings(job)) and settings.tensor_ranks > job.split:
        ranks = settings.tensor_ranks
        lacking = (
            f" That takes {ranks} such GPUs." if not job.machine or job.machine.gpus < ranks else ""
        )
        flags = f"--tensor-parallel-size {ranks} --max-model-len {settings.context_tokens}"
        yield f"split the weights with {flags}.{lacking}"
    else:
        yield "use more GPUs with --tensor-parallel-size, a quantized checkpoint, or host RAM with --cpu-offload-gb."


def _flexgen(job: FailedJob, cause: Cause) -> _Fixes:
    if cause in _OF_THE_BATCH:
        run = read_flexgen(job)
        rows = run.max_rows(job.vram_bytes) if run and job.vram_bytes else 0
        if run and 0 < rows < (job.settings.count("rows") or rows + 1):
            fixed, each = format_size(run.fixed_bytes), format_size(run.row_bytes)
            yield f"set --gpu-batch-size {rows}, the most that fits: {fixed} of weights, and {each} for each sequence."
        else:
            yield f"{_smaller_batch(job, '--gpu-batch-size')}."
        yield "move the KV cache to host RAM, with 0 100 as the third and fourth numbers of --percent."
    elif cause is Cause.WEIGHTS:
        share = (
            min(90, 50 * job.vram_bytes // job.model.weights_bytes(2))
            if job.model and job.vram_bytes
            else 0
        )
        yield f"leave half the GPU free of weights, with {share} {100 - share} as the first numbers of --percent."
    elif cause in _OF_THE_HOST:
        yield "set --pin-weight 0, or lower the second number of --percent, which sends the rest to disk."


def _metaseq(job: FailedJob, cause: Cause) -> _Fixes:
    if cause is Cause.WEIGHTS:
        gpus = more_gpus(job)
        yield (
            f"which cannot offload, use {gpus} such GPUs. Reshard with `python -m metaseq.scripts.reshard_mp"
            f" --num-output-parts {gpus}`, and set MODEL_PARALLEL and TOTAL_WORLD_SIZE to {gpus}."
        )
    elif cause in _OF_THE_BATCH:
        yield f"set MAX_BATCH_TOKENS to {(job.settings.count('step_tokens') or 3072) // 2} in its constants.py."


def _colossalai(job: FailedJob, cause: Cause) -> _Fixes:
    if cause in _OF_THE_HOST:
        yield "build the model inside `with LazyInitContext():`, so that no rank makes a whole copy in RAM."
        yield "if it is lazy already, lower GeminiPlugin's offload_optim_frac, which puts optimizer state in RAM."
    elif cause in _OF_THE_MODEL:
        yield "use GeminiPlugin(offload_optim_frac=1.0), and if that is not enough, offload_param_frac=1.0 too."
    elif cause in _OF_THE_BATCH:
        yield f"call model.gradient_checkpointing_enable(), and {_smaller_batch(job, '--batch_size')}."


def _litgpt(job: FailedJob, cause: Cause) -> _Fixes:
    if cause in _OF_THE_BATCH and job.trains:
        smaller = (
            _smaller_batch(job, "--train.micro_batch_size") if job.settings.count("rows") else None
        )
        yield f"{smaller or 'set --train.micro_batch_size 1'}, or lower --train.max_seq_length."
    elif cause in _OF_THE_MODEL and job.trains:
        yield "set --precision bf16-true, which halves the state, or shard it with more --devices. It cannot offload."
    elif cause is Cause.WEIGHTS:
        yield "set --precision bf16-true, or --quantize bnb.nf4 (lossy)."


def _deepspeed(job: FailedJob, cause: Cause) -> _Fixes:
    if cause is Cause.OPTIMIZER_STATE:
        yield 'under zero_optimization, set "stage": 3 and "offload_optimizer": {"device": "cpu"}.'
    elif cause is Cause.WEIGHTS:
        yield 'under zero_optimization, set "stage": 3 and "offload_param": {"device": "cpu"}.'
    elif cause is Cause.HOST_RAM_DUPLICATE_LOAD:
        yield "with stage 3, build the model inside `with deepspeed.zero.Init():`, which shards it as it is made."
    elif cause is Cause.HOST_RAM:
        yield 'give offload_optimizer and offload_param "pin_memory": false, or "device": "nvme" with an "nvme_path".'
    elif cause in _OF_THE_BATCH:
        yield f"{_smaller_batch(job, 'train_micro_batch_size_per_gpu')}, and checkpoint the activations."


def _transformers(job: FailedJob, cause: Cause) -> _Fixes:
    if cause is Cause.ATTENTION_SCORES:
        yield 'load with attn_implementation="sdpa" or "flash_attention_2", which build no matrix of scores.'
    if cause is Cause.WEIGHTS and job.site is SiteKind.SAVE:
        yield "gather the weights in host RAM, with FullStateDictConfig(offload_to_cpu=True, rank0_only=True)."
    elif cause is Cause.WEIGHTS and not job.trains:
        yield 'load with dtype="auto", device_map="auto", which uses every GPU and then host RAM.'
    elif cause in _OF_THE_MODEL:
        yield "shard the state over several GPUs with --fsdp, use --optim adamw_bnb_8bit, or train a LoRA adapter."
    elif cause in _OF_THE_BATCH and job.trains:
        yield f"{_smaller_batch(job, '--per_device_train_batch_size')}, and set --gradient_checkpointing."
    elif cause is Cause.LOGITS:
        yield "pass logits_to_keep=1 if only the next token is needed, or give it fewer tokens at a time."
    elif cause is Cause.KV_CACHE:
        yield 'pass cache_implementation="offloaded" to generate, or give it fewer prompts at a time.'
    elif cause in _OF_THE_BATCH:
        yield f"{_smaller_batch(job, 'batch_size')}, and run under torch.inference_mode()."
    elif cause is Cause.HOST_RAM_DUPLICATE_LOAD:
        yield """with --fsdp, load on one rank only: --fsdp_config '{"cpu_ram_efficient_loading": true}'."""
    elif cause is Cause.HOST_RAM and job.site is SiteKind.LOAD:
        yield 'load with dtype="auto", device_map="auto", which builds no float32 copy in RAM.'


def _llama_cpp(job: FailedJob, cause: Cause) -> _Fixes:
    if cause is Cause.KV_CACHE:
        context = job.settings.count("seq_len")
        yield f"lower --ctx-size, say to {context // 4 if context else 8192}, or set --cache-type-k q8_0 (lossy)."
    elif cause is Cause.WEIGHTS:
        yield "lower --n-gpu-layers, or take a smaller quantization."
    elif cause in _OF_THE_BATCH:
        yield "set --ubatch-size 128, and turn on --flash-attn."


def _tgi(job: FailedJob, cause: Cause) -> _Fixes:
    if cause in _OF_THE_BATCH:
        tokens = find_count(job.message, "{} prefill") or job.settings.count("step_tokens") or 4096
        yield f"set --max-batch-prefill-tokens {tokens // 2}, and --max-input-length no higher."
    elif cause is Cause.WEIGHTS:
        yield f"split the weights with --num-shard {more_gpus(job)}, or use --quantize (lossy)."


def _sglang(job: FailedJob, cause: Cause) -> _Fixes:
    if cause is Cause.WEIGHTS:
        share = "set --mem-fraction-static 0.92, or " * (job.kind is MessageKind.NO_POOL)
        yield f"{share}split the weights with --tp-size {more_gpus(job)}."
    elif cause in _OF_THE_BATCH:
        yield "set --chunked-prefill-size 2048, or lower --mem-fraction-static."


_ENGINES: dict[str, Callable[[FailedJob, Cause], _Fixes]] = {
    "vLLM": _vllm,
    "FlexGen": _flexgen,
    "metaseq": _metaseq,
    "ColossalAI": _colossalai,
    "LitGPT": _litgpt,
    "DeepSpeed": _deepspeed,
    "transformers": _transformers,
    "llama.cpp": _llama_cpp,
    "TGI": _tgi,
    "SGLang": _sglang,
}
