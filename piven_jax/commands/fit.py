"""Fits a model on a user's file, and leaves it in a folder with a report."""

import dataclasses
from pathlib import Path

from piven_jax.commands.publishing import check_groups, publish
from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.options import ReadOptions
from piven_jax.data.tables.reading import read_table
from piven_jax.data.tables.schema import read_target
from piven_jax.messages import say, tell
from piven_jax.model import diagnostics, fitting, saving
from piven_jax.model.fitting import Plan, Prepared
from piven_jax.model.model import Model
from piven_jax.order_statistics import check_enough_rows
from piven_jax.reports.model_page import columns_table


def _found_id(prepared: Prepared) -> str | None:
    """Without --id, a column that was set aside and tells all rows apart is taken for it."""
    plan, table = prepared.plan, prepared.table
    chosen = {plan.roles.subject, plan.roles.weight, *map(table.find, plan.drop)}
    for name in () if plan.roles.ids else getattr(prepared.encoder, "unused", ()):
        if name not in chosen and len(set(table.text(name)) - {""}) == len(table):
            return name
    return None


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
        check_enough_rows(len(table), plan.spec.alpha)
    check_groups(table, plan.roles.group)
    plan = dataclasses.replace(
        plan,
        roles=dataclasses.replace(plan.roles, ids=table.split_names(plan.roles.ids)),
        drop=table.split_names(plan.drop),
        categorical=table.split_names(plan.categorical),
        numeric=table.split_names(plan.numeric),
        text=table.split_names(plan.text),
    )
    prepared = fitting.prepare(table, targets, plan)
    notes, warnings = diagnostics.review(prepared)
    if (name := _found_id(prepared)) is not None:
        roles = dataclasses.replace(prepared.plan.roles, ids=(name,))
        prepared = prepared._replace(plan=dataclasses.replace(prepared.plan, roles=roles))
        notes.append(
            f"Column {quote(name)} is carried to predictions as the id. --id picks another."
        )
    source = f"{len(table):,} rows of {data.name}"
    say(f"Read {source}.\n\n{columns_table(prepared.encoder.describe()).text()}\n")
    tell(notes, warnings)
    model, held_out = fitting.fit(prepared, progress=True)
    publish(
        folder,
        model,
        held_out,
        source=f"Fitted on {source}",
        notes=notes,
        warnings=warnings,
        overwrite=overwrite,
    )
    return model
