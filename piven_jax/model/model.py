"""The model behind the estimator and the commands: columns, a predictor and a calibration."""

import dataclasses
import hashlib
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from piven_jax import conformal, metrics
from piven_jax.data.tables.cells import GAP_WORDS, quote
from piven_jax.data.tables.schema import Schema, join_flags
from piven_jax.data.tables.table import Table
from piven_jax.errors import UserError, alpha_doubts
from piven_jax.folds import assign_folds, find_repeats, hash_rows, subject_units
from piven_jax.intervals import Interval
from piven_jax.learners.predictors import Predictor

MAX_TARGET = 1e100  # Squares and their sums stay finite.
NUM_PARTS = 5
_CHUNK_ROWS = 65_536
_MISMATCH = 2 / 3  # Of the level: less coverage than this is no ordinary drift.
_COARSE = 0.1  # With this share of chance repeats, a match with a training row proves nothing.


@dataclasses.dataclass(frozen=True)
class Roles:
    """The columns that have a job besides being learned from.

    Attributes:
      target: None if the targets came without a name.
      ids: carried to the output, and not learned.
      group: segments, each with its own calibration.
      subject: rows that are held out together. Not learned.
      time: orders the folds.
    """

    target: str | None = None
    ids: tuple[str, ...] = ()
    group: str | None = None
    subject: str | None = None
    time: str | None = None

    def groups(self, table: Table) -> np.ndarray | None:
        """Each row's group, spelled the same way in every file."""
        return None if self.group is None else table.labels(table.require(self.group, "--group"))

    def units(self, table: Table, otherwise: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The units of `folds`, and the times that order them, by the columns that `table` has."""
        times = None
        if self.time is not None and table.find(self.time) is not None:
            times = table.times(self.time)
            if (gaps := np.isnan(times)).any():
                raise UserError(
                    f"{table.where(int(gaps.argmax()))} has no {quote(self.time)}, which orders "
                    "the rows. Fill it, or drop such rows."
                )
        if self.subject is not None and table.find(self.subject) is not None:
            return subject_units(table.labels(self.subject)), times
        return (otherwise if times is None else times), times

    def subject_hashes(self, table: Table) -> np.ndarray:
        """A uint64 for each different subject, so that a model need not hold their names."""
        if self.subject is None or table.find(self.subject) is None:
            return np.empty(0, np.uint64)
        names = set(table.labels(self.subject)) - {""}
        digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
        return np.sort(np.frombuffer(b"".join(digests), "<u8"))


@dataclasses.dataclass(frozen=True)
class Limits:
    """Values that the target cannot pass, such as 0 for a price. None where there is none."""

    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        if not self._range[0] < self._range[1]:
            raise UserError(f"min_target ({self.low}) must be below max_target ({self.high}).")

    @property
    def _range(self) -> tuple[float, float]:
        return (
            -math.inf if self.low is None else self.low,
            math.inf if self.high is None else self.high,
        )

    def apply(self, interval: Interval) -> Interval:
        """Cuts off what cannot happen, which loses no target and keeps levels nested."""
        return interval.map(lambda values: values.clip(*self._range))

    def check(self, table: Table, targets: np.ndarray) -> None:
        """Refuses a target beyond the limits, or too large to compute with."""
        faults = {
            f"is below min_target, {self.low}. Fix it or lower that": targets < self._range[0],
            f"is above max_target, {self.high}. Fix it or raise that": targets > self._range[1],
            f"is beyond {MAX_TARGET:g}. Fix it or change units": np.abs(targets) > MAX_TARGET,
        }
        for fault, rows in faults.items():
            if rows.any():
                row = int(rows.argmax())
                raise UserError(f"{table.where(row)}: the target {targets[row]:.7g} {fault}.")


class Seen(NamedTuple):
    """What the predictor was trained on, to know it again.

    Attributes:
      rows: `hash_rows` of each training row's features and target, sorted.
      subjects: `Roles.subject_hashes`.
      by_chance: the share of those rows that repeat another by chance.
    """

    rows: np.ndarray
    subjects: np.ndarray
    by_chance: float


class HeldOut(NamedTuple):
    """Rows with their uncalibrated intervals, each from a model that never saw it.

    Attributes:
      parts: int [n], folds that respect subjects and time, to check the calibration itself.
    """

    table: Table
    interval: Interval
    targets: np.ndarray
    parts: np.ndarray


class Prediction(NamedTuple):
    """Intervals for new rows.

    Attributes:
      table: the rows, under the training table's names.
      targets: NaN where unknown; None if the rows have no such column.
      flags: bool [n] under the name of each flag that some row has.
      notes: what the user should be told about the rows as a whole.
    """

    table: Table
    interval: Interval
    alpha: float
    targets: np.ndarray | None
    flags: dict[str, np.ndarray]
    notes: tuple[str, ...]

    def frame(self) -> pd.DataFrame:
        """The columns lower, point, upper, alpha and flags."""
        lower, upper, point = self.interval
        columns = {"lower": lower, "point": point, "upper": upper, "alpha": self.alpha}
        return pd.DataFrame(columns | {"flags": join_flags(self.flags, len(point))})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Everything that turns a user's rows into calibrated intervals. `fitting` makes one.

    Attributes:
      floor: `conformal.side_floor` of the training rows, so that calibration rows do not set it.
      calibrated_by: "cross", "split", "later" or "none".
      calibration: None if `calibrated_by` is "none".
    """

    schema: Schema
    roles: Roles
    limits: Limits
    predictor: Predictor
    seen: Seen
    floor: float
    calibrated_by: str = "none"
    calibration: conformal.Calibration | None = None

    @property
    def alpha(self) -> float:
        """The miss rate that it was trained for, and gives unless asked for another."""
        return self.predictor.learner.alpha

    def uncalibrated(self, table: Table, features: np.ndarray) -> Interval:
        """The predictor's own intervals, ordered, for the rows of `table` once encoded."""
        starts = range(0, len(features), _CHUNK_ROWS)
        chunks = [self.predictor.predict(features[start : start + _CHUNK_ROWS]) for start in starts]
        interval = conformal.ordered(Interval(*np.concatenate(chunks, axis=1)))
        if (broken := ~np.isfinite(interval).all(axis=0)).any():
            raise UserError(
                f"{table.where(int(broken.argmax()))}: the model gives no finite bounds. "
                "Check the row for extreme values."
            )
        return interval

    def bounds(self, table: Table, raw: Interval, alpha: float) -> tuple[Interval, np.ndarray]:
        """`uncalibrated` intervals calibrated and limited, and whose group fell back."""
        fell_back = np.zeros(len(table), bool)
        if self.calibration is None:
            return self.limits.apply(raw), fell_back
        groups = self.roles.groups(table)
        if groups is not None:
            groups = _with_gaps_as_in(groups, self.calibration.group_scores)
            fell_back = self.calibration.falls_back(alpha, groups)
        return self.limits.apply(self.calibration.apply(raw, alpha, groups)), fell_back

    def points(self, data: Any) -> np.ndarray:
        """The points alone, which calibration does not move."""
        table = self.schema.align(data)
        return self.limits.apply(self.uncalibrated(table, self.schema.encode(table).features)).point

    def predict(
        self, data: Any, alpha: float | None = None, max_width: float | None = None
    ) -> Prediction:
        """Intervals and flags for a `Table`, a data frame or an array.

        Args:
          alpha: any miss rate that the calibration has enough rows for.
          max_width: wider intervals are flagged.
        """
        alpha = self.alpha if alpha is None else alpha
        if self.calibration is not None:
            conformal.check_enough_rows(len(self.calibration.scores), alpha)
        elif not math.isclose(alpha, self.alpha):
            raise UserError(
                f"This model is not calibrated, so it has only alpha {self.alpha:g}, which it was "
                "trained for. Calibrate it to ask for other levels."
            )
        if max_width is not None and not max_width > 0:
            raise UserError(f"max_width must be above 0, in the target's units, not {max_width}.")
        table = self.schema.align(data)
        features, _, flags, notes = self.schema.encode(table)
        interval, flags["group_fallback"] = self.bounds(
            table, self.uncalibrated(table, features), alpha
        )
        if max_width is not None:
            flags["too_wide"] = interval.width > max_width
        targets = None
        if self.roles.target is not None and table.find(self.roles.target) is not None:
            targets = table.numbers(self.roles.target)
            flags["target_outside"] = ~metrics.captured(interval, targets) & ~np.isnan(targets)
            notes += self._notes_on_training_rows(hash_rows(features, targets))
        flags = {name: rows for name, rows in flags.items() if rows.any()}
        notes += tuple(alpha_doubts(alpha))
        return Prediction(table, interval, alpha, targets, flags, (*table.notes, *notes))

    def calibrated_on(self, held_out: HeldOut, how: str) -> "Model":
        """A copy whose calibration comes from these rows alone."""
        groups = self.roles.groups(held_out.table)
        calibration = conformal.calibrate(
            held_out.interval, held_out.targets, groups, floor=self.floor
        )
        return dataclasses.replace(self, calibrated_by=how, calibration=calibration)

    def hold_out(self, table: Table, targets: np.ndarray) -> tuple[HeldOut, list[str]]:
        """Rows that the user brings for `calibrated_on`, without any that were trained on.

        Args:
          table: after `schema.align`.
          targets: without gaps.

        Returns:
          The rows, and warnings about them.
        """
        self.limits.check(table, targets)
        features = self.schema.encode(table).features
        new, warnings = self._new_rows(table, hash_rows(features, targets))
        conformal.check_enough_rows(int(new.sum()), self.alpha)
        table, features, targets = table.take(new), features[new], targets[new]
        if known := np.isin(self.roles.subject_hashes(table), self.seen.subjects).sum():
            warnings.append(
                f"The model was trained on {known:,} of these subjects ({self.roles.subject}), so "
                "the intervals will be too narrow for new subjects. Calibrate on others."
            )
        repeats = find_repeats(features, targets).units
        parts = parts_of(*self.roles.units(table, repeats), seed=self.predictor.learner.seed)
        held_out = HeldOut(table, self.uncalibrated(table, features), targets, parts)
        return held_out, warnings + self._mismatch_warnings(held_out)

    def _mismatch_warnings(self, held_out: HeldOut) -> list[str]:
        """A margin stretches over any error, even that of a target in another unit."""
        old = self.calibration
        if old is None or len(old.scores) < conformal.rows_needed(self.alpha):
            return []
        interval = conformal.widen(held_out.interval, old.margin(self.alpha), self.floor)
        covered = np.mean(metrics.captured(interval, held_out.targets))
        if covered >= (1 - self.alpha) * _MISMATCH:
            return []
        return [
            f"The earlier intervals hold only {covered:.0%} of these targets. Check that they are "
            "in the training unit. If the data have changed this much, fit again: calibrating "
            "widens the intervals but does not move the points."
        ]

    def _notes_on_training_rows(self, hashes: np.ndarray) -> tuple[str, ...]:
        trained = np.isin(hashes, self.seen.rows)
        if trained.mean() <= 0.5 or self.seen.by_chance >= _COARSE:
            return ()
        return (
            f"{trained.sum():,} of {len(trained):,} rows are identical to training rows, so they "
            "are covered more often than new rows will be. The report has held-out figures.",
        )

    def _new_rows(self, table: Table, hashes: np.ndarray) -> tuple[np.ndarray, list[str]]:
        trained = np.isin(hashes, self.seen.rows)
        if not trained.any():
            return ~trained, []
        found = (
            f"{trained.sum():,} of the {len(table):,} calibration rows are identical to training "
            f"rows (the first: {table.where(int(trained.argmax()))})"
        )
        if self.seen.by_chance >= _COARSE:
            return np.ones(len(table), bool), [
                f"{found}. They are kept, since {self.seen.by_chance:.0%} of the training rows "
                "repeat by chance too. If they were trained on, the intervals will be too narrow."
            ]
        if trained.mean() > 0.5:
            raise UserError(
                f"{found}, which would make the intervals too narrow. "
                "Calibrate on rows that the model has not seen."
            )
        return ~trained, [f"{found}. They are left out, or the intervals would be too narrow."]


def _with_gaps_as_in(groups: np.ndarray, known: Collection[str]) -> np.ndarray:
    """A group that a file spells "NA" is a gap once pandas has read it, and the reverse."""
    spellings = {"", *GAP_WORDS}
    if len(found := spellings.intersection(known)) != 1:
        return groups
    return np.where(pd.Series(groups).isin(spellings), found.pop(), groups)


def parts_of(units: np.ndarray, times: np.ndarray | None, seed: int) -> np.ndarray:
    """`HeldOut.parts` for calibration rows, which may all be of one subject or one day."""
    if (units == units[0]).all():
        units, times = np.arange(len(units)), None
    return assign_folds(units, NUM_PARTS, seed, times)
