"""`explain` for desktop engines, fine-tuning libraries and schedulers, and when it cannot tell."""

import bz2
import gzip
import json
import lzma
import random

import pytest

from outsize.cli.explain import explain
from outsize.errors import InputError
from outsize.tools.explain.messages import HINTS
from tests.tools.explain.logs import SAMPLES, cuda_oom, explained, likeliest, traceback

CUDA_MALLOC = (
    "ggml_backend_cuda_buffer_type_alloc_buffer: allocating {} MiB on device 0: "
    "cudaMalloc failed: out of memory\n"
)
WEIGHTS = CUDA_MALLOC.format("17000.12") + "error loading model: unable to allocate CUDA0 buffer\n"
COMPUTE = CUDA_MALLOC.format("2300.00") + "graph_reserve: failed to allocate compute buffers\n"
REFUSAL = "Error: model requires more system memory ({} GiB) than is available (9.1 GiB)\n"
METAL = "[METAL] Command buffer execution failed: Insufficient Memory (00000008)\n"
LOSS = ("/trl/trainer/sft_trainer.py", "compute_loss", "shift_logits = logits[..., :-1, :]")

# The cause, part of its fixes, and the log.
CASES = [
    ("weights", "--n-cpu-moe", "llama-server -m Qwen3-30B-A3B-Q4_K_M.gguf\n" + WEIGHTS),
    (
        "other_process",
        "nvidia-smi",
        "Device 0: RTX 4090, VMM: yes, VRAM: 24080 MiB\n"
        "using device CUDA0 (RTX 4090) - 2100 MiB free\n" + WEIGHTS,
    ),
    ("activations", "--ubatch-size", "n_ctx = 32768\nflash_attn = enabled\n" + COMPUTE),
    ("attention_scores", "--flash-attn on", "n_ctx = 32768\nflash_attn = 0\n" + COMPUTE),
    (
        "kv_cache",
        "outsize run big.gguf --context 65536",
        "./main -m big.gguf -c 65536\nllm_load_tensors: Metal buffer size = 9000.00 MiB\n"
        "Metal KV buffer size = 40960.00 MiB\nggml_metal: command buffer 0 failed with status 5",
    ),
    ("weights", "outsize run ollama:llama3.3", "$ ollama run llama3.3\n" + REFUSAL.format(41.5)),
    ("kv_cache", "num_ctx", "$ ollama run llama3.1:8b\n" + REFUSAL.format(24.5)),
    (
        "kv_cache",
        "OLLAMA_NUM_PARALLEL=1",
        "OLLAMA_CONTEXT_LENGTH:65536 OLLAMA_NUM_PARALLEL:8\n" + REFUSAL.format(90),
    ),
    (
        "host_ram",
        "ollama ps",
        'msg="system memory" total="62.7 GiB" free="9.1 GiB"\n' + REFUSAL.format(11.2),
    ),
    (
        "kv_cache",
        "lms load --context-length",
        "Loading mistralai/devstral-small-2507\nModel loading was stopped due to insufficient "
        "system resources. This model requires approximately 91.20 GB of memory",
    ),
    (
        "attention_scores",
        "--prefill-step-size",
        "[metal::malloc] Attempting to allocate 40000000000 bytes which is greater than the "
        "maximum allowed buffer size of 17179869184 bytes.",
    ),
    ("activations", "--grad-checkpoint", "$ mlx_lm.lora --train\n" + METAL),
    (
        "kv_cache",
        "--max-running-requests",
        "sglang: Decode out of memory. Try to lower your batch size.",
    ),
    ("weights", "load_in_4bit", "ValueError: Some modules are dispatched on the CPU or the disk."),
    ("logits", "use_liger_kernel=True", traceback(LOSS) + cuda_oom("9.27 GiB")),
    (
        "logits",
        'use_gradient_checkpointing="unsloth"',
        "RuntimeError: Unsloth: No or negligible GPU memory available for fused cross entropy.",
    ),
    ("host_ram", "paging file", "OSError: [WinError 1455] Die Auslagerungsdatei ist zu klein"),
    ("host_ram", "--mem=0", "Slurm Job_id=7 Failed, State: OUT_OF_MEMORY"),
    ("host_ram", "resources.limits.memory", "Evicted: The node was low on resource: memory."),
]


@pytest.mark.parametrize(("cause", "fix", "log"), CASES)
def test_the_cause_and_the_engines_own_fix(cause, fix, log):
    finding = likeliest(log)
    assert finding.cause == cause
    assert fix in " ".join(finding.fixes)
    assert finding.fixes[-1].startswith("outsize ")
    assert any(hint in log.lower() for hint in HINTS)


def test_xla_has_a_shortage_too():
    log = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4294967296 bytes."
    assert "4.00 GiB" in likeliest(log).evidence[0]


@pytest.mark.parametrize(
    "log",
    [
        "",
        "step 1 loss 2.3\nKilled 3 stale workers\nexit code 1370\ndone",
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE)",
        "Error: llama runner process has terminated: exit status 2",
        "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "FrobError: the frobnicator is out of memory",
        random.Random(0).randbytes(5000),
    ],
    ids=range(7),
)
def test_it_says_when_it_cannot_tell_and_what_to_collect(log):
    diagnosis = explained(log)
    [finding] = diagnosis.causes
    assert (finding.cause, finding.confidence) == ("unknown", "low")
    assert finding.fixes[0].startswith("Collect")
    assert diagnosis.question


@pytest.mark.parametrize(
    ("confidence", "log"),
    [
        ("high", "llama_model_load: error loading model: unknown model architecture: 'new'"),
        ("high", "RuntimeError: CUDA error: an illegal memory access was encountered"),
        ("high", COMPUTE + "retrying without pipeline parallelism\nKeyError: 'text'"),
        ("medium", "ValueError: the shapes differ"),
        (
            "medium",
            "ggml_vulkan: Failed to allocate pinned memory.\n"
            "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
        ),
    ],
)
def test_not_memory_needs_another_cause(confidence, log):
    finding = likeliest(log)
    assert (finding.cause, finding.confidence) == ("not_memory", confidence)


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_logs(module, tmp_path, capsys):
    packed = module.compress((SAMPLES / "vllm-mpt-30b.log").read_text().encode("utf-16"))
    path = tmp_path / "log"
    path.write_bytes(packed)
    explain(path, None, None, as_json=True)
    assert json.loads(capsys.readouterr().out)["causes"][0]["cause"] == "weights"

    path.write_bytes(packed[:-40])
    with pytest.raises(InputError, match="damaged"):
        explain(path, None, None, as_json=True)
