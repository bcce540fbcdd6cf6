"""Ensembles of dense networks: fit on arrays, predict an `Interval`."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from piven_jax.aggregation import member_spread
from piven_jax.errors import UserError, check_at_least, check_seed, unknown
from piven_jax.intervals import Interval
from piven_jax.neural import distributed
from piven_jax.neural.methods import Method, Settings, get_method
from piven_jax.neural.networks.dense import ACTIVATIONS, DenseNetwork
from piven_jax.neural.training import resident
from piven_jax.neural.training.inference import in_chunks
from piven_jax.neural.training.resuming import Resume
from piven_jax.neural.training.teams import Team, train_teams
from piven_jax.progress import progress_bar
from piven_jax.scaling import Scaler, fit_scaler, row_chunks

MOST_MEMBERS = 100_000
_MOST_TABLE_BYTES = 2**28
_DECAY_STEPS = 50


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The network and its training. The defaults are the paper's usual ones.

    Attributes:
      hidden: the units of each hidden layer.
      activation: "relu", "silu" or "tanh".
      init_std: of the normal initial weights; None for Glorot-uniform.
      bound_bias: the bounds start at plus and minus this; None keeps the method's own biases.
      epochs: each of round(rows / batch_size) steps.
      batch_size: at most the number of training rows is used.
      learning_rate: Adam's rate is learning_rate * decay ** (step / 50).
      decay: see `learning_rate`.
      num_members: in each ensemble.
    """

    hidden: tuple[int, ...] = (50,)
    activation: str = "relu"
    init_std: float | None = 0.2
    bound_bias: float | None = None
    epochs: int = 300
    batch_size: int = 100
    learning_rate: float = 0.02
    decay: float = 0.95
    num_members: int = 5

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", tuple(self.hidden))
        for name in ("epochs", "batch_size", "num_members"):
            check_at_least(name, getattr(self, name))
        for name in ("learning_rate", "decay", "init_std", "bound_bias"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"{name} must be a positive number, not {value}.")
        if self.decay > 1:
            raise UserError(f"decay must be at most 1, not {self.decay}.")
        if not all(isinstance(units, int) and units > 0 for units in self.hidden):
            raise UserError(f"hidden must list whole numbers of units, not {self.hidden}.")
        if self.activation not in ACTIVATIONS:
            raise unknown("activation", self.activation, ACTIVATIONS)
        if self.num_members > MOST_MEMBERS:
            raise UserError(f"num_members must be at most {MOST_MEMBERS:,}.")

    def network(self, method: Method) -> DenseNetwork:
        """The network that gives `method` its outputs."""
        biases = tuple(method.biases(self.bound_bias).items())
        return DenseNetwork(self.hidden, biases, self.activation, self.init_std)


class Task(NamedTuple):
    """One ensemble to fit: a split, a fold or a swept value.

    Attributes:
      rows: the numbers of its training rows. Nothing else is looked at, not even for scaling.
      split: with the seed, it sets the initial weights and the shuffles.
      settings: alpha and any numbers of the loss that differ from the method's defaults.
    """

    rows: np.ndarray
    split: int = 0
    settings: Mapping[str, float] | None = None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict(network: DenseNetwork, rule: Any, params: Any, settings: Any, inputs: Any) -> Interval:
    return rule(jax.vmap(network.apply, in_axes=(0, None))(params, inputs), settings)


