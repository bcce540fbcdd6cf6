"""A benchmark's images: the dataset, and its splits."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from piven_jax.data.images import builders
from piven_jax.data.images.listings import FolderLabels
from piven_jax.data.images.prepared import ImageSet, prepare
from piven_jax.data.tables.options import ReadOptions
from piven_jax.errors import UserError, check_at_least, unknown
from piven_jax.folds import assign_folds, hold_out, subject_units

_FOLD_SEED = 0  # not the run's, so that any two runs are tested on the same images


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """The `data` section of a config. The last five fields are for a user's own folder.

    Attributes:
      size, views: the learner's, which checks them.
      num_folds: split k tests on fold k, unless the owners have a test set.
      validation_share: of the images that are not tested.
      shared_validation: set the same validation subjects aside for all splits and never test
        them, so that settings may be chosen on them.
    """

    size: tuple[int, int]
    num_folds: int = 5
    validation_share: float = 0.2
    shared_validation: bool = False
    views: int = 0
    skip_unreadable: bool = False
    labels: str | None = None
    folder: str | None = None
    file_column: str = "file"
    target_column: str = "target"
    subject_column: str | None = None

    def __post_init__(self) -> None:
        check_at_least("data.num_folds", self.num_folds, 2)
        if not 0 < self.validation_share < 1:
            raise UserError("data.validation_share must lie between 0 and 1, such as 0.2.")


class Split(NamedTuple):
    """Positions in the dataset. No subject is in two of them."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def open_dataset(
    name: str, data: DataSettings, options: ReadOptions, note: Callable[[str], Any]
) -> ImageSet:
    """Prepares the dataset if the cache lacks it. That reads and checks every image."""
    if name != "folder":
        if name not in builders.PUBLIC:
            raise unknown("dataset", name, [*builders.PUBLIC, "folder"])
        if data.labels or data.folder:
            raise UserError(f"{name} has its own labels. For yours, use --config=images:folder.")
        return prepare(builders.PUBLIC[name](data.size, data.skip_unreadable))
    if not data.labels:
        raise UserError(
            "Name the table of file names and targets with --config.data.labels=labels.csv."
        )
    source = FolderLabels(
        Path(data.labels).expanduser(),
        Path(data.folder).expanduser() if data.folder else None,
        data.file_column,
        data.target_column,
        data.subject_column,
        options,
    )
    return prepare(builders.OwnImages(source, data.size, data.skip_unreadable, note))


def make_splits(images: ImageSet, data: DataSettings, count: int) -> list[Split]:
    """The first `count` splits."""
    units = subject_units(images.units())
    everything = np.arange(len(units))

    def check_enough(positions: np.ndarray, least: int) -> np.ndarray:
        if len(np.unique(units[positions])) < least:
            raise UserError(
                f"{len(np.unique(units))} different subjects are too few, or too uneven in size, "
                "to train, validate and test on. Add images, or lower data.num_folds."
            )
        return positions

    def validation_among(positions: np.ndarray, split: int) -> np.ndarray:
        wanted = max(1, round(data.validation_share * len(check_enough(positions, 2))))
        return positions[hold_out(units[positions], wanted, _FOLD_SEED + 1 + split)]

    shared = validation_among(everything[~images.is_test], 0) if data.shared_validation else None
    if images.is_test.any():
        tests = [everything[images.is_test]] * count
    elif count > data.num_folds:
        raise UserError(f"num_splits must be at most data.num_folds, which is {data.num_folds}.")
    else:
        pool = everything if shared is None else np.setdiff1d(everything, shared)
        folds = assign_folds(units[check_enough(pool, 2)], data.num_folds, _FOLD_SEED)
        tests = [check_enough(pool[folds == split], 1) for split in range(count)]
    splits = []
    for split, test in enumerate(tests):
        rest = np.setdiff1d(everything, test)
        validation = validation_among(rest, split) if shared is None else shared
        # Label files are often sorted by target, and PIVEN's loss on a batch needs a fair sample.
        shuffled = np.random.default_rng(_FOLD_SEED).permutation(validation)
        splits.append(Split(check_enough(np.setdiff1d(rest, validation), 2), shuffled, test))
    return splits
