"""Calibration as explicit state: `init` makes it, `update` adds rows, and `apply` uses it.

A row's score is the position at which its curve reaches its target. Split, cross and later
calibration differ only in where the rows come from, and calibration by group in which rows share a
ruler.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from piven_jax.errors import UserError
from piven_jax.forecasts import Forecast
from piven_jax.order_statistics import Ruler
from piven_jax.support import Support

# Of the typical side; see `Curves.floor`.
_FLOOR_SHARE = 0.1


def floor_of(forecast: Forecast) -> float:
    """`Curves.floor` from typical rows. With no width at all it is 1: scores are then errors."""
    sides = forecast.rising(0.0).curves.sides
    if not sides.any():
        return 1.0
    if len(forecast.curves.knots) == 3:
        return _FLOOR_SHARE * float(np.median(sides[sides > 0]))
    # A distribution's last knots are far out already. With a low floor, one surprise on a narrow
    # row would get a huge score, and with it inflate the mean of every wide row.
    return float(sides.mean(axis=1).max()) / 2


def scores_of(
    forecast: Forecast, targets: ArrayLike, random: np.random.Generator | None = None
) -> np.ndarray:
    """Where each row's rising curve has its target.

    At a pile or on a grid, a whole stretch of positions gives the target. With `random`, one is
    drawn from it, which leaves a right forecast as it is. Without, it is the nearest to the middle.
    """
    targets, curves, support = np.asarray(targets, np.float64), forecast.curves, forecast.support
    if targets.shape != forecast.point.shape:
        raise UserError(
            f"Targets have shape {targets.shape} but the intervals {forecast.point.shape}. "
            "Give one target a row."
        )
    if (broken := ~(np.isfinite(curves.values).all(axis=1) & np.isfinite(targets))).any():
        raise UserError(
            f"Cannot calibrate: {broken.sum()} rows, first row {broken.argmax()}, have a target or "
            "a bound that is not finite. Drop them or fit again."
        )
    half = 0.4999 * support.step
    first = np.where(targets <= support.low, -np.inf, curves.position(targets - half, last=False))
    last = np.where(targets >= support.high, np.inf, curves.position(targets + half, last=True))
    scores = np.zeros(len(targets))
    if random is not None and (first < last).any():
        from scipy.special import ndtr, ndtri

        scores = ndtri(random.uniform(ndtr(first), ndtr(last)).clip(1e-12, 1 - 1e-12))
    scores = scores.clip(first, last)
    # Dividing and multiplying back can land one rounding short, which would drop every row tied
    # with the chosen score.
    short = np.sign(scores) * (targets - support.nearest(curves.at(scores[:, None])[:, 0])) > 0
    return scores + short * np.sign(scores) * 1e-14 * (1 + np.abs(scores))


def _names(groups: Iterable[Any], num_rows: int) -> np.ndarray:
    names = np.array([str(group) for group in groups], object)
    if len(names) != num_rows:
        raise UserError(f"There are {num_rows} rows. Give one group for each.")
    return names


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibrator:
    """The scores of held-out rows, in their order, overall or by group.

    Attributes:
      floor: see `floor_of`. It comes from other rows, so that these and new ones are alike.
      groups: each row's group; None if one ruler serves all.
      unsigned_alpha: for a model stored in format 1, the miss rate of the one interval that it
        was calibrated on. Its scores have no sign.
      support: the target's range and grid, less whatever the scored rows disprove.
      draws_ties: see `scores_of`.
    """

    floor: float
    scores: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    unsigned_alpha: float | None = None
    support: Support = dataclasses.field(default_factory=Support)
    draws_ties: bool = True

    @classmethod
    def init(cls, floor: float, **fields: Any) -> Self:
        """The state before any row, which leaves forecasts as they are."""
        return cls(floor, np.empty(0), np.empty(0), **fields)

    def emptied(self) -> "Calibrator":
        """The state before any row, for the same model."""
        return Calibrator.init(self.floor, support=self.support)

    def update(
        self,
        forecast: Forecast,
        targets: np.ndarray,
        groups: Iterable[Any] | None = None,
        weights: np.ndarray | None = None,
    ) -> Self:
        """The state with these rows' scores too."""
        support = self.support.including(np.asarray(targets)[np.isfinite(targets)])
        random = np.random.default_rng(len(self.scores)) if self.draws_ties else None
        forecast = dataclasses.replace(self.curved(forecast), support=support)
        scores = scores_of(forecast, targets, random)
        if groups is not None:
            groups = np.append(
                [] if self.groups is None else self.groups, _names(groups, len(scores))
            )
        return dataclasses.replace(
            self,
            scores=np.append(self.scores, scores),
            weights=np.append(self.weights, np.ones(len(scores)) if weights is None else weights),
            groups=groups,
            support=support,
        )

    def apply(self, forecast: Forecast, groups: Iterable[Any] | None = None) -> Forecast:
        """The forecast with each row's ruler."""
        if not len(self.scores):
            return forecast
        if self.groups is None:
            return dataclasses.replace(self.curved(forecast), rulers=[self.ruler()])
        if groups is None:
            raise UserError("This calibration is by group. Give each row's group.")
        names, codes = np.unique(_names(groups, len(forecast)), return_inverse=True)
        rulers = [self.ruler(name) for name in names]
        return dataclasses.replace(self.curved(forecast), rulers=rulers, groups=codes)

    def curved(self, forecast: Forecast) -> Forecast:
        """The forecast with the curves on which scores are measured."""
        if (alpha := self.unsigned_alpha) is not None:
            forecast = Forecast.from_interval(forecast.interval(alpha), alpha)
        return dataclasses.replace(forecast.rising(self.floor), support=self.support)

    def ruler(self, group: str | None = None) -> Ruler:
        """The ruler of one group, which may be unseen, or of all rows."""
        if group is None:
            return self._overall
        return self.by_group.get(group) or self._ruler(np.empty(0, int), self._overall)

    @functools.cached_property
    def by_group(self) -> dict[str, Ruler]:
        """Each group's ruler; empty without groups."""
        if self.groups is None:
            return {}
        names, codes, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        each = np.split(np.argsort(codes, kind="stable"), np.cumsum(sizes)[:-1])
        return {n: self._ruler(rows, self._overall) for n, rows in zip(names, each, strict=True)}

    @functools.cached_property
    def _overall(self) -> Ruler:
        return self._ruler(np.arange(len(self.scores)), None)

    def _ruler(self, rows: np.ndarray, fallback: Ruler | None) -> Ruler:
        weights = self.weights[rows]
        if len(rows):  # A new row is drawn in proportion to its weight too.
            weights = weights / np.average(weights, weights=weights)
        return Ruler(self.scores[rows], weights, self.unsigned_alpha is None, fallback)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Arrays that need no pickle."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields |= fields.pop("support")._asdict()
        arrays = {name: np.asarray(value) for name, value in fields.items() if value is not None}
        if self.groups is not None:
            names, arrays["groups"] = np.unique(self.groups, return_inverse=True)
            arrays["group_names"] = names.astype(str)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `to_arrays`."""
        fields = {name: array[()] for name, array in arrays.items()}
        if "groups" in fields:
            fields["groups"] = fields.pop("group_names").astype(object)[fields["groups"]]
        support = {name: fields.pop(name) for name in Support._fields if name in fields}
        return cls(**fields, support=Support(**support))
