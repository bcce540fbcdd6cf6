"""A trained ensemble for images: its intervals, and `model.npz`, which holds it whole."""

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from piven_jax.errors import UserError
from piven_jax.files import atomic_path, flatten
from piven_jax.intervals import Interval
from piven_jax.neural.training.image_programs import Programs
from piven_jax.neural.training.streaming import Examples, evaluate
from piven_jax.scaling import Scaler

FORMAT_VERSION = 1
FILE_NAME = "model.npz"


class ImageModel(NamedTuple):
    """One split's ensemble.

    Attributes:
      members: the Flax variables of the members that did not diverge, stacked.
      backbone: the variables of the frozen backbone that they share; empty if each has its own.
      scaler: of the targets.
    """

    members: dict[str, Any]
    backbone: dict[str, Any]
    scaler: Scaler

    def predict(
        self, programs: Programs, examples: Examples, aggregation: str, batch_size: int
    ) -> Interval:
        """The ensemble's interval for each example, in the target's units."""
        outputs, _ = evaluate(programs, self.members, examples, batch_size)
        merge, settings = programs.plan.method.aggregations[aggregation], programs.plan.settings
        interval = jax.jit(lambda outputs: merge(outputs, settings))(outputs)
        return interval.map(self.scaler.invert)


def save_model(workdir: Path, model: ImageModel) -> None:
    """Writes each array under its dotted name."""
    arrays = flatten(model._asdict() | {"scaler": model.scaler._asdict()})
    with atomic_path(workdir / FILE_NAME) as partial:
        np.savez(partial, format_version=FORMAT_VERSION, **arrays)


def load_model(workdir: Path) -> ImageModel:
    """What `save_model` wrote."""
    path = workdir / FILE_NAME
    tree: dict[str, Any] = {}
    try:
        with np.load(path) as stored:
            for name, array in stored.items():
                *parents, leaf = name.split(".")
                branch = tree
                for parent in parents:
                    branch = branch.setdefault(parent, {})
                branch[leaf] = array
        if (version := int(tree["format_version"])) <= FORMAT_VERSION:
            return ImageModel(tree["members"], tree.get("backbone", {}), Scaler(**tree["scaler"]))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is missing or damaged. Delete results.json beside it, and run the training "
            "command again: it writes both from the checkpoints."
        ) from error
    raise UserError(f"{path} has format version {version}. Upgrade piven-jax to open it.")
