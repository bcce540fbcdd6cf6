"""The scores of a split, and their mean and standard error over splits."""

from collections.abc import Mapping, Sequence

import numpy as np

from piven_jax import metrics
from piven_jax.errors import UserError
from piven_jax.estimates import mean_and_stderr
from piven_jax.intervals import Interval

METRICS = ("picp", "mpiw", "interval_score", "rmse", "mae", "point_outside", "rmse_to_mean")


def score_split(
    interval: Interval,
    targets: np.ndarray,
    *,
    alpha: float,
    target_std: float,
    has_bounds: bool = True,
) -> dict[str, float]:
    """Widths and the interval score are in units of `target_std`; errors are in the target's.

    `point_outside` is the share of rows whose point lies outside its own bounds.
    """
    interval = interval.map(lambda values: np.asarray(values, np.float64))
    broken = ~np.isfinite(interval).all(axis=0)
    if broken.any():
        raise UserError(
            f"{broken.sum()} of {broken.size} predictions are not finite. "
            "Lower learning_rate, or check the method's interval and aggregation."
        )
    scores = {"rmse": metrics.rmse(interval, targets), "mae": metrics.mae(interval, targets)}
    if has_bounds:
        scores |= {
            "picp": metrics.picp(interval, targets),
            "mpiw": metrics.mpiw(interval) / target_std,
            "interval_score": metrics.interval_score(interval, targets, alpha=alpha) / target_std,
            "point_outside": 1 - metrics.picp(interval, interval.point),
        }
    return {name: float(scores[name]) for name in METRICS if name in scores}


def summarise(splits: Sequence[Mapping[str, float]]) -> dict[str, dict[str, float | None]]:
    """Each metric's mean and standard error; one split has no standard error."""
    found = {it: mean_and_stderr([s[it] for s in splits]) for it in METRICS if it in splits[0]}
    return {name: {"mean": mean, "stderr": stderr} for name, (mean, stderr) in found.items()}
