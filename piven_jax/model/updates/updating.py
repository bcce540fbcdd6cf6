"""Keeps a model at its level with rows whose truth has arrived. Nothing is trained."""

import dataclasses
from typing import NamedTuple

import numpy as np

from piven_jax import metrics
from piven_jax.calibration.batches import Batch
from piven_jax.calibration.chain import Chain
from piven_jax.calibration.steps.conformalise import Conformalise
from piven_jax.calibration.steps.follow_drift import FollowDrift
from piven_jax.calibration.steps.learn_support import LearnSupport
from piven_jax.core.errors import UserError
from piven_jax.core.forecasts import Forecast
from piven_jax.core.intervals import Interval
from piven_jax.core.rows import Inputs
from piven_jax.core.score_distributions import rows_needed
from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.schema import Encoded
from piven_jax.data.tables.table import Table
from piven_jax.model.calibrating import batch_of
from piven_jax.model.encoders import identifying, schema_of
from piven_jax.model.judging.rehearsal_scores import without_censoring
from piven_jax.model.model import Model
from piven_jax.model.updates.implausible import implausibility, outlier_warnings
from piven_jax.model.updates.update_log import UpdateLog, row_hashes
from piven_jax.model.weights import Labelled, weigh
from piven_jax.validation.hashes import hash_rows
from piven_jax.validation.orders import without_strays

_MUCH_WIDER = 1.5
_MUCH_EXPLAINED = 0.4  # Of the errors' variance: intervals would be a quarter narrower.
_ROWS_TO_BE_LATE = 20
_ROWS_TO_JUDGE, _ROWS_TO_EXPLAIN, _MOST_ROWS_TO_EXPLAIN = 50, 100, 5000


class Updated(NamedTuple):
    """The model after a batch, and what the user should be told.

    Attributes:
      targets: of the rows that counted.
      before, after: those rows' intervals from either model; None if there are none to give.
    """

    model: Model
    targets: np.ndarray
    before: Interval | None
    after: Interval | None
    notes: list[str]
    warnings: list[str]


def update(
    model: Model,
    table: Table,
    targets: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    censored: np.ndarray | None = None,
    force: bool = False,
) -> Updated:
    """Follows one batch of rows, of any size.

    Args:
      table: after `encoder.align`.
      targets: without gaps.
      weights: by default, the column that weighed the training rows.
      censored: see `Model.with_censoring`.
      force: follow even a batch that cannot be later values of the target.
    """
    model = model.with_censoring(table, targets, censored)
    rows = _weighed(model, table, targets, weights)
    model.limits.check(rows.table, rows.targets)
    log, places, notes, warnings = _new_rows(model, rows)
    if not len(places):
        warnings.append("No row is new, so the model is as it was.")
        return Updated(model, rows.targets[places], None, None, notes, warnings)
    table, targets, weights = rows.take(places)
    batch, calibrator = batch_of(model, table, targets, weights), ready_to_update(model)
    if not force and (doubt := implausibility(_served(model, calibrator, batch), targets)):
        remedy = "--force" if table.source else "force=True"
        raise UserError(
            f"{doubt} Nothing was changed. To follow the rows as they are, pass {remedy}."
        )
    warnings += outlier_warnings(table, targets)
    history = model.history._replace(updates=log, calibrated_by="online")
    updated = dataclasses.replace(model, calibrator=calibrator.update(batch), history=history)
    if updated.conformal.overall.falls_back(model.alpha):
        return Updated(updated, targets, None, None, notes, warnings)
    unfollowed = updated.calibrator.replacing(FollowDrift())
    before, after, at_first = (
        model.bounds(_served(model, each, batch), model.alpha)
        for each in (calibrator, updated.calibrator, unfollowed)
    )
    warnings += _refit_warnings(
        updated, model.encoder.encode(table).inputs, targets, after, at_first
    )
    return Updated(updated, targets, before, after, notes, warnings)


def ready_to_update(model: Model) -> Chain:
    """Its calibrator. One that has seen no row starts by trusting the learner."""
    if model.calibrated_by != "none":
        return model.calibrator
    return model.calibrator.replacing(Conformalise.trusting(rows_needed(model.alpha)))


def _served(model: Model, calibrator: Chain, batch: Batch) -> Forecast:
    plain = without_censoring(dataclasses.replace(model, calibrator=calibrator))
    return plain.calibrator.apply(batch.forecast, batch.conditions)


def _new_rows(model: Model, rows: Labelled) -> tuple[UpdateLog, np.ndarray, list[str], list[str]]:
    """The log with these rows, the places of the new ones in order of time, notes and warnings."""
    encoded = model.encoder.encode(rows.table)
    notes, warnings = list(rows.table.notes), list(encoded.warnings)
    hashes = hash_rows(identifying(model.encoder, encoded.exact), rows.targets)
    trained = model.history.training.trained(hashes)
    times = _times(model, rows, encoded)
    order = _order(rows.targets, times)
    order, new = order[~trained[order]], np.zeros(len(order), bool)
    noise = model.calibrator.step(LearnSupport).floor
    exact, rough = row_hashes(model.encoder, rows.table, encoded, rows.targets, noise)
    log, new[order] = model.history.updates.entered(exact[order], rough[order])
    for left_out, why in ((~new & ~trained, "were given before"), (trained, "were trained on")):
        if left_out.any():
            notes.append(
                f"Left out {left_out.sum():,} of {len(new):,} rows, which {why} "
                f"(the first: {rows.table.where(int(left_out.argmax()))})."
            )
    if times is not None and len(times := times[new & ~np.isnan(times)]):
        warnings += _late_warnings(times, log.reached)
        log = log._replace(reached=max(log.reached, float(np.quantile(times, 0.1))))
    latest = np.array([np.fmax.reduce(without_strays(days)) for _, days in encoded.dates.values()])
    if len(log.latest_dates) == len(latest):
        latest = np.fmax(latest, log.latest_dates)
    return log._replace(latest_dates=latest), order[new[order]], notes, warnings


