"""Records the calls of the native kernels, which torch does not see."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from outsize.backend.recording.recorder import Recorder

# These take only addresses of tensors, and of structures that live as long as the recording.
_REPLAYABLE = (
    "outsize_attention",
    "outsize_experts",
    "outsize_matmul",
    "outsize_matmul_blocks",
    "outsize_rms_norm",
    "outsize_rotate",
    "outsize_route",
    "outsize_silu_gate",
    "outsize_write_slots",
)


class ReportingLibrary:
    """Stands in for the native library, and tells a recorder of each call."""

    def __init__(self, library: ctypes.CDLL, recorder: Recorder) -> None:
        self._library = library
        self.recorder = recorder

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, *args: Any) -> Any:
        function = getattr(self._library, name)
        if name in _REPLAYABLE:
            self.recorder.add(partial(function, *args))
        else:
            self.recorder.give_up(f"{name} is called outside of a live op")
        return function(*args)
