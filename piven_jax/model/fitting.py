"""From a user's table to a `Model`: `prepare` is quick and finds the mistakes, `fit` trains."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from piven_jax import conformal
from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.columns import DateColumn
from piven_jax.data.tables.inference import count_subjects
from piven_jax.data.tables.leaks import find_leaks
from piven_jax.data.tables.schema import Schema, fit_schema
from piven_jax.data.tables.table import Table, list_names
from piven_jax.errors import UserError, alpha_doubts, check_at_least, unknown
from piven_jax.folds import Repeats, assign_folds, find_repeats, hash_rows, hold_out
from piven_jax.learners.predictors import Learner, Rows, predictor_type
from piven_jax.model.model import HeldOut, Limits, Model, Roles, Seen, parts_of

CALIBRATIONS = ("cross", "split", "none")
MIN_ROWS = 10
MAX_FOLDS = 100
_ROWS_FOR_FLOOR = 2000
_OUTLIER = 1000  # Times as far from the median as all but 1% of the targets.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that the user may choose about a fit.

    Attributes:
      calibration: one of `CALIBRATIONS`.
      calibration_share: of the rows, that "split" holds out.
      num_folds: None leaves it to the method.
      drop, categorical, numeric: columns whose treatment the user sets.
    """

    learner: Learner = dataclasses.field(default_factory=Learner)
    roles: Roles = dataclasses.field(default_factory=Roles)
    limits: Limits = dataclasses.field(default_factory=Limits)
    calibration: str = "cross"
    calibration_share: float = 0.2
    num_folds: int | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()

    def __post_init__(self) -> None:
        predictor_type(self.learner.method).check(self.learner)
        if self.calibration not in CALIBRATIONS:
            raise unknown("calibration", self.calibration, CALIBRATIONS)
        if not 0 < self.calibration_share < 1:
            raise UserError(
                f"calibration_share must lie between 0 and 1, not {self.calibration_share}."
            )
        if self.num_folds is not None:
            check_at_least("num_folds", self.num_folds, 2)
            if self.num_folds > MAX_FOLDS:
                raise UserError(f"num_folds must be at most {MAX_FOLDS}, not {self.num_folds}.")


class Prepared(NamedTuple):
    """A table that is ready to train on.

    Attributes:
      plan: with the columns named as the table spells them.
      table, rows: the training rows, as given and as encoded.
      reserved: for split calibration, the held-out table and its targets.
      parts: `HeldOut.parts` of those rows, or else of the training rows.
      notes, warnings: for the user, best before the wait.
    """

    plan: Plan
    schema: Schema
    table: Table
    rows: Rows
    reserved: tuple[Table, np.ndarray] | None
    parts: np.ndarray
    by_chance: float
    notes: list[str]
    warnings: list[str]


def prepare(
    table: Table, targets: np.ndarray, plan: Plan, *, allow_constant: bool = False
) -> Prepared:
    """Decides how to treat the columns and which rows to hold out.

    Args:
      targets: [n], finite.
      allow_constant: see `fit_schema`.
    """
    if len(table) < MIN_ROWS:
        raise UserError(f"Fitting needs at least {MIN_ROWS} rows, not {len(table)}. Add rows.")
    plan = dataclasses.replace(plan, roles=_spelled_as_in(table, plan.roles))
    plan.limits.check(table, targets)
    learner, roles = plan.learner, plan.roles
    schema = _fit_schema(table, plan, allow_constant)
    features = schema.encode(table).features
    repeats = find_repeats(features, targets)
    units, times = roles.units(table, repeats.units)
    notes = [*table.notes, *_repeat_notes(repeats, roles)]
    notes += _dependence_notes(table, schema, features, roles)
    warnings = [*alpha_doubts(learner.alpha), *_target_warnings(table, targets)]
    warnings += find_leaks(features, schema.categorical, schema.feature_names, targets)

    reserved, parts = None, parts_of(units, times, learner.seed)
    if plan.calibration == "split":
        held = _reserve(plan, units, times)
        parts = parts_of(units[held], None if times is None else times[held], learner.seed)
        reserved = table.take(held), targets[held]
        table, targets, units = table.take(~held), targets[~held], units[~held]
        times = None if times is None else times[~held]
        # The guarantee needs the calibration rows to be as new to the model as later rows.
        schema = _fit_schema(table, plan, allow_constant)
        features = schema.encode(table).features
    num_folds = plan.num_folds or predictor_type(learner.method).num_folds(learner, len(table))
    folds = assign_folds(units, num_folds, learner.seed, times)
    arbitrary = not (roles.subject or roles.time or repeats.together or plan.num_folds)
    rows = Rows(features, schema.categorical, targets, folds, arbitrary)
    warnings = [*schema.warnings, *warnings]
    by_chance = float(repeats.by_chance.mean())
    return Prepared(plan, schema, table, rows, reserved, parts, by_chance, notes, warnings)


