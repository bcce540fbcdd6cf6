"""What the networks take: images or a frozen backbone's stored features."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from piven_jax.data.images.feature_cache import cached_features
from piven_jax.data.images.files import Images
from piven_jax.data.images.pipeline import Source
from piven_jax.learners.contract import Job
from piven_jax.learners.image_recipe import usual_views
from piven_jax.neural import distributed
from piven_jax.neural.training.image_programs import Programs
from piven_jax.neural.training.quantisation import quantised_shape

_MOST_IMAGES, _MOST_PIXELS = 16, 2**18  # in a batch, whose maps take memory


def _features(
    programs: Programs, images: np.ndarray, checksums: np.ndarray, view: int
) -> jax.Array:
    """An image's pixels seed its views, so they are the same in any batch, and in prediction."""
    return programs.features(images, view, checksums) if view else programs.features(images)


def view_source(programs: Programs, images: Images, stored: Source | None, view: int) -> Source:
    """One view of `images`, by row, since rows may share an image and differ in their columns."""

    def read(rows: np.ndarray, _: np.ndarray) -> np.ndarray:
        positions = images.positions[rows]
        if stored is not None and view < stored.views:
            return stored.read(positions, np.full(len(rows), view))
        if not view:
            return images.read(positions)
        return np.asarray(
            _features(programs, images.read(positions), images.checksums[positions], view)
        )

    return Source(read)


def make_sources(programs: Programs, job: Job, views: int | None) -> tuple[Source, Source]:
    """What to train on and what to validate on: stored features wherever they would not change."""
    blueprint, images = programs.blueprint, job.rows.inputs.images
    design, augmentation = blueprint.network.architecture, blueprint.augmentation
    pixels, positions = Source(lambda at, views: images.read(at)), np.arange(len(images.checksums))
    if not design.frozen:
        return pixels, pixels
    shape = quantised_shape(design.map_shape(blueprint.size))
    if not augmentation.changes_images:
        views = 1
    elif views is None:
        # Blocks that are fine-tuned need fresh views, and cost far more than those before them.
        views = 0 if design.fine_tune else usual_views(len(positions), shape[0] * shape[1])
    if not views:
        if job.validation is None:
            return pixels, pixels
        positions = np.sort(job.validation.inputs.images.positions)

    def compute(positions: np.ndarray, views: list[int]) -> Iterator[np.ndarray]:
        count = min(max(_MOST_PIXELS // math.prod(blueprint.size), 1), _MOST_IMAGES)
        pieces = np.split(positions, range(count, len(positions), count))
        padded = [np.resize(some, count) for some in pieces]
        batches = [(images.read(some), images.checksums[some]) for some in padded]
        for view in views:
            # One at a time, since a CPU would start them all and hold all their maps.
            parts = [np.asarray(_features(programs, *batch, view)) for batch in batches]
            yield np.concatenate(parts)[: len(positions)]

    def identity(view: int) -> object:
        collection = blueprint.size, images.checksums.tobytes()
        return collection, programs.backbone_identity, view and (view, augmentation)

    stored = cached_features(
        compute,
        identity=identity,
        positions=positions,
        views=views or 1,
        shape=shape,
        progress=distributed.is_writer(),
    )
    return stored if views else pixels, stored
