"""A Gaussian process for the mean, which suits smooth targets, few rows and many columns.

Each column has a length scale of its own. On a long table the process is expressed through a few
hundred of the rows, its centres, and still fitted to all (Nystrom's method).
"""

import dataclasses

import numpy as np

from piven_jax.learners.auto.parts import Opinion, Study, in_threads

_MOST_COLUMNS = 300
_MOST_ROWS = 30_000
_TUNING_ROWS = 256
_NOISES = np.geomspace(1e-7, 10, 25)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernels:
    """By fold: its columns and their scales, [folds, d], scaled centres, and their weights."""

    columns: np.ndarray
    scales: np.ndarray
    centres: np.ndarray
    weights: np.ndarray

    def predict(self, features: np.ndarray, folds: slice) -> Opinion:
        """The posterior mean."""
        each = zip(*(own[folds] for own in vars(self).values()), strict=True)
        means = [
            _kernel(_distances(features[:, columns] * scales, centres.astype(float))) @ weights
            for columns, scales, centres, weights in each
        ]
        return Opinion(np.array(means))


def _distances(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    squares = rows @ (-2 * centres.T)
    squares += np.einsum("nd,nd->n", rows, rows)[:, None]
    squares += np.einsum("nd,nd->n", centres, centres)
    return np.sqrt(np.abs(squares, out=squares), out=squares)


def _kernel(distances: np.ndarray) -> np.ndarray:
    """(1 + 2 d) / (1 + d)^2, in place: Matern kernels of order 3/2, mixed over their scales."""
    distances += 1
    near = np.reciprocal(distances, out=distances)
    near *= 2 - near
    return near


def _likeliest_noise(kernel: np.ndarray, targets: np.ndarray) -> float:
    values, vectors = np.linalg.eigh(kernel)
    variances = np.maximum(values, 0)[:, None] + _NOISES
    misfit = np.mean((targets @ vectors)[:, None] ** 2 / variances, axis=0) + 1e-300
    return _NOISES[np.argmin(np.log(misfit) + np.log(variances).mean(axis=0))]


def tuned_scales(
    features: np.ndarray, targets: np.ndarray, start: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    """The columns' scales and the noise, moved from `start` towards the marginal likelihood's peak.

    The scales share one factor, and each one's own change is held back by a prior.
    """
    from scipy import linalg, optimize

    features, targets = features[:_TUNING_ROWS], targets[:_TUNING_ROWS]
    rows, prior = len(targets), 0.25 + features.shape[1] / 16

    def misfit(logs: np.ndarray) -> tuple[float, np.ndarray]:
        noise, scaled = np.exp(logs[0]), features * (start * np.exp(logs[1] + logs[2:]))
        distances = _distances(scaled, scaled)
        near = 1 / (1 + distances)
        root = linalg.cholesky(_kernel(distances) + noise * np.eye(rows), check_finite=False)
        half = linalg.lapack.dtrtri(root)[0]
        inverse = half @ half.T
        solved = inverse @ targets
        size = (targets @ solved + 1e-12) / rows
        by_kernel = (inverse - np.outer(solved, solved / size)) / 2
        pull = by_kernel * (near * near * near)
        by_scale = 4 * (np.einsum("nd,nd->d", scaled, pull @ scaled) - pull.sum(axis=0) @ scaled**2)
        value = rows * np.log(size) / 2 + np.log(root.diagonal()).sum()
        slopes = [noise * by_kernel.trace(), by_scale.sum(), *(by_scale + prior * logs[2:])]
        return value + prior * logs[2:] @ logs[2:] / 2, np.array(slopes)

    noise = _likeliest_noise(_kernel(_distances(features * start, features * start)), targets)
    logs = optimize.minimize(
        misfit,
        np.array([np.log(noise), *np.zeros(len(start) + 1)]),
        jac=True,
        method="L-BFGS-B",
        bounds=[np.log(_NOISES[[0, -1]])] + [(-3, 3)] * (len(start) + 1),
        options={"maxfun": steps},
    ).x
    return start * np.exp(logs[1] + logs[2:]), float(np.exp(logs[0]))


def fit_kernels(study: Study, importance: np.ndarray) -> Kernels:
    """The scales start from the [folds, features] `importance` that boosting found."""
    count = min(study.budget.num_centres, len(study.folds) - np.bincount(study.folds).max())

    def fit_fold(fold: int) -> tuple[np.ndarray, ...]:
        columns = np.argsort(-importance[fold], kind="stable")[:_MOST_COLUMNS]
        rows = np.random.default_rng([study.seed, fold]).permutation(study.training_rows(fold))
        rows = rows[:_MOST_ROWS]
        features, targets = (
            study.features(fold, rows)[:, columns],
            study.targets[rows].astype(float),
        )
        shares = importance[fold, columns] + 1e-12
        shares = np.sqrt(shares / shares.mean()) + 0.3
        start = 0.3 * np.sqrt(shares / (shares @ features.var(axis=0) + 1e-9))
        scales, noise = tuned_scales(features, targets, start, study.budget.kernel_steps)
        # In the order that they are stored in, since BLAS rounds by the order.
        centres = np.ascontiguousarray(features[:count] * scales, np.float32)
        exact = centres.astype(float)
        among = _kernel(_distances(exact, exact))
        gram, pull = noise * among, np.zeros(count)
        for some in np.array_split(np.arange(len(rows)), -(-len(rows) // 512)):
            root = np.sqrt(study.weights[rows[some]])
            basis = _kernel(_distances(features[some] * scales, exact)) * root[:, None]
            gram += basis.T @ basis
            pull += (targets[some] * root) @ basis
        gram[np.diag_indices(count)] += 1e-15 * gram.trace()
        return columns, scales, centres, np.linalg.solve(gram, pull)

    return Kernels(*map(np.stack, zip(*in_threads(fit_fold, range(study.num_folds)), strict=True)))
