"""`auto`, the neural methods and the forests behind one fit, predict and store.

Each imports its own machinery when used, so that a forest never waits for JAX.
"""

import abc
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from piven_jax.data.tables.dense import Dense, fit_dense
from piven_jax.errors import UserError, check_alpha, check_seed, unknown
from piven_jax.intervals import Interval
from piven_jax.learners.trees.forests import FORESTS, Forest, fit_forest

QUALITIES = ("fast", "default", "best")
Arrays = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Learner:
    """What to fit, checked when it is made.

    Attributes:
      method: "auto", a neural method, a forest or "module:name".
      alpha: the miss rate that training aims at.
      quality: how long `auto` works.
      options: the method's own settings, where they differ from its defaults.
    """

    method: str = "auto"
    alpha: float = 0.05
    quality: str = "default"
    seed: int = 0
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        check_seed(self.seed)
        if self.quality not in QUALITIES:
            raise unknown("quality", self.quality, QUALITIES)

    def allow_only(self, names: Iterable[str]) -> None:
        """Refuses an option that the method would ignore."""
        names = list(names)
        for name in self.options:
            if name not in names:
                raise UserError(
                    f"The method {self.method} has no use for {name}. It takes {', '.join(names)}."
                )
        if self.quality != "default" and self.method != "auto":
            raise UserError(f"quality applies to the method auto, not {self.method}. Leave it out.")


class Rows(NamedTuple):
    """Training rows as `Schema.encode` gives them, with each row's fold, from 0.

    If the folds are `arbitrary`, a method may make its own: forests then leave out single rows.
    """

    features: np.ndarray
    categorical: np.ndarray
    targets: np.ndarray
    folds: np.ndarray
    arbitrary: bool


class Predictor(abc.ABC):
    """A fitted method, which gives uncalibrated intervals for encoded rows."""

    learner: Learner

    @staticmethod
    @abc.abstractmethod
    def check(learner: Learner) -> None:
        """Refuses a wrong setting, before any work."""

    @staticmethod
    def num_folds(learner: Learner, num_rows: int) -> int:
        """How many folds suit the method."""
        return 5

    @classmethod
    @abc.abstractmethod
    def fit(
        cls, learner: Learner, rows: Rows, *, cross: bool, progress: bool
    ) -> tuple["Predictor", Interval | None]:
        """The predictor, and each row's interval from a part of it that never saw the row's fold.

        Without `cross`, a method for which those intervals cost extra gives None.
        """

    @abc.abstractmethod
    def predict(self, features: np.ndarray) -> Interval:
        """Intervals aimed at `learner.alpha`."""

    @abc.abstractmethod
    def describe(self) -> str:
        """What it is made of, in a few words."""

    @abc.abstractmethod
    def to_arrays(self) -> dict[str, np.ndarray]:
        """Arrays that need no pickle."""

    @classmethod
    @abc.abstractmethod
    def from_arrays(cls, learner: Learner, arrays: Arrays) -> "Predictor":
        """The inverse of `to_arrays`."""

    def __reduce__(self) -> tuple[Any, ...]:
        # joblib pickles estimators between processes, and a method's functions do not pickle.
        return self.from_arrays, (self.learner, self.to_arrays())


