"""A new model's weights by its own scheme, any run of them at a time.

The model's initialiser runs once. Vectors are real. Matrices are on the meta device, where we note what is
done to them, and do it again to each piece. A piece's seed depends only on where it lies, so every budget and number
of ranks gives the same model.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig
from transformers.initialization import TORCH_INIT_FUNCTIONS

from outsize.errors import InputError, first_line
from outsize.model.meta_model import MetaModel

_PIECE_VALUES = 1 << 16
_REPEATABLE = {"normal_", "uniform_", "zero_", "fill_", "mul_", "div_", "add_", "clamp_"}


class _Step(NamedTuple):
    values: range
    apply: Callable[[torch.Tensor, torch.Generator], object]


def fill_by_piece(
    name: str, seed: int, first: int, target: torch.Tensor, steps: Sequence[_Step]
) -> None:
    for start in range(first - first % _PIECE_VALUES, first + len(target), _PIECE_VALUES):
        piece = torch.zeros(_PIECE_VALUES)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name} {start}".encode()))
        for values, apply in steps:
            if len(part := piece[max(0, values.start - start) : max(0, values.stop - start)]):
                apply(part, generator)
        wanted = piece[max(0, first - start) : first + len(target) - start]
        target[max(0, start - first) :][: len(wanted)] = wanted


def uniform(num_values: int, bound: float) -> list[_Step]:
    return [
        _Step(
            range(num_values),
            lambda part, generator: part.uniform_(-bound, bound, generator=generator),
        )
    ]


class _Notes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: dict[int, list[_Step | None]] = {}
        """By storage. None stands for a step that cannot be done in pieces."""

    def note(
        self, function: Any, is_random: bool, tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> None:
        def apply(part: torch.Tensor, generator: torch.Generator) -> None:
            function(part, *args, **(kwargs | {"generator": generator} if is_random else kwargs))

        first, step = int(tensor.storage_offset()), None
        if (
            function
            and tensor.is_contiguous()
            and not any(isinstance(value, torch.Tensor) for value in args)
        ):
            step = _Step(range(first, first + tensor.numel()), apply)
        self.steps.setdefault(tensor.untyped_storage()._cdata, []).append(step)

    def trunc_normal(
        self, tensor: torch.Tensor, *args: Any, real: Any, **kwargs: Any
    ) -> torch.Tensor:
        """torch's own does nothing to a meta tensor."""
        self.note(real, True, tensor, *args, **kwargs) if tensor.is_meta else real(
            tensor, *args, **kwargs
        )
        return tensor

    def __torch_dispatch__(
        self,
        function: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = function._opname, kwargs or {}
        if not (name.endswith("_") and args[0].is_meta):
            return function(*args, **kwargs)
        self.note(
            function if name in _REPEATABLE else None,
            name in ("normal_", "uniform_"),
            *args,
            **kwargs,
        )
        return args[0]


class Initializer:
    def __init__(self, config: PreTrainedConfig, seed: int) -> None:
        self._seed, self._whole, self._steps = (
            seed,
            dict[str, torch.Tensor](),
            dict[str, list[_Step]](),
        )
        real: set[str] = set()
        while unfinished := self._run(MetaModel(config, torch.float32), real):
            real |= unfinished  # such as a table of sines, which is computed whole

    def _run(self, meta_model: MetaModel, real: set[str]) -> set[str]:
        """Returns the matrices that cannot be made in pieces."""
        ties, notes = meta_model.ties(), _Notes()
        places = {name: place for name, place in meta_model.places.items() if ties[name][0] == name}
        self._whole = {
            name: torch.zeros(place.meta.shape, dtype=place.meta.dtype)
            for name, place in places.items()
            if name in real or place.meta.ndim < 2 or not place.is_parameter
        }
        for (
            name,
            place,
        ) in meta_model.places.items():  # a tied head takes the embedding's values, not its own
            place.put(
                self._whole.get(
                    name, place.meta if name in places else torch.empty_like(place.meta)
                )
            )
        for module in meta_model.model.modules():
            module.__dict__["_is_hf_initialized"] = False
        trunc_normal = partial(notes.trunc_normal, real=TORCH_INIT_FUNCTIONS["trunc_normal_"])
        with (
            torch.random.fork_rng(devices=[]),
            mock.patch.dict(TORCH_INIT_FUNCTIONS, trunc_normal_=trunc_normal),
        ):
            torch.default_generator.manual_seed(self._seed)
            try:
                with notes:
                    meta_model.model.initialize_weights()
            except (RuntimeError, NotImplementedError) as error:
                kind = meta_model.model.config.model_type
                raise InputError(
                    f"A {kind} model cannot be initialised in pieces: {first_line(error)}"
                ) from None
        large = {
            n: notes.steps.get(p.meta.untyped_storage()._cdata, [])
            for n, p in places.items()
            if n not in self._whole
        }
        self._steps = {name: [step for step in steps if step] for name, steps in large.items()}
        return {name for name, steps in large.items() if None in steps}

    def read(self, name: str, first: int, target: torch.Tensor) -> None:
        """Fills a flat `target` with a tensor's values from number `first` on. Of tied names, give the first."""
        if name in self._whole:
            target.copy_(self._whole[name].flatten()[first : first + len(target)])
        else:
            fill_by_piece(name, self._seed, first, target, self._steps[name])
