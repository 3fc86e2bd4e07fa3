"""Keeps a command that generates text from importing what it will never use.

transformers imports torch's compiler, FSDP, Accelerate and every quantizer with any model, and
reads the source of all its models to list their classes. That is a third of a small model's start.

Nothing here is removed: whatever is put off is imported when it is first used. It changes the whole
process, so it is for outsize's own commands, and never for a program that imports outsize.
"""

import builtins
import ctypes
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from outsize.utils.import_caches import list_classes

# When transformers imports names from one of these, it gets a `_Deferred` for each.
_DEFERRED_PACKAGES = (
    "accelerate.",
    "torch._dynamo.",
    "torch.distributed._composable.",
    "torch.distributed.fsdp.",
    "transformers.integrations.deepgemm.",
    "transformers.integrations.finegrained_fp8.",
    "transformers.integrations.flex_attention.",
    "transformers.integrations.sonicmoe.",
    "transformers.quantizers.auto.",
)

_COMPILER = "torch._dynamo"
_FAKE_TENSOR_MODULES = ("config", "source")

# These only tell torch.compile how to treat a function or a tensor, and outsize never compiles.
_COMPILER_HINTS = ("allow_in_graph", "assume_constant_result", "disable", "mark_static_address")


@cache
def defer_unused_imports() -> None:
    """Put off those imports for the rest of the process. Call it before transformers is loaded."""
    builtins.__import__ = partial(_import, builtins.__import__)


def load_torch_in_parallel() -> None:
    """Load torch's largest library on another core, while this one imports what needs no torch."""
    spec = importlib.util.find_spec("torch")
    if sys.platform != "linux" or "torch" in sys.modules or not (spec and spec.origin):
        return
    folder = Path(spec.origin).with_name("lib")
    dlopen = ctypes.CDLL(None).dlopen  # Unlike Python's own loaders, this call releases the GIL.
    dlopen.restype = ctypes.c_void_p

    def load() -> None:
        # These are the steps of `import torch`, which reports any failure when it takes them again.
        if dlopen(bytes(folder / "libtorch_global_deps.so"), os.RTLD_NOW | os.RTLD_GLOBAL):
            dlopen(bytes(folder / "libtorch_cpu.so"), os.RTLD_NOW)

    # An import that loads a library would wait for the thread, so those come before it.
    for name in ("cmath", "decimal", "unicodedata"):
        importlib.import_module(name)
    thread = threading.Thread(target=load)
    thread.start()
    importlib.import_module("sympy")  # Tracing needs it.
    thread.join()


class _Deferred:
    """Stands for a class or a function, and imports its module when it is used."""

    def __init__(self, module_name: str, name: str) -> None:
        self._module_name = module_name
        self._name = name

    def _load(self) -> Any:
        if self._module_name.startswith(_COMPILER):
            _load_compiler()
        return getattr(importlib.import_module(self._module_name), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `typing` and `copy` look for these on any object.
            raise AttributeError(name)
        return getattr(self._load(), name)

    def __instancecheck__(self, instance: object) -> bool:
        # A class that has not been imported has no instances.
        return self._module_name in sys.modules and isinstance(instance, self._load())

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self._load(),)

    def __or__(self, other: object) -> Any:
        return Any  # It is in a type annotation.

    __ror__ = __or__


def _import(
    plain_import: Callable[..., Any],
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> Any:
    """Carry out an `import` statement, or put it off."""
    package = (globals and globals.get("__package__")) or ""
    if not (fromlist and package.startswith("transformers")):
        if name.startswith(_COMPILER) and name not in sys.modules:
            _load_compiler()  # Its modules import each other, and load in one order only.
        return plain_import(name, globals, locals, fromlist, level)

    _defer_compiler()
    module_name = importlib.util.resolve_name("." * level + name, package)
    if module_name not in sys.modules and f"{module_name}.".startswith(_DEFERRED_PACKAGES):
        return SimpleNamespace(**{each: _Deferred(module_name, each) for each in fromlist})

    module = plain_import(name, globals, locals, fromlist, level)
    if "define_import_structure" in fromlist and package in ("transformers", "transformers.models"):
        cached = partial(list_classes, module.define_import_structure)
        return SimpleNamespace(**vars(module) | {"define_import_structure": cached})
    return module


@cache
def _defer_compiler() -> None:
    """Register `torch._dynamo` as a package whose `__init__` runs only when it is needed.

    Until then it has only the modules that fake tensors use, and hints that do nothing.
    """
    import torch

    if _COMPILER in sys.modules:
        return
    spec = importlib.util.find_spec(_COMPILER)
    assert spec
    package = importlib.util.module_from_spec(spec)
    vars(package).update(dict.fromkeys(_COMPILER_HINTS, _ignore_hint))
    sys.modules[_COMPILER] = torch._dynamo = package
    for name in _FAKE_TENSOR_MODULES:
        importlib.import_module(f"{_COMPILER}.{name}")
    vars(package)["__getattr__"] = _compiler_attribute


def _ignore_hint(subject: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Return the function or tensor as it is. With none, return a decorator that does."""
    return _ignore_hint if subject is None else subject


def _compiler_attribute(name: str) -> Any:
    """Return a name that the package lacks until its `__init__` has run."""
    if name.startswith("__"):
        raise AttributeError(name)
    _load_compiler()
    return getattr(sys.modules[_COMPILER], name)


def _load_compiler() -> None:
    """Run the package's `__init__`, if it has been put off."""
    package = sys.modules.get(_COMPILER)
    if package and vars(package).get("__getattr__") is _compiler_attribute:
        del package.__getattr__
        importlib.reload(package)
