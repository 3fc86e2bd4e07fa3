"""The fixes that are the same in every engine, since they change the machine or PyTorch."""

from collections.abc import Iterator

from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.verdict import Cause

# How to get more RAM, by what the log shows of where the job ran.
_MORE_RAM = {
    r"error:? 1455|paging file|0xc000012d": (
        "In Windows, enlarge the paging file or let the system manage it: System Properties, "
        "Advanced, Performance Settings, Advanced, Virtual memory. Its drive needs free space."
    ),
    r"slurm|srun:|sbatch|0:125": (
        "In Slurm, ask for more with --mem, or for all of a node's with --mem=0. "
        "`sacct -j JOB -o MaxRSS,ReqMem` shows what the job took."
    ),
    r"oomkilled|kubelet|kubectl|kubepods|low on resource": (
        "In Kubernetes, raise the container's resources.limits.memory, and its request with it. "
        "In Docker, raise --memory."
    ),
    r"wsl|/mnt/c/": "In WSL, raise memory= under [wsl2] in .wslconfig, and run `wsl --shutdown`.",
}
_MORE_RAM_ANYWHERE = (
    "Give it more RAM: raise the limit of its container, job or WSL, "
    "or run fewer processes beside it."
)

_WHERE_THE_LOG_IS = {
    "Ollama": (
        "The reason is in Ollama's server log: `journalctl -u ollama`, ~/.ollama/logs/server.log "
        r"on macOS, or %LOCALAPPDATA%\Ollama\server.log on Windows."
    ),
    "LM Studio": "The reason is in LM Studio's developer log, or in ~/.lmstudio/server-logs.",
    "llama.cpp": "Run llama.cpp with --verbose, which logs the size of every buffer.",
}


def general_fixes(job: FailedJob, cause: Cause) -> Iterator[str]:
    """Yield the fixes for a cause, as whole sentences."""
    match cause:
        case Cause.OTHER_PROCESS:
            yield (
                "End the other processes that `nvidia-smi` lists, "
                "or choose an idle GPU with CUDA_VISIBLE_DEVICES."
            )
        case Cause.FRAGMENTATION:
            yield _fragmentation_fix(job.message)
        case Cause.PEER_ACCESS if job.engine != "vLLM":
            yield "Set NCCL_P2P_DISABLE=1, so that the GPUs talk through host memory."
        case Cause.SHARED_MEMORY:
            yield (
                "Start the container with --shm-size=16g or --ipc=host. "
                "In Kubernetes, mount memory at /dev/shm."
            )
        case Cause.HOST_RAM:
            matching = (fix for pattern, fix in _MORE_RAM.items() if job.mentions(pattern))
            yield next(matching, _MORE_RAM_ANYWHERE)
        case Cause.UNKNOWN:
            yield (
                "Collect the command, all of its output, `nvidia-smi`, `free -h`, and the end of "
                "`dmesg -T` just after it fails. Then run this again."
            )
            if job.engine in _WHERE_THE_LOG_IS:
                yield _WHERE_THE_LOG_IS[job.engine]


def _fragmentation_fix(squeezed_message: str) -> str:
    """Return the allocator's setting for the version of PyTorch that wrote the message."""
    if "max_split_size_mb" in squeezed_message or "reservedintotal" in squeezed_message:
        return (
            "Set PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128, "
            "or from PyTorch 2.1 expandable_segments:True."
        )
    platform = "HIP" if "hipout" in squeezed_message else "CUDA"
    return f"Set PYTORCH_{platform}_ALLOC_CONF=expandable_segments:True."
