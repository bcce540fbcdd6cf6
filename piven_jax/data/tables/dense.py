"""Features without gaps or codes, for the methods that can take neither. NumPy only."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from piven_jax.errors import UserError

MAX_DENSE_CELLS = 250_000_000


class Dense(NamedTuple):
    """How to fill gaps and spread categories.

    Attributes:
      levels: int [d]; a category's number of codes, and 0 for a number.
      medians: float64 [d]; what fills a number's gaps.
      had_gaps: bool [d]; these get a column that marks their gaps.
    """

    levels: np.ndarray
    medians: np.ndarray
    had_gaps: np.ndarray

    @property
    def width(self) -> int:
        """How many columns `apply` gives."""
        return int(np.maximum(self.levels, 1).sum() + self.had_gaps.sum())

    def apply(self, features: np.ndarray) -> np.ndarray:
        """float64 [n, width]: the numbers first, then one-hot categories, then marks for gaps.

        A category that is missing or unseen has no 1 among its columns.
        """
        if self.width == features.shape[1] and not (self.levels.any() or np.isnan(features).any()):
            return features
        dense = np.zeros((len(features), self.width))
        place = 0
        for column in np.flatnonzero(self.levels == 0):
            values = features[:, column]
            dense[:, place] = np.where(np.isnan(values), self.medians[column], values)
            place += 1
        for column in np.flatnonzero(self.levels):
            codes = features[:, column]
            rows = np.flatnonzero((codes >= 0) & (codes < self.levels[column]))
            dense[rows, place + codes[rows].astype(np.intp)] = 1
            place += self.levels[column]
        dense[:, place:] = np.isnan(features[:, self.had_gaps])
        return dense

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The arrays to store."""
        return self._asdict()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Dense":
        """The inverse of `to_arrays`."""
        return cls(*(np.asarray(arrays[name]) for name in cls._fields))


def fit_dense(features: np.ndarray, categorical: np.ndarray) -> Dense:
    """Learns the dense form from training rows.

    Args:
      features: float64 [n, d], with NaN for gaps and categories as codes from 0.
      categorical: bool [d].
    """
    rows, columns = features.shape
    dense = Dense(np.zeros(columns, np.int64), np.zeros(columns), np.zeros(columns, bool))
    for column, values in enumerate(features.T):
        known = values[~np.isnan(values)]
        dense.had_gaps[column] = len(known) < rows
        if categorical[column]:
            dense.levels[column] = known.max(initial=0) + 1
        elif len(known):
            dense.medians[column] = np.median(known)
    if rows * dense.width > MAX_DENSE_CELLS:
        raise UserError(
            f"With a column for each category, {rows:,} rows have {dense.width:,} columns, and "
            f"the limit is {MAX_DENSE_CELLS:,} cells. Drop the columns with the most levels, or "
            "take fewer rows."
        )
    return dense
