"""How a model does on its held-out rows, beside simpler intervals.

Rows cover the level that they calibrated by construction, so each part of them is scored here
with the margin that the other parts give.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr

from piven_jax import metrics
from piven_jax.calibrators import Calibrator, floor_of
from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.columns import CategoryColumn
from piven_jax.evaluation import Evaluation, Scores, evaluate
from piven_jax.forecasts import Forecast
from piven_jax.intervals import Interval
from piven_jax.model.model import HeldOut, Model
from piven_jax.order_statistics import rows_needed

FORMAT_VERSION = 1
CONSTANT_WIDTH, NO_MODEL, BEFORE = "constant width", "no model", "before calibrating again"
_FALSE_ALARMS = 0.05
_MOST_SEGMENTS = 10


class Segment(NamedTuple):
    """The rows that have one level of a category."""

    column: str
    level: str
    scores: Scores


class Period(NamedTuple):
    """Consecutive rows, with their first and last times as the table writes them."""

    first: str
    last: str
    scores: Scores


class Assessment(NamedTuple):
    """The model's held-out figures.

    Attributes:
      interval: what it is scored on, for the rows of the `HeldOut`.
      others: the same points with `CONSTANT_WIDTH`; the targets' own quantiles, `NO_MODEL`; and
        after calibrating again, the model `BEFORE`.
      pooled: for a model calibrated by group, the groups under one margin for all.
      periods: for rows in time order, each consecutive part, from the earliest.
      weak: segments that are covered too little by more than chance explains, worst first.
    """

    interval: Interval
    evaluation: Evaluation
    others: dict[str, Evaluation]
    pooled: Evaluation | None
    periods: list[Period]
    weak: list[Segment]

    def to_json(self) -> dict[str, Any]:
        """The figures as flat records; "model" is as `piven evaluate` writes it."""
        return {
            "format_version": FORMAT_VERSION,
            "model": self.evaluation.to_json(),
            "others": {name: other.overall._asdict() for name, other in self.others.items()},
            "periods": [
                {"first": first, "last": last, **scores._asdict()}
                for first, last, scores in self.periods
            ],
            "weak_segments": [
                {"column": column, "level": level, **scores._asdict()}
                for column, level, scores in self.weak
            ],
        }


def _rows(interval: Interval, rows: np.ndarray) -> Interval:
    return interval.map(lambda values: values[rows])


def _cross_calibrated(
    model: Model, held_out: HeldOut, raw: Forecast, groups: np.ndarray | None = None
) -> Interval:
    calibrated = np.empty((3, len(held_out.targets)))
    floor = model.calibrator.floor if raw is held_out.forecast else floor_of(raw)
    blank = Calibrator.init(floor, support=model.calibrator.support)
    for part in np.unique(held_out.parts):
        own = held_out.parts == part
        others = ~own if (~own).sum() >= rows_needed(model.alpha) else np.ones_like(own)
        own_groups, other_groups = (None, None) if groups is None else (groups[own], groups[others])
        calibrator = blank.update(raw.take(others), held_out.targets[others], other_groups)
        calibrated[:, own] = model.bounds(calibrator.apply(raw.take(own), own_groups), model.alpha)
    return Interval(*calibrated)


def _without_features(held_out: HeldOut, alpha: float) -> Interval:
    quantiles = np.empty((3, len(held_out.targets)))
    for part in np.unique(held_out.parts):
        own = held_out.parts == part
        levels = [[alpha / 2], [1 - alpha / 2], [0.5]]
        quantiles[:, own] = np.quantile(held_out.targets[~own], levels)
    return Interval(*quantiles)


def _weak_segments(model: Model, held_out: HeldOut, interval: Interval) -> list[Segment]:
    table, targets = held_out.table, held_out.targets
    hits, tested = metrics.captured(interval, targets), []
    for column in getattr(model.encoder, "columns", ()):
        if isinstance(column, CategoryColumn) and column.name != model.roles.group:
            codes, levels = column.encode(table).features[0], len(column.levels)
            named = codes < levels  # Not a gap, nor the code that the rare levels share.
            rows, covered = (
                np.bincount(codes[among].astype(int), minlength=levels)
                for among in (named, named & hits)
            )
            chances = bdtr(covered, rows, 1 - model.alpha)
            tested += [(chance, column, code) for code, chance in enumerate(chances)]
    # Every level of every category is a chance to look short by luck, so they share one allowance.
    short = sorted((t for t in tested if t[0] < _FALSE_ALARMS / len(tested)), key=lambda t: t[0])
    segments = []
    for _, column, code in short[:_MOST_SEGMENTS]:
        rows = column.encode(table).features[0] == code
        scores = evaluate(_rows(interval, rows), targets[rows], alpha=model.alpha).overall
        segments.append(Segment(column.name, table.take(rows).text(column.name)[0], scores))
    return segments


def _periods(model: Model, held_out: HeldOut, interval: Interval) -> list[Period]:
    table, column = held_out.table, model.roles.time
    if column is None or table.find(column) is None:
        return []
    times, periods = table.times(column), []
    scores = evaluate(interval, held_out.targets, alpha=model.alpha, groups=held_out.parts).by_group
    for part in np.unique(held_out.parts):
        rows = np.flatnonzero(held_out.parts == part)
        ends = table.take(rows[[times[rows].argmin(), times[rows].argmax()]]).text(column)
        first, last = (text.removesuffix(" 00:00:00") for text in ends)
        periods.append(Period(first, last, scores[str(part)]))
    return periods


def assess(model: Model, held_out: HeldOut, before: Interval | None = None) -> Assessment:
    """Scores the model at its own alpha. `before` is an earlier calibration's intervals."""
    table, raw, targets = held_out[:3]
    group = model.roles.group
    names = None if group is None else table.labels(group, as_written=True)

    def score(interval: Interval, groups: np.ndarray | None = None) -> Evaluation:
        return evaluate(interval, targets, alpha=model.alpha, groups=groups)

    interval, pooled = model.bounds(raw, model.alpha), None
    if model.calibrated_by != "none":
        interval = _cross_calibrated(model, held_out, raw, names)
        if names is not None:
            pooled = score(_cross_calibrated(model, held_out, raw), names)
    points = Forecast.from_interval(Interval(raw.point, raw.point, raw.point), model.alpha)
    others = {} if before is None else {BEFORE: score(before)}
    others[CONSTANT_WIDTH] = score(_cross_calibrated(model, held_out, points))
    others[NO_MODEL] = score(_without_features(held_out, model.alpha))
    periods, weak = _periods(model, held_out, interval), _weak_segments(model, held_out, interval)
    return Assessment(interval, score(interval, names), others, pooled, periods, weak)


