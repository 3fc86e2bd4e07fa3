"""Where this process stands among the ranks of a job, and what there is to run them on. Imports no torch."""

import contextlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from outsize.errors import InputError

LOOPBACK = "127.0.0.1"
SUPERVISOR_PID = "OUTSIZE_SUPERVISOR_PID"
LEADER = "OUTSIZE_LED_BY_RANK_0"  # set for the ranks that rank 0 started


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int = 0
    address: str | None = None  # of rank 0's host
    port: int = 29500  # of the store, where the ranks meet
    agent_store: bool = False  # torchrun's agent serves the store, and not rank 0
    launcher_pid: int | None = None  # the process on this node without which the rank is an orphan

    @property
    def launcher_is_apart(self) -> bool:
        """Whether a process that is no rank started this one, and takes RAM of its own."""
        return self.world_size > 1 and self.launcher_pid is not None and LEADER not in os.environ


def find_rank_info() -> RankInfo | None:
    """From torchrun's variables or Slurm's. None when nothing launched this process."""
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        return _from_torchrun()
    # A batch script has the job's variables too, but not the step's.
    if _number("SLURM_STEP_NUM_TASKS", 0, default=1) > 1:
        return _from_slurm()
    return None


def shared_rank_info(ranks: int | None, *, by_default: bool) -> RankInfo | None:
    """Where this process stands, if it is to share one model with the others that its launcher started.

    That takes `ranks` to be their number or, `by_default`, torchrun's variables. Otherwise each has a model of its own.
    """
    is_torchrun = all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    place = (
        find_rank_info()
        if (ranks or 0) > 1 or (ranks is None and by_default and is_torchrun)
        else None
    )
    if place is None or place.world_size == 1:
        return None
    if ranks not in (None, place.world_size):
        raise InputError(
            f"--ranks is {ranks}, and the launcher started {place.world_size}. Make them agree."
        )
    return place


def too_many_ranks(ranks: int, gpus: int) -> InputError:
    return InputError(
        f"There are {ranks} ranks on this host, and GPUs for {gpus}. Each needs its own: lower --ranks."
    )


def is_launched() -> bool:
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


def _from_torchrun() -> RankInfo:
    world_size = _number("WORLD_SIZE", 1)
    rank = _number("RANK", 0, world_size - 1)
    # Some schedulers start one process on each host, and set no local variables.
    local_size = _number(
        "LOCAL_WORLD_SIZE", 1, world_size, default=None if os.environ.get("LOCAL_RANK") else 1
    )
    local_rank = _number("LOCAL_RANK", 0, local_size - 1, default=0 if local_size == 1 else None)
    address = _text("MASTER_ADDR") if world_size > 1 else None
    port = _number("MASTER_PORT", 1, 65535, default=None if world_size > 1 else RankInfo.port)
    node = _number("GROUP_RANK", 0, default=rank - local_rank)
    agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return RankInfo(
        rank, world_size, local_rank, local_size, node, address, port, agent_store, _launcher_pid()
    )


def _launcher_pid() -> int | None:
    if SUPERVISOR_PID in os.environ:
        return _number(SUPERVISOR_PID, 1)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None  # started by hand, from a shell that is free to leave
    if sys.platform != "win32":
        with contextlib.suppress(
            psutil.Error
        ):  # the agent starts each rank, or its wrapper, as a session's leader
            return psutil.Process(os.getsid(0)).ppid() or os.getppid()
    return os.getppid()


def _from_slurm() -> RankInfo:
    world_size = _number("SLURM_STEP_NUM_TASKS", 1)
    rank = _number("SLURM_PROCID", 0, world_size - 1)
    sizes = _tasks_by_node(world_size)
    node = _number("SLURM_NODEID", 0, len(sizes) - 1)
    local_rank = _number("SLURM_LOCALID", 0, sizes[node] - 1)
    address = os.environ.get("MASTER_ADDR") or _first_host(_text("SLURM_STEP_NODELIST"))
    # Below the ports that the kernel hands out, and apart for steps that run side by side.
    own_port = (
        15000 + (_number("SLURM_JOB_ID", 0) + 997 * _number("SLURM_STEP_ID", 0, default=0)) % 14000
    )
    port = _number("MASTER_PORT", 1, 65535, default=own_port)
    return RankInfo(
        rank, world_size, local_rank, sizes[node], node, address, port, launcher_pid=os.getppid()
    )


def _tasks_by_node(world_size: int) -> list[int]:
    """`2(x3),1` is three nodes of two tasks, and one of one."""
    text = _text("SLURM_STEP_TASKS_PER_NODE")
    runs = [re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", run) for run in text.split(",")]
    sizes = [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
    if not all(runs) or sum(sizes) != world_size:
        raise InputError(
            f"SLURM_STEP_TASKS_PER_NODE is {text!r}, which does not add up to {world_size} tasks."
        )
    return sizes


def _first_host(nodes: str) -> str:
    """Of `rack[1-2]-gpu[07,09],login`, that is `rack1-gpu07`."""
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes).split(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise InputError(
            f"SLURM_STEP_NODELIST is {nodes!r}, which names no host. Set MASTER_ADDR to the first node."
        )
    return host


def _text(name: str) -> str:
    if text := os.environ.get(name, "").strip():
        return text
    raise InputError(
        f"This process was started as one rank of a job, but {name} is not set. Set it, or use torchrun."
    )


def _number(name: str, least: int, most: int | None = None, *, default: int | None = None) -> int:
    if default is not None and not os.environ.get(name):
        return default
    text = _text(name)
    if text.isdecimal() and least <= int(text) and (most is None or int(text) <= most):
        return int(text)
    span = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise InputError(f"{name} is {text!r}, and must be a whole number {span}.")


def launcher_bytes() -> int:
    """The RAM that this rank's launcher holds, counting its share of pages that others map too. 0 without one."""
    place = find_rank_info()
    if place is None or place.launcher_pid is None:
        return 0
    with contextlib.suppress(psutil.Error):
        launcher = psutil.Process(place.launcher_pid)
        with contextlib.suppress(psutil.AccessDenied, AttributeError):
            return int(launcher.memory_full_info().pss)
        return launcher.memory_info().rss
    return 0


def visible_gpus() -> int:
    """How many GPUs torch would find, without the RAM that importing it or starting CUDA takes."""
    uuids = _gpu_uuids() if _torch_has_cuda() else []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not uuids:
        return len(uuids)
    seen: list[int] = []
    for word in (word.strip() for word in chosen.split(",")):
        if word.startswith("MIG-"):
            return len(seen) or 1  # a process can use only one slice
        found = [
            i
            for i, uuid in enumerate(uuids)
            if word == str(i) or (word[:4] == "GPU-" and uuid.startswith(word))
        ]
        if len(found) != 1:
            break  # CUDA keeps those before a bad entry
        if found[0] in seen:
            return 0  # and none at all if one is repeated
        seen += found
    return len(seen)


def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    try:
        return bool(
            re.search(
                r"(?m)^cuda\b.*= *['\"]", Path(spec.origin).with_name("version.py").read_text()
            )
        )
    except OSError:
        return False


def _gpu_uuids() -> list[str]:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            count = pynvml.nvmlDeviceGetCount()
            return [
                pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
                for index in range(count)
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
