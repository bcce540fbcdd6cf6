"""Conformal calibration of any method's intervals, at any level, in NumPy.

A margin m moves each bound outwards by m times its own distance from the point, so an interval
keeps its skew and rows keep their relative widths. A row's score is the smallest margin that
captures its target. The margin for a level is an order statistic of the scores.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from piven_jax.errors import UserError, check_alpha
from piven_jax.intervals import Interval

# A side shorter than this share of the typical side grows as if it were that long. Otherwise no
# margin could move a bound that sits on its point.
FLOOR_SHARE = 0.1


def _exact(alpha: float) -> Fraction:
    """The fraction that the user meant: 9/50 for 0.18, and 1/10 for `1 - 0.9`."""
    check_alpha(alpha)
    binary = Fraction(float(alpha))
    simple = binary.limit_denominator(10**9)
    return simple if 0 < simple < 1 else binary


def rows_needed(alpha: float) -> int:
    """The fewest calibration rows that give a finite margin: 19 at 95%, 99 at 99%."""
    return math.ceil(1 / _exact(alpha)) - 1


def check_enough_rows(num_rows: int, alpha: float) -> None:
    """Refuses a level that `num_rows` calibration rows cannot vouch for."""
    if num_rows < rows_needed(alpha):
        raise UserError(
            f"{100 * (1 - alpha):.10g}% intervals need at least {rows_needed(alpha)} calibration "
            f"rows, and there are {num_rows}. Bring more rows or raise alpha."
        )


def _margin_of_sorted(scores: np.ndarray, alpha: float) -> float:
    check_enough_rows(len(scores), alpha)
    return float(scores[math.ceil((len(scores) + 1) * (1 - _exact(alpha))) - 1])


def conformal_margin(scores: ArrayLike, alpha: float) -> float:
    """The ceil((n + 1)(1 - alpha))-th smallest of n scores.

    A new score that is exchangeable with these exceeds it with probability at most alpha.
    """
    scores = np.asarray(scores, np.float64)
    if scores.ndim != 1 or np.isnan(scores).any():
        raise UserError("Scores must be a flat array without NaN. Drop or repair those rows.")
    return _margin_of_sorted(np.sort(scores), alpha)


def ordered(interval: Interval) -> Interval:
    """The smallest interval, in float64, that holds both bounds and the point."""
    lower, upper, point = (np.asarray(part, np.float64) for part in interval)
    if not lower.shape == upper.shape == point.shape == (point.size,):
        raise UserError(
            f"Bounds and points must share one shape [n], not {lower.shape}, {upper.shape} and "
            f"{point.shape}. Flatten them."
        )
    least, most = np.minimum(lower, upper), np.maximum(lower, upper)
    return Interval(np.minimum(least, point), np.maximum(most, point), point)


def side_floor(interval: Interval) -> float:
    """The least length that a side counts for when it grows, in the target's units.

    When no interval has any width it is 1, which makes the scores absolute errors.
    """
    lower, upper, point = ordered(interval)
    sides = np.concatenate([point - lower, upper - point])
    sides = sides[sides > 0]
    return FLOOR_SHARE * float(np.median(sides)) if sides.size else 1.0


def widen(interval: Interval, margin: ArrayLike, floor: float) -> Interval:
    """Moves each bound by `margin` (one, or one a row) times its distance from the point.

    Margin 0 returns ordered bounds bit for bit, and -1 closes them on the point. A larger margin
    never gives a smaller interval, even after rounding.
    """
    lower, upper, point = ordered(interval)
    margin = np.asarray(margin, np.float64)
    # With the floor, a negative margin would close the narrowest intervals altogether.
    least = np.where(margin > 0, floor, 0.0)
    return Interval(
        np.minimum(lower - margin * np.maximum(point - lower, least), point),
        np.maximum(upper + margin * np.maximum(upper - point, least), point),
        point,
    )


def conformity_scores(interval: Interval, targets: ArrayLike, floor: float) -> np.ndarray:
    """For each row, the smallest margin at which `widen` captures its target; at least -1."""
    lower, upper, point = interval = ordered(interval)
    targets = np.asarray(targets, np.float64)
    if targets.shape != point.shape:
        raise UserError(
            f"Targets have shape {targets.shape} but the intervals {point.shape}. "
            "Give one target a row."
        )
    broken = ~np.isfinite([lower, upper, targets]).all(axis=0)
    if broken.any():
        raise UserError(
            f"Cannot calibrate: {broken.sum()} rows, first row {broken.argmax()}, have a target or "
            "a bound that is not finite. Drop them or fit again."
        )
    below = targets < point
    beyond = np.where(below, lower - targets, targets - upper)
    side = np.where(below, point - lower, upper - point)
    side = np.where(beyond > 0, np.maximum(side, floor), side)
    scores = np.divide(beyond, side, out=np.full_like(side, -1.0), where=side > 0)
    # Dividing and multiplying back can land one rounding short, which would drop every row tied
    # with the margin: on whole-number targets, many.
    reached = widen(interval, scores, floor)
    short = (targets < reached.lower) | (targets > reached.upper)
    return np.where(short, scores + 4 * np.finfo(np.float64).eps * np.abs(scores), scores)


def _rows_by_group(groups: Iterable[Any], num_rows: int) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, group in enumerate(groups):
        rows[str(group)].append(row)
    if sum(map(len, rows.values())) != num_rows:
        raise UserError(f"There are {num_rows} rows. Give one group for each.")
    return rows


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """Sorted scores, from which the margin for any level is read. Levels nest.

    Attributes:
      scores: of every calibration row, ascending.
      floor: see `side_floor`.
      group_scores: the same scores by group name, each ascending; empty without groups.
    """

    scores: np.ndarray
    floor: float
    group_scores: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def margin(self, alpha: float, group: str | None = None) -> float:
        """The margin for one group, or for all rows together.

        An unseen group falls back on the margin of all rows. A group too small for the level falls
        back on that or its own largest score, whichever is larger, so that its levels still nest.
        """
        own = self.scores[:0] if group is None else self.group_scores.get(group, self.scores[:0])
        if len(own) >= rows_needed(alpha):
            return _margin_of_sorted(own, alpha)
        return float(own.max(initial=_margin_of_sorted(self.scores, alpha)))

    def falls_back(self, alpha: float, groups: Iterable[Any]) -> np.ndarray:
        """Whether each row's group is unseen, or too small for this level."""
        needed = rows_needed(alpha)
        return np.array([len(self.group_scores.get(str(g), ())) < needed for g in groups], bool)

    def apply(
        self, interval: Interval, alpha: float, groups: Iterable[Any] | None = None
    ) -> Interval:
        """Calibrated bounds at miss rate `alpha`, with lower <= point <= upper on every row."""
        margins = np.full(len(interval.point), self.margin(alpha))
        if self.group_scores:
            if groups is None:
                raise UserError("This calibration is by group. Give each row's group.")
            for group, rows in _rows_by_group(groups, len(margins)).items():
                margins[rows] = self.margin(alpha, group)
        return widen(interval, margins, self.floor)


def calibrate(
    interval: Interval,
    targets: ArrayLike,
    groups: Iterable[Any] | None = None,
    *,
    floor: float | None = None,
) -> Calibration:
    """Scores the intervals of rows that their model was not trained on.

    Args:
      interval: uncalibrated, of shape [n]. It may have no width, crossed bounds or a point outside.
      targets: shape [n].
      groups: n labels, compared as text, to calibrate each group on its own.
      floor: `side_floor` of other rows' intervals. By default it is taken from these, which treats
        them very slightly differently from new rows; the guarantee is exact only when it is given.
    """
    floor = side_floor(interval) if floor is None else floor
    scores = conformity_scores(interval, targets, floor)
    rows = {} if groups is None else _rows_by_group(groups, len(scores))
    by_group = {group: np.sort(scores[rows[group]]) for group in sorted(rows)}
    return Calibration(np.sort(scores), floor, by_group)
