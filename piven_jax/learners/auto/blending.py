"""From the parts' intervals, of shape [parts, n], to one. All of it is fitted out of fold.

The point is a weighted mean of the parts' points. Each side of the interval is a weighted sum of
guesses at it: the parts' own sides, their disagreement, a constant, and a quantile forest grown on
the blended point's errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from piven_jax import metrics
from piven_jax.intervals import Interval
from piven_jax.learners.auto.budget import Budget
from piven_jax.learners.trees.forests import Forest, fit_forest

_MOST_FITTED_ROWS = 50_000
# Few rows fall in the tails, so the sides' weights are drawn towards being equal.
_RIDGE = 400.0
_SMOOTHING = 0.05
_ROUNDINGS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8)


class Blend(NamedTuple):
    """The fitted blend.

    Attributes:
      alpha: the miss rate that it aims at.
      point_weights: [parts], summing to 1.
      side_weights: one for each guess at a side.
      error_forest: None leaves that guess out.
      limits: the least and the most that a bound can be.
      rounding: for whole-number targets, how far a bound may move outwards to reach a whole number
        before it moves inwards instead; NaN for other targets.
    """

    alpha: float
    point_weights: np.ndarray
    side_weights: np.ndarray
    error_forest: Forest | None
    limits: np.ndarray
    rounding: float

    def predict(self, features: np.ndarray, by_fold: Sequence[Interval]) -> Interval:
        """The blended interval of new rows, from what each fold's parts make of them.

        Folds are averaged last. Parts that were averaged first would disagree less than they did
        out of fold, where the weights were fitted, and the interval would be too narrow.
        """
        weights, errors = self.point_weights, None
        if self.error_forest is not None:
            opinions = np.mean([_opinions(parts, weights) for parts in by_fold], axis=0)
            errors = self.error_forest.predict(np.hstack([features, opinions]), self.alpha)
        point = np.mean([weights @ parts.point for parts in by_fold], axis=0)
        guesses = np.mean([_side_guesses(parts, weights, errors) for parts in by_fold], axis=0)
        return self.finish(point, guesses)

    def finish(self, point: np.ndarray, guesses: np.ndarray) -> Interval:
        """The interval from the point and the guesses, [below and above, guesses, n]."""
        below, above = np.maximum(self.side_weights @ guesses, 0)
        lower, upper, point = np.clip([point - below, point + above, point], *self.limits)
        if not np.isnan(self.rounding):
            lower = np.minimum(np.ceil(lower - self.rounding), np.round(point))
            upper = np.maximum(np.floor(upper + self.rounding), np.round(point))
        return Interval(lower, upper, np.clip(point, lower, upper))


def _opinions(parts: Interval, weights: np.ndarray) -> np.ndarray:
    """[n, opinions]: what the error forest splits on, beside the row itself."""
    point = weights @ parts.point
    spread = parts.point.std(axis=0)
    return np.column_stack([point, spread, *(point - parts.lower), *(parts.upper - point)])


def _side_guesses(parts: Interval, weights: np.ndarray, errors: Interval | None) -> np.ndarray:
    point = weights @ parts.point
    disagreement = np.sqrt((weights + 0.05) @ (parts.point - point) ** 2)
    either = [disagreement, np.ones_like(point)]
    below = [*(parts.point - parts.lower), point - parts.lower[0], *either]
    above = [*(parts.upper - parts.point), parts.upper[0] - point, *either]
    if errors is not None:
        below, above = [*below, -errors.lower], [*above, errors.upper]
    return np.array([below, above])


def point_weights(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The convex combination of [parts, n] with the least Huber loss, by reweighting."""
    errors, count = points - targets, len(points)
    weights, say = np.full(count, 1 / count), np.ones(len(targets))
    for _ in range(5):
        products = (errors * say) @ errors.T
        least = products.diagonal().min()
        if least <= 1e-12 * products.max():
            return np.eye(count)[products.diagonal().argmin()]
        root = np.linalg.cholesky(products / least + 1e-3 * np.eye(count)).T
        # Scaled to sum to 1, this solution is the least on the simplex.
        weights = optimize.nnls(np.vstack([root, np.ones(count)]), np.eye(count + 1)[-1])[0]
        weights /= weights.sum()
        distances = np.abs(weights @ errors)
        say = 1 / np.maximum(1, distances / (2 * distances.mean() + 1e-300))
    return weights