def fit(prepared: Prepared, *, progress: bool = False) -> tuple[Model, HeldOut | None]:
    """The model, and the held-out rows by which it can be judged, if there are any."""
    plan, table, rows = prepared.plan, prepared.table, prepared.rows
    predictor, out_of_fold = predictor_type(plan.learner.method).fit(
        plan.learner, rows, cross=plan.calibration == "cross", progress=progress
    )
    held_out = None
    if out_of_fold is None:
        step = -(-len(table) // _ROWS_FOR_FLOOR)
        floor = conformal.side_floor(predictor.predict(rows.features[::step]))
    else:
        floor = conformal.side_floor(out_of_fold)
        held_out = HeldOut(table, conformal.ordered(out_of_fold), rows.targets, prepared.parts)
    hashes = np.sort(hash_rows(rows.features, rows.targets))
    seen = Seen(hashes, plan.roles.subject_hashes(table), prepared.by_chance)
    model = Model(prepared.schema, plan.roles, plan.limits, predictor, seen, floor)
    if prepared.reserved is not None:
        table, targets = prepared.reserved
        interval = model.uncalibrated(table, model.schema.encode(table).features)
        held_out = HeldOut(table, interval, targets, prepared.parts)
    if held_out is not None and plan.calibration != "none":
        model = model.calibrated_on(held_out, plan.calibration)
    return model, held_out


def calibration_warnings(model: Model, held_out: HeldOut | None) -> list[str]:
    """What keeps the calibration from being all that it could be."""
    calibration, roles, needed = model.calibration, model.roles, conformal.rows_needed(model.alpha)
    if calibration is None or held_out is None:
        return []
    warnings = []
    if len(calibration.scores) < needed:
        warnings.append(
            f"Intervals at alpha {model.alpha:g} need {needed} calibration rows, and there are "
            f"{len(calibration.scores)}. Until it is calibrated on more, this model refuses them."
        )
    groups = calibration.group_scores
    if small := [name for name, scores in groups.items() if len(scores) < needed]:
        warnings.append(
            f"{len(small):,} of {len(groups):,} groups ({list_names(small, 4)}) have under "
            f"{needed} calibration rows. They fall back on all rows' margin, and get a flag."
        )
    if 0 < (subjects := len(roles.subject_hashes(held_out.table))) < needed:
        warnings.append(
            f"The calibration rows come from only {subjects} subjects. Coverage for new subjects "
            f"is uncertain with fewer than {needed}."
        )
    return warnings


def _spelled_as_in(table: Table, roles: Roles) -> Roles:
    named = {role: getattr(roles, role) for role in ("group", "subject", "time")}
    found = {
        role: table.require(name, f"--{role}") for role, name in named.items() if name is not None
    }
    ids = tuple(dict.fromkeys(table.require(name, "--id") for name in roles.ids))
    target = None if roles.target is None else table.find(roles.target) or roles.target
    if target in (*ids, *found.values()):
        raise UserError(
            f"{quote(str(target))} is the target, which new rows will not have. "
            "Give --id, --group, --subject and --time other columns."
        )
    return dataclasses.replace(roles, target=target, ids=ids, **found)


def _fit_schema(table: Table, plan: Plan, allow_constant: bool) -> Schema:
    roles = plan.roles
    ignore = {table.require(name, "--drop"): "dropped" for name in plan.drop}
    if roles.subject is not None:
        ignore[roles.subject] = "the subject"
    return fit_schema(
        table,
        target=roles.target if roles.target in table.names else None,
        ignore=ignore | dict.fromkeys(roles.ids, "the id"),
        categorical=plan.categorical,
        numeric=plan.numeric,
        allow_constant=allow_constant,
    )


def _reserve(plan: Plan, units: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    needed = conformal.rows_needed(plan.learner.alpha)
    wanted = max(math.ceil(plan.calibration_share * len(units)), needed)
    held = hold_out(units, wanted, plan.learner.seed, times)
    if (~held).sum() < MIN_ROWS:
        raise UserError(
            f"Split calibration takes {max(held.sum(), wanted):,} rows (at least {needed:,} at "
            f"this alpha) and training at least {MIN_ROWS}, but there are {len(units):,}. "
            "Add rows, or use cross calibration."
        )
    return held


def _repeat_notes(repeats: Repeats, roles: Roles) -> list[str]:
    notes = []
    if copies := int(repeats.copies.sum()):
        if roles.subject or roles.time:
            treatment = f"Rows are held out by {'subject' if roles.subject else 'time'} alone."
        elif repeats.together:
            treatment = "Copies are held out together, as they would flatter the model."
        else:
            treatment = "Unless new rows will repeat these too, drop the copies, or coverage falls."
        notes.append(f"{copies:,} of {len(repeats.copies):,} rows have a copy. {treatment}")
    if by_chance := int(repeats.by_chance.sum()):
        notes.append(
            f"{by_chance:,} rows repeat another as if by chance, and count as separate "
            "observations. If they are copies, drop them or give them one subject."
        )
    return notes


def _dependence_notes(
    table: Table, schema: Schema, features: np.ndarray, roles: Roles
) -> list[str]:
    """Signs that rows are not independent, in which case shuffled folds flatter the model."""

    def asking(role: str, name: str) -> str:
        return f"pass {'--' * bool(table.source)}{role}={quote(name)}"

    notes: list[str] = []
    start = 0
    for column in schema.columns:
        if isinstance(column, DateColumn) and roles.time is None and not notes:
            steps = np.diff(features[:, start])
            if not ((steps > 0).any() and (steps < 0).any()) and np.count_nonzero(steps) > 1:
                notes.append(
                    f"The rows are in order of {quote(column.name)}. To predict later rows, "
                    f"{asking('time', column.name)}, or the intervals may be too narrow."
                )
        start += len(column.features)
    for name in table.names if roles.subject is None else ():
        if name not in (roles.target, roles.group) and (count := count_subjects(table, name)):
            notes.append(
                f"{len(table):,} rows share {count:,} values of {quote(name)}. To predict for new "
                f"ones, {asking('subject', name)}, or the intervals may be too narrow."
            )
            break
    return notes


def _target_warnings(table: Table, targets: np.ndarray) -> list[str]:
    if np.ptp(targets) == 0:
        return [f"The target is {targets[0]:.7g} in every row, so there is nothing to learn."]
    distances = np.abs(targets - np.median(targets))
    usual, row = np.quantile(distances, 0.99, method="lower"), int(distances.argmax())
    if 0 < _OUTLIER * usual < distances[row]:
        return [
            f"{table.where(row)}: the target {targets[row]:.7g} is an extreme outlier, which can "
            "widen every interval. If it is a mistake, fix it or drop the row."
        ]
    return []
