"""What record.py runs.

It is copied into a release's folder, so a change here affects only later releases.
"""

# Only the presence of these is held. A layout is the planner's own, and the others have tokens as
# their keys.
OPAQUE_FIELDS = ("layout", "logprobs.top_logprobs[]")
# These types vary with the machine or the job, or are not public.
FIELD_TYPES = {"kernels": "null or string", "layout": "any", "tokens_per_pass": "number"}

FLAG_VALUES = {
    "--device": ["auto", "cpu", "cuda"],
    "--dtype": ["auto", "float32", "float16", "bfloat16"],
    "--io": ["auto", "direct", "cached"],
    "--parallel": ["auto", "tensor", "pipeline"],
    "--quantize": ["none", "int8", "int4"],
    "--kv-dtype": ["auto", "int8"],
    "--kv-evict": ["none", "h2o"],
    "--kv-keep": ["0.4", "40%", "64"],
    "--ram": ["1GiB", "8GB", "80%"],
    "--job": ["run", "train"],
    "--engine": ["vllm", "transformers"],
    "--find": ["context", "batch", "hardware"],
}
HARDWARE = ["a100-80gb", "4xt4", "g5.12xlarge", "2x8xh100", "gh200", "rtx-4060"]
EXITING_COMMANDS = [
    "--help",
    "no-such-command",
    "run model Hello --no-such-flag",
    "run model Hello --ram 8",
    "run model --prompt-file absent.txt",
    "run model Hello --ram 10MiB",
    "train model --synthetic 8 --out out --ram 10MiB",
    "batch model prompts.jsonl -o greedy.jsonl --max-new-tokens 5",
]

# `values` names the fields whose values are held too. `skip` names those that not every machine or
# planner prints.
_PLAN_VALUES = ["fits", "parameters", "hardware", "estimated", "engine"]
_PLAN = {"values": _PLAN_VALUES, "skip": ["alternatives[]"]}
OUTPUTS = {
    "run": {
        "command": "run model Hello --max-new-tokens 4",
        "values": ["text", "prompt_tokens", "finish_reason"],
    },
    "batch": {
        "command": "batch model prompts.jsonl -o out.jsonl --max-new-tokens 4",
        "files": ["out.jsonl"],
        "values": ["completed", "failed", "resumed", "[].id", "[].finish_reason"],
    },
    "train": {
        "command": "train model --data corpus.jsonl --out out --steps 1 --seq-len 32",
        "files": ["out/metrics.jsonl", "out/training.json"],
        "values": ["steps", "[].lr", "kind", "writer", "has_model"],
    },
    "eval": {"command": "eval model story.txt --kv-dtype int8", "values": ["tokens"]},
    "convert": {
        "command": "convert model --out converted --adapter adapter",
        "values": ["weights_bytes"],
    },
    "explain": {"command": "explain vllm.log", "values": ["engine", "model", "hardware"]},
    "explain with a question": {"command": "explain vague.log"},
    "cache": {
        "command": "cache --scratch scratch",
        "values": ["entries[].quantize", "entries[].problem"],
    },
    "cache --clear": {
        "command": "cache --scratch scratch --clear all",
        "values": ["bytes", "cleared[].model"],
    },
    "doctor": {"command": "doctor --ranks 2", "values": ["link.ranks"]},
    "plan": {
        "command": "plan model",
        "values": [
            *_PLAN_VALUES,
            "prompt_tokens",
            "batch",
            "weights_bytes",
            "kv_bytes_per_token",
            "parallel",
        ],
        "skip": ["alternatives[]"],
    },
    "plan on every tier": {
        "command": "plan large-model --hardware t4 --ram 6GiB --vram 6GiB",
        "values": [*_PLAN_VALUES, "parts[].tier"],
    },
    "plan that does not fit": {"command": "plan model --ram 10MiB", **_PLAN},
    "plan --quantize": {"command": "plan model --quantize int4", **_PLAN},
    "plan --job train": {
        "command": "plan model --job train --hardware t4",
        "values": [*_PLAN_VALUES, "batch", "seq_len", "trained_parameters"],
        "skip": ["alternatives[]"],
    },
    "plan --engine vllm": {
        "command": "plan large-model --engine vllm --hardware a100-80gb",
        **_PLAN,
    },
    "plan --engine transformers": {
        "command": "plan large-model --engine transformers --hardware a100-80gb",
        **_PLAN,
    },
    "plan --find context": {"command": "plan model --hardware t4 --find context", **_PLAN},
    "plan --find batch": {
        "command": "plan large-model --engine vllm --hardware a100-80gb --find batch",
        **_PLAN,
    },
    "plan --find hardware": {
        "command": "plan large-model --engine vllm --hardware t4 --find hardware",
        **_PLAN,
    },
}