def summary(updated: Updated) -> str:
    """How the rows fared, and what has changed, in a few lines."""
    count, before, after = len(updated.targets), updated.before, updated.after
    lines = [f"Followed {count:,} new row{'s' * (count != 1)}."]
    if before is not None and after is not None:
        covered = np.mean(metrics.captured(before, updated.targets))
        lines += [
            f"The {100 * (1 - updated.model.alpha):g}% intervals held {covered:.1%} of them.",
            f"For such rows the point moves by {np.mean(after.point - before.point):+,.4g}, and "
            f"the mean width goes from {before.width.mean():,.6g} to {after.width.mean():,.6g}.",
        ]
    return "\n".join(lines)


def _weighed(
    model: Model, table: Table, targets: np.ndarray, weights: np.ndarray | None
) -> Labelled:
    """With the weights in the user's own unit, as one batch is weighed against another."""
    rows, column = weigh(table, targets, weights, model.roles.weight), model.roles.weight
    if weights is None and column is not None and table.find(column) is not None:
        weights = table.numbers(column)
    return rows if weights is None else rows._replace(weights=weights[weights > 0])


def _times(model: Model, rows: Labelled, encoded: Encoded) -> np.ndarray | None:
    """By the time that the user named or the fit found, or else by the first date."""
    timeline = model.structure.timeline
    if (
        timeline is not None
        and not np.isnan(times := timeline.read(rows.table, encoded.exact)).all()
    ):
        return times
    dates = {name: days for name, (_, days) in encoded.dates.items()}
    days = dates.get(model.roles.time or next(iter(dates), ""))
    return model.roles.splitter(rows.table, rows.targets).times if days is None else days


def _late_warnings(times: np.ndarray, reached: float) -> list[str]:
    if (late := int((times < reached).sum())) < max(len(times) / 2, _ROWS_TO_BE_LATE):
        return []
    return [
        f"{late:,} of {len(times):,} rows are older than those of an earlier update, but now count "
        "as the latest. If they were given before with other values, or are out of date, go back "
        "to the earlier model and leave them out."
    ]


def _order(targets: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    """The rows' places: by time, or else as given."""
    order, steps = np.arange(len(targets)), np.diff(targets)
    if (steps >= 0).all() or (steps <= 0).all():  # Sorted by the target, it would seem to drift.
        order = np.random.default_rng(0).permutation(order)
    return order if times is None else order[np.argsort(times[order], kind="stable")]


def _refit_warnings(
    model: Model, inputs: Inputs, targets: np.ndarray, now: Interval, at_first: Interval
) -> list[str]:
    """An update moves and stretches all rows alike. A new fit can do more if the columns matter."""
    stream, width = model.calibrator.step(FollowDrift).streams[None], now.width.mean()
    if stream.num_rows < _ROWS_TO_JUDGE or not at_first.width.mean() > 0 or not width > 0:
        return []
    # What came before a jump is not what a new fit would meet.
    rows = slice(-min(stream.num_rows - max(stream.jump[0], 0), _MOST_ROWS_TO_EXPLAIN), None)
    errors = ((targets - now.point) / np.maximum(now.width, width / 10))[rows]
    names = [] if (schema := schema_of(model.encoder)) is None else schema.feature_names
    timeless = np.array([not name.endswith(" (trend)") for name in names], bool)
    if len(errors) >= _ROWS_TO_EXPLAIN and timeless.any():
        features = inputs.features[rows][:, timeless]
        share, first = _explained(features, inputs.categorical[timeless], errors)
        if share >= _MUCH_EXPLAINED:
            return [
                f"A new fit on recent rows would be much better. The columns, above all "
                f"{quote(str(np.array(names)[timeless][first]))}, now explain {share:.0%} of the "
                "errors, and an update cannot learn that."
            ]
    # Targets that have grown have larger errors under any model.
    wider = width / at_first.width.mean() / max(1 + stream.correction.slope, 1)
    if wider < _MUCH_WIDER:
        return []
    return [
        f"The intervals are {width / at_first.width.mean():.1f} times as wide as after the fit. "
        "Unless the target has only become noisier, a new fit on recent rows would be much better."
    ]


def _explained(
    features: np.ndarray, categorical: np.ndarray, errors: np.ndarray
) -> tuple[float, int]:
    """The share of the errors' variance that a few columns' bins explain, and the best column."""
    errors = errors.clip(*np.quantile(errors, [0.02, 0.98]))
    left, chosen = errors - errors.mean(), []
    bins = [_bins(column, kind) for column, kind in zip(features.T, categorical, strict=True)]
    for _ in range(min(3, len(bins))):
        # Each row gets the mean of the others in its bin, so chance explains nothing.
        tried = {
            place: left - (np.bincount(codes, left)[codes] - left) / np.bincount(codes)[codes]
            for place, codes in enumerate(bins)
            if place not in chosen
        }
        chosen.append(min(tried, key=lambda place: tried[place].var()))
        left = min(left, tried[chosen[-1]], key=np.var)
    return float(1 - left.var() / errors.var()) if errors.var() else 0.0, chosen[0]


def _bins(values: np.ndarray, categorical: bool) -> np.ndarray:
    if not categorical:
        values = np.searchsorted(np.sort(values)[len(values) // 8 :: len(values) // 8], values)
    return np.unique(values, return_inverse=True)[1]