@dataclasses.dataclass(frozen=True, eq=False)
class Ensemble:
    """Trained members, with the scaling of their training rows.

    Attributes:
      params: of the members that did not diverge, with a leading axis.
      history: the loss, PICP, MPIW and RMSE on the last batch of each epoch, in standard
        deviations, each of shape [epochs] and averaged over those members.
      diverged: the numbers of the members that were left out.
    """

    method: Method
    recipe: Recipe
    settings: Mapping[str, float]
    params: Mapping[str, np.ndarray]
    feature_scaler: Scaler
    target_scaler: Scaler
    history: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    diverged: tuple[int, ...] = ()

    def predict(self, features: ArrayLike, aggregation: str | None = None) -> Interval:
        """The ensemble's interval for each row of [n, features], in the target's units."""
        return self._run(
            self.method.aggregations[self.method.aggregation_name(aggregation)], features
        )

    def predict_members(self, features: ArrayLike) -> Interval:
        """Each member's interval, of shape [members, n]."""
        return self._run(self.method.interval, features)

    def spread(self, features: ArrayLike) -> Interval:
        """The members' standard deviation of each bound and the point: the model's own doubt."""
        return member_spread(self.predict_members(features))

    def _run(self, rule: Any, features: ArrayLike) -> Interval:
        features = _finite_table(features)
        if features.shape[1] != len(self.feature_scaler.mean):
            raise UserError(
                f"The ensemble was fitted on {len(self.feature_scaler.mean)} features, "
                f"not {features.shape[1]}. Pass the same columns."
            )
        network = self.recipe.network(self.method)
        predict = functools.partial(_predict, network, rule, self.params, dict(self.settings))
        activations = self.recipe.num_members * max((features.shape[1], *self.recipe.hidden))
        interval = in_chunks(predict, self.feature_scaler.apply, features, activations)
        return interval.map(self.target_scaler.invert)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Everything that prediction needs, except the method, in arrays that need no pickle."""
        about = {
            "recipe": dataclasses.asdict(self.recipe),
            "settings": dict(self.settings),
            "diverged": self.diverged,
        }
        return {
            "about": np.array(json.dumps(about)),
            "feature_scaler": np.stack(self.feature_scaler),
            "target_scaler": np.stack(self.target_scaler),
            **{f"params.{name}": array for name, array in self.params.items()},
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], method: Method) -> "Ensemble":
        """The inverse of `to_arrays`."""
        about = json.loads(str(arrays["about"]))
        names = [name for name in arrays if name.startswith("params.")]
        return cls(
            method,
            Recipe(**about["recipe"]),
            about["settings"],
            {name.removeprefix("params."): arrays[name] for name in names},
            Scaler(*arrays["feature_scaler"]),
            Scaler(*arrays["target_scaler"]),
            diverged=tuple(about["diverged"]),
        )


def _finite_table(features: ArrayLike) -> np.ndarray:
    features = np.asarray(features)
    if features.ndim != 2 or features.dtype.kind not in "biuf":
        raise UserError(
            f"Features must be numbers of shape [rows, columns], not {features.dtype} of shape "
            f"{features.shape}. PivenRegressor takes text and data frames."
        )
    if not np.isfinite(features).all():
        row, column = np.argwhere(~np.isfinite(features))[0]
        raise UserError(
            f"Row {row}, column {column} of the features is {features[row, column]}. "
            "Fill it, or use PivenRegressor, which takes gaps."
        )
    return features


def _adam(tuning: Settings) -> optax.GradientTransformation:
    def rate(step: Any) -> Any:
        return tuning["learning_rate"] * tuning["decay"] ** (step / _DECAY_STEPS)

    # As one vector, the moments take three kernels and not three for each array.
    return optax.flatten(optax.adam(rate))


def _standardised(
    features: np.ndarray, targets: np.ndarray, task: Task, seed: int, out: np.ndarray
) -> tuple[Scaler, Scaler]:
    """Writes the task's rows to `out`, scaled and shuffled, and returns the scalers."""
    by_feature, by_target = fit_scaler(features, task.rows), fit_scaler(targets, task.rows)
    shuffled = np.random.default_rng([seed, task.split]).permutation(task.rows)
    for places in row_chunks(np.arange(len(shuffled))):
        out[places, :-1] = by_feature.apply(features[shuffled[places]])
        out[places, -1] = by_target.apply(targets[shuffled[places]])
    return by_feature, by_target


