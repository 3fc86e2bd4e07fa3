"""A GPU made of CPU tensors, on which a missing wait, a tensor on the wrong device or a miscounted
byte fails.
"""

import contextlib
import weakref
from functools import partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from outsize.backend.device.cuda import Cuda
from outsize.backend.kernels.gpu import experts, matmul
from outsize.backend.kernels.gpu.launcher import Launcher
from outsize.backend.kernels.portable import PortableKernels
from outsize.backend.recording import torch_calls
from outsize.model.ops import WeightProxy
from outsize.utils.units import GiB, MiB

DEVICE = torch.device("cuda", 0)
_POISON = 0xFF  # NaN in every float type
_MAY_MIX = {"copy_", "__getitem__", "to", "type_as", "expand_as", "view_as"}


class OnGpu(torch.Tensor):
    """Like a CUDA tensor, it refuses to meet a CPU one."""

    device, is_cpu, is_cuda = DEVICE, False, True

    def __deepcopy__(self, memo):
        return self.clone()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = [
            value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)
        ]
        if (
            name == "__setitem__"
        ):  # an index may be on the CPU, and a value may too if the index is only slices
            is_copy = all(isinstance(index, slice | int) for index in tree_leaves(args[1]))
            tensors = [args[0], args[2]] if torch.is_tensor(args[2]) and not is_copy else []
        strays = [tensor for tensor in tensors if not isinstance(tensor, cls) and tensor.ndim]
        assert not strays or (
            name in _MAY_MIX and (name != "__getitem__" or isinstance(args[0], cls))
        ), f"{name} has tensors on both devices"
        assert name != "numpy", "a GPU's tensor is not in RAM"
        return super().__torch_function__(function, types, args, kwargs)


class _Placing(TorchFunctionMode):
    """Carries out every `device=` and `.to(device)`."""

    is_calling_gpu = False
    """Whether the running function has an argument or a result on the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        self.is_calling_gpu = OnGpu in types or kwargs.get("device") == DEVICE
        if WeightProxy in types:
            with self:
                return WeightProxy.__torch_function__(function, types, args, kwargs)
        name, device = function.__name__, kwargs.get("device")
        if name in ("to", "type_as"):
            named = [
                value for value in args[1:] if isinstance(value, str | torch.device | torch.Tensor)
            ]
            device = getattr(named[0], "device", named[0]) if named else device
            args = tuple(
                "cpu" if isinstance(value, str | torch.device) else value for value in args
            )
        device = "cpu" if name == "cpu" else device
        if device is None or torch.device(device).type == "meta":
            return function(*args, **kwargs)
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        kind = OnGpu if torch.device(device).type == "cuda" else torch.Tensor
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.as_subclass(kind), function(*args, **kwargs)
        )


class _Fence:
    def __init__(self, finish):
        self.synchronize = finish


class _Graph(TorchDispatchMode):
    """Like a CUDA graph, it changes nothing while capturing, and then repeats itself blindly."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self.calls = gpu, []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            with self:
                result = operation.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
            is_mutable = operation._schema.is_mutable
            target = kwargs.get("out", args[0]) if is_mutable else None
            if not self._gpu._mode.is_calling_gpu or torch.Tag.inplace_view in operation.tags:
                return operation(*args, **kwargs)
            if is_mutable:
                self.calls.append(partial(operation, *args, **kwargs))
                return target
            result = operation(*args, **kwargs)
            if torch_calls.depends_on_values(operation, args, result):
                raise RuntimeError("operation not permitted when stream is capturing")
            if torch_calls.computes(operation, args, result):
                outputs = tree_leaves(result)
                self.calls.append(torch_calls.call_into(outputs, operation, args, kwargs))
                for output in outputs:
                    output.fill_(torch.nan if output.is_floating_point() else 0)
            return result

    def capture_end(self):
        self.__exit__(None, None, None)
        self._gpu.capturing = None

    def replay(self):
        with torch._C.DisableTorchFunction():
            for call in self.calls:
                call()


