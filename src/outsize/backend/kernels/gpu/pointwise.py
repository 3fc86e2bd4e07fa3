"""Launches the norms, RoPE, routers and other small operations between the matmuls."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import torch

from outsize.backend.kernels import portable_pointwise
from outsize.backend.kernels.gpu.launcher import Launcher, padded_size
from outsize.backend.kernels.library import RotationArgs
from outsize.backend.kernels.native_experts import RouterArgs
from outsize.backend.kernels.portable_pointwise import PortablePointwise
from outsize.utils.integers import ceil_div

_TILE_VALUES = 1024
_VALUES_PER_WARP = 512
_MAX_WARPS = 16
_LOGIT_TILE = 8192

_Constants = TypeVar("_Constants", "_RotationConstants", "_RouterConstants")


@dataclass(frozen=True)
class _RotationConstants:
    pairs: int
    reads_neighbours: int
    writes_neighbours: int
    second_angle: int
    angle_stride: int


@dataclass(frozen=True)
class _RouterConstants:
    experts: int
    top_k: int
    uses_sigmoid: int
    groups: int
    top_groups: int
    normalizes: int
    scale: float


def _frozen(kind: type[_Constants], args: RotationArgs | RouterArgs) -> _Constants:
    """Copy a C structure to a value that Triton can take as a constant."""
    return kind(*(getattr(args, field.name) for field in fields(kind)))


def _warps_for(num_values: int) -> int:
    return min(_MAX_WARPS, max(1, padded_size(num_values) // _VALUES_PER_WARP))


class TritonPointwise(PortablePointwise):
    """Does each of `PortablePointwise`'s operations in one launch."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._reference = PortablePointwise()

    def _compute(
        self,
        kernel: str,
        variant: Hashable,
        out: Any,
        launch: Callable[[], None],
        reference: Callable[[], Any],
    ) -> Any:
        """Return `out`, a tensor or a tuple that `launch` fills, or else what `reference` gives."""

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            launch()
            if isinstance(out, tuple):
                return list(zip(out, reference(), strict=True))
            return [(out, reference())]

        return out if self._launcher.try_launch(kernel, variant, launch, trial) else reference()

    def rms_norm(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        epsilon: float,
        shift: float = 0.0,
        gate: torch.Tensor | None = None,
    ) -> Any:
        """Normalize as `PortablePointwise.rms_norm` says. `gate` must be contiguous."""
        width = x.shape[-1]
        out = x.new_empty(x.shape)

        def launch() -> None:
            heads = x.reshape(-1, x.shape[-2] if x.ndim > 1 else 1, width)
            heads = heads if heads.stride(2) == 1 else heads.contiguous()
            self._launcher.launch(
                "pointwise.rms_norm",
                (x.numel() // width,),
                heads,
                weight,
                gate,
                out,
                *heads.stride()[:2],
                heads.shape[1],
                float(epsilon),
                float(shift),
                WIDTH=width,
                PADDED_WIDTH=padded_size(width),
                num_warps=_warps_for(width),
            )

        variant = (width, x.dtype, gate is None)
        return self._compute(
            "norm",
            variant,
            out,
            launch,
            lambda: self._reference.rms_norm(x, weight, epsilon, shift, gate),
        )

    def rotate_both(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        rotation: RotationArgs,
    ) -> Any:
        """Apply RoPE. `cos`, `sin` and the heads' last dimension must be contiguous."""
        _, query_heads, num_tokens, dim = queries.shape
        key_heads = keys.shape[1]
        constants = _frozen(_RotationConstants, rotation)
        out = tuple(
            queries.new_empty((1, num_tokens, num_heads, dim)).transpose(1, 2)
            for num_heads in (query_heads, key_heads)
        )

        def launch() -> None:
            self._launcher.launch(
                "pointwise.rotate",
                (num_tokens, query_heads + key_heads),
                queries,
                keys,
                cos,
                sin,
                *out,
                *queries.stride()[1:3],
                *keys.stride()[1:3],
                ROTATION=constants,
                QUERY_HEADS=query_heads,
                KEY_HEADS=key_heads,
                DIM=dim,
                TILE=padded_size(max(constants.pairs, dim - 2 * constants.pairs)),
                num_warps=1,
            )

        return self._compute(
            "RoPE",
            (constants, query_heads, key_heads, dim, queries.dtype),
            out,
            launch,
            lambda: self._reference.rotate_both(queries, keys, cos, sin, rotation),
        )

    def silu_gate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Overwrite `gate` with `silu(gate) * up`, and return it. Both must be contiguous."""

        def launch(out: torch.Tensor = gate) -> None:
            size = out.numel()
            grid = (ceil_div(size, _TILE_VALUES),)
            self._launcher.launch(
                "pointwise.silu_gate", grid, gate, up, out, size, TILE=_TILE_VALUES
            )

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            gates, ups = (each.view(-1)[: 4 * _TILE_VALUES] for each in (gate, up))
            actual = torch.empty_like(gates)
            launch(actual)
            return [(actual, self._reference.silu_gate(gates, ups))]

        if self._launcher.try_launch("gate", gate.dtype, launch, trial):
            return gate
        return self._reference.silu_gate(gate, up)

    def route(
        self, logits: torch.Tensor, args: RouterArgs, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> Any:
        """Choose experts as `PortablePointwise.route` says. `logits` must be contiguous."""
        constants = _frozen(_RouterConstants, args)
        weights = logits.new_empty((len(logits), args.top_k), dtype=dtype)
        choices = torch.empty_like(weights, dtype=torch.int64)

        def launch() -> None:
            self._launcher.launch(
                "routing.route",
                (len(logits),),
                logits,
                bias,
                choices,
                weights,
                ROUTER=constants,
                PADDED_EXPERTS=padded_size(args.experts),
                PADDED_TOP_K=padded_size(args.top_k),
                num_warps=1,
            )

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            # Among many tokens, rounding would be likely to break some near tie the other way.
            launch()
            expected = self._reference.route(logits[:1], args, bias, dtype)
            return list(zip((weights[:1], choices[:1]), expected, strict=True))

        variant = (constants, logits.dtype, dtype, bias is None)
        if self._launcher.try_launch("router", variant, launch, trial):
            return weights, choices
        return self._reference.route(logits, args, bias, dtype)

    def store_kv(
        self,
        keys: torch.Tensor,
        values: torch.Tensor,
        cached_keys: torch.Tensor,
        cached_values: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        """Do what `portable_pointwise.store_kv` does."""
        tensors = (keys, values, cached_keys, cached_values)
        num_heads, num_tokens, key_dim = keys.shape
        value_dim = values.shape[2]

        def launch() -> None:
            self._launcher.launch(
                "pointwise.store_kv",
                (num_tokens, num_heads),
                *tensors,
                slots,
                *(tensor.stride()[:2] for tensor in tensors),
                KEY_DIM=key_dim,
                VALUE_DIM=value_dim,
                TILE=padded_size(max(key_dim, value_dim)),
                num_warps=1,
            )

        def trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
            launch()
            return [(cached_keys[:, slots], keys), (cached_values[:, slots], values)]

        is_supported = all(tensor.stride(2) == 1 for tensor in tensors)
        variant = (key_dim, value_dim, keys.dtype)
        if not (is_supported and self._launcher.try_launch("KV store", variant, launch, trial)):
            portable_pointwise.store_kv(*tensors, slots)

    def best_tokens(self, logits: torch.Tensor) -> Any:
        """Do what `portable_pointwise.best_tokens` does."""
        num_rows, vocabulary_size = logits.shape
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        out = logits.new_empty(num_rows, dtype=torch.int64)
        tile = min(_LOGIT_TILE, padded_size(vocabulary_size))

        def launch() -> None:
            self._launcher.launch(
                "pointwise.best_token",
                (num_rows,),
                logits,
                out,
                logits.stride(0),
                VOCABULARY=vocabulary_size,
                TILE=tile,
                num_warps=_warps_for(tile),
            )

        variant = (vocabulary_size, logits.dtype)
        return self._compute(
            "sampling", variant, out, launch, lambda: portable_pointwise.best_tokens(logits)
        )