def _blocks(tasks: Sequence[Task], num_columns: int) -> Iterator[list[list[int]]]:
    """The tasks' numbers, grouped where they share rows, in blocks whose tables fit in memory."""
    groups: dict[tuple, list[int]] = {}
    for number, task in enumerate(tasks):
        groups.setdefault((task.split, hash(task.rows.tobytes())), []).append(number)
    largest = max(len(task.rows) for task in tasks) * num_columns * 4
    num_blocks = -(-len(groups) // max(1, _MOST_TABLE_BYTES // largest))
    size, shared = -(-len(groups) // num_blocks), list(groups.values())
    for start in range(0, len(shared), size):
        yield shared[start : start + size]


def fit_ensembles(
    features: ArrayLike,
    targets: ArrayLike,
    tasks: Sequence[Task],
    *,
    method: Method | str = "piven",
    recipe: Recipe | None = None,
    seed: int = 0,
    progress: bool = False,
    resume: Resume | None = None,
) -> list[Ensemble]:
    """One ensemble for each task, with all of their members trained by one program.

    A member that diverges is left out, with a warning that names it.

    Args:
      features: finite numbers of shape [rows, columns], in any units.
      targets: shape [rows].
      tasks: the splits, folds or swept values. They should have about as many rows each, since
        all take the steps of the largest.
      method: a `Method` or its name.
      recipe: by default, `Recipe` with the method's own changes.
      seed: the same seed gives the same bytes on the same devices.
      progress: whether to draw a bar on a terminal.
      resume: where to keep checkpoints, from which the same call goes on after an interruption.
    """
    method = get_method(method) if isinstance(method, str) else method
    recipe = recipe or Recipe(**method.recipe)
    features, targets = _finite_table(features), np.asarray(targets, np.float64)
    if targets.shape != features.shape[:1] or not np.isfinite(targets).all():
        raise UserError(f"Targets must be {len(features)} finite numbers, one for each row.")
    check_seed(seed)
    check_at_least("The number of tasks", len(tasks))
    tasks = [task._replace(rows=np.arange(len(targets))[task.rows]) for task in tasks]
    sizes = [len(task.rows) for task in tasks]
    check_at_least("The number of training rows", min(sizes), 2)
    settings = [method.resolve(0.05, task.settings) for task in tasks]
    batch_size = min(recipe.batch_size, min(sizes))
    trainer = resident.Trainer(
        recipe.network(method),
        method,
        _adam,
        batch_size,
        steps_per_epoch=round(max(sizes) / batch_size),
        perturb=any(map(method.perturbs, settings)),
    )
    blocks = list(_blocks(tasks, features.shape[1] + 1))
    tuning = {"learning_rate": recipe.learning_rate, "decay": recipe.decay}
    fitted: dict[int, Ensemble] = {}
    show = progress and distributed.is_writer()
    with progress_bar(len(blocks) * recipe.epochs, "Training", show) as bar:
        for number, groups in enumerate(blocks):
            starts = np.cumsum([0] + [sizes[group[0]] for group in groups])
            table = np.empty((starts[-1], features.shape[1] + 1), np.float32)
            teams, scalers = {}, {}
            for group, start in zip(groups, starts, strict=False):
                scaled = _standardised(features, targets, tasks[group[0]], seed, table[start:])
                for n in group:
                    own, split = (start, sizes[n], settings[n], tuning), tasks[n].split
                    members = [
                        resident.Member((seed, split, m), *own) for m in range(recipe.num_members)
                    ]
                    teams[n], scalers[n] = Team(f"split {split}", members), scaled
            part = resume and resume._replace(
                folder=resume.folder / f"part-{number}", keep_end=number < len(blocks) - 1
            )
            trained = train_teams(
                trainer, table, [*teams.values()], recipe.epochs, bar.update, part
            )
            for n, (params, *record) in zip(teams, trained, strict=True):
                fitted[n] = Ensemble(method, recipe, settings[n], params, *scalers[n], *record)
    return [fitted[number] for number in range(len(tasks))]


def fit_ensemble(
    features: ArrayLike,
    targets: ArrayLike,
    *,
    method: Method | str = "piven",
    recipe: Recipe | None = None,
    alpha: float = 0.05,
    settings: Mapping[str, float] | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Ensemble:
    """One ensemble on all the rows. `settings` are the loss's; see `fit_ensembles` for the rest."""
    task = Task(np.arange(len(np.asarray(targets))), settings={"alpha": alpha, **(settings or {})})
    return fit_ensembles(
        features, targets, [task], method=method, recipe=recipe, seed=seed, progress=progress
    )[0]