def _prefixed(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def _under(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    start = f"{prefix}."
    return {name.removeprefix(start): arrays[name] for name in arrays if name.startswith(start)}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Auto(Predictor):
    """The one recipe for any table."""

    learner: Learner
    model: Any

    @staticmethod
    def check(learner: Learner) -> None:
        learner.allow_only(("num_members", "epochs"))

    @staticmethod
    def num_folds(learner: Learner, num_rows: int) -> int:
        from piven_jax.learners.auto.recipe import num_folds

        return num_folds(num_rows, learner.quality)

    @classmethod
    def fit(
        cls, learner: Learner, rows: Rows, *, cross: bool, progress: bool
    ) -> tuple[Predictor, Interval]:
        from piven_jax.learners.auto.recipe import fit_auto

        model, out_of_fold = fit_auto(
            rows.features,
            rows.targets,
            categorical=rows.categorical,
            folds=None if rows.arbitrary else rows.folds,
            alpha=learner.alpha,
            quality=learner.quality,
            seed=learner.seed,
            progress=progress,
            **learner.options,
        )
        return cls(learner, model), out_of_fold

    def predict(self, features: np.ndarray) -> Interval:
        return self.model.predict(features)

    def describe(self) -> str:
        shares = sorted(self.model.weights.items(), key=lambda item: -item[1])
        return ", ".join(f"{share:.0%} {part}" for part, share in shares if share >= 0.005)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return self.model.to_arrays()

    @classmethod
    def from_arrays(cls, learner: Learner, arrays: Arrays) -> Predictor:
        from piven_jax.learners.auto.recipe import AutoModel

        return cls(learner, AutoModel.from_arrays(arrays))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Networks(Predictor):
    """A neural method: one ensemble, or the mean of an ensemble for each fold left out."""

    learner: Learner
    dense: Dense
    ensembles: list[Any]

    @staticmethod
    def _resolve(learner: Learner) -> tuple[Any, Any, dict[str, float]]:
        from piven_jax.neural.ensemble import Recipe
        from piven_jax.neural.methods import METHODS, get_method

        if ":" not in learner.method and learner.method not in METHODS:
            raise unknown("method", learner.method, ["auto", *METHODS, *FORESTS, "module:name"])
        method = get_method(learner.method)
        names = [field.name for field in dataclasses.fields(Recipe)]
        learner.allow_only([*names, "aggregation", "loss"])
        method.aggregation_name(learner.options.get("aggregation"))
        changes = {name: value for name, value in learner.options.items() if name in names}
        settings = method.resolve(learner.alpha, learner.options.get("loss"))
        return method, Recipe(**{**method.recipe, **changes}), settings

    @staticmethod
    def check(learner: Learner) -> None:
        Networks._resolve(learner)

    @classmethod
    def fit(
        cls, learner: Learner, rows: Rows, *, cross: bool, progress: bool
    ) -> tuple[Predictor, Interval | None]:
        from piven_jax.neural.ensemble import Task, fit_ensembles

        method, recipe, settings = cls._resolve(learner)
        dense = fit_dense(rows.features, rows.categorical)
        inputs = dense.apply(rows.features)
        left_out = rows.folds if cross else np.full(len(inputs), -1)
        tasks = [
            Task(np.flatnonzero(left_out != fold), fold, settings)
            for fold in range(max(left_out.max() + 1, 1))
        ]
        ensembles = fit_ensembles(
            inputs,
            rows.targets,
            tasks,
            method=method,
            recipe=recipe,
            seed=learner.seed,
            progress=progress,
        )
        if not cross:
            return cls(learner, dense, ensembles), None
        out_of_fold = np.empty((3, len(inputs)))
        for fold, ensemble in enumerate(ensembles):
            unseen = rows.folds == fold
            out_of_fold[:, unseen] = ensemble.predict(
                inputs[unseen], learner.options.get("aggregation")
            )
        return cls(learner, dense, ensembles), Interval(*out_of_fold)

    def predict(self, features: np.ndarray) -> Interval:
        inputs, aggregation = self.dense.apply(features), self.learner.options.get("aggregation")
        each = [ensemble.predict(inputs, aggregation) for ensemble in self.ensembles]
        return Interval(*np.mean(each, axis=0))

    def describe(self) -> str:
        lost = sum(len(ensemble.diverged) for ensemble in self.ensembles)
        kept = len(self.ensembles) * self.ensembles[0].recipe.num_members - lost
        return f"{kept} network{'s' * (kept > 1)}" + f", without {lost} that diverged" * bool(lost)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = _prefixed("dense", self.dense.to_arrays())
        for fold, ensemble in enumerate(self.ensembles):
            arrays |= _prefixed(f"ensemble{fold}", ensemble.to_arrays())
        return arrays | {"num_ensembles": np.asarray(len(self.ensembles))}

    @classmethod
    def from_arrays(cls, learner: Learner, arrays: Arrays) -> Predictor:
        from piven_jax.neural.ensemble import Ensemble
        from piven_jax.neural.methods import get_method

        ensembles = [
            Ensemble.from_arrays(_under(f"ensemble{fold}", arrays), get_method(learner.method))
            for fold in range(int(arrays["num_ensembles"]))
        ]
        return cls(learner, Dense.from_arrays(_under("dense", arrays)), ensembles)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trees(Predictor):
    """Either forest. Each tree leaves out some rows or folds, so one forest serves them all."""

    learner: Learner
    dense: Dense
    forest: Forest

    @staticmethod
    def check(learner: Learner) -> None:
        learner.allow_only(("num_trees", "min_samples_leaf", "max_features", "max_samples"))

    @staticmethod
    def num_folds(learner: Learner, num_rows: int) -> int:
        return 20  # They cost nothing, and more of them make the trees differ more.

    @classmethod
    def fit(
        cls, learner: Learner, rows: Rows, *, cross: bool, progress: bool
    ) -> tuple[Predictor, Interval]:
        dense = fit_dense(rows.features, rows.categorical)
        inputs = dense.apply(rows.features)
        forest = fit_forest(
            inputs,
            rows.targets,
            kind=learner.method,
            folds=None if rows.arbitrary else rows.folds,
            seed=learner.seed,
            progress=progress,
            **{"max_samples": 50_000, **learner.options},  # Keeps the forest under about 350 MB.
        )
        return cls(learner, dense, forest), forest.out_of_bag(inputs, learner.alpha)

    def predict(self, features: np.ndarray) -> Interval:
        return self.forest.predict(self.dense.apply(features), self.learner.alpha)

    def describe(self) -> str:
        return f"{len(self.forest.trees.roots):,} trees"

    def to_arrays(self) -> dict[str, np.ndarray]:
        dense, forest = self.dense.to_arrays(), self.forest.to_arrays()
        return _prefixed("dense", dense) | _prefixed("forest", forest)

    @classmethod
    def from_arrays(cls, learner: Learner, arrays: Arrays) -> Predictor:
        dense = Dense.from_arrays(_under("dense", arrays))
        return cls(learner, dense, Forest.from_arrays(_under("forest", arrays)))


def predictor_type(method: str) -> type[Predictor]:
    """The kind of predictor that fits and loads `method`."""
    return Auto if method == "auto" else Trees if method in FORESTS else Networks
