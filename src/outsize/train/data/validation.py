"""Decides which rows are held out for validation, without a seed and without reading the data.

The held-out rows come from few bundles, so that finding them does not mean tokenizing everything.
"""

from dataclasses import dataclass

from outsize.train.data.rng import random_fraction

_MIN_BUNDLES = 16
# Where the data is large enough, one row in this many of a chosen bundle is held out.
_ROWS_PER_HELD_OUT_ROW = 4


@dataclass(frozen=True, kw_only=True)
class HeldOutRows:
    """An evenly spaced `share` of one bundle's rows, from `first_row` on."""

    share: float
    phase: float
    """A number in [0, 1) that shifts the pattern."""
    first_row: int

    def __contains__(self, row: int) -> bool:
        return row >= self.first_row and (self.phase + row * self.share) % 1 < self.share


class ValidationSplit:
    """Holds out about `share` of the rows of a source that has about `num_bundles` bundles."""

    def __init__(self, share: float, num_bundles: int) -> None:
        self.share = share
        share_of_bundles = max(_ROWS_PER_HELD_OUT_ROW * share, _MIN_BUNDLES / num_bundles)
        self._share_of_bundles = min(1, share_of_bundles)
        # In small data, a bundle's first row may be the only one, and so is kept for training.
        self._first_row = 1 if num_bundles <= _MIN_BUNDLES else 0

    def rows_of(self, part: int, bundle: int) -> HeldOutRows | None:
        """Return the held-out rows of one bundle of a part, or None if it is not a chosen one."""
        if random_fraction("bundle", part, bundle) >= self._share_of_bundles:
            return None
        return HeldOutRows(
            share=self.share / self._share_of_bundles,
            phase=random_fraction("phase", part, bundle),
            first_row=self._first_row,
        )
