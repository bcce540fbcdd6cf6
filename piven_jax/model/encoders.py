"""What turns a user's rows into a learner's inputs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from piven_jax.data.images.files import CHECKSUM_FEATURES, ImageFiles
from piven_jax.data.tables.columns import Column
from piven_jax.data.tables.schema import Encoded, Schema
from piven_jax.data.tables.table import Table, as_table


class Encoder(Protocol):
    """Fitted on the training rows alone. A table's is its `Schema`."""

    def align(self, data: Any) -> Table:
        """New rows under the training table's names."""

    def encode(self, data: Any) -> Encoded:
        """The inputs of aligned rows, with flags and notes."""

    def describe(self) -> dict[str, str]:
        """Each column's treatment in words."""

    def to_json(self) -> dict[str, Any]:
        """What a model folder stores. Its "kind", by default "table", is a key of `ENCODERS`."""


class PlainNumbers(NamedTuple):
    """A benchmark's features, which are all numbers and are learned exactly as they stand."""

    def align(self, data: Any) -> Table:
        """The rows as a table."""
        return as_table(data)

    def encode(self, data: Any) -> Encoded:
        """The rows themselves."""
        features = np.ascontiguousarray(as_table(data).frame)
        return Encoded(features, np.zeros(features.shape[1], bool), {}, ())

    def describe(self) -> dict[str, str]:
        """Nothing is decided about any column."""
        return {}

    def to_json(self) -> dict[str, Any]:
        """Its kind alone."""
        return {"kind": "numbers"}


def schema_of(encoder: Encoder) -> Schema | None:
    """The user's columns, if they are all that the model learns from."""
    return encoder if isinstance(encoder, Schema) else None


def columns_of(encoder: Encoder) -> tuple[Column, ...]:
    """The user's columns that it learns from, besides any images. Their features come first."""
    return encoder.columns if isinstance(encoder, Schema | ImageFiles) else ()


def identifying(encoder: Encoder, features: np.ndarray) -> np.ndarray:
    """The features that a row is known by. A network remembers a picture, whatever is beside it."""
    return features[..., -CHECKSUM_FEATURES:] if isinstance(encoder, ImageFiles) else features


def derived_features(encoder: Encoder, around: str | None) -> np.ndarray:
    """Among the `identifying` features, the places of those that follow from others.

    They are those after each column's first, such as a date's weekday, and the user's predictions.
    """
    columns = encoder.columns if isinstance(encoder, Schema) else ()
    around = around if len(columns) > 1 else None
    return np.flatnonzero(
        [part > 0 or it.name == around for it in columns for part in range(len(it.features))]
    )


ENCODERS: dict[str, Callable[[Mapping[str, Any]], Encoder]] = {
    "table": Schema.from_json,
    "images": ImageFiles.from_json,
    "numbers": lambda stored: PlainNumbers(),
}