def advice(model: Model, held_out: HeldOut, assessment: Assessment) -> list[str]:
    """What the figures suggest doing."""
    lines, overall = [], assessment.evaluation.overall
    fewest_others = len(held_out.parts) - np.bincount(held_out.parts).max()
    if model.calibrated_by != "none" and fewest_others < rows_needed(model.alpha):
        lines.append(
            "There are too few held-out rows to check the calibration: some are scored with a "
            "margin that they helped to set, so the coverage shown is too high."
        )
    if assessment.weak:
        column, level, scores = assessment.weak[0]
        lines.append(
            f"Coverage is {scores.coverage:.0%} on the {scores.rows:,} rows whose {quote(column)} "
            f"is {quote(level)}. Calibrating with --group on that column evens it out."
        )
    if overall.mae > 0.98 * assessment.others[NO_MODEL].overall.mae > 0:
        lines.append(
            "The points are hardly better than the median of the targets: the model has found "
            "little in these columns."
        )
    if any(period.scores.short for period in assessment.periods):
        lines.append(
            "Coverage falls short in some periods, so it may on later rows too. "
            "Calibrate again on recent rows from time to time."
        )
    on_a_bound = (held_out.targets == assessment.interval[:2]).any(axis=0).mean()
    if overall.coverage_low > 1 - model.alpha >= overall.coverage - on_a_bound:
        lines.append(
            f"Coverage is above the level because {on_a_bound:.0%} of the targets lie exactly on a "
            "bound, as whole numbers do. Narrower intervals would lose them."
        )
    below_zero = np.mean(assessment.interval.lower < 0)
    if model.limits.low is None and held_out.targets.min() >= 0 and below_zero >= 0.01:
        lines.append(
            f"No target is negative, but {below_zero:.0%} of the lower bounds are. "
            "If none can be, fit with --min_target=0."
        )
    return lines