class InterpretingLauncher(Launcher):
    """Runs the programs in Triton's interpreter, on the double's tensors."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def queue(self, program, grid, args, constants):
        tensors = [each for each in args if torch.is_tensor(each)]
        assert all(isinstance(each, OnGpu) for each in tensors), f"{program} has a CPU tensor"
        run = partial(super().queue, program, grid, args, constants)
        if self._gpu.capturing:
            self._gpu.capturing.calls.append(run)
        else:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                run()


def with_launcher(make_launcher):
    """Return a context in which the double has `TritonKernels`, with `make_launcher(gpu)`."""
    stack = contextlib.ExitStack()
    for module in ("backend.kernels.factory", "inference.startup.overheads"):
        stack.enter_context(mock.patch(f"outsize.{module}.uses_triton", return_value=True))
    stack.enter_context(mock.patch("outsize.backend.kernels.factory.Launcher", make_launcher))
    return stack


class GpuDouble:
    """Implements `Accelerator` inside a `with` block.

    A copy lands only when it is waited for, and a product is taken to be reading its weight until a
    later fence is.
    """

    name, torch_device, supports_bfloat16 = "test GPU", DEVICE, True
    total_bytes = free_bytes = 8 * GiB
    context_bytes = 100 * MiB
    capability, cache_bytes = (8, 9), 6 * MiB

    def __init__(self):
        self.allocated_bytes = self.copied_bytes = self._peak_bytes = 0
        self._limit_bytes, self._pinned = self.total_bytes, []
        self._reads, self._finished_reads = [], 0
        self.capturing = None

    def __enter__(self):
        def matmul(kernels, x, weight, *rest, real=PortableKernels.matmul, **options):
            self._reads += [part.data_ptr() for part in getattr(weight, "cells", [weight])]
            real(kernels, x, weight, *rest, **options)

        self._patch, self._mode = mock.patch.object(PortableKernels, "matmul", matmul), _Placing()
        self._patch.start()
        self._mode.__enter__()
        return self

    def __exit__(self, *error):
        self._mode.__exit__(*error)
        self._patch.stop()

    def limit(self, budget_bytes, runtime_bytes):
        if self._limit_bytes == self.total_bytes:
            self._limit_bytes = budget_bytes - max(0, runtime_bytes - self.context_bytes)
            self._peak_bytes = self.allocated_bytes

    def allocate(self, num_bytes):
        self._charge(num_bytes)
        if self.context_bytes + self.allocated_bytes > self._limit_bytes:
            raise torch.OutOfMemoryError("the test GPU is out of memory")
        data = torch.full((num_bytes,), _POISON, dtype=torch.uint8)
        weakref.finalize(data.untyped_storage(), self._charge, -num_bytes)
        return data.as_subclass(OnGpu)

    def _charge(self, num_bytes):
        self.allocated_bytes += num_bytes
        self._peak_bytes = max(self._peak_bytes, self.allocated_bytes)

    def pin(self, host, in_pieces=False):
        self._pinned.append(range(host.data_ptr(), host.data_ptr() + host.nbytes))

    def fence(self):
        count = len(self._reads)
        return _Fence(lambda: setattr(self, "_finished_reads", max(self._finished_reads, count)))

    def copy(self, target, source, after=None):
        assert isinstance(target, OnGpu) and any(
            source.data_ptr() in pages for pages in self._pinned
        )
        if after:
            after.synchronize()
        written = range(target.data_ptr(), target.data_ptr() + target.nbytes)
        assert not any(read in written for read in self._reads[self._finished_reads :]), (
            "overwrote a weight in use"
        )
        target.fill_(_POISON)
        self.copied_bytes += target.nbytes
        return _Fence(lambda: target.copy_(source))

    def begin_graph(self):
        self.capturing = _Graph(self)
        return self.capturing.__enter__()

    def computing(self):
        return contextlib.nullcontext()

    def lane(self):
        return contextlib.nullcontext()

    def peak_bytes(self):
        return self.context_bytes + self._peak_bytes

    def release(self):
        self._limit_bytes, self._pinned, self._finished_reads = (
            self.total_bytes,
            [],
            len(self._reads),
        )


class TritonGpu:
    """A real GPU, or the double with Triton's interpreter."""

    def __init__(self, is_real):
        self.accelerator = Cuda() if is_real else GpuDouble()

    @contextlib.contextmanager
    def running(self):
        if isinstance(self.accelerator, Cuda):
            yield
            return
        # The interpreter's time goes by the number of tiles. The kernels' tests use the real ones.
        tile = {"TILE_ROWS": 16, "TILE_OUTPUTS": 64, "TILE_GROUPS": 4}
        with (
            mock.patch.object(experts, "matmul_tile", return_value=tile),
            mock.patch.object(matmul, "matmul_tile", return_value=tile),
            mock.patch.object(matmul, "_MATVEC_OUTPUTS", 32),
            with_launcher(InterpretingLauncher),
            self.accelerator,
        ):
            yield


def fixed_rates():
    """Return a context in which a GPU's speeds are given, and not measured."""
    return mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10])
