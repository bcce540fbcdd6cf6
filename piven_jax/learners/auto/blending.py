"""From the parts' opinions to one distribution. All weights are fitted on held-out rows.

The centre is a weighted mean of the parts' means. The quantiles lie a weighted sum of shapes away
from it: each part's own, that of a forest grown on the centre's errors, and those errors' overall
distribution, both as it is and stretched by how much the parts disagree.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from piven_jax.learners.auto.parts import LEVELS, MASSES, MEDIAN, SCORES, Opinion

_MOST_FITTED_ROWS = 20_000
_FITTED_LEVELS = np.array([2, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 24])
# What draws the weights towards being equal, in rows' worth of loss.
_CENTRE_PRIOR, _SHAPE_PRIOR = 3.0, 3.0
_LEAST_WEIGHT = 0.01
_TENTH = 5  # The place of the level 0.1.


class Summary(NamedTuple):
    """The parts' opinions side by side. Each is a mean over the folds' models.

    Attributes:
      centre, disagreement: [n].
      shapes: [parts with quantiles, levels, n], each about its own mean.
      offsets: [those parts, n], from the centre to those means.
    """

    centre: np.ndarray
    disagreement: np.ndarray
    shapes: np.ndarray
    offsets: np.ndarray

    def evidence(self) -> np.ndarray:
        """[n, features] that the forest of errors splits on, beside the row itself."""
        lower, middle, upper = (self.shapes[:, place] for place in (_TENTH, MEDIAN, -1 - _TENTH))
        columns = [self.centre] * 2, self.disagreement, middle - lower, upper - middle
        return np.vstack(columns, dtype=np.float32).T

    def take(self, rows: slice) -> "Summary":
        """Some of the rows."""
        return Summary(*(array[..., rows] for array in self))


def summarise(opinions: Sequence[Opinion], weights: np.ndarray) -> Summary:
    """Folds are averaged last, or the parts would disagree less than they did when held out.

    Args:
      opinions: with an axis of folds, which may have a length of 1.
      weights: float32 [parts], of the centre.
    """
    means = np.array(np.broadcast_arrays(*(opinion.mean for opinion in opinions)), float)
    centres = (weights[:, None, None] * means).sum(axis=0)
    says = (weights + 0.02) / (weights + 0.02).sum()
    disagreement = np.sqrt((says[:, None, None] * (means - centres) ** 2).sum(axis=0)).mean(axis=0)
    shaped = [place for place, opinion in enumerate(opinions) if opinion.quantiles is not None]
    quantiles = np.array([q.mean(axis=0, dtype=float) for _, q in opinions if q is not None])
    centre, own = centres.mean(axis=0), means[shaped].mean(axis=1)
    return Summary(centre, disagreement, quantiles - own[:, None], own - centre)


@dataclasses.dataclass(frozen=True, eq=False)
class Blend:
    """The weights of the shapes.

    Attributes:
      usual: [levels], the quantiles of the centre's errors.
      relative: [levels], those of the errors over the disagreement plus `calm`.
      weights: one for each of `guesses`.
    """

    usual: np.ndarray
    relative: np.ndarray
    calm: float
    weights: np.ndarray

    def guesses(self, summary: Summary, errors: np.ndarray) -> list[np.ndarray]:
        """Guesses at the quantiles of the centre's error, which broadcast to [levels, n]."""
        stretched = np.outer(self.relative, summary.disagreement + self.calm)
        return [*summary.shapes, errors, self.usual[:, None], stretched, *summary.offsets]

    def quantiles(self, summary: Summary, errors: np.ndarray) -> np.ndarray:
        """[levels, n], given those of the forest of errors."""
        terms = zip(self.weights, self.guesses(summary, errors), strict=True)
        return sum((weight * guess for weight, guess in terms), summary.centre)


def centre_weights(means: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The convex combination of [parts, n] with the least pseudo-Huber loss."""
    from scipy import optimize

    errors, say = (
        (means - targets.astype(float))[:, :_MOST_FITTED_ROWS],
        weights[:_MOST_FITTED_ROWS],
    )
    errors /= (np.abs(errors) @ say).min() / say.sum() + 1e-12
    count, say = len(means), say / say.mean()

    def loss(trial: np.ndarray) -> tuple[float, np.ndarray]:
        error, uneven = trial @ errors, trial - 1 / count
        size = np.hypot(error, 1.0)
        value, slope = say @ size, errors @ (say * error / size)
        value, slope = value + _CENTRE_PRIOR * uneven @ uneven, slope + 2 * _CENTRE_PRIOR * uneven
        return value / len(say), slope / len(say)

    found = optimize.minimize(
        loss,
        np.eye(count)[(np.abs(errors) @ say).argmin()],
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(np.ones(count), 1, 1),
        tol=1e-9,
    ).x
    found[found < min(_LEAST_WEIGHT, found.max())] = 0
    return (found / found.sum()).astype(np.float32)


def fit_blend(
    summary: Summary, by_forest: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Blend:
    """The non-negative weights with the least smoothed pinball loss.

    Args:
      summary: of held-out opinions.
      by_forest: [levels, n], held out, from the forest of errors.
      targets, weights: [n].
    """
    from scipy import optimize

    errors, calm = targets - summary.centre, 0.3 * float(summary.disagreement.mean()) + 1e-12
    usual, relative = (
        np.quantile(own, LEVELS, weights=weights, method="inverted_cdf")
        for own in (errors, errors / (summary.disagreement + calm))
    )
    some = slice(_MOST_FITTED_ROWS)
    summary, errors, say = summary.take(some), errors[some], weights[some] / weights[some].mean()
    unit, parts = np.mean(say * np.abs(errors)) + 1e-12, len(summary.shapes)
    guesses = Blend(usual, relative, calm, np.empty(0)).guesses(summary, by_forest[:, some])
    # A network that has learnt its rows by heart is too narrow, but may still know the shape.
    sizes = np.ones(len(guesses))
    sizes[:parts] = unit / ((MASSES @ np.abs(summary.shapes) * say).mean(axis=1) + 0.05 * unit)
    table = np.array([own[_FITTED_LEVELS].ravel() for own in np.broadcast_arrays(*guesses)])
    table = (table * (sizes / unit)[:, None]).astype(np.float32)
    prior = np.array([1.0] * (parts + 1) + [0.4] * 2 + [0.0] * parts)
    prior /= prior.sum()
    by_level = np.exp(SCORES[_FITTED_LEVELS] ** 2 / 4)
    counts = np.outer(by_level / by_level.sum(), say).ravel().astype(np.float32)
    tilts = np.repeat(LEVELS[_FITTED_LEVELS] - 0.5, len(errors)).astype(np.float32)
    wanted = np.tile(errors / unit, len(_FITTED_LEVELS)).astype(np.float32)

    def loss(trial: np.ndarray) -> tuple[float, np.ndarray]:
        misses, moved = wanted - trial.astype(np.float32) @ table, trial - prior
        smooth = np.sqrt(misses * misses + 0.003)
        value = np.sum(counts * (tilts * misses + smooth / 2), dtype=float)
        slope = -table @ (counts * (tilts + misses / smooth / 2))
        value, slope = value + _SHAPE_PRIOR * moved @ moved, slope + 2 * _SHAPE_PRIOR * moved
        return value / len(errors), slope / len(errors)

    bounds, options = optimize.Bounds(0), {"ftol": 1e-7}
    found = optimize.minimize(
        loss, prior, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return Blend(usual, relative, calm, (found.x * sizes).astype(np.float32))
