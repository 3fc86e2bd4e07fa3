"""Which rank of a job this process is, according to its launcher, and how many GPUs there are.

The launcher is torchrun, Slurm or outsize itself. This module imports no torch.
"""

import contextlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from outsize.errors import InputError

SUPERVISOR_PID_VARIABLE = "OUTSIZE_SUPERVISOR_PID"
STARTED_BY_RANK_0_VARIABLE = "OUTSIZE_LED_BY_RANK_0"

_DEFAULT_PORT = 29500  # It is torch's default too.
_MAX_PORT = 65535
# A Slurm step takes a port from this range, which lies below those that the kernel hands out.
_SLURM_PORTS = range(15000, 29000)
_SLURM_STEP_PORT_SPACING = 997  # This keeps apart the steps of a job that run side by side.


@dataclass(frozen=True)
class RankInfo:
    """Where a process stands among the ranks of its job. The defaults describe a lone process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int = 0
    address: str | None = None
    """The address of rank 0's host."""
    port: int = _DEFAULT_PORT
    """The port of the store in which the ranks meet."""
    agent_store: bool = False
    """Whether torchrun's agent serves the store. Otherwise rank 0 does."""
    launcher_pid: int | None = None
    """The process on this node without which the rank is an orphan."""

    @property
    def launcher_is_apart(self) -> bool:
        """Whether a process that is no rank started this one, and takes RAM of its own."""
        has_launcher = self.world_size > 1 and self.launcher_pid is not None
        return has_launcher and STARTED_BY_RANK_0_VARIABLE not in os.environ


def find_rank_info() -> RankInfo | None:
    """Read torchrun's variables, or else Slurm's. Return None if neither launched this process."""
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        return _from_torchrun()
    # A batch script has the job's variables too, but not the step's.
    if _read_int("SLURM_STEP_NUM_TASKS", default=1) > 1:
        return _from_slurm()
    return None


def shared_rank_info(ranks: int | None, *, by_default: bool) -> RankInfo | None:
    """Return this process's rank, if it is to share one model with the others of its launcher.

    They share one if `ranks`, the option, is their number. With `by_default`, they also do if the
    option is not given and the launcher is torchrun. Otherwise each process has a model of its own,
    and the result is None.
    """
    if ranks is None:
        is_torchrun = all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
        wants_to_share = by_default and is_torchrun
    else:
        wants_to_share = ranks > 1
    if not wants_to_share:
        return None
    rank_info = find_rank_info()
    if rank_info is None or rank_info.world_size == 1:
        return None
    if ranks not in (None, rank_info.world_size):
        raise InputError(
            f"--ranks is {ranks}, and the launcher started {rank_info.world_size}. Make them agree."
        )
    return rank_info


def is_launched() -> bool:
    """Return whether a launcher started this process as one of several."""
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


def launcher_bytes() -> int:
    """Return the RAM that this rank's launcher holds, or 0 if there is no launcher.

    Of pages that other processes map too, only the launcher's share counts, where the OS tells it.
    """
    rank_info = find_rank_info()
    if rank_info is None or rank_info.launcher_pid is None:
        return 0
    with contextlib.suppress(psutil.Error):
        launcher = psutil.Process(rank_info.launcher_pid)
        with contextlib.suppress(psutil.AccessDenied, AttributeError):
            return int(launcher.memory_full_info().pss)
        return launcher.memory_info().rss
    return 0


def _from_torchrun() -> RankInfo:
    world_size = _read_int("WORLD_SIZE", minimum=1)
    rank = _read_int("RANK", maximum=world_size - 1)
    # Some schedulers start one process on each host, and set no local variables.
    default_local_size = None if os.environ.get("LOCAL_RANK") else 1
    local_size = _read_int(
        "LOCAL_WORLD_SIZE", minimum=1, maximum=world_size, default=default_local_size
    )
    default_local_rank = 0 if local_size == 1 else None
    local_rank = _read_int("LOCAL_RANK", maximum=local_size - 1, default=default_local_rank)
    if world_size > 1:
        address = _read_text("MASTER_ADDR")
        port = _read_port(default=None)
    else:
        address = None
        port = _read_port(default=_DEFAULT_PORT)
    return RankInfo(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        local_size=local_size,
        node=_read_int("GROUP_RANK", default=rank - local_rank),
        address=address,
        port=port,
        agent_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        launcher_pid=_find_launcher_pid(),
    )


def _find_launcher_pid() -> int | None:
    """Return the pid of our own supervisor or of torchrun's agent, whichever started this rank."""
    if SUPERVISOR_PID_VARIABLE in os.environ:
        return _read_int(SUPERVISOR_PID_VARIABLE, minimum=1)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None  # The rank was started by hand, from a shell that is free to leave.
    if sys.platform != "win32":
        # The agent starts each rank, or a wrapper around it, as the leader of a new session.
        with contextlib.suppress(psutil.Error):
            session_leader = psutil.Process(os.getsid(0))
            return session_leader.ppid() or os.getppid()
    return os.getppid()


