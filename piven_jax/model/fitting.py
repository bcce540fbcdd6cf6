"""From rows to a `Model`: `prepare` is quick and finds the mistakes, and `fit` trains."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from piven_jax.calibration.batches import Batch
from piven_jax.calibration.conformity import floor_of
from piven_jax.calibration.steps.learn_support import LearnSupport
from piven_jax.calibration.steps.widen_ahead import WidenAhead
from piven_jax.core.errors import UserError
from piven_jax.core.forecasts import Forecast
from piven_jax.core.rows import Rows
from piven_jax.core.score_distributions import rows_needed
from piven_jax.core.support import Support, fit_support
from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.schema import fit_schema
from piven_jax.data.tables.table import Table
from piven_jax.data.tables.targets import censoring
from piven_jax.learners.contract import Fitted, Job, Spec
from piven_jax.learners.registry import get_learner
from piven_jax.model.calibrating import (
    NUM_PARTS,
    HeldOut,
    Rehearsed,
    batch_of,
    calibrated_on,
    parts_of,
)
from piven_jax.model.encoders import Encoder, derived_features, identifying, schema_of
from piven_jax.model.model import History, Model, around, uncalibrated_model
from piven_jax.model.plan import Plan
from piven_jax.model.reasons.shapley import with_background
from piven_jax.model.rehearsals.rehearse import Findings, rehearse, without_passing_limits
from piven_jax.model.rehearsals.stage import Stage
from piven_jax.model.roles import Roles
from piven_jax.model.totals import with_summary
from piven_jax.model.training_hashes import TrainingHashes
from piven_jax.model.weights import Labelled, weigh
from piven_jax.validation.folds import Splitter
from piven_jax.validation.hashes import hash_rows
from piven_jax.validation.repeats import Repeats, find_repeats

MIN_ROWS = 10
_ROWS_FOR_FLOOR = 2000


class Prepared(NamedTuple):
    """Rows that are ready to train on.

    Attributes:
      plan: with the columns named as the table spells them.
      table, targets: the training rows, as given.
      rows: the same, for the learner. With `around`, their targets are the errors.
      support: the values that those targets show to be possible.
      reserved: the rows that split calibration holds out.
      parts, counts: see `HeldOut` and `Batch`. They are of those rows, or else of all.
      split, validation: see `Job`.
    """

    plan: Plan
    encoder: Encoder
    table: Table
    targets: np.ndarray
    rows: Rows
    support: Support
    reserved: Labelled | None
    parts: np.ndarray
    counts: np.ndarray | None
    repeats: Repeats
    split: int
    validation: Rows | None = None

    def job(self, judged: bool = True) -> Job:
        """What the learner is given."""
        cross = self.plan.calibration != "none" and self.reserved is None
        return Job(self.rows, self.plan.spec, self.split, cross, judged, self.validation)

    def with_spec(self, spec: Spec) -> "Prepared":
        """The same rows and folds, for other settings of the same learner."""
        return self._replace(plan=dataclasses.replace(self.plan, spec=spec))


class Built(NamedTuple):
    """A model, the held-out rows by which it can be judged, and what its training reported."""

    model: Model
    held_out: HeldOut | None
    fitted: Fitted


def table_encoder(table: Table, plan: Plan, allow_constant: bool = False) -> Encoder:
    """Decides how to treat each column. For `allow_constant`, see `fit_schema`."""
    roles = plan.roles
    ignore = {table.require(name, "--drop"): "dropped" for name in plan.drop}
    if roles.subject is not None:
        ignore[roles.subject] = "the subject"
    if roles.weight is not None:
        ignore[roles.weight] = "the weight"
    return fit_schema(
        table,
        target=roles.target if roles.target in table.names else None,
        ignore=ignore | dict.fromkeys(roles.ids, "the id"),
        categorical=plan.categorical,
        numeric=[*plan.numeric, *filter(None, [roles.around])],
        text=plan.text,
        allow_text=get_learner(plan.spec.method).learns_text,
        allow_constant=allow_constant,
        allow_empty=plan.spec.inputs == "images",
    )


def prepare(
    table: Table,
    targets: np.ndarray,
    plan: Plan,
    *,
    weights: np.ndarray | None = None,
    censored: np.ndarray | None = None,
    fit_encoder: Callable[[Table, Plan], Encoder] = table_encoder,
    split: int = 0,
) -> Prepared:
    """Encodes the rows, whose `targets` are finite, and decides which to hold out.

    Args:
      censored: see `Support.censored`. By default it is read from the table's target, if any.
    """
    plan = dataclasses.replace(plan, roles=_spelled_as_in(table, plan.roles))
    if censored is None and plan.roles.target in table.names:
        censored = censoring(table, str(plan.roles.target))
    limits = Support().censored(targets, censored)
    table, targets, weights = labelled = weigh(table, targets, weights, plan.roles.weight)
    if len(table) < MIN_ROWS:
        raise UserError(f"Fitting needs at least {MIN_ROWS} rows, not {len(table)}. Add rows.")
    plan.roles.own_points(table)
    plan.limits.check(table, targets)
    spec, roles, encoder = plan.spec, plan.roles, fit_encoder(table, plan)
    inputs = encoder.encode(table).inputs
    derived, near = derived_features(encoder, roles.around), plan.calibration != "none"
    known_by = identifying(encoder, inputs.features), identifying(encoder, inputs.categorical)
    repeats = find_repeats(*known_by, targets, derived, near=near)
    splitter, counts, reserved = roles.splitter(table, repeats.units), repeats.counts, None
    if plan.calibration == "split" or (plan.calibration == "auto" and _suits_split(plan, splitter)):
        held = _reserve(plan, splitter, repeats)
        parts, splitter = parts_of(splitter.take(held), spec.seed), splitter.take(~held)
        counts, reserved = None if counts is None else counts[held], labelled.take(held)
        table, targets, weights = labelled.take(~held)
        # The guarantee needs the calibration rows to be as new to the model as later rows.
        encoder = fit_encoder(table, plan)
        inputs = encoder.encode(table).inputs
    num_folds = plan.num_folds or get_learner(spec.method, spec.inputs).num_folds(spec, len(table))
    folds = splitter.folds(num_folds, spec.seed)
    if reserved is None:
        parts = folds * min(NUM_PARTS, folds.max() + 1) // (folds.max() + 1)
    independent = not (roles.subject or roles.time or repeats.are_many or plan.num_folds)
    learned = targets if (centres := roles.own_points(table)) is None else targets - centres
    weights = None if weights is None else weights / weights.mean()
    rows = Rows(inputs, learned, weights, folds, independent)
    support = fit_support(targets)._replace(at_most=limits.at_most, at_least=limits.at_least)
    return Prepared(
        plan, encoder, table, targets, rows, support, reserved, parts, counts, repeats, split
    )


def fit_all(prepared: Sequence[Prepared], *, kept: bool = True, **how: Any) -> list[Built]:
    """Fits one learner on all of these at once.

    Args:
      kept: false for models that will be neither stored nor reported on, which saves some work.
      **how: `progress` and `resume`; see `Learner.fit`.
    """
    spec = prepared[0].plan.spec
    fitted = get_learner(spec.method, spec.inputs).fit([p.job(kept) for p in prepared], **how)
    return [build(*pair, kept) for pair in zip(prepared, fitted, strict=True)]


def fit(prepared: Prepared, **how: Any) -> tuple[Model, HeldOut | None]:
    """The model, and the held-out rows by which it can be judged, if there are any."""
    return fit_all([prepared], **how)[0][:2]


def build(prepared: Prepared, fitted: Fitted, kept: bool = True) -> Built:
    """Puts the calibration chain behind a fitted learner, and fits it."""
    plan, table = prepared.plan, prepared.table
    model, held_out, rehearsed = _uncalibrated(prepared, fitted, kept), None, None
    is_calibrated = plan.calibration != "none"
    if is_calibrated and schema_of(model.encoder) is not None:
        model, rehearsed = _rehearsed(model, prepared, fitted)
    if prepared.reserved is not None:
        if rehearsed is not None:
            model = calibrated_on(model, rehearsed.batch, "split")
        batch = batch_of(model, *prepared.reserved, prepared.counts)
        held_out = HeldOut(prepared.reserved.table, batch, prepared.parts, rehearsed)
    elif fitted.held_out is not None:
        batch = rehearsed.batch if rehearsed else _training_batch(model, prepared, fitted.held_out)
        held_out = HeldOut(table, batch, prepared.parts, rehearsed)
    if held_out is not None and is_calibrated:
        model = calibrated_on(model, held_out.batch, "split" if prepared.reserved else "cross")
    if kept:
        model = with_background(model, table, prepared.rows.inputs.features, prepared.targets)
        model = with_summary(model, held_out)
    return Built(model, held_out, fitted)


def _uncalibrated(prepared: Prepared, fitted: Fitted, kept: bool) -> Model:
    plan, rows, floor = prepared.plan, prepared.rows, 1.0
    if fitted.held_out is not None:
        floor = floor_of(fitted.held_out)
    elif kept or plan.calibration != "none":
        some = slice(None, None, -(-len(rows) // _ROWS_FOR_FLOOR))
        floor = floor_of(fitted.predictor.predict(rows.inputs.take(some)))
    features = identifying(prepared.encoder, rows.inputs.features)
    hashes = np.sort(hash_rows(features, prepared.targets)) if kept else np.empty(0)
    by_chance = float(prepared.repeats.by_chance.mean())
    training = TrainingHashes(hashes, plan.roles.subject_hashes(prepared.table), by_chance)
    model = uncalibrated_model(plan, prepared.encoder, fitted.predictor, floor, prepared.support)
    return dataclasses.replace(model, history=History(training))


def _training_batch(model: Model, prepared: Prepared, forecast: Forecast) -> Batch:
    """The training rows, of which none is later or of a new subject, though some have gaps."""
    table, counts = prepared.table, None if prepared.reserved else prepared.counts
    forecast, conditions = around(forecast, model.roles.own_points(table)), model.conditions(table)
    return Batch(forecast, prepared.targets, conditions, prepared.rows.weights, counts, ())


def _rehearsed(model: Model, prepared: Prepared, fitted: Fitted) -> tuple[Model, Rehearsed]:
    """The model with the time, the subjects and the trend that the rehearsals found."""
    table, rows, roles, schema = (
        prepared.table,
        prepared.rows,
        model.roles,
        schema_of(model.encoder),
    )
    assert schema is not None
    # Split calibration's rows may touch nothing here, even if that leaves only fitted ones.
    forecast = fitted.held_out or fitted.predictor.predict(rows.inputs)
    first = model.calibrator.step(LearnSupport)
    support = first.support if roles.around is None else Support()
    rising = dataclasses.replace(forecast.rising(first.floor), support=support)
    encoded = model.encoder.encode(table)
    findings = rehearse(Stage(table, schema, roles, encoded, rows, fitted.predictor, rising))
    if findings.time is not None:
        wider = without_passing_limits(prepared.support, prepared.targets, findings.time)
        if wider[:2] != prepared.support[:2]:
            prepared = prepared._replace(support=wider)
            return _rehearsed(_uncalibrated(prepared, fitted, kept=True), prepared, fitted)
    batch = _training_batch(model, prepared, forecast)
    centres = roles.own_points(table)
    rehearsals = tuple(
        it._replace(forecast=around(it.forecast, None if centres is None else centres[it.rows]))
        for it in findings.rehearsals
    )
    batch = dataclasses.replace(batch, rehearsals=rehearsals)
    return _with_findings(model, findings), Rehearsed(table, batch, findings)


def _with_findings(model: Model, findings: Findings) -> Model:
    calibrator = model.calibrator
    if (forward := findings.forward) is not None:
        calibrator = calibrator.replacing(forward.trend, WidenAhead(forward.trend.start))
    return dataclasses.replace(model, structure=findings.structure, calibrator=calibrator)


def _spelled_as_in(table: Table, roles: Roles) -> Roles:
    named = {
        role: getattr(roles, role) for role in ("group", "subject", "time", "weight", "around")
    }
    found = {
        role: table.require(name, f"--{role}") for role, name in named.items() if name is not None
    }
    ids = tuple(dict.fromkeys(table.require(name, "--id") for name in roles.ids))
    target = None if roles.target is None else table.find(roles.target) or roles.target
    if target in (*ids, *found.values()):
        raise UserError(
            f"{quote(str(target))} is the target, which new rows will not have. "
            "Give --id, --group, --subject, --time, --weight and --around other columns."
        )
    return dataclasses.replace(roles, target=target, ids=ids, **found)


def _suits_split(plan: Plan, splitter: Splitter) -> bool:
    """Never with a time, since the model would not learn from the latest rows."""
    if plan.num_folds or plan.roles.time:
        return False
    spec, units = plan.spec, len(np.unique(splitter.units))
    has_enough = plan.calibration_share * units >= rows_needed(spec.alpha)
    return has_enough and get_learner(spec.method, spec.inputs).prefers_split(units)


def _reserve(plan: Plan, splitter: Splitter, repeats: Repeats) -> np.ndarray:
    repeats.check_enough(plan.spec.alpha)
    needed = rows_needed(plan.spec.alpha)
    wanted = max(math.ceil(plan.calibration_share * repeats.num_units), needed)
    held = splitter.hold_out(wanted, plan.spec.seed, repeats.counts)
    if (~held).sum() < MIN_ROWS:
        raise UserError(
            f"Split calibration takes {max(held.sum(), wanted):,} rows (at least {needed:,} at "
            f"this alpha) and training at least {MIN_ROWS}, but there are {len(held):,}. "
            "Add rows, or use cross calibration."
        )
    return held
