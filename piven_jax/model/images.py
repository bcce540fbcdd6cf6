"""From a table that names images to rows that are ready to train on."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from piven_jax.data.images.files import ImageFiles
from piven_jax.data.tables.cells import quote
from piven_jax.data.tables.schema import Schema, fit_schema
from piven_jax.data.tables.table import Table
from piven_jax.learners import image_recipe
from piven_jax.learners.contract import Spec, merged
from piven_jax.learners.registry import resolve
from piven_jax.model import fitting
from piven_jax.model.encoders import Encoder, columns_of, schema_of
from piven_jax.model.fitting import Plan, Prepared

_FEWEST_SUBJECTS, _MOST_IMAGES_A_SUBJECT = 20, 20


def image_spec(method: str, options: Mapping[str, Any], **common: Any) -> Spec:
    """The default recipe, overruled by `options`. "auto" stands for the recipe's method."""
    method = image_recipe.METHOD if method == "auto" else method
    options = merged(image_recipe.OPTIONS, options)
    return resolve([method], options, tuned=image_recipe.TUNED, inputs="images", **common)[0]


def table_schema(encoder: Encoder) -> Schema | None:
    """The columns of the table that a model takes, whether or not one of them names images."""
    if not isinstance(encoder, ImageFiles):
        return schema_of(encoder)
    alone = pd.DataFrame({encoder.column: ["a name"]})
    return encoder.others or fit_schema(alone, ignore={encoder.column: "images"}, allow_empty=True)


def image_column(encoder: Encoder) -> str | None:
    """The column of file names, if it is an encoder of images."""
    return encoder.column if isinstance(encoder, ImageFiles) else None


def prepare_images(
    table: Table,
    targets: np.ndarray,
    plan: Plan,
    column: str,
    folder: Path = Path(),
    **more: Any,
) -> Prepared:
    """As `fitting.prepare`. `column` names each row's image, relative to `folder`."""
    column = table.require(column, "--image")
    files = ImageFiles(column, tuple(plan.spec.options["data"]["size"])).under(folder)
    plan = _with_roles(plan, ids=(column, *plan.roles.ids))
    if plan.roles.subject is None and (subject := _likely_subject(table, plan)):
        plan = _with_roles(plan, subject=subject)
        table = table.noting(
            f"Column {quote(subject)} has a few images for each of many labels, so it is taken for "
            "the subject, and held out whole. To learn from it instead, name it as categorical."
        )

    def fit_encoder(table: Table, plan: Plan) -> ImageFiles:
        return dataclasses.replace(files, others=schema_of(fitting.table_encoder(table, plan)))

    return fitting.prepare(table, targets, plan, fit_encoder=fit_encoder, **more)


def _with_roles(plan: Plan, **roles: Any) -> Plan:
    return dataclasses.replace(plan, roles=dataclasses.replace(plan.roles, **roles))


def _likely_subject(table: Table, plan: Plan) -> str | None:
    """The category with the fewest small levels. A network would recognise each in the pixels."""
    named = {table.find(name) for name in (*plan.categorical, plan.roles.group or "")}
    learned = columns_of(fitting.table_encoder(table, plan))
    counts = {
        column.name: len(set(table.labels(column.name)))
        for column in learned
        if column.name not in named and list(column.features.values()) == [True]
    }
    least = max(_FEWEST_SUBJECTS, len(table) / _MOST_IMAGES_A_SUBJECT)
    many = [name for name, count in counts.items() if count >= least]
    return min(many, key=counts.__getitem__, default=None)
