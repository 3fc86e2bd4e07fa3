"""The cause that `explain` finds for each kind of log, and its fixes."""

import pytest

from outsize.planner.catalog.models import find_model
from outsize.tools.explain.fitting import FlexGenJob
from outsize.tools.explain.messages import HINTS
from tests.tools.explain.logs import cuda_oom, explained, likeliest, traceback

KILLED = (
    "torch.distributed.elastic.multiprocessing.api: failed (exitcode: -9) local_rank: 0 (pid: 71)\n"
)
FORWARD = (
    "modeling_llama.py",
    "forward",
    "outputs = self.model(input_ids, attention_mask=causal_mask)",
)


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        (
            "weights",
            "HIP out of memory. Tried to allocate 64.00 MiB. "
            "GPU 0 has a total capacity of 15.98 GiB",
        ),
        (
            "weights",
            "MPS backend out of memory (MPS allocated: 18.05 GB, other allocations: 4.48 MB, "
            "max allowed: 18.13 GB). Tried to allocate 192.00 MB on private pool.",
        ),
        ("weights", "RuntimeError: CUDA error: out of memory"),
        ("weights", "NCCL WARN Cuda failure 2 'out of memory'"),
        ("weights", "ValueError: No available memory for the cache blocks."),
        (
            "weights",
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
        ),
        (
            "weights",
            "allocating 9000.11 MiB on device 0: cudaMalloc failed: out of memory\n"
            "error loading model",
        ),
        (
            "host_ram",
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4009910272 bytes.",
        ),
        (
            "host_ram",
            "DefaultCPUAllocator: not enough memory: you tried to allocate 90177536 bytes.",
        ),
        ("host_ram", "MemoryError"),
        ("host_ram", KILLED),
        ("host_ram", "api-1 exited with code 137\n10 containers stopped"),
        ("host_ram", "run.sh: line 4: 1234 Killed                  python chat.py"),
        ("host_ram", "Loading checkpoint shards:  62%|###   | 5/8 [00:32<00:19]Killed"),
        (
            "host_ram",
            "[8412.77] Out of memory: Killed process 71 (python) total-vm:9kB, anon-rss:62914560kB",
        ),
        ("host_ram", "slurmstepd: error: Detected 1 oom_kill event in StepId=12.0."),
        ("host_ram", "    Reason:       OOMKilled"),
        (
            "host_ram",
            "ray.exceptions.OutOfMemoryError: "
            "Task was killed due to the node running low on memory.",
        ),
        ("shared_memory", "exits with return code = -7"),
        (
            "shared_memory",
            "DataLoader worker (pid 9) is killed by signal: Bus error. "
            "It is possible that dataloader's workers are out of shared memory.",
        ),
        (
            "peer_access",
            "Cuda failure 217 'peer access is not supported between these two devices'",
        ),
        ("not_memory", "Lower the batch to avoid CUDA out of memory errors.\nKeyError: 'labels'"),
        ("not_memory", "    except torch.cuda.OutOfMemoryError:\nValueError: bad shape"),
        ("not_memory", "KeyError: 'labels'\n" + KILLED),
        ("not_memory", "JOB 12 CANCELLED DUE TO TIME LIMIT\n" + KILLED),
        (
            "not_memory",
            "TypeError: bad argument\n"
            "RuntimeError: Not enough memory to handle 4096 prefill tokens",
        ),
    ],
)
def test_each_family_of_messages(cause, log):
    assert likeliest(log).cause == cause
    if cause != "not_memory":  # Without a hint, the message would be missed in a long log.
        assert any(hint in log.lower() for hint in HINTS)


def test_an_empty_log_asks_for_standard_error():
    assert "2>&1" in explained("\n").question


@pytest.mark.parametrize(
    ("cause", "num_bytes", "factors"),
    [
        ("attention_scores", 3 * 32 * 5000 * 5000 * 4, "3 x 32 heads x 5000 x 5000 x 4 B"),
        ("logits", 3 * 5000 * 128256 * 4, "3 x 5000 tokens x 128256 words x 4 B"),
        ("activations", 3 * 5000 * 2 * 14336 * 2, "3 x 5000 tokens x"),
        (
            "kv_cache",
            32 * 2 * 3 * 5000 * 8 * 128 * 2,
            "32 layers x 2 x 3 x 5000 tokens x 8 heads x 128 x 2 B",
        ),
        ("weights", 128256 * 4096 * 2, "128256 x 4096 x 2 B"),
    ],
)
def test_the_size_of_the_allocation_is_factored(cause, num_bytes, factors):
    error = cuda_oom(f"{num_bytes / 2**30:.2f} GiB", total=24, allocated=23)
    command = "python run.py --model meta-llama/Llama-3.1-8B --batch-size 3 --seq-len 5000"
    finding = likeliest(f"{command}\n{error}")
    assert finding.cause == cause
    assert factors in finding.evidence[0]


