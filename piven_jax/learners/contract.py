"""What every learner takes and gives."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from piven_jax.core.arrays import Arrays
from piven_jax.core.errors import UserError, check_alpha, check_seed, unknown
from piven_jax.core.forecasts import Forecast
from piven_jax.core.rows import Inputs, Rows

if TYPE_CHECKING:
    from piven_jax.neural.training.resuming import Resume

QUALITIES = ("fast", "default", "best")
Options = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Spec:
    """What to fit. A model folder stores it as it is.

    Attributes:
      method: the learner's name in the registry, or "module:name".
      alpha: the miss rate that training aims at.
      quality: how long `auto` works.
      options: the learner's own settings, where they differ from its defaults.
      inputs: "table" or "images". A neural method has a learner for each.
      time_limit: the seconds that each job may take, for a learner that has qualities.
    """

    method: str = "auto"
    alpha: float = 0.05
    quality: str = "default"
    seed: int = 0
    options: Options = dataclasses.field(default_factory=dict)
    inputs: str = "table"
    time_limit: float | None = None

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        check_seed(self.seed)
        if self.quality not in QUALITIES:
            raise unknown("quality", self.quality, QUALITIES)
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise UserError(f"time_limit must be above 0, in seconds, not {self.time_limit}.")


class Job(NamedTuple):
    """One model to fit: a user's table, a split of a benchmark, or one value of a sweep.

    Attributes:
      rows: all that it may look at. Jobs on the same rows should share the object.
      split: with the seed, it sets the random numbers.
      cross: whether held-out forecasts are needed, even if that takes a model for each fold.
      judged: whether they are welcome otherwise, where they need no further training.
      validation: further rows, which may only choose the best epoch.
    """

    rows: Rows
    spec: Spec
    split: int = 0
    cross: bool = False
    judged: bool = False
    validation: Rows | None = None


class Predictor(Protocol):
    """A fitted learner."""

    def predict(self, inputs: Inputs) -> Forecast:
        """The uncalibrated forecast."""

    def describe(self) -> str:
        """What it is made of, in a few words."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Arrays that need no pickle, for `Learner.load`."""


class TextPredictor(Predictor, Protocol):
    """What a learner that `learns_text` fits. No other is given any text."""

    def has_new_words(self, texts: np.ndarray, column: int) -> np.ndarray:
        """bool [n]: the rows whose text in this column says next to nothing that was learned."""


class Fitted(NamedTuple):
    """The result of a job.

    Attributes:
      held_out: each training row's forecast, from a part that never saw the row's fold.
      history: figures by epoch, under their names.
      diverged: the numbers of the members that were left out.
      importance: [features], the loss that each one saved, where the learner knows it.
    """

    predictor: Predictor
    held_out: Forecast | None = None
    history: Arrays = MappingProxyType({})
    diverged: tuple[int, ...] = ()
    importance: np.ndarray | None = None


class Learner(abc.ABC):
    """A way to fit. Each imports its own machinery when used, so a forest never waits for JAX."""

    has_bounds = True
    has_qualities = False
    learns_text = False

    @abc.abstractmethod
    def defaults(self) -> dict[str, Any]:
        """Every option that it takes, with its default. Options may be nested."""

    def tuned(self, method: str, tuned: Options) -> dict[str, Any]:
        """Its options among those that a benchmark has tuned for one dataset, by method."""
        return dict(tuned.get(method, {}))

    def takes(self, name: str, value: Any) -> bool:
        """Whether an option that it has a name for is meant for it, when several are compared."""
        return True

    def settings(self, spec: Spec) -> dict[str, Any]:
        """Every option's value. It refuses one that is out of range, before any work."""
        return merged(self.defaults(), spec.options)

    def num_folds(self, spec: Spec, num_rows: int) -> int:
        """How many folds suit it."""
        return 5

    def prefers_split(self, num_units: int) -> bool:
        """Whether one model beats one for each fold, given so many independent rows or subjects."""
        return False

    @abc.abstractmethod
    def fit(
        self, jobs: Sequence[Job], *, progress: bool = False, resume: "Resume | None" = None
    ) -> list[Fitted]:
        """Fits all the jobs at once. A learner without checkpoints ignores `resume`."""

    @abc.abstractmethod
    def load(self, spec: Spec, arrays: Arrays) -> Predictor:
        """The inverse of `Predictor.to_arrays`."""


def merged(*layers: Options) -> dict[str, Any]:
    """Nested options, in which a later layer overrules an earlier one."""
    result: dict[str, Any] = {}
    for name, value in (item for layer in layers for item in layer.items()):
        result[name] = (
            merged(result.get(name) or {}, value) if isinstance(value, Mapping) else value
        )
    return result


def fold_rows(job: Job) -> list[np.ndarray]:
    """The training rows of each model: all but one fold's if the job is `cross`, or else all."""
    folds = job.rows.folds
    if not job.cross:
        return [np.arange(len(folds))]
    return [np.flatnonzero(folds != fold) for fold in range(folds.max() + 1)]