def _cuda_log(file, function, code, allocated_gib=78.0, idle_gib=0.1, processes=""):
    """Return the lines of a traceback that ends in PyTorch's out-of-memory error."""
    return [
        "Traceback (most recent call last):",
        f'  File "{file}", line 7, in {function}',
        f"    {code}",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.37 GiB. GPU 0 "
        "has a total capacity of "
        f"80.00 GiB of which 1.00 GiB is free. {processes}Of the allocated memory "
        f"{allocated_gib:.2f} GiB is "
        f"allocated by PyTorch, and {idle_gib:.2f} GiB is reserved by PyTorch but unallocated.",
    ]


CAUSES = {
    "weights": _cuda_log("loader.py", "load_model", "model = build()"),
    "kv_cache": _cuda_log(
        "cache_utils.py", "update", "self.keys = torch.cat([self.keys, keys], dim=-2)"
    ),
    "attention_scores": _cuda_log(
        "modeling_llama.py", "eager_attention_forward", "attn_weights = softmax(scores)"
    ),
    "logits": _cuda_log("loss_utils.py", "ForCausalLMLoss", "logits = logits.float()"),
    "activations": _cuda_log("modeling_llama.py", "forward", "x = self.act_fn(self.gate_proj(x))"),
    "optimizer_state": _cuda_log(
        "torch/optim/adam.py", "_init_group", "state['exp_avg'] = torch.zeros_like(p)"
    ),
    "fragmentation": _cuda_log("app.py", "main", "work()", allocated_gib=50, idle_gib=28),
    "other_process": _cuda_log(
        "app.py",
        "main",
        "work()",
        allocated_gib=8,
        processes="Process 4 has 70.00 GiB memory in use. Process 5 has 8.90 GiB memory in use. ",
    ),
    "host_ram": ["slurmstepd: error: Detected 1 oom_kill event in StepId=12.0."],
    "host_ram_duplicate_load": [
        "torchrun --nproc_per_node 8 train.py --model facebook/opt-66b",
        "Loading checkpoint shards:  62%|###   | 5/8 [00:32<00:19]",
        "torch.distributed.elastic.multiprocessing.api: failed (exitcode: -9) local_rank:"
        " 0 (pid: 71)",
    ],
    "peer_access": ["Cuda failure 217 'peer access is not supported between these two devices'"],
    "shared_memory": [
        "DataLoader worker (pid 9) is killed by signal: Bus error. It is possible that "
        "dataloader's workers are out "
        "of shared memory."
    ],
    "not_memory": ["KeyError: 'labels'"],
}

