"""From an image config, or a workdir's record of one, to checked settings."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from piven_jax.errors import UserError, check_at_least, check_seed
from piven_jax.neural.methods import get_method
from piven_jax.neural.networks.image_network import Architecture, ImageNetwork
from piven_jax.neural.training.augmentation import Augmentation
from piven_jax.neural.training.image_programs import Plan
from piven_jax.neural.training.schedules import Schedule
from piven_jax.neural.training.streaming import Course

MOST_SIDE = 2048
MOST_VIEWS = 1000


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """The `data` section of a config. The last five fields are for a user's own folder.

    Attributes:
      size: the height and width to which every image is stretched.
      num_folds: split k tests on fold k, unless the owners have a test set.
      validation_share: of the images that are not tested.
      shared_validation: set the same validation subjects aside for all splits and never test
        them, so that settings may be chosen on them.
      views: with a frozen backbone, store its features of this many augmented copies of each
        image, the first unchanged. 0 augments afresh, and runs the backbone, at every step.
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
        object.__setattr__(self, "size", tuple(self.size))
        are_sides = all(isinstance(side, int) and 0 < side <= MOST_SIDE for side in self.size)
        if len(self.size) != 2 or not are_sides:
            raise UserError(f"data.size must be HEIGHT,WIDTH, each from 1 to {MOST_SIDE}.")
        check_at_least("data.num_folds", self.num_folds, 2)
        if not 0 < self.validation_share < 1:
            raise UserError("data.validation_share must lie between 0 and 1, such as 0.2.")
        if not 0 <= self.views <= MOST_VIEWS:
            raise UserError(f"data.views must be from 0 to {MOST_VIEWS}, not {self.views}.")


class Setup(NamedTuple):
    """A run's settings, in the forms that the layers below take."""

    plan: Plan
    course: Course
    data: DataSettings


def resolve_each(config: ConfigDict, names: Sequence[str]) -> list[dict[str, Any]]:
    """The fields of each method's `config.json`: the config's, with its own settings filled in.

    A loss setting or an aggregation goes to the methods that have it. At least one must.
    """
    methods = {name: get_method(name) for name in names}
    strays = {key for key in config.loss if all(key not in m.settings for m in methods.values())}
    is_stray = all(config.aggregation not in method.aggregations for method in methods.values())
    resolved = []
    for name, method in methods.items():
        settings = config.to_dict() | {"method": name}
        loss = {k: v for k, v in settings["loss"].items() if k in strays or k in method.settings}
        settings["loss"] = method.resolve(config.alpha, settings.pop("tuned").get(name, {}) | loss)
        del settings["loss"]["alpha"]
        applies = is_stray or config.aggregation in method.aggregations
        settings["aggregation"] = method.aggregation_name(config.aggregation if applies else None)
        resolved.append(settings)
    return resolved


def set_up(settings: Mapping[str, Any]) -> Setup:
    """Checks what `resolve_each` gave, now or in an earlier run."""
    check_seed(settings["seed"])
    check_at_least("num_splits", settings["num_splits"])
    for name in ("weight_decay", "bound_bias", "clip_norm"):
        if not 0 <= (settings[name] or 0) < math.inf:
            raise UserError(f"{name} must be a number of at least 0, not {settings[name]}.")
    method, data = get_method(settings["method"]), DataSettings(**settings["data"])
    architecture = Architecture(**settings["network"])
    plan = Plan(
        ImageNetwork(architecture, tuple(method.biases(settings["bound_bias"]).items())),
        method,
        method.resolve(settings["alpha"], settings["loss"]),
        Augmentation(**settings["augmentation"]),
        settings["weight_decay"],
        settings["clip_norm"],
    )
    lengths = [settings[name] for name in ("num_members", "epochs", "batch_size", "learning_rate")]
    return Setup(plan, Course(*lengths, Schedule(**settings["schedule"])), data)  # type: ignore
