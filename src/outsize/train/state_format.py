"""The layout of a state file, which a checkpoint and the state on disk have in common.

The file has three sections of equal length, all in float32: the master weights, AdamW's first
moments, and its second moments. A value has the same position in each section.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

NUM_SECTIONS = 3
VALUE_BYTES = 4

ReadState = Callable[[int, str, int, torch.Tensor], None]
"""Takes a section, a tensor's name and the index of a value, and fills a flat tensor from there."""


class StateEntry(NamedTuple):
    """Says that `length` values of a tensor, from value `first`, lie at `position` in each section.

    Checkpoints store these fields in this order.
    """

    name: str
    first: int
    length: int
    position: int


def state_file_bytes(section_values: int) -> int:
    """Return the size of a state file that has `section_values` values in each section."""
    return NUM_SECTIONS * VALUE_BYTES * section_values


def state_offset(section: int, section_values: int, position: int) -> int:
    """Return the offset, in bytes, of the value at `position` in one section of a state file."""
    return VALUE_BYTES * (section * section_values + position)
