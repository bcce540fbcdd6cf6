"""What a user should be told about their rows, before and after the wait for a fit."""

import numpy as np

from piven_jax.core.errors import alpha_doubts
from piven_jax.core.score_distributions import rows_needed
from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.leaks import find_leaks
from piven_jax.data.tables.table import list_names
from piven_jax.model.calibrating import HeldOut
from piven_jax.model.fitting import Plan, Prepared
from piven_jax.model.images import table_schema
from piven_jax.model.judging.around import in_sample_sign, off_target_sign
from piven_jax.model.model import Model
from piven_jax.validation.hashes import hash_labels
from piven_jax.validation.repeats import Repeats


def review(prepared: Prepared) -> tuple[list[str], list[str]]:
    """Notes and warnings about the training rows."""
    table, schema, roles = prepared.table, table_schema(prepared.encoder), prepared.plan.roles
    features, targets = prepared.rows.inputs.features, prepared.targets
    notes, warnings = _review_repeats(prepared.repeats, prepared.plan)
    notes = [*table.notes, *notes]
    if prepared.reserved and prepared.plan.calibration == "auto":
        notes.append(
            f"{len(prepared.reserved.targets):,} rows are held out to calibrate one network. "
            "Cross calibration would train on them too, but five networks would share the time."
        )
    warnings += [*alpha_doubts(prepared.plan.spec.alpha), *_target_warnings(targets)]
    if schema is not None and schema.columns:
        notes, warnings = [*notes, *schema.notes], [*schema.warnings, *warnings]
        ours = np.array([name != roles.around for name in schema.feature_names], bool)
        names = [name for name in schema.feature_names if name != roles.around]
        features = features[:, : len(ours)]  # An image's checksum follows them.
        others = features if ours.all() else features[:, ours]
        warnings += find_leaks(others, schema.categorical[ours], names, targets)
    centres = roles.own_points(table)
    if centres is not None and (sign := off_target_sign(centres, targets)):
        warnings.append(
            f"The predictions in {quote(str(roles.around))} {sign}. They stay the points, so check "
            "that they are in the target's unit, and are not its logarithm."
        )
    elif centres is not None and (sign := in_sample_sign(prepared.rows.inputs, centres, targets)):
        warnings.append(
            f"The predictions in {quote(str(roles.around))} look as if their model was trained on "
            f"these rows: {sign}. The intervals would then be too narrow. Give held-out "
            "predictions, such as those of scikit-learn's cross_val_predict."
        )
    return notes, warnings


def findings(held_out: HeldOut | None) -> list[str]:
    """A note on the order in time and the subjects that the fit found, if there are any."""
    note = held_out and held_out.rehearsed and held_out.rehearsed.findings.note
    return [note] if note else []


def calibration_warnings(model: Model, held_out: HeldOut | None) -> list[str]:
    """What keeps the calibration from being all that it could be."""
    conformal, roles, needed = model.conformal, model.roles, rows_needed(model.alpha)
    if model.calibrated_by == "none" or held_out is None:
        return []
    warnings = []
    if (rows := conformal.overall.num_rows) < needed:
        warnings.append(
            f"Intervals at alpha {model.alpha:g} need {needed} calibration rows, and there are "
            f"{rows}. Until it is calibrated on more, this model refuses them."
        )
        if held_out.weights is not None and len(held_out.targets) >= needed:
            warnings[-1] += (
                f" The weights are so uneven that {len(held_out.targets):,} rows count as {rows}: "
                "capping the largest would help."
            )
    labels = roles.groups(held_out.table)
    groups = [] if labels is None else sorted(set(labels))
    known = zip(groups, map(conformal.by_group.get, hash_labels(groups).tolist()), strict=True)
    if small := [name for name, scores in known if scores and scores.num_rows < needed]:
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


def _review_repeats(repeats: Repeats, plan: Plan) -> tuple[list[str], list[str]]:
    notes, warnings, roles = [], [], plan.roles
    if repeats.twins.any():
        kind = "Repeats" if (repeats.twins & ~repeats.copies).any() else "Copies"
        treatment = (
            f"{kind} are held out together, as they would flatter the model, and count once."
        )
        if roles.subject or roles.time:
            treatment = f"Rows are held out by {'subject' if roles.subject else 'time'} alone."
        notes.append(f"{repeats.describe()} {treatment}")
        if repeats.are_many and not roles.subject:
            warnings.append(
                f"{repeats.twins.mean():.0%} of the rows repeat another by more than chance, so "
                "the intervals are made for rows that are no repeat of a training row."
            )
    if by_chance := int(repeats.by_chance.sum()):
        notes.append(
            f"{by_chance:,} rows repeat another as if by chance, and count as separate "
            "observations. If they are copies, drop them or give them one subject."
        )
    return notes, warnings


def _target_warnings(targets: np.ndarray) -> list[str]:
    if np.ptp(targets):
        return []
    return [f"The target is {targets[0]:.7g} in every row, so there is nothing to learn."]
