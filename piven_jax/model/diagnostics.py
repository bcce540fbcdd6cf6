"""What a user should be told about their rows, before and after the wait for a fit."""

import numpy as np

from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.columns import DateColumn
from piven_jax.data.tables.inference import count_subjects
from piven_jax.data.tables.leaks import find_leaks
from piven_jax.data.tables.schema import Schema
from piven_jax.data.tables.table import Table, list_names
from piven_jax.errors import alpha_doubts
from piven_jax.folds import Repeats
from piven_jax.model.around import in_sample_sign
from piven_jax.model.fitting import Prepared
from piven_jax.model.model import HeldOut, Model
from piven_jax.model.roles import Roles
from piven_jax.order_statistics import rows_needed

_OUTLIER = 1000  # Times as far from the median as all but 1% of the targets.


def review(prepared: Prepared) -> tuple[list[str], list[str]]:
    """Notes and warnings about the training rows."""
    table, schema, roles = prepared.table, prepared.encoder, prepared.plan.roles
    features, targets = prepared.rows.inputs.features, prepared.targets
    notes = [*table.notes, *_repeat_notes(prepared.repeats, roles)]
    warnings = [*alpha_doubts(prepared.plan.spec.alpha), *_target_warnings(table, targets)]
    if prepared.reserved is not None:
        warnings = list(dict.fromkeys(warnings + _target_warnings(*prepared.reserved[:2])))
    if isinstance(schema, Schema):
        notes += _dependence_notes(table, schema, features, roles)
        warnings = [*schema.warnings, *warnings]
        ours = np.array([name != roles.around for name in schema.feature_names], bool)
        names = [name for name in schema.feature_names if name != roles.around]
        others = features if ours.all() else features[:, ours]
        warnings += find_leaks(others, schema.categorical[ours], names, targets)
    centres = roles.centres(table)
    if centres is not None and (sign := in_sample_sign(prepared.rows.inputs, centres, targets)):
        warnings.append(
            f"The predictions in {quote(str(roles.around))} look as if their model was trained on "
            f"these rows: {sign}. The intervals would then be too narrow. Give held-out "
            "predictions, such as those of scikit-learn's cross_val_predict."
        )
    return notes, warnings


def calibration_warnings(model: Model, held_out: HeldOut | None) -> list[str]:
    """What keeps the calibration from being all that it could be."""
    calibrator, roles, needed = model.calibrator, model.roles, rows_needed(model.alpha)
    if model.calibrated_by == "none" or held_out is None:
        return []
    warnings = []
    if (rows := calibrator.ruler().num_rows) < needed:
        warnings.append(
            f"Intervals at alpha {model.alpha:g} need {needed} calibration rows, and there are "
            f"{rows}. Until it is calibrated on more, this model refuses them."
        )
    groups = calibrator.by_group
    if small := [name for name in groups if calibrator.ruler(name).num_rows < needed]:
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
