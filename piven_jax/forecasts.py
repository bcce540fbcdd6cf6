"""What a fitted model says of rows. Blending, calibration, scoring and output all take this."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from piven_jax.curves import Curves, normal_scores
from piven_jax.errors import UserError, check_alpha
from piven_jax.intervals import Interval, ordered
from piven_jax.order_statistics import Ruler


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """A point and a distribution for each row.

    A learner makes one with `from_interval` or `from_quantiles`. A calibrator then adds rulers,
    which move each level to the position where held-out rows had it.

    Attributes:
      point: [n], the typical value.
      alpha: the miss rate of the one interval that the learner knows; None if it knows them all.
      rulers: one for each group; empty before calibration.
      groups: int [n], each row's ruler; None if all have the first.
    """

    point: np.ndarray
    curves: Curves
    alpha: float | None = None
    rulers: Sequence[Ruler] = ()
    groups: np.ndarray | None = None

    @classmethod
    def from_interval(cls, interval: Interval, alpha: float) -> "Forecast":
        """From a method that knows one central interval, which aims to miss `alpha`."""
        lower, upper, point = (np.asarray(part, np.float64) for part in interval)
        knots = normal_scores(alpha / 2) * np.array([1.0, 0.0, -1.0])
        return cls(point, Curves(knots, np.column_stack([lower, point, upper])), alpha)

    @classmethod
    def from_quantiles(
        cls, levels: ArrayLike, quantiles: ArrayLike, point: ArrayLike | None = None
    ) -> "Forecast":
        """From quantiles, [n, k], at k rising levels. The point is by default the median."""
        levels, values = np.asarray(levels, np.float64), np.asarray(quantiles, np.float64)
        rising = (np.diff(levels) > 0).all() and 0 < levels[0] < 0.5 < levels[-1] < 1
        if not rising or len(levels) < 3 or values.shape[1:] != levels.shape:
            raise UserError(
                "Give at least three rising levels between 0 and 1, on both sides of 0.5, and "
                f"quantiles of shape [rows, levels], not {levels} and {list(values.shape)}."
            )
        curves = Curves(normal_scores(levels), np.sort(values, axis=1))
        point = curves.at(np.zeros((1, 1)))[:, 0] if point is None else point
        return cls(np.asarray(point, np.float64), curves)

    def __len__(self) -> int:
        return len(self.point)

    def with_values(self, point: np.ndarray, values: np.ndarray) -> "Forecast":
        """The same kind of forecast with other points, and other values at the knots."""
        return dataclasses.replace(self, point=point, curves=self.curves._replace(values=values))

    def take(self, rows: np.ndarray | slice) -> "Forecast":
        """The rows at these positions, or under this mask."""
        some = self.with_values(self.point[rows], self.curves.values[rows])
        return some if self.groups is None else dataclasses.replace(some, groups=self.groups[rows])

    def rising(self, floor: float) -> "Forecast":
        """Ready for any position: an interval's bounds are uncrossed and moved out to its point."""
        values = self.curves.values
        if self.alpha is not None:
            lower, upper, point = ordered(Interval(values[:, 0], values[:, 2], self.point))
            values = np.column_stack([lower, point, upper])
        return dataclasses.replace(self, curves=Curves(self.curves.knots, values, floor))

    def interval(self, alpha: float) -> Interval:
        """The central interval that misses `alpha`. Before calibration, as the learner gave it."""
        check_alpha(alpha)
        outwards = np.array([-1.0, 1.0])
        if self.rulers:
            lower, upper = self._at(lambda ruler: ruler.reach(alpha) * outwards).T
            return Interval(
                np.minimum(lower, self.point), np.maximum(upper, self.point), self.point
            )
        if self.alpha is None:
            bounds = self.curves.at(normal_scores([[alpha / 2, 1 - alpha / 2]]))
        elif math.isclose(alpha, self.alpha):
            bounds = self.curves.values[:, [0, 2]]
        else:
            raise self._only_one_level()
        return Interval(bounds[:, 0], bounds[:, 1], self.point)

    def quantile(self, levels: ArrayLike) -> np.ndarray:
        """Each row's quantiles, which never cross: [n, k] for k levels, and [n] for one number."""
        levels = np.asarray(levels, np.float64)
        if not ((levels > 0) & (levels < 1)).all():
            raise UserError(f"Levels must lie between 0 and 1, not {levels}: 0.5 is the median.")
        if self.rulers:
            values = self._at(lambda ruler: ruler.positions(levels.ravel()))
        elif self.alpha is None:
            values = self.curves.at(normal_scores(levels.reshape(1, -1)))
        else:
            raise self._only_one_level()
        return values.reshape(len(self), *levels.shape)

    def _at(self, positions: Callable[[Ruler], np.ndarray]) -> np.ndarray:
        by_ruler = np.array([positions(ruler) for ruler in self.rulers])
        return self.curves.at(by_ruler[:1] if self.groups is None else by_ruler[self.groups])

    def _only_one_level(self) -> UserError:
        return UserError(
            f"This model is not calibrated, so it has only alpha {self.alpha:g}, which it was "
            "trained for. Calibrate it to ask for other levels."
        )


def concatenate(forecasts: Sequence[Forecast]) -> Forecast:
    """The rows of one learner's forecasts, end to end."""
    points, values = zip(*((f.point, f.curves.values) for f in forecasts), strict=True)
    return forecasts[0].with_values(np.concatenate(points), np.concatenate(values))


def average(forecasts: Sequence[Forecast]) -> Forecast:
    """The mean point and the mean quantiles of one learner's forecasts of the same rows."""
    points, values = zip(*((f.point, f.curves.values) for f in forecasts), strict=True)
    return forecasts[0].with_values(np.mean(points, axis=0), np.mean(values, axis=0))


def out_of_fold(by_fold: Sequence[Forecast], folds: np.ndarray) -> Forecast:
    """Each row's forecast, from each fold's forecast of its own rows."""
    return concatenate(by_fold).take(np.argsort(np.argsort(folds, kind="stable")))
