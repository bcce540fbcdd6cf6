"""Boosted trees for the mean. LightGBM grows them, and they are kept as arrays."""

import dataclasses
import re
from typing import Any

import numpy as np

from piven_jax.learners.auto.parts import Opinion, Study, in_threads
from piven_jax.learners.trees.arrays import Trees, concatenate, rounded_down
from piven_jax.learners.trees.level_order import LevelOrder, level_order

_MOST_STOPPING_ROWS = 20_000
_ROUNDS_A_TURN = 20
_ROWS_FOR_A_GUESS = 10_000
# A thread for each fold beats OpenMP within one, and gives the same bytes on any number of cores.
_COMMON = {
    "verbose": -1,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "use_missing": False,
    "min_data_in_bin": 1,
    "min_data_in_leaf": 5,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Boosters:
    """Every fold's trees, of which fold k's start at `starts[k]`, and their leaves' values."""

    trees: LevelOrder
    values: np.ndarray
    starts: np.ndarray

    def predict(self, features: np.ndarray, folds: slice) -> Opinion:
        """The sum over each fold's trees."""
        firsts, lasts = self.starts[:-1][folds], self.starts[1:][folds]
        values = self.values.take(self.trees.leaves(features, np.arange(firsts[0], lasts[-1])))
        each = np.split(values, firsts[1:] - firsts[0])
        return Opinion(np.array([own.sum(axis=0, dtype=float) for own in each]))


def from_lightgbm(model: str, num_features: int) -> Trees:
    """The trees in the text of `Booster.model_to_string`, whose splits must all be numeric."""

    def field(name: str) -> np.ndarray:
        return np.array(" ".join(re.findall(rf"\n{name}=(.*)", model)).split(), float)

    leaves = field("num_leaves").astype(np.int32)
    first_leaf, splits = np.cumsum(leaves) - leaves, leaves - 1
    first_split = np.cumsum(splits) - splits
    links = np.column_stack([field("left_child"), field("right_child")]).astype(int)
    tree = np.repeat(np.arange(len(leaves)), splits)[:, None]
    return Trees(
        num_features,
        roots=np.where(splits > 0, first_split, ~first_leaf),
        feature=field("split_feature").astype(np.int32),
        threshold=rounded_down(field("threshold")),
        gap_goes_right=np.zeros(len(links), bool),
        children=np.where(links < 0, links - first_leaf[tree], links + first_split[tree]),
        value=field("leaf_value"),
    )


def join_boosters(models: list[Trees]) -> Boosters:
    """Several models as one set of arrays."""
    joined = concatenate(models)
    trees, leaves = level_order(joined)
    starts = np.cumsum([0, *(len(model.roots) for model in models)])
    return Boosters(trees, joined.value[leaves].astype(np.float32), starts)


def fit_boosters(study: Study) -> tuple[Boosters, np.ndarray]:
    """The models, and the loss that each feature saved in each, as [folds, features].

    All folds stop at the round that is best for them together. A round of its own would fit each
    to its held-out rows, which then overrate it on a small table.
    """
    import lightgbm

    budget, rows = study.budget, len(study.targets)
    settings = _COMMON | {
        "learning_rate": budget.boosting_rate * max(1, rows / 2400) ** 0.2,
        "num_leaves": int(np.clip(rows**0.5 / 3, 6, 63)),
        "max_depth": 6 if rows < 30_000 else 9,
        "feature_fraction_bynode": 0.4,
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        "lambda_l2": 2.0,
        "max_bin": 127 if rows < 4000 else 255,
    }

    def start(fold: int) -> Any:
        def dataset(some: np.ndarray, **more: Any) -> Any:
            features, weights = study.features(fold, some), study.weights[some]
            return lightgbm.Dataset(features, study.targets[some], weight=weights, **more)

        own = settings | {"seed": (study.seed + fold) % 2**31}
        training = dataset(study.training_rows(fold), params=own)
        watched = np.flatnonzero(study.folds == fold)[:_MOST_STOPPING_ROWS]
        booster = lightgbm.Booster(own, training)
        return booster.add_valid(dataset(watched, params=own, reference=training), "held out")

    def turn(booster: Any) -> list[float]:
        losses = []
        # Each thread has a log level of its own, which making any dataset sets.
        lightgbm.Dataset(np.zeros((1, 1)), params=_COMMON).construct()
        for _ in range(min(_ROUNDS_A_TURN, budget.boosting_rounds)):
            booster.update()
            losses.append(booster.eval_valid()[0][2])
        return losses

    boosters, losses, best = in_threads(start, range(study.num_folds)), np.empty(0), 0
    while len(losses) < min(budget.boosting_rounds, best + 2 / budget.boosting_rate):
        losses = np.append(losses, np.mean(in_threads(turn, boosters), axis=0))
        best = int(losses.argmin()) + 1
    width = boosters[0].num_feature()
    models = [from_lightgbm(booster.model_to_string(best), width) for booster in boosters]
    gains = [booster.feature_importance("gain", best) for booster in boosters]
    return join_boosters(models), np.array(gains)


def rough_guesses(features: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Held-out guesses at the first targets, which do not depend on the target's scale."""
    import lightgbm

    features, targets, folds = (array[:_ROWS_FOR_A_GUESS] for array in (features, targets, folds))
    ordered, guesses = np.sort(targets), np.full(len(targets), 0.5)
    ranks = (np.searchsorted(ordered, targets) + np.searchsorted(ordered, targets, "right")) / 2
    settings = _COMMON | {"learning_rate": 0.15, "num_leaves": 12, "max_bin": 63}
    for held in (folds % 2 == 0, folds % 2 == 1):
        if held.any() and not held.all():
            rows = lightgbm.Dataset(features[~held], ranks[~held] / len(ranks))
            guesses[held] = lightgbm.train(settings, rows, 40).predict(
                features[held], num_threads=1
            )
    return np.quantile(ordered, guesses.clip(0, 1))
