"""The ways in which ranks can exchange tensors, from the fastest to the least demanding."""

import contextlib
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from outsize.utils.units import GiB, format_size

PROBE_SECONDS = 15.0  # A transport gets so long to connect and to pass its check.
_SHARED_MEMORY_FAULT = re.compile(r"/dev/shm|shared memory|SIGBUS", re.IGNORECASE)
_PEER_ACCESS_FAULT = re.compile(r"peer access", re.IGNORECASE)
_ENOUGH_SHARED_MEMORY_BYTES = 1 * GiB
_MAX_FAULT_CHARACTERS = 200


@dataclass(frozen=True)
class Transport:
    """A backend of torch.distributed, with the settings to open it with."""

    name: str
    backend: str
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables. NCCL reads them only once in the life of a process."""
    cost: str = ""
    """Why it is slower than the best, to finish "Using this transport, where ..."."""


_NCCL = Transport("NCCL", "nccl")
_NCCL_WITHOUT_PEER_ACCESS = Transport(
    "NCCL without peer access",
    "nccl",
    variables={"NCCL_P2P_DISABLE": "1"},
    cost="every exchange goes through RAM",
)
_NCCL_OVER_SOCKETS = Transport(
    "NCCL over sockets",
    "nccl",
    variables={"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
    cost="every exchange goes through RAM and a socket",
)
_GLOO = Transport("Gloo", "gloo", cost="every exchange goes through RAM, the CPU and a socket")

TRANSPORTS = {
    "cpu": (_GLOO,),
    "cuda": (_NCCL, _NCCL_WITHOUT_PEER_ACCESS, _NCCL_OVER_SOCKETS, _GLOO),
}


def choose_transport(
    choices: Sequence[Transport], fault_of: Callable[[Transport], str]
) -> tuple[Transport, str]:
    """Return the first transport without a fault, and what was wrong with the first of `choices`.

    `fault_of` tries a transport, and returns an empty string if it works. The last of the choices
    is the fallback, and is not tried.
    """
    chosen = choices[-1]
    faults: list[str] = []
    for transport in choices[:-1]:
        uses_shared_memory = "NCCL_SHM_DISABLE" not in transport.variables
        if uses_shared_memory and faults and _SHARED_MEMORY_FAULT.search(faults[-1]):
            continue  # It would fail in the same way.
        fault = fault_of(transport)
        if not fault:
            chosen = transport
            break
        faults.append(fault)
    first_fault = _summarize(faults[0]) if faults else ""
    return chosen, first_fault


def _summarize(fault: str) -> str:
    """Cut NCCL's text, which is several lines of advice around the cause, down to that cause."""
    if _PEER_ACCESS_FAULT.search(fault):
        return "peer access is not supported between these GPUs"
    if _SHARED_MEMORY_FAULT.search(fault):
        return _explain_shared_memory_fault()
    if len(fault) < _MAX_FAULT_CHARACTERS:
        return fault
    half = _MAX_FAULT_CHARACTERS // 2
    return f"{fault[:half]} ... {fault[-half:]}"


def _explain_shared_memory_fault() -> str:
    with contextlib.suppress(OSError):
        free_bytes = shutil.disk_usage("/dev/shm").free
        if free_bytes < _ENOUGH_SHARED_MEMORY_BYTES:
            return f"/dev/shm has only {format_size(free_bytes)} free; in Docker, raise --shm-size"
    return "it could not use shared memory in /dev/shm"
