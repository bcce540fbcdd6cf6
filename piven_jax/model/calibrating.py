"""Calibrates a model on rows that it never saw: those that a fit held out, or the user's own."""

import dataclasses
from typing import NamedTuple

import numpy as np

from piven_jax import metrics
from piven_jax.calibration.batches import Batch
from piven_jax.core.forecasts import Forecast
from piven_jax.core.score_distributions import check_enough_rows
from piven_jax.data.tables.table import Table
from piven_jax.model.encoders import derived_features, identifying
from piven_jax.model.model import History, Model
from piven_jax.model.rehearsals.rehearse import Findings
from piven_jax.model.weights import weigh
from piven_jax.validation.folds import Splitter
from piven_jax.validation.hashes import hash_rows
from piven_jax.validation.repeats import find_repeats

NUM_PARTS = 5
_MISMATCH = 2 / 3  # Of the level: less coverage than this is no ordinary drift.


class Rehearsed(NamedTuple):
    """The training rows, their batch with its rehearsals, and what those found."""

    table: Table
    batch: Batch
    findings: Findings


class HeldOut(NamedTuple):
    """A batch with the table that it came from, by which a model is calibrated and judged.

    Attributes:
      parts: int [n], folds that respect subjects and time, to check the calibration itself.
      rehearsed: None unless a fit rehearsed other kinds of rows.
    """

    table: Table
    batch: Batch
    parts: np.ndarray
    rehearsed: Rehearsed | None = None

    @property
    def forecast(self) -> Forecast:
        """Uncalibrated."""
        return self.batch.forecast

    @property
    def targets(self) -> np.ndarray:
        """[n]."""
        return self.batch.targets

    @property
    def weights(self) -> np.ndarray | None:
        """See `Batch`."""
        return self.batch.weights


def calibrated_on(model: Model, batch: Batch, how: str) -> Model:
    """A copy whose scores come from these rows alone. For `how`, see `History`."""
    history = History(model.history.training, calibrated_by=how)
    return dataclasses.replace(model, calibrator=model.calibrator.init(batch), history=history)


def batch_of(
    model: Model,
    table: Table,
    targets: np.ndarray,
    weights: np.ndarray | None = None,
    counts: np.ndarray | None = None,
) -> Batch:
    """Aligned rows that the model was not trained on, as its calibrator takes them."""
    encoded = model.encoder.encode(table)
    forecast, conditions = model.uncalibrated(table, encoded), model.conditions(table, encoded)
    return Batch(forecast, targets, conditions, weights, counts)


def hold_out(
    model: Model, table: Table, targets: np.ndarray, weights: np.ndarray | None = None
) -> tuple[HeldOut, list[str]]:
    """Rows that the user brings for `calibrated_on`, without any that were trained on.

    Args:
      table: after `encoder.align`.
      targets: without gaps.
      weights: by default, the column that weighed the training rows.

    Returns:
      The rows, and warnings about them.
    """
    roles, training = model.roles, model.history.training
    table, targets, _ = rows = weigh(table, targets, weights, roles.weight)
    model.limits.check(table, targets)
    encoded = model.encoder.encode(table)
    features = identifying(model.encoder, encoded.exact)
    new, warnings = training.new_rows(table, hash_rows(features, targets))
    check_enough_rows(int(new.sum()), model.alpha)
    table, targets, weights = rows.take(new)
    derived = derived_features(model.encoder, roles.around)
    categorical = identifying(model.encoder, encoded.categorical)
    repeats = find_repeats(features[new], categorical, targets, derived)
    warnings += [f"{repeats.describe()} They count once."] * repeats.are_many
    repeats.check_enough(model.alpha)
    if known := np.isin(roles.subject_hashes(table), training.subjects).sum():
        warnings.append(
            f"The model was trained on {known:,} of these subjects ({roles.subject}), so "
            "the intervals will be too narrow for new subjects. Calibrate on others."
        )
    if model.calibrated_by == "online":
        warnings.append("Calibrating undoes every update. To keep them, use update instead.")
    batch = batch_of(model, table, targets, weights, repeats.counts)
    parts = parts_of(roles.splitter(table, repeats.units), model.spec.seed)
    return HeldOut(table, batch, parts), warnings + _mismatch_warnings(model, batch)


def parts_of(splitter: Splitter, seed: int) -> np.ndarray:
    """`HeldOut.parts` for calibration rows, which may all be of one subject or one day."""
    if (splitter.units == splitter.units[0]).all():
        splitter = Splitter(np.arange(len(splitter.units)))
    return splitter.folds(NUM_PARTS, seed)


def _mismatch_warnings(model: Model, batch: Batch) -> list[str]:
    """A margin stretches over any error, even that of a target in another unit."""
    if model.conformal.overall.falls_back(model.alpha):
        return []
    forecast = model.calibrator.apply(batch.forecast, batch.conditions._replace(groups=None))
    covered = np.mean(metrics.captured(forecast.interval(model.alpha), batch.targets))
    if covered >= (1 - model.alpha) * _MISMATCH:
        return []
    return [
        f"The earlier intervals hold only {covered:.0%} of these targets. Check that they are "
        "in the training unit. If the data have changed this much, update or fit again: "
        "calibrating widens the intervals but does not move the points."
    ]
