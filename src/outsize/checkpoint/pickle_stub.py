"""Stands in for the classes that a training checkpoint names, so that none has to be imported."""

from typing import Any


class PickleStub:
    """Accepts whatever a pickle does to an object, and keeps only the state that it is given."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "PickleStub":
        return PickleStub()

    def _ignore(self, *args: Any) -> None:
        pass

    # A pickle fills dictionaries, lists and sets through these.
    __setitem__ = _ignore
    append = _ignore
    extend = _ignore
    add = _ignore


def fields_of(saved: Any) -> dict[Any, Any]:
    """Return the entries of an unpickled dictionary, Namespace or OmegaConf DictConfig.

    Anything else has none.
    """
    if _has_attributes(saved):
        saved = saved.state.get("_content", saved.state)  # OmegaConf keeps them in `_content`.
    if not isinstance(saved, dict):
        return {}
    return {key: _unwrap_node(value) for key, value in saved.items()}


def _has_attributes(value: Any) -> bool:
    return isinstance(value, PickleStub) and isinstance(value.state, dict)


def _unwrap_node(value: Any) -> Any:
    """Return the value inside an OmegaConf node, and anything else as it is."""
    if _has_attributes(value):
        return value.state.get("_val", value)
    return value
