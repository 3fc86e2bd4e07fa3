"""The ways that ranks can reach each other, from the fastest to the one that asks least of a machine."""

import contextlib
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from outsize.utils.units import GiB, format_size

TRIAL_SECONDS = 15.0  # for a transport to connect and pass its check
_SHARED_MEMORY = re.compile(r"/dev/shm|shared memory|SIGBUS", re.IGNORECASE)
_PEER_ACCESS = re.compile(r"peer access", re.IGNORECASE)


@dataclass(frozen=True)
class Transport:
    name: str
    backend: str
    variables: Mapping[str, str] = field(default_factory=dict)
    """NCCL reads these once in the life of a process."""
    cost: str = ""


_GLOO = Transport("Gloo", "gloo", cost="every exchange goes through RAM, the CPU and a socket")
_FOR_GPUS = (
    Transport("NCCL", "nccl"),
    Transport(
        "NCCL without peer access",
        "nccl",
        {"NCCL_P2P_DISABLE": "1"},
        "every exchange goes through RAM",
    ),
    Transport(
        "NCCL over sockets",
        "nccl",
        {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
        "every exchange goes through RAM and a socket",
    ),
    _GLOO,
)
TRANSPORTS = {"cpu": (_GLOO,), "cuda": _FOR_GPUS}


def choose_transport(
    choices: Sequence[Transport], fault_of: Callable[[Transport], str]
) -> tuple[Transport, str]:
    """The first without a fault, or else the last, which is not tried. With it, what was wrong with the first."""
    faults: list[str] = []
    for transport in choices[:-1]:
        if (
            faults
            and _SHARED_MEMORY.search(faults[-1])
            and "NCCL_SHM_DISABLE" not in transport.variables
        ):
            continue
        if not (fault := fault_of(transport)):
            break
        faults.append(fault)
    else:
        transport = choices[-1]
    return transport, _explained(faults[0]) if faults else ""


def _explained(fault: str) -> str:
    """NCCL's own text is several lines of advice around the cause."""
    if _PEER_ACCESS.search(fault):
        return "peer access is not supported between these GPUs"
    if _SHARED_MEMORY.search(fault):
        with contextlib.suppress(OSError):
            if (free_bytes := shutil.disk_usage("/dev/shm").free) < GiB:
                return (
                    f"/dev/shm has only {format_size(free_bytes)} free; in Docker, raise --shm-size"
                )
        return "it could not use shared memory in /dev/shm"
    return fault if len(fault) < 200 else f"{fault[:100]} ... {fault[-100:]}"
