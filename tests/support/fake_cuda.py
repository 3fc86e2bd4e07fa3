"""Stands in for `torch.cuda`, with its devices, streams and driver, so that `Cuda` can run."""

import contextlib
import threading
from types import SimpleNamespace

import torch

from outsize.backend.device import cuda, nvml
from outsize.utils.units import GiB, MiB

TOTAL_BYTES = 8 * GiB


class Stream:
    def __init__(self, device, priority=0):
        self.device = device
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


class Event:
    def __init__(self, blocking):
        self.stream = None

    def record(self, stream):
        self.stream = stream

    def synchronize(self):
        pass


class _ThreadState(threading.local):
    device = 0
    stream = None


class FakeCuda:
    """Each thread starts on card 0 and its default stream, as in CUDA."""

    def __init__(self, monkeypatch, free_bytes=(7 * GiB,)):
        self.thread = _ThreadState()
        self.default_stream = Stream(None)
        self.started_cards = set()
        self.fraction = 1.0
        self.is_initialized = False
        self.free_readings = [7 * GiB]
        self.pinnable_bytes = TOTAL_BYTES
        self.pinned = {}
        self.has_pending_error = False
        replacements = {
            "Stream": Stream,
            "Event": Event,
            "device": self.device,
            "stream": self.stream,
            "set_device": lambda number: setattr(self.thread, "device", number),
            "current_device": lambda: self.thread.device,
            "current_stream": lambda device: self.thread.stream or self.default_stream,
            "device_count": lambda: len(free_bytes),
            "is_initialized": lambda: self.is_initialized,
            "get_device_properties": self.properties,
            "is_bf16_supported": lambda including_emulation: True,
            "mem_get_info": self.mem_get_info,
            "memory_reserved": lambda device: 0,
            "max_memory_reserved": lambda device: 0,
            "get_per_process_memory_fraction": lambda device: self.fraction,
            "set_per_process_memory_fraction": lambda value, _: setattr(self, "fraction", value),
            "cudart": lambda: self,
            "reset_peak_memory_stats": lambda device: None,
            "synchronize": lambda device: None,
            "empty_cache": lambda: None,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch, "ones", self.launch)
        monkeypatch.setattr(cuda.Cuda, "_load_libraries", lambda gpu: None)
        monkeypatch.setattr(cuda.Cuda, "_caps", {})
        monkeypatch.setattr(nvml, "own_process_bytes", lambda uuid: 0)
        monkeypatch.setattr(nvml, "free_bytes", lambda uuid: free_bytes[int(uuid[4:])])
        for name in ("LOCAL_RANK", "SLURM_LOCALID"):
            monkeypatch.delenv(name, raising=False)

    def properties(self, device):
        return SimpleNamespace(
            name="Fake card",
            uuid=device if isinstance(device, int) else device.index,
            major=8,
            minor=9,
            total_memory=TOTAL_BYTES,
            L2_cache_size=72 * MiB,
        )

    def mem_get_info(self, device):
        readings = self.free_readings
        return readings.pop(0) if len(readings) > 1 else readings[0], TOTAL_BYTES

    @contextlib.contextmanager
    def device(self, device):
        previous = self.thread.device
        self.thread.device = device.index
        yield
        self.thread.device = previous

    @contextlib.contextmanager
    def stream(self, stream):
        """Like torch's, it goes back to a stream of the thread's device, which starts that card."""
        previous = self.thread.stream
        self.thread.stream = stream
        try:
            yield
        finally:
            self.thread.stream = previous
            self.started_cards.add(self.thread.device)

    def launch(self, *shape, device):
        if self.has_pending_error:
            self.has_pending_error = False
            raise RuntimeError("CUDA error: out of memory")

    def cudaHostRegister(self, address, num_bytes, flags):
        if sum(self.pinned.values()) + num_bytes > self.pinnable_bytes:
            self.has_pending_error = True
            return 2
        self.pinned[address] = num_bytes
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
