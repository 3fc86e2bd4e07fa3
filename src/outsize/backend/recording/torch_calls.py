"""Says which of torch's operations can be replayed, and turns each into its cheapest call."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
Call = Callable[[], object]

_ALLOCATIONS = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
_COPIES = {
    aten._to_copy,
    aten.clone,
    aten.contiguous,
    aten.flatten,
    aten.lift_fresh,
    aten.reshape,
    aten.to,
    aten.type_as,
}
# These take an `out`, and are called through torch's own bindings, which are faster than `aten`.
_WITH_OUT: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: torch.add,
    aten.cat.default: torch.cat,
    aten.cos.default: torch.cos,
    aten.mul.Tensor: torch.mul,
    aten.neg.default: torch.neg,
    aten.sigmoid.default: torch.sigmoid,
    aten.sin.default: torch.sin,
    aten.sub.Tensor: torch.sub,
}


def depends_on_values(operation: Any, args: Sequence[Any], result: Any) -> bool:
    """Return whether an operation shows its operands' values to Python, if only by a shape."""
    if not all(isinstance(leaf, torch.Tensor | None) for leaf in tree_leaves(result)):
        return True
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return operation is aten.where.default or torch.Tag.dynamic_output_shape in operation.tags


def is_view(result: Any, args: Sequence[Any]) -> bool:
    """Return whether an operation gave only views of its first argument."""
    if not args or not isinstance(args[0], torch.Tensor):
        return False
    address = args[0].untyped_storage().data_ptr()
    return all(
        isinstance(each, torch.Tensor) and each.untyped_storage().data_ptr() == address
        for each in ([result] if isinstance(result, torch.Tensor) else tree_leaves(result))
    )


def computes(operation: Any, args: Sequence[Any], result: Any) -> bool:
    """Return whether an operation does more than to allocate, or to make a view."""
    if operation.overloadpacket in _ALLOCATIONS or torch.Tag.inplace_view in operation.tags:
        return False
    return operation._schema.is_mutable or not is_view(result, args)


def call_into(
    outputs: Sequence[torch.Tensor], operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Call | None:
    """Return a call that writes an operation's results to `outputs`, or None if it has none."""
    if operation.overloadpacket in _ALLOCATIONS:
        return None
    out = outputs[0]
    if operation.overloadpacket in _COPIES:
        source = args[0]
        target = out if out.shape == source.shape else out.view(source.shape)
        return partial(target.copy_, source)
    if operation in _WITH_OUT and isinstance(args[0], torch.Tensor | list):
        return partial(_WITH_OUT[operation], *args, **kwargs, out=out)
    return partial(_copy_results, outputs, partial(operation, *args, **kwargs))


def _copy_results(outputs: Sequence[torch.Tensor], compute: Callable[[], Any]) -> None:
    results = compute()
    if isinstance(results, torch.Tensor):
        results = (results,)
    for out, result in zip(outputs, results, strict=True):
        out.copy_(result)
