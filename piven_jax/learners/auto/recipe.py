"""The `auto` recipe: a forest, boosted trees and networks, blended by their out-of-fold errors.

Every setting follows from the training rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from piven_jax.data.tables.dense import Dense, fit_dense
from piven_jax.errors import UserError, check_alpha, check_at_least, check_seed
from piven_jax.intervals import Interval
from piven_jax.learners.auto.blending import Blend, fit_blend
from piven_jax.learners.auto.boosting import fit_boosting
from piven_jax.learners.auto.budget import budget_for, num_folds
from piven_jax.learners.auto.model import AutoModel, Parts, stack_parts
from piven_jax.learners.auto.networks import fit_networks
from piven_jax.learners.auto.targets import fit_target_scale, natural_limits, tame
from piven_jax.learners.trees.bagging import for_trees
from piven_jax.learners.trees.forests import fit_forest
from piven_jax.progress import progress_bar

__all__ = ["AutoModel", "fit_auto", "fit_parts", "num_folds"]

FEWEST_ROWS = 4
_LARGEST_VALUE = 1e100


class FittedParts(NamedTuple):
    """The first stage: the parts, their [parts, n] out-of-fold intervals, and how to blend them."""

    dense: Dense
    parts: Parts
    out_of_fold: Interval
    fit_blend: Callable[..., tuple[Blend, Interval]]


def fit_parts(
    features: np.ndarray,
    targets: np.ndarray,
    *,
    categorical: np.ndarray | None = None,
    folds: np.ndarray | None = None,
    alpha: float = 0.05,
    quality: str = "default",
    num_members: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    advance: Callable[[float], object] = lambda share: None,
) -> FittedParts:
    """`fit_auto` up to the blend. `advance` is told each further share of all its work."""
    check_alpha(alpha)
    check_seed(seed)
    rows = len(targets)
    check_at_least("The number of training rows", rows, FEWEST_ROWS)
    budget = budget_for(rows, quality)
    budget = budget if num_members is None else budget._replace(num_members=num_members)
    check_at_least("num_members", budget.num_members)
    check_at_least("epochs", 1 if epochs is None else epochs)
    if not (np.abs(targets) < _LARGEST_VALUE).all() or (np.abs(features) > _LARGEST_VALUE).any():
        raise UserError(f"Values must be finite and below {_LARGEST_VALUE:g}. Drop or repair them.")
    if folds is None:
        member_folds = np.random.default_rng(seed).permutation(rows) % num_folds(rows, quality)
    else:
        member_folds = folds = np.unique(folds, return_inverse=True)[1]
        check_at_least("The number of folds", folds.max() + 1, 2)

    categorical = np.zeros(features.shape[1], bool) if categorical is None else categorical
    dense = fit_dense(features, categorical)
    features, tamed = dense.apply(features), tame(targets, alpha)
    forest = fit_forest(
        features,
        tamed,
        extra_trees=True,
        num_trees=budget.num_trees,
        min_samples_leaf=1,
        # A split's cost grows with the columns that it tries, and a hundred are plenty.
        max_features=min(0.8, 100 / features.shape[1]),
        max_samples=budget.rows_a_tree,
        max_leaf_targets=16,
        folds=folds,
        seed=seed,
    )
    by_forest = forest.out_of_bag(features, alpha)
    advance(0.25)
    scale = fit_target_scale(tamed, by_forest.point)
    scaled = scale.apply(tamed)
    # The forest's scaling lets float32 tell large, close values apart, such as times in seconds.
    boosted = fit_boosting(
        for_trees(forest.scaler, features),
        scaled,
        member_folds,
        budget,
        seed,
        lambda share: advance(0.25 * share),
    )
    networks, by_networks = fit_networks(
        features,
        scaled,
        member_folds,
        boosted.importance,
        alpha=alpha,
        budget=budget,
        epochs=epochs,
        seed=seed,
        advance=lambda share: advance(0.4 * share),
    )
    blend = functools.partial(
        fit_blend,
        features,
        targets=tamed,
        folds=folds,
        alpha=alpha,
        limits=natural_limits(targets),
        whole=bool((targets == np.round(targets)).all()),
        budget=budget,
        seed=seed,
    )
    return FittedParts(
        dense,
        Parts(forest, scale, boosted.boosters, networks),
        stack_parts(by_forest, scale.invert(boosted.out_of_fold), by_networks.map(scale.invert)),
        blend,
    )


def fit_auto(
    features: np.ndarray, targets: np.ndarray, *, progress: bool = False, **options: Any
) -> tuple[AutoModel, Interval]:
    """The model, and out-of-fold intervals of the training rows to calibrate it on.

    Args:
      features: float64 [n, d], with NaN for gaps and categories as codes from 0.
      targets: float64 [n].
      progress: whether to draw a bar on a terminal.
      **options: any of these.
        categorical: bool [d]; by default none is.
        folds: int [n], if some rows belong together, by subject or by time. By default rows are
          independent, and the forests can then leave out single rows, which is more accurate.
        alpha: the miss rate that the bounds aim at.
        quality: "fast", "default" or "best".
        num_members: networks for each fold and candidate, in place of the budget's.
        epochs: of the networks, in place of the budget's.
        seed: of everything.
    """
    with progress_bar(1.001, "Fitting", progress) as bar:
        fitted = fit_parts(features, targets, **options, advance=bar.update)
        blend, out_of_fold = fitted.fit_blend(fitted.out_of_fold)
    return AutoModel(fitted.dense, fitted.parts, blend), out_of_fold
