"""Fits a model on a user's file, and leaves it in a folder with a report."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from piven_jax import conformal
from piven_jax.commands.publishing import check_groups, publish
from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.options import ReadOptions
from piven_jax.data.tables.reading import read_table
from piven_jax.data.tables.schema import read_target
from piven_jax.data.tables.table import Table
from piven_jax.learners.predictors import Learner
from piven_jax.messages import say, tell
from piven_jax.model import fitting, saving
from piven_jax.model.fitting import Plan, Prepared
from piven_jax.model.model import Model
from piven_jax.reports.model_page import columns_table


def learner_from(config: ConfigDict) -> Learner:
    """The learner that a config like `configs.fit`'s describes."""
    fields = config.to_dict()
    fields.pop("num_folds", None)
    forest = fields.pop("forest", {})
    given = {name: value for name, value in (fields | forest).items() if value not in (None, {})}
    common = {n: given.pop(n) for n in ("method", "alpha", "quality", "seed") if n in given}
    return Learner(**common, options=given)


def _names(table: Table, given: Sequence[str]) -> tuple[str, ...]:
    """Splits "a,b" into two names, unless a column is called that."""
    lists = ([text] if table.find(text) is not None else text.split(",") for text in given)
    return tuple(name for names in lists for name in names if name.strip())


def _with_found_id(prepared: Prepared) -> Prepared:
    """Without --id, a column that was set aside and tells all rows apart is taken for it."""
    plan, table = prepared.plan, prepared.table
    if plan.roles.ids:
        return prepared
    chosen = {plan.roles.subject, *map(table.find, plan.drop)}
    for name in prepared.schema.unused:
        if name not in chosen and len(set(table.text(name)) - {""}) == len(table):
            plan = dataclasses.replace(plan, roles=dataclasses.replace(plan.roles, ids=(name,)))
            note = f"Column {quote(name)} is carried to predictions as the id. --id picks another."
            return prepared._replace(plan=plan, notes=[*prepared.notes, note])
    return prepared


def run(
    data: Path,
    folder: Path,
    plan: Plan,
    *,
    options: ReadOptions | None = None,
    overwrite: bool = False,
) -> Model:
    """Fits `plan`, whose roles name the target. Its lists of columns may hold "a,b"."""
    saving.check_destination(folder, overwrite)
    table, targets = read_target(
        read_table(data, options), str(plan.roles.target), min_rows=fitting.MIN_ROWS
    )
    if plan.calibration != "none":
        conformal.check_enough_rows(len(table), plan.learner.alpha)
    check_groups(table, plan.roles.group)
    plan = dataclasses.replace(
        plan,
        roles=dataclasses.replace(plan.roles, ids=_names(table, plan.roles.ids)),
        drop=_names(table, plan.drop),
        categorical=_names(table, plan.categorical),
        numeric=_names(table, plan.numeric),
    )
    prepared = _with_found_id(fitting.prepare(table, targets, plan))
    source = f"{len(table):,} rows of {data.name}"
    say(f"Read {source}.\n\n{columns_table(prepared.schema.describe()).text()}\n")
    tell(prepared.notes, prepared.warnings)
    model, held_out = fitting.fit(prepared, progress=True)
    publish(
        folder,
        model,
        held_out,
        source=f"Fitted on {source}",
        notes=prepared.notes,
        warnings=prepared.warnings,
        overwrite=overwrite,
    )
    return model