def side_weights(guesses: np.ndarray, errors: np.ndarray, alpha: float) -> np.ndarray:
    """The non-negative weights of [2, guesses, n] with the least smoothed interval score."""
    unit, sizes = np.abs(errors).mean(), np.abs(guesses).mean(axis=(0, 2))
    weights, used = np.zeros(len(sizes)), sizes > 0
    if unit == 0:
        return weights
    scaled, needed = guesses[:, used] / sizes[used, None], np.stack([-errors, errors]) / unit

    def objective(trial: np.ndarray) -> tuple[float, np.ndarray]:
        sides, uneven = trial @ scaled, trial - trial.mean()
        misses = (needed - sides) / _SMOOTHING
        score = sides.sum() + 2 / alpha * _SMOOTHING * np.logaddexp(0, misses).sum()
        slope = np.einsum("sgn,sn->g", scaled, 1 - 2 / alpha * special.expit(misses))
        value, gradient = score + _RIDGE * uneven @ uneven, slope + 2 * _RIDGE * uneven
        return value / len(errors), gradient / len(errors)

    start = np.full(used.sum(), 3 / used.sum())
    found = optimize.minimize(
        objective, start, jac=True, bounds=optimize.Bounds(0), method="L-BFGS-B"
    )
    weights[used] = found.x * unit / sizes[used]
    return weights


def _choose_rounding(
    blend: Blend, point: np.ndarray, guesses: np.ndarray, targets: np.ndarray
) -> Blend:
    """The best score among the choices that cover enough, as calibration would undo the others."""

    def rank(choice: Blend) -> tuple[float, float]:
        interval = choice.finish(point, guesses)
        shortfall = (1 - blend.alpha) * (1 + 1 / len(targets)) - metrics.picp(interval, targets)
        return max(shortfall, 0), metrics.interval_score(interval, targets, alpha=blend.alpha)

    return min((blend._replace(rounding=rounding) for rounding in _ROUNDINGS), key=rank)


def fit_blend(
    features: np.ndarray,
    parts: Interval,
    targets: np.ndarray,
    folds: np.ndarray | None,
    *,
    alpha: float,
    limits: np.ndarray,
    whole: bool,
    budget: Budget,
    seed: int,
    with_error_forest: bool = True,
) -> tuple[Blend, Interval]:
    """The blend, and its intervals for the training rows.

    Args:
      features: [n, d].
      parts: [parts, n], out of fold. The first part's bounds are also tried as they stand.
      targets: [n].
      folds: [n], or None if the rows are independent.
      alpha: the miss rate.
      limits: see `Blend`.
      whole: whether every target is a whole number.
      budget: the sizes.
      seed: of the forest.
      with_error_forest: false shows what the forest earns.
    """
    weights = point_weights(parts.point, targets)
    point, forest, errors = weights @ parts.point, None, None
    if with_error_forest:
        evidence = np.hstack([features, _opinions(parts, weights)])
        forest = fit_forest(
            evidence,
            targets - point,
            extra_trees=True,
            num_trees=max(100, budget.num_trees * 2 // 3),
            max_features=min(0.6, 60 / evidence.shape[1]),
            min_samples_leaf=int(np.clip(len(targets) ** 0.5 / 4, 5, 12)),
            max_samples=budget.rows_a_tree,
            max_leaf_targets=16,
            folds=folds,
            seed=(seed + 1) % 2**31,
        )
        errors = forest.out_of_bag(evidence, alpha)
    guesses = _side_guesses(parts, weights, errors)
    some = slice(None, None, -(-len(targets) // _MOST_FITTED_ROWS))
    sides = side_weights(guesses[..., some], (targets - point)[some], alpha)
    blend = Blend(alpha, weights, sides, forest, limits, np.nan)
    blend = _choose_rounding(blend, point, guesses, targets) if whole else blend
    return blend, blend.finish(point, guesses)
