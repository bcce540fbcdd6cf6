"""Boosted trees for the point, one model for each fold, kept as flat arrays."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from piven_jax.learners.auto.budget import Budget
from piven_jax.learners.trees.arrays import Trees, concatenate, from_sklearn, leaves
from piven_jax.neural.sharding import available_cores

_ROWS_A_CHUNK = 4096
_MOST_STOPPING_ROWS = 20_000


class Boosters(NamedTuple):
    """The trees of every fold's model, and the index at which each model's begin."""

    trees: Trees
    first_trees: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Each model's sum over its trees, [folds, n]."""

        def add_up(chunk: np.ndarray) -> np.ndarray:
            return np.add.reduceat(self.trees.value[leaves(self.trees, chunk).T], self.first_trees)

        chunks = np.split(features, range(_ROWS_A_CHUNK, len(features), _ROWS_A_CHUNK))
        with ThreadPoolExecutor(available_cores()) as pool:
            return np.hstack(list(pool.map(add_up, chunks)))


class Boosted(NamedTuple):
    """What `fit_boosting` finds.

    Attributes:
      boosters: the folds' models.
      out_of_fold: [n].
      importance: [folds, features], the loss that each feature saved in each fold's model.
    """

    boosters: Boosters
    out_of_fold: np.ndarray
    importance: np.ndarray


def join_boosters(models: Sequence[Trees]) -> Boosters:
    """Several models as one set of arrays."""
    counts = [len(model.roots) for model in models]
    return Boosters(concatenate(models), np.cumsum([0, *counts[:-1]]))


def _as_estimator(nodes: np.ndarray, num_features: int, added: float) -> Any:
    """One of the booster's trees, in the shape of scikit-learn's ordinary ones."""
    tree = SimpleNamespace(
        n_features=num_features,
        children_left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
        children_right=nodes["right"].astype(np.int64),
        feature=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_go_to_left=nodes["missing_go_to_left"],
        value=(nodes["value"] + added)[:, None, None],
    )
    return SimpleNamespace(tree_=tree)


def copy_booster(model: Any) -> tuple[Trees, np.ndarray]:
    """A `HistGradientBoostingRegressor` as `Trees`, and each feature's gain."""
    # scikit-learn has no public way to these trees; a test holds the copy to its predictions.
    rounds = [predictor.nodes for [predictor] in model._predictors]
    added = np.zeros(len(rounds))
    added[0] = model._baseline_prediction.item()
    width = model.n_features_in_
    trees = from_sklearn(
        [_as_estimator(nodes, width, more) for nodes, more in zip(rounds, added, strict=True)]
    )
    splits = np.concatenate([nodes[nodes["is_leaf"] == 0] for nodes in rounds])
    return trees, np.bincount(splits["feature_idx"], splits["gain"], minlength=width)


def fit_boosting(
    features: np.ndarray,
    targets: np.ndarray,
    folds: np.ndarray,
    budget: Budget,
    seed: int,
    advance: Callable[[float], object],
) -> Boosted:
    """Each fold's model trains on the other folds, and stops when its own stops improving.

    `features` are float32, so that the copied trees part them exactly as the originals do.
    """
    from sklearn.ensemble import HistGradientBoostingRegressor

    count = int(folds.max()) + 1
    out_of_fold = np.empty(len(targets))

    def fit_fold(fold: int) -> tuple[Trees, np.ndarray]:
        held = np.flatnonzero(folds == fold)
        watched = held[:: -(-len(held) // _MOST_STOPPING_ROWS)]
        model = HistGradientBoostingRegressor(
            learning_rate=budget.boosting_rate,
            max_iter=budget.boosting_rounds,
            max_leaf_nodes=int(np.clip(len(targets) ** 0.5 / 3, 6, 63)),
            min_samples_leaf=5 if len(targets) < 5000 else 10,
            max_features=0.5,
            l2_regularization=1.0,
            early_stopping=True,
            n_iter_no_change=round(3 / budget.boosting_rate),
            random_state=seed + fold,
        )
        # A thread for each fold beats OpenMP within one, which also stalls on a busy machine.
        with threadpool_limits(1, "openmp"):
            rest = folds != fold
            model.fit(
                features[rest], targets[rest], X_val=features[watched], y_val=targets[watched]
            )
            out_of_fold[held] = model.predict(features[held])
        advance(1 / count)
        return copy_booster(model)

    # Small trees are grown mostly in Python, where threads only contend.
    with ThreadPoolExecutor(available_cores() if features.size > 100_000 else 1) as pool:
        trees, importance = zip(*pool.map(fit_fold, range(count)), strict=True)
    return Boosted(join_boosters(trees), out_of_fold, np.stack(importance))