RESPONSE_VALUES = [
    "object",
    "[].object",
    "data[].object",
    "status",
    "choices[].message.role",
    "choices[].message.tool_calls[].type",
    "error.type",
    "error.code",
    "error.param",
]
_OPENAI_FIELDS = [
    *[
        "max_tokens",
        "n",
        "best_of",
        "stream",
        "stream_options",
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "seed",
    ],
    *[
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
        "logit_bias",
        "stop",
        "ignore_eos",
        "logprobs",
    ],
]
_CHAT_FIELDS = [
    *[
        "messages",
        "max_completion_tokens",
        "top_logprobs",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
    ],
    *["response_format", "reasoning_effort", "chat_template_kwargs"],
]
_METASEQ_FIELDS = [
    *[
        "prompt",
        "max_tokens",
        "min_tokens",
        "temperature",
        "top_p",
        "n",
        "best_of",
        "stop",
        "echo",
        "logprobs",
    ],
    *["lambda_decay", "omega_bound", "alpha_presence", "alpha_frequency", "alpha_presence_src"],
    *["alpha_frequency_src", "alpha_src_penalty_end_idx"],
]
# The bias makes every token an "A", so that the fields do not depend on which tokens are whole
# characters.
_GREEDY = {"model": "any", "max_tokens": 3, "temperature": 0, "logit_bias": {"32": 100}}
_MESSAGES = [{"role": "user", "content": "Hello"}]
_CHAT = _GREEDY | {"messages": _MESSAGES, "logprobs": True, "top_logprobs": 1}
_TEXT = _GREEDY | {"prompt": "Hello", "logprobs": 1}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_TOOL_CALL = {
    "messages": _MESSAGES,
    "max_tokens": 200,
    "temperature": 0,
    "tools": [{"type": "function", "function": {"name": "ring", "parameters": _NO_PARAMETERS}}],
    "tool_choice": {"type": "function", "function": {"name": "ring"}},
    "parallel_tool_calls": False,
}
_METASEQ = {"prompt": "Hello", "max_tokens": 3, "temperature": 0, "logprobs": 1}
REQUESTS = {
    "chat": {
        "route": "POST /v1/chat/completions",
        "body": _CHAT,
        "request_fields": _OPENAI_FIELDS + _CHAT_FIELDS,
    },
    "chat stream": {"route": "POST /v1/chat/completions", "body": _CHAT | _STREAM},
    "tool call": {"route": "POST /v1/chat/completions", "body": _TOOL_CALL},
    "tool call stream": {"route": "POST /v1/chat/completions", "body": _TOOL_CALL | _STREAM},
    "completion": {
        "route": "POST /v1/completions",
        "body": _TEXT,
        "request_fields": [*_OPENAI_FIELDS, "prompt", "echo"],
    },
    "completion stream": {"route": "POST /v1/completions", "body": _TEXT | _STREAM},
    "metaseq": {"route": "POST /completions", "body": _METASEQ, "request_fields": _METASEQ_FIELDS},
    "metaseq engine": {"route": "POST /engines/org/name/completions", "body": _METASEQ},
    "metaseq engine v1": {"route": "POST /v1/engines/org/name/completions", "body": _METASEQ},
    "metaseq engine v2": {"route": "POST /v2/engines/org/name/completions", "body": _METASEQ},
    "models": {"route": "GET /v1/models"},
    "model": {"route": "GET /v1/models/org/name"},
    "health": {"route": "GET /health", "with_key": False},
    "health head": {"route": "HEAD /health", "with_key": False},
    "status": {"route": "GET /status"},
    "metrics": {"route": "GET /metrics"},
    "page": {"route": "GET /"},
    "page style": {"route": "GET /page.css"},
    "page script": {"route": "GET /page.js"},
    "no key": {"route": "GET /v1/models", "with_key": False},
    "no route": {"route": "GET /no-such-route"},
    "too long": {
        "route": "POST /v1/completions",
        "body": {"prompt": "Hello", "max_tokens": 100_000},
    },
}