def _from_slurm() -> RankInfo:
    world_size = _read_int("SLURM_STEP_NUM_TASKS", minimum=1)
    rank = _read_int("SLURM_PROCID", maximum=world_size - 1)
    tasks_by_node = _slurm_tasks_by_node(world_size)
    node = _read_int("SLURM_NODEID", maximum=len(tasks_by_node) - 1)
    return RankInfo(
        rank=rank,
        world_size=world_size,
        local_rank=_read_int("SLURM_LOCALID", maximum=tasks_by_node[node] - 1),
        local_size=tasks_by_node[node],
        node=node,
        address=os.environ.get("MASTER_ADDR") or _slurm_first_host(),
        port=_read_port(default=_slurm_port()),
        launcher_pid=os.getppid(),
    )


def _slurm_tasks_by_node(world_size: int) -> list[int]:
    """Expand Slurm's counts of tasks: `2(x3),1` is three nodes of two tasks, and one of one."""
    text = _read_text("SLURM_STEP_TASKS_PER_NODE")
    matches = [re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", entry) for entry in text.split(",")]
    tasks_by_node = []
    for match in filter(None, matches):
        num_tasks, num_nodes = match.groups(default="1")
        tasks_by_node += [int(num_tasks)] * int(num_nodes)
    if not all(matches) or sum(tasks_by_node) != world_size:
        raise InputError(
            f"SLURM_STEP_TASKS_PER_NODE is {text!r}, which does not add up to {world_size} tasks."
        )
    return tasks_by_node


def _slurm_first_host() -> str:
    """Return the step's first node. Of `rack[1-2]-gpu[07,09],login`, that is `rack1-gpu07`."""
    nodes = _read_text("SLURM_STEP_NODELIST")
    first_of_each_range = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes)
    host = first_of_each_range.split(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise InputError(
            f"SLURM_STEP_NODELIST is {nodes!r}, which names no host. "
            "Set MASTER_ADDR to the first node."
        )
    return host


def _slurm_port() -> int:
    """Return a port that all tasks of this step agree on, and that other steps likely avoid."""
    job_id = _read_int("SLURM_JOB_ID")
    step_id = _read_int("SLURM_STEP_ID", default=0)
    index = job_id + _SLURM_STEP_PORT_SPACING * step_id
    return _SLURM_PORTS[index % len(_SLURM_PORTS)]


def _read_text(name: str) -> str:
    """Return an environment variable that the launcher must have set."""
    if text := os.environ.get(name, "").strip():
        return text
    raise InputError(
        f"This process was started as one rank of a job, but {name} is not set. "
        "Set it, or use torchrun."
    )


def _read_int(
    name: str, *, minimum: int = 0, maximum: int | None = None, default: int | None = None
) -> int:
    """Return an environment variable as a number. Without a `default`, it must be set."""
    if default is not None and not os.environ.get(name):
        return default
    text = _read_text(name)
    if text.isdecimal():
        value = int(text)
        if value >= minimum and (maximum is None or value <= maximum):
            return value
    allowed = f"of {minimum} or more" if maximum is None else f"from {minimum} to {maximum}"
    raise InputError(f"{name} is {text!r}, and must be a whole number {allowed}.")


def _read_port(default: int | None) -> int:
    return _read_int("MASTER_PORT", minimum=1, maximum=_MAX_PORT, default=default)


def too_many_ranks(ranks: int, gpus: int) -> InputError:
    """Return the error for a host that has more ranks than GPUs."""
    return InputError(
        f"There are {ranks} ranks on this host, and GPUs for {gpus}. "
        "Each needs its own: lower --ranks."
    )


def visible_gpus() -> int:
    """Count the GPUs that torch would find, without the RAM that importing it or CUDA takes."""
    if not _torch_has_cuda():
        return 0
    # Imported here, so that a launcher with no use for NVML does not hold it in RAM.
    from outsize.backend.device import nvml

    uuids = nvml.gpu_uuids()
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not uuids:
        return len(uuids)
    return _count_selected_gpus(selection, uuids)


def _count_selected_gpus(selection: str, uuids: list[str]) -> int:
    """Read CUDA_VISIBLE_DEVICES as CUDA does. An entry is an index, or the start of a UUID."""
    selected: set[int] = set()
    for entry in map(str.strip, selection.split(",")):
        if entry.startswith("MIG-"):
            return len(selected) or 1  # A process can use only one slice of a partitioned GPU.
        if entry.startswith("GPU-"):
            matches = [index for index, uuid in enumerate(uuids) if uuid.startswith(entry)]
        else:
            matches = [index for index in range(len(uuids)) if str(index) == entry]
        if len(matches) != 1:
            break  # CUDA keeps the GPUs that come before a bad entry.
        if matches[0] in selected:
            return 0  # It keeps none at all if one is repeated.
        selected.add(matches[0])
    return len(selected)


def _torch_has_cuda() -> bool:
    """Return whether torch was built with CUDA, by reading its version file as text."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    try:
        source = Path(spec.origin).with_name("version.py").read_text()
    except OSError:
        return False
    return re.search(r"(?m)^cuda\b.*= *['\"]", source) is not None