def test_a_length_that_the_log_omits_is_worked_out():
    frames = traceback(
        ("modeling_llama.py", "forward", "weights = softmax(weights, dtype=torch.float32)")
    )
    scores_bytes = 32 * 11115**2 * 4
    error = cuda_oom(f"{scores_bytes / 2**30:.2f} GiB", free=3, allocated=76)
    finding = likeliest(frames + error, "Llama-2-7b-hf")
    assert finding.cause == "attention_scores"
    assert "32 heads x 1111" in finding.evidence[1]


@pytest.mark.parametrize(
    ("cause", "frames"),
    [
        ("logits", [FORWARD, ("loss_utils.py", "ForCausalLMLoss", "logits = logits.float()")]),
        (
            "logits",
            [
                ("sampler.py", "forward", "probs = logits.softmax(-1)"),
                ("functional.py", "softmax", "x"),
            ],
        ),
        (
            "activations",
            [FORWARD, ("modeling_llama.py", "forward", "x = self.act_fn(self.gate_proj(x))")],
        ),
        (
            "kv_cache",
            [
                FORWARD,
                ("cache_utils.py", "update", "self.keys = torch.cat([self.keys, keys], dim=-2)"),
            ],
        ),
        (
            "optimizer_state",
            [("torch/optim/adam.py", "_init_group", "state['exp_avg'] = torch.zeros_like(p)")],
        ),
        (
            "weights",
            [
                ("loader.py", "load_model", "model = build()"),
                ("qwen2.py", "__init__", "self.lm_head = H()"),
            ],
        ),
    ],
)
def test_the_frames_name_the_tensor(cause, frames):
    error = cuda_oom("2.37 GiB", free=1, allocated=78)
    assert likeliest(traceback(*frames) + error).cause == cause


@pytest.mark.parametrize(("idle", "is_blamed"), [(0.1, False), (2.5, False), (20, True)])
def test_fragmentation_is_blamed_only_when_much_lies_idle(idle, is_blamed):
    diagnosis = explained(cuda_oom("300.00 MiB", allocated=79.2 - idle, idle=idle))
    causes = [finding.cause for finding in diagnosis.causes]
    assert ("fragmentation" in causes) == is_blamed
    assert (causes[0] == "fragmentation") == is_blamed


def test_another_process_is_told_from_its_own_under_another_number():
    others = cuda_oom(
        "1.00 GiB",
        allocated=9,
        processes="Process 4 has 70.00 GiB memory in use. Process 5 has 9.90 GiB. ",
    )
    assert "Other processes hold 70.05 GiB" in likeliest(others).evidence[0]
    alone = cuda_oom("1.00 GiB", processes="Process 5 has 79.90 GiB memory in use. ")
    assert likeliest(alone).cause != "other_process"


def test_vllm_gets_the_context_that_fits():
    old = (
        "max seq len (32768) is larger than the maximum number of tokens "
        "that can be stored in KV cache (16816)."
    )
    new = (
        "max seq len (4096), (2.00 GiB KV cache is needed, "
        "larger than the available KV cache memory (1.00 GiB)"
    )
    assert "--max-model-len 16816" in likeliest(f"{old} Try decreasing `max_model_len`").fixes[0]
    assert "--max-model-len 2048" in likeliest(f"vllm: {new}").fixes[0]


def test_vllm_gets_the_share_that_is_free():
    log = (
        "Free memory on device (15.32/22.04 GiB) on startup is less than "
        "desired GPU memory utilization (0.9, 19.8 GiB)"
    )
    assert "--gpu-memory-utilization 0.68" in likeliest(log).fixes[0]


@pytest.mark.parametrize(
    ("rows", "cached_tokens", "peak_gib"), [(24, 4096, 74.8), (24, 818, 36.4), (64, 818, 75.7)]
)
def test_flexgen_peaks_match_those_that_h2o_published(rows, cached_tokens, peak_gib):
    model = find_model("opt-6.7b").dimensions()
    job = FlexGenJob(model, prompt_tokens=2048, cached_tokens=cached_tokens, score_bytes=4)
    peak_bytes = job.fixed_bytes + rows * job.row_bytes
    assert peak_bytes / 2**30 == pytest.approx(peak_gib, rel=0.02)


def test_the_user_overrides_the_log():
    log = "model='mosaicml/mpt-30b' on g5.12xlarge\n" + cuda_oom("64.00 MiB")
    diagnosis = explained(log, "facebook/opt-66b", "2xh100")
    assert (diagnosis.model, diagnosis.hardware) == ("facebook/opt-66b", "2xh100")