_OPTIONS = {
    "ram": "90%",
    "vram": None,
    "disk": "1GiB",
    "scratch": "scratch",
    "device": "cpu",
    "dtype": "float32",
    "io": "cached",
    "context": 64,
    "tokenizer": "model",
    "download_dir": "downloads",
    "random_weights": False,
    "adapter": None,
    "quantize": "none",
    "kv_dtype": "auto",
    "kv_evict": "none",
    "kv_keep": None,
    "ranks": 1,
    "parallel": "auto",
    "draft": "auto",
}
_LENGTHS = {"prompt_tokens": 8, "max_new_tokens": 8, "batch": 2}
PLAN_KEYWORDS = {
    "all": _OPTIONS | _LENGTHS | {"hardware": None},
    "lossy": {
        "quantize": "int8",
        "kv_dtype": "int8",
        "kv_evict": "h2o",
        "kv_keep": 0.5,
        "io": "direct",
    },
    "ranks": {
        "hardware": "2xt4",
        "ranks": 2,
        "parallel": "pipeline",
        "dtype": "float16",
        "vram": 2**33,
    },
    "draft": {"draft": "model", "dtype": "bfloat16", "random_weights": True},
}
MODEL = {
    "options": _OPTIONS | {"adapter": "adapter"},
    "prompt": "Name a river.",
    "continuation": " The Nile.",
    "settings": {
        "raw": False,
        "max_new_tokens": 8,
        "temperature": 0.8,
        "top_p": 0.9,
        "top_k": 20,
        "min_p": 0.01,
        "repetition_penalty": 1.2,
        "seed": 7,
        "stop": ["never"],
        "ignore_eos": True,
        "no_think": True,
    },
}
_ADAMW = {"lr": 0.01, "weight_decay": 0.5, "betas": [0.8, 0.9], "eps": 1e-4, "max_grad_norm": 0.5}
TRAINERS = {
    "defaults": {"keywords": {}, "saves": "config.json"},
    "all weights": {
        "keywords": _OPTIONS | _ADAMW | {"batch": 2, "seq_len": 8, "seed": 1},
        "saves": "config.json",
    },
    "lora": {
        "keywords": {"lora": 2, "lora_alpha": 8, "lora_targets": ["q_proj"]},
        "saves": "adapter_config.json",
    },
    "from scratch": {"keywords": {"from_scratch": True}, "saves": "config.json"},
}

TRAINER_CHECKPOINT = {"lora": 2, "lora_targets": "q_proj,v_proj", "lr": 0.01, "seq_len": 8}
_ANSWER = ["id", "row", "text", "token_ids", "finish_reason"]
BATCHES = {
    "greedy.jsonl": {"flags": "--max-new-tokens 8", "compared": _ANSWER},
    "sampled.jsonl": {
        "flags": "--max-new-tokens 8 --temperature 0.8 --top-p 0.9 --top-k 20 --min-p 0.01 "
        "--repetition-penalty 1.2 "
        "--seed 7 --stop never --ignore-eos --no-think --dtype float32 --context 64 "
        "--adapter adapter",
        "compared": _ANSWER,
    },
    # Rounding makes these tokens differ between CPUs. The file holds the digest of the lossy
    # options.
    "lossy.jsonl": {
        "flags": "--max-new-tokens 2 --raw --quantize int8 --kv-dtype int8 --kv-keep 0.5",
        "compared": ["id", "row"],
    },
}
TRAINING_RUNS = {
    "full-run": "--data corpus.jsonl --steps 6 --batch 4 --seq-len 32 --lr 0.01 "
    "--validation 0.1 --seed 3",
    "lora-run": "--data story.txt --epochs 2 --batch 4 --seq-len 16 --lr 0.01 "
    "--lora 2 --lora-targets q_proj,v_proj",
    "synthetic-run": "--synthetic 70 --steps 5 --seq-len 8 --lr 0.01 "
    "--lora 1 --lora-targets v_proj --warmup-steps 2",
}
_CARD = {"name": "Tesla T4", "total_bytes": 15 * 2**30, "free_bytes": 14 * 2**30}
DOCTOR_GPUS = {
    "gpu": _CARD | {"flop_rate": 2e13, "memory_rate": 2.5e11, "feed_rate": 1e10},
    "cards": [_CARD | {"supports_bfloat16": False}] * 2,
}
