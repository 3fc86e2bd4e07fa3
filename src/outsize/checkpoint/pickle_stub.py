"""Stands in for the classes that a training checkpoint names, so that none of them has to be imported."""

from typing import Any


class PickleStub:
    """Takes whatever a pickle does to an object, and only keeps its state."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "PickleStub":
        return PickleStub()

    def _ignore(self, *args: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore


def fields_of(saved: Any) -> dict[Any, Any]:
    """The entries of a dictionary, a Namespace or an OmegaConf DictConfig. Anything else has none."""
    if isinstance(saved, PickleStub):
        saved = saved.state.get("_content", saved.state) if isinstance(saved.state, dict) else None
    return {key: _unwrap(value) for key, value in saved.items()} if isinstance(saved, dict) else {}


def _unwrap(value: Any) -> Any:
    """OmegaConf keeps each value in a node."""
    return (
        value.state.get("_val", value)
        if isinstance(value, PickleStub) and isinstance(value.state, dict)
        else value
    )
