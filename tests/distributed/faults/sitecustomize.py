"""On the path of a test's ranks and their trials: Gloo stands in for NCCL, and fails as LINK_FAULT
says.

LINK_FAULT is the fault, and then the variable of NCCL's that cures it.
"""

import os
import signal
import time

from outsize.distributed import process_group, transports

_PEER_ERROR = """NCCL error in: NCCLUtils.cpp:77, unhandled cuda error \
(run with NCCL_DEBUG=INFO for details)
ncclUnhandledCudaError: Call to CUDA function failed.
Last error:
Cuda failure 'peer access is not supported between these two devices'"""


class Faulty:
    def __init__(self, gloo, fault):
        self._gloo, self._fault = gloo, fault

    def __getattr__(self, name):
        return getattr(self._gloo, name)

    def allreduce(self, tensors):
        if self._fault == "peer":
            raise RuntimeError(_PEER_ERROR)
        if self._fault == "bus":
            signal.raise_signal(signal.SIGBUS)
        if self._fault == "hang":
            time.sleep(1000)
        tensors[0][-1] += self._fault == "sum"
        return self._gloo.allreduce(tensors)


def open_process_group(name, store, place, real=process_group.open_process_group):
    fault, cure = os.environ["LINK_FAULT"].split()
    gloo = real("gloo", store, place)
    return (
        Faulty(gloo, fault)
        if place.rank == 1 and cure not in os.environ and name in (cure, "nccl")
        else gloo
    )


process_group.open_process_group = open_process_group
if os.environ["LINK_FAULT"].startswith("hang"):
    transports.PROBE_SECONDS = 3
