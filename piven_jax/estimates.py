"""Means with standard errors, and the tests that tell a difference from chance.

SciPy is imported where it is called, because predicting needs none of this.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A mean and its standard error over splits, which is None for one split.
Estimate = tuple[float, float | None]
SIGNIFICANCE = 0.05


class Difference(NamedTuple):
    """One method's metric less another's, split by split."""

    estimate: Estimate
    other_mean: float
    num_splits: int

    @property
    def is_clear(self) -> bool:
        """Whether a two-sided paired t-test at 5% tells it from zero."""
        mean, stderr = self.estimate
        return is_clearly_below((-abs(mean), stderr), 0, self.num_splits, SIGNIFICANCE / 2)

    @property
    def percent(self) -> Estimate:
        """As a share of the other method's mean."""
        (mean, stderr), scale = self.estimate, 100 / (self.other_mean or math.nan)
        return mean * scale, None if stderr is None else stderr * scale


def mean_and_stderr(values: Sequence[float] | np.ndarray) -> Estimate:
    """One value has no standard error."""
    stderr = float(np.std(values, ddof=1)) / len(values) ** 0.5 if len(values) > 1 else None
    return float(np.mean(values)), stderr


def paired_difference(own: np.ndarray, others: np.ndarray) -> Difference:
    """`own` less `others`, each of shape [splits]."""
    return Difference(mean_and_stderr(own - others), float(others.mean()), len(own))


def is_clearly_below(
    estimate: Estimate, aim: float, num_splits: int, significance: float = SIGNIFICANCE
) -> bool:
    """A one-sided t-test of a mean over splits."""
    from scipy import special

    mean, stderr = estimate
    t = special.stdtrit(num_splits - 1, 1 - significance)
    return stderr is not None and bool(mean + t * stderr < aim)


def effective_rows(num_rows: int, weights: np.ndarray | None) -> int:
    """How many rows of equal weight would give as certain a mean (Kish)."""
    if weights is None:
        return num_rows
    return round(float(1 / np.sum((weights / weights.sum()) ** 2)))


def coverage_range(hits: int, rows: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share, which stays useful at 0 of 5 and at 5 of 5."""
    from scipy import stats

    # Only the interval is wanted, and a test of the observed share is ten times as quick.
    low, high = stats.binomtest(hits, rows, hits / rows).proportion_ci(
        1 - SIGNIFICANCE, method="wilson"
    )
    return float(low), float(high)


def chance_of_so_few(hits: np.ndarray | int, rows: np.ndarray | int, alpha: float) -> np.ndarray:
    """The chance of `hits` or fewer if each row is covered with probability 1 - alpha."""
    from scipy import special

    return special.bdtr(hits, rows, 1 - alpha)
