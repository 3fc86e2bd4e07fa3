"""The fixes in transformers, and in the libraries that are built on it."""

from collections.abc import Iterator

from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.fitting import lower_batch_size
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.verdict import BATCH_CAUSES, MODEL_CAUSES, Cause

# Reinforcement learning runs vLLM beside the trainer, and these messages are vLLM's.
_VLLM_MESSAGES = (MessageKind.SHORT_POOL, MessageKind.NO_POOL, MessageKind.BUSY_GPU)


def transformers(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes for `generate` and the Trainer."""
    if cause is Cause.WEIGHTS and job.site is SiteKind.SAVE:
        yield (
            "gather the weights in host RAM, "
            "with FullStateDictConfig(offload_to_cpu=True, rank0_only=True)."
        )
    elif cause is Cause.WEIGHTS and not job.trains:
        yield 'load with dtype="auto", device_map="auto", which uses every GPU and then host RAM.'
    elif cause in MODEL_CAUSES:
        yield (
            "shard the state over several GPUs with --fsdp, use --optim adamw_bnb_8bit, "
            "or train a LoRA adapter."
        )
    elif cause in BATCH_CAUSES:
        yield from _transformers_batch(job, cause)
    elif cause is Cause.HOST_RAM_DUPLICATE_LOAD:
        yield (
            "with --fsdp, load on one rank only: "
            """--fsdp_config '{"cpu_ram_efficient_loading": true}'."""
        )
    elif cause is Cause.HOST_RAM and job.site is SiteKind.LOAD:
        yield 'load with dtype="auto", device_map="auto", which builds no float32 copy in RAM.'


def _transformers_batch(job: FailedJob, cause: Cause) -> Iterator[str]:
    if cause is Cause.ATTENTION_SCORES:
        yield (
            'load with attn_implementation="sdpa" or "flash_attention_2", '
            "which build no matrix of scores."
        )
    if job.trains:
        lower_batch = lower_batch_size(job, "--per_device_train_batch_size")
        yield f"{lower_batch}, and set --gradient_checkpointing."
    elif cause is Cause.LOGITS:
        yield (
            "pass logits_to_keep=1 if only the next token is needed, "
            "or give it fewer tokens at a time."
        )
    elif cause is Cause.KV_CACHE:
        yield (
            'pass cache_implementation="offloaded" to generate, or give it fewer prompts at a time.'
        )
    else:
        yield f"{lower_batch_size(job, 'batch_size')}, and run under torch.inference_mode()."


def trl(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes in the config of one of TRL's trainers."""
    is_grpo = job.mentions("grpo")
    if job.message_kind in _VLLM_MESSAGES or (is_grpo and cause is Cause.KV_CACHE):
        yield (
            "share the GPU with vllm_gpu_memory_utilization and vllm_enable_sleep_mode=True, "
            "or lower max_completion_length."
        )
    elif cause in BATCH_CAUSES:
        if cause is Cause.LOGITS:
            yield "set use_liger_kernel=True, which computes the loss in pieces."
        lengths = "num_generations and max_completion_length" if is_grpo else "max_length"
        lower_batch = lower_batch_size(job, "per_device_train_batch_size")
        yield f"{lower_batch}, set gradient_checkpointing=True, or lower {lengths}."
    elif cause in MODEL_CAUSES and job.site is not SiteKind.SAVE:
        if job.mentions("dpo|kto"):
            yield "set precompute_ref_log_probs=True, so that the reference model need not stay."
        yield 'pass a LoraConfig as peft_config, or set optim="paged_adamw_8bit".'
    else:
        yield from transformers(job, cause)


def unsloth(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes in Unsloth's `from_pretrained` and `get_peft_model`, and in its trainer."""
    if job.message_kind in _VLLM_MESSAGES:
        yield "set UNSLOTH_VLLM_STANDBY=1, raise gpu_memory_utilization, or lower max_seq_length."
    elif cause is Cause.WEIGHTS and job.site is SiteKind.SAVE:
        yield "save with maximum_memory_usage=0.5, or save only the adapter."
    elif cause is Cause.WEIGHTS:
        yield (
            "set load_in_4bit=True (lossy) and offload_embedding=True, "
            'or use several GPUs with device_map="balanced".'
        )
    elif cause is Cause.OPTIMIZER_STATE:
        yield 'set optim="adamw_8bit", or train a LoRA adapter with full_finetuning=False.'
    elif cause in BATCH_CAUSES:
        lower_batch = lower_batch_size(job, "per_device_train_batch_size")
        yield f'{lower_batch}, set use_gradient_checkpointing="unsloth", or lower max_seq_length.'


def bitsandbytes(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes for a model that transformers loads with a `BitsAndBytesConfig`."""
    if cause is Cause.WEIGHTS and job.site is not SiteKind.SAVE:
        yield (
            "set load_in_4bit=True and bnb_4bit_use_double_quant=True (lossy). To keep the rest in "
            "RAM, in float32, set llm_int8_enable_fp32_cpu_offload=True and give a device_map."
        )
    elif cause is Cause.OPTIMIZER_STATE:
        yield "use --optim paged_adamw_8bit, whose state can move to RAM."
    else:
        yield from transformers(job, cause)
