"""Makes a new model's weights by its own scheme, any run of them at a time.

The model's initializer runs once. Vectors are real. Matrices are on the meta device, where we
record what is done to them, and replay that on each piece when it is asked for. A piece's seed
depends only on where it lies, so every budget and number of ranks gives the same model.
"""

import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig

from outsize.errors import InputError, first_line
from outsize.model import patches
from outsize.model.meta_model import MetaModel
from outsize.utils.integers import round_down

_PIECE_VALUES = 1 << 16
_RANDOM_OPS = {"normal_", "uniform_"}
_REPLAYABLE_OPS = _RANDOM_OPS | {"zero_", "fill_", "mul_", "div_", "add_", "clamp_"}


class InitOp(NamedTuple):
    """An in-place operation on a run of a flattened tensor, which can be done a part at a time."""

    indices: range
    apply: Callable[[torch.Tensor, torch.Generator], object]


def uniform(num_values: int, bound: float) -> list[InitOp]:
    """Return the operations that draw a whole tensor evenly from -`bound` to `bound`."""

    def apply(part: torch.Tensor, generator: torch.Generator) -> None:
        part.uniform_(-bound, bound, generator=generator)

    return [InitOp(range(num_values), apply)]


def fill_by_piece(
    name: str, seed: int, first: int, target: torch.Tensor, steps: Sequence[InitOp]
) -> None:
    """Fill a flat `target` with what `steps` give the tensor `name`, from index `first` on."""
    stop = first + len(target)
    for piece_start in range(round_down(first, _PIECE_VALUES), stop, _PIECE_VALUES):
        piece = _make_piece(name, seed, piece_start, steps)
        wanted = piece[max(0, first - piece_start) : stop - piece_start]
        offset = max(0, piece_start - first)
        target[offset : offset + len(wanted)] = wanted


def _make_piece(name: str, seed: int, start: int, ops: Sequence[InitOp]) -> torch.Tensor:
    piece = torch.zeros(_PIECE_VALUES)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name} {start}".encode()))
    for op in ops:
        part = piece[max(0, op.indices.start - start) : max(0, op.indices.stop - start)]
        if len(part):
            op.apply(part, generator)
    return piece


class _InitRecorder(TorchDispatchMode):
    """Records in-place operations on meta tensors, and lets all others run."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ops_by_storage: dict[int, list[InitOp | None]] = {}

    def recorded_for(self, tensor: torch.Tensor) -> list[InitOp | None]:
        """Return what was done to a tensor's storage. None is an op that cannot be replayed."""
        return self._ops_by_storage.get(tensor.untyped_storage()._cdata, [])

    def __torch_dispatch__(
        self,
        function: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = function._opname
        if not (name.endswith("_") and args[0].is_meta):
            return function(*args, **kwargs)
        tensor = args[0]
        op = None
        if name in _REPLAYABLE_OPS:
            op = _replayable(function, tensor, args[1:], kwargs, is_random=name in _RANDOM_OPS)
        self._record(tensor, op)
        return tensor

    def trunc_normal(
        self, original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Stand in for torch's `trunc_normal_`, which dispatches nothing for a meta tensor."""
        if tensor.is_meta:
            self._record(tensor, _replayable(original, tensor, args, kwargs, is_random=True))
        else:
            original(tensor, *args, **kwargs)
        return tensor

    def _record(self, tensor: torch.Tensor, op: InitOp | None) -> None:
        self._ops_by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(op)


def _replayable(
    function: Callable[..., Any],
    tensor: torch.Tensor,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    is_random: bool,
) -> InitOp | None:
    """Return `function(tensor, *args, **kwargs)` as an op, if it can be done a part at a time."""
    if not tensor.is_contiguous() or any(isinstance(value, torch.Tensor) for value in args):
        return None

    def apply(part: torch.Tensor, generator: torch.Generator) -> None:
        options = kwargs | {"generator": generator} if is_random else kwargs
        function(part, *args, **options)

    first = int(tensor.storage_offset())
    return InitOp(range(first, first + tensor.numel()), apply)


class Initializer:
    """The initial float32 weights of a model, which are made when they are read."""

    def __init__(self, config: PreTrainedConfig, seed: int) -> None:
        self._seed = seed
        self._whole_tensors: dict[str, torch.Tensor] = {}
        self._ops: dict[str, list[InitOp]] = {}
        # A matrix that cannot be made in pieces, such as a table of sines, is real the next time.
        real_matrices: set[str] = set()
        while unreplayable := self._record(MetaModel(config, torch.float32), real_matrices):
            real_matrices |= unreplayable

    def read(self, name: str, first: int, target: torch.Tensor) -> None:
        """Fill a flat `target` with a tensor's values from index `first` on.

        A tensor that has several tied names goes by the first of them.
        """
        if name in self._whole_tensors:
            target.copy_(self._whole_tensors[name].flatten()[first : first + len(target)])
        else:
            fill_by_piece(name, self._seed, first, target, self._ops[name])

    def _record(self, meta_model: MetaModel, real_matrices: Collection[str]) -> set[str]:
        """Run the model's initializer, and return the matrices that cannot be made in pieces."""
        tied_names = meta_model.ties()
        self._whole_tensors = {}
        meta_matrices = {}
        for name, ref in meta_model.places.items():
            if name != tied_names[name][0]:
                # A tied head takes the embedding's values, so what is done to it must not count.
                ref.put(torch.empty_like(ref.meta))
            elif name in real_matrices or ref.meta.ndim < 2 or not ref.is_parameter:
                self._whole_tensors[name] = torch.zeros(ref.meta.shape, dtype=ref.meta.dtype)
                ref.put(self._whole_tensors[name])
            else:
                meta_matrices[name] = ref.meta

        recorder = self._run_initializer(meta_model)
        recorded = {name: recorder.recorded_for(meta) for name, meta in meta_matrices.items()}
        self._ops = {name: [op for op in ops if op] for name, ops in recorded.items()}
        return {name for name, ops in recorded.items() if None in ops}

    def _run_initializer(self, meta_model: MetaModel) -> _InitRecorder:
        model = meta_model.model
        for module in model.modules():
            patches.mark_initialized(module, False)
        recorder = _InitRecorder()
        with (
            torch.random.fork_rng(devices=[]),
            patches.wrapping_init_function("trunc_normal_", recorder.trunc_normal),
        ):
            torch.default_generator.manual_seed(self._seed)
            try:
                with recorder:
                    model.initialize_weights()
            except (RuntimeError, NotImplementedError) as error:
                raise InputError(
                    f"A {model.config.model_type} model cannot be initialised in pieces: "
                    f"{first_line(error)}"
                ) from None
        return recorder
