"""Launches the Triton programs, but only those that have proved right on this card.

The first time that a kernel is wanted for some format, shape and dtype, it is compared with PyTorch
on the very arguments of that call. Verdicts are kept on disk, so that this happens once for a card.
"""

import hashlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.machine_cache import read_cache, update_cache
from outsize.errors import first_line

Trial = Callable[[], Sequence[tuple[torch.Tensor, torch.Tensor]]]
"""Runs a kernel and its reference without changing anything, and returns pairs of their results."""

_CACHE_NAME = "gpu-kernels-v1.json"
_TOLERANCE = 0.03  # As a share of the largest expected value.
_FIRST_CAPABILITY_WITH_MMA = (8, 0)
_RUNTIME = "Triton"
_RIGHT = "ok"
_WRONG = "its results differ from PyTorch's"


class Launcher:
    """The one way to a Triton program. Without a `gpu`, verdicts are not kept on disk."""

    def __init__(self, gpu: Accelerator | None = None, *, rechecks: bool = False) -> None:
        self.has_tensor_cores = gpu is None or gpu.capability >= _FIRST_CAPABILITY_WITH_MMA
        """Triton uses none on Turing, where only small tiles fit in the registers."""
        self.verdicts: dict[str, str | None] = {}
        """For each kernel that has been wanted, why it was not used, or None if it always was."""
        self._card = _identify(gpu) if gpu else ""
        self._kept: dict[str, str] = {} if rechecks or not gpu else read_cache(_CACHE_NAME)
        self._is_usable: dict[tuple[str, Hashable], bool] = {}
        self._programs: dict[str, Any] = {}
        self._has_runtime = True
        self._is_muted = False
        self.num_launches = 0

    def launch(self, program: str, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Queue a program, which is named by its module in programs/ and its function."""
        if not self._is_muted:
            self.num_launches += 1
            self.queue(program, grid, args, constants)

    def queue(
        self, program: str, grid: tuple[int, ...], args: Sequence[Any], constants: Mapping[str, Any]
    ) -> None:
        """Hand a launch to Triton, which compiles the program if it has to."""
        self.program(program)[grid](*args, **constants)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Launch nothing within the context."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def program(self, name: str) -> Any:
        """Return a program, importing Triton if it is the first."""
        if name not in self._programs:
            module, function = name.split(".")
            programs = import_module(f"outsize.backend.kernels.gpu.programs.{module}")
            self._programs[name] = getattr(programs, function)
        return self._programs[name]

    def start(self, device: torch.device) -> None:
        """Start Triton's runtime, which takes a second or two. If that fails, nothing is used."""
        flag = torch.empty(1, dtype=torch.int32, device=device)
        self._has_runtime = self._has_runtime and self._attempt(
            _RUNTIME, lambda: self.launch("pointwise.touch", (1,), flag)
        )

    def try_launch(
        self, kernel: str, variant: Hashable, launch: Callable[[], object], trial: Trial
    ) -> bool:
        """Call `launch` if this variant of a kernel is right, and return whether it ran.

        `variant` holds whatever makes Triton compile other code. Its `repr` names it on disk.
        """
        key = (kernel, variant)
        if key not in self._is_usable:
            self._is_usable[key] = self._judge(kernel, variant, trial)
        if self._is_usable[key] and not self._attempt(kernel, launch):
            self._is_usable[key] = False
        return self._is_usable[key]

    def has_judged(self, kernel: str, variant: Hashable) -> bool:
        """Return whether `try_launch` has been asked about this variant before."""
        return (kernel, variant) in self._is_usable

    def kept_verdicts(self) -> dict[str, str | None]:
        """Return what any run has found of each kernel on this card, in the form of `verdicts`."""
        verdicts: dict[str, str | None] = {}
        for entry, verdict in read_cache(_CACHE_NAME).items():
            if entry.startswith(f"{self._card}|"):
                kernel = entry.split("|")[1]
                verdicts[kernel] = verdicts.get(kernel) if verdict == _RIGHT else _WRONG
        return verdicts

    def _judge(self, kernel: str, variant: Hashable, trial: Trial) -> bool:
        if not self._has_runtime:
            self.verdicts[kernel] = self.verdicts[_RUNTIME]
            return False
        entry = f"{self._card}|{kernel}|{_digest(variant)}"

        def compare() -> None:
            pairs = trial()
            self._kept[entry] = _RIGHT if all(_agree(*pair) for pair in pairs) else _WRONG
            # Agreeing on zeros or NaN proves nothing to a later run.
            is_telling = any(expected.nan_to_num().any() for _, expected in pairs)
            if self._card and is_telling:
                update_cache(_CACHE_NAME, {entry: self._kept[entry]})

        if entry not in self._kept and not self._attempt(kernel, compare):
            return False
        if self._kept[entry] != _RIGHT:
            self._reject(kernel, _WRONG)
            return False
        self.verdicts.setdefault(kernel, None)
        return True

    def _attempt(self, kernel: str, call: Callable[[], object]) -> bool:
        try:
            call()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # No C compiler, no Python headers and an old GPU each raise an error of their own type.
            self._reject(kernel, first_line(error))
            return False
        return True

    def _reject(self, kernel: str, reason: str) -> None:
        if reason not in self.verdicts.values() or reason is _WRONG:
            subject = ", so the GPU" if kernel == _RUNTIME else f" for {kernel}, which"
            message = f"Triton cannot be used{subject} takes the slower path: {reason}"
            warnings.warn(message, stacklevel=1)
        self.verdicts[kernel] = reason


def padded_size(size: int) -> int:
    """Round up to a power of two, as the sides of Triton's tiles must be."""
    return 1 << (size - 1).bit_length()


def _identify(gpu: Accelerator) -> str:
    """Return a digest of all that a verdict depends on besides the kernel's variant."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return _digest((gpu.name, gpu.capability, torch.__version__, _triton_version(), sources))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _triton_version() -> str:
    try:
        return version("triton")
    except ModuleNotFoundError:  # Some builds of torch ship it under another name.
        return "unknown"


def _agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    actual = actual.float().nan_to_num(0, 0, 0)
    expected = expected.float().nan_to_num(0, 0, 0)
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())
