"""Quantile forests of extra trees, whose leaves each keep the same few targets.

With equal numbers, Meinshausen's weighted quantiles are plain order statistics of what a row's
leaves keep. One sort gives all levels.
"""

import dataclasses
from itertools import chain
from typing import NamedTuple

import numpy as np

from piven_jax.learners.auto.parts import LEVELS, Opinion, Study, in_threads
from piven_jax.learners.trees.arrays import Trees, concatenate, from_sklearn
from piven_jax.learners.trees.level_order import LevelOrder, level_order

_MOST_VALUES = 2**14
_MOST_ROWS_A_TREE = 40_000
_MOST_TRIED_FEATURES = 40


class Foliage(NamedTuple):
    """How a forest's trees grow.

    Attributes:
      leaf_rows: the fewest rows in a leaf.
      kept: how many targets a leaf keeps.
      features: the share that each split tries.
      trees: as a share of the budget's.
      size: of each tree at most, as a share of the budget's.
    """

    leaf_rows: int
    kept: int
    features: float
    trees: float
    size: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class SampleForests:
    """Each fold's trees in turn, and `values[ranks]`, the [leaves, kept] targets of the leaves."""

    trees: LevelOrder
    ranks: np.ndarray
    values: np.ndarray
    num_folds: int

    def predict(self, features: np.ndarray, folds: slice) -> Opinion:
        """The mean and the quantiles of the targets in the leaves that each row reaches."""
        trees = np.arange(self.trees.num_trees).reshape(self.num_folds, -1)[folds]
        leaves = self.trees.leaves(features, trees.ravel()).reshape(*trees.shape, -1)
        ranks = self.ranks.take(leaves.transpose(0, 2, 1), axis=0)
        samples = self.values.take(ranks.reshape(len(trees), len(features), -1))
        samples.sort()
        quantiles = samples.take((LEVELS * samples.shape[-1]).astype(np.intp), axis=-1)
        return Opinion(samples.mean(axis=-1, dtype=float), quantiles.transpose(0, 2, 1))


def leaf_samples(
    leaves: np.ndarray, ranks: np.ndarray, weights: np.ndarray, kept: int, offset: float
) -> np.ndarray:
    """[leaves, kept] ranks, evenly spaced by weight through each leaf, from `offset` in (0, 1)."""
    order = np.argsort(leaves.astype(np.int64) * _MOST_VALUES + ranks, kind="stable")
    totals, counts = np.bincount(leaves, weights), np.bincount(leaves)
    wanted = np.cumsum(totals)[:, None] - np.outer(totals, 1 - (np.arange(kept) + offset) / kept)
    places = np.searchsorted(np.cumsum(weights[order], dtype=float), wanted)
    ends = np.cumsum(counts)[:, None]
    return ranks[order[places.clip(ends - counts[:, None], ends - 1)]]


def fit_forests(study: Study, foliage: Foliage) -> SampleForests:
    """A forest for each fold. Past the budget's leaves, the splits that gain most are kept."""
    from sklearn import config_context
    from sklearn.tree import ExtraTreeRegressor

    count = min(len(study.targets), _MOST_VALUES)
    values = np.sort(study.targets)[np.linspace(0, len(study.targets) - 1, count).astype(int)]
    ranks = np.searchsorted(values, study.targets).astype(np.uint16)
    num_trees = max(2, round(study.budget.num_trees * foliage.trees))
    # A leaf takes 8 bytes and 2 for each target, and the budget counts leaves of 12.
    share = foliage.trees * foliage.size / num_trees
    most_leaves = study.budget.num_leaves * share * 6 / (4 + foliage.kept)

    def grow_fold(fold: int) -> list[tuple[Trees, np.ndarray]]:
        random, grown = np.random.default_rng([study.seed, fold, foliage.kept]), []
        training = study.training_rows(fold)
        for tree in range(num_trees):
            if tree == 0 or len(training) > _MOST_ROWS_A_TREE:
                rows = np.sort(random.permutation(training)[:_MOST_ROWS_A_TREE])
                features, weights = study.features(fold, rows), study.weights[rows]
                by_column, targets = np.asfortranarray(features), study.targets[rows]
            crowding = len(rows) / most_leaves
            with config_context(skip_parameter_validation=True):
                estimator = ExtraTreeRegressor(
                    min_samples_leaf=max(foliage.leaf_rows, int(crowding / 4)),
                    max_features=min(foliage.features, _MOST_TRIED_FEATURES / features.shape[1]),
                    max_leaf_nodes=max(2, int(most_leaves))
                    if crowding > foliage.leaf_rows
                    else None,
                    random_state=int(random.integers(2**31)),
                ).fit(by_column, targets, weights, check_input=False)
            numbers = np.cumsum(estimator.tree_.children_left < 0) - 1
            leaves = numbers[estimator.apply(features, check_input=False)]
            # The golden ratio spreads any number of trees' offsets evenly, which leaves no bias.
            offset = (0.5 + (fold * num_trees + tree) * 0.6180339887) % 1
            samples = leaf_samples(leaves, ranks[rows], weights, foliage.kept, offset)
            grown.append((from_sklearn([estimator]), samples))
        return grown

    each, samples = zip(*chain(*in_threads(grow_fold, range(study.num_folds))), strict=True)
    trees, leaves = level_order(concatenate(each))
    return SampleForests(trees, np.concatenate(samples)[leaves], values, study.num_folds)
