"""A run's images: the dataset, its splits, and the sources that its network reads."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from piven_jax.data.images import builders
from piven_jax.data.images.feature_cache import cached_features
from piven_jax.data.images.listings import FolderLabels
from piven_jax.data.images.pipeline import Source
from piven_jax.data.images.prepared import ImageSet, prepare
from piven_jax.data.tables.options import ReadOptions
from piven_jax.errors import UserError, unknown
from piven_jax.experiments.image_settings import DataSettings
from piven_jax.folds import assign_folds, hold_out, subject_units
from piven_jax.neural import distributed
from piven_jax.neural.training.image_programs import Programs

_FOLD_SEED = 0  # not the run's, so that any two runs are tested on the same images
_FEATURE_BATCH = 16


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
    """The first `count` splits. Copies of an image that has no subject stay together too."""
    named = zip(images.subjects, images.checksums, strict=True)
    units = subject_units(np.array([name or f"pixels {crc}" for name, crc in named], object))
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


def weights_checksum(variables: Any) -> int:
    """Of a backbone's pretrained weights, wherever they came from."""
    each = [zlib.crc32(array) for array in jax.tree.leaves(variables)]
    return zlib.crc32(np.array(each, np.uint32).data)


def make_sources(
    programs: Programs, images: ImageSet, data: DataSettings, split: Split, checksum: int
) -> tuple[Source, Source]:
    """What to train on and what to evaluate on: stored features wherever they would not change."""
    design, augmentation = programs.plan.network.architecture, programs.plan.augmentation
    pixels = Source(lambda positions, views: images.read(positions))
    if not design.frozen:
        return pixels, pixels

    def compute(positions: np.ndarray, view: int) -> np.ndarray:
        parts = []
        for some in np.split(positions, range(_FEATURE_BATCH, len(positions), _FEATURE_BATCH)):
            key = jax.random.fold_in(jax.random.key(view), some[0]) if view else None
            maps = programs.features(key, images.read(np.resize(some, _FEATURE_BATCH)))
            parts.append(np.asarray(maps)[: len(some)])
        return np.concatenate(parts)

    def identity(view: int) -> object:
        backbone = design.backbone, design.stages, design.bfloat16, checksum
        return images.digest, backbone, jax.default_backend(), view and (view, augmentation)

    views = data.views if augmentation.changes_images else 1
    held_out = np.union1d(split.validation, split.test)
    stored = cached_features(
        compute,
        identity=identity,
        positions=np.arange(len(images.targets)) if views else held_out,
        views=views or 1,
        shape=design.map_shape(data.size),
        progress=distributed.is_writer(),
    )
    return stored if views else pixels, stored
