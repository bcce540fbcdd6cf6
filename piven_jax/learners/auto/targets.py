"""What the recipe learns from the target alone: its wild values, its skew and its limits."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from piven_jax.scaling import fit_scaler

_POWERS = (1.0, 0.5, 0.0)


def tame(targets: np.ndarray, alpha: float) -> np.ndarray:
    """Pulls in values far beyond all the others, such as a slipped decimal point.

    They lie outside any interval at this level, and would otherwise set every scale.
    """
    ordered = np.sort(targets)
    beyond = min(max(1, int(min(0.01, alpha / 4) * len(targets))), (len(targets) - 1) // 2)
    low, high = ordered[beyond], ordered[-1 - beyond]
    return (
        np.clip(targets, low - 5 * (high - low), high + 5 * (high - low)) if high > low else targets
    )


def natural_limits(targets: np.ndarray) -> np.ndarray:
    """[least, most]: an extreme that many rows share, such as a cap, or 0 if none is negative."""
    least, most = targets.min(), targets.max()
    pile = max(3, 0.005 * len(targets))
    floor = least if np.sum(targets == least) >= pile else 0.0 if least >= 0 else -np.inf
    return np.array([floor, most if np.sum(targets == most) >= pile else np.inf])


class TargetScale(NamedTuple):
    """A Box-Cox transform of (target + shift), then standardisation. Power 1 is no transform."""

    power: float
    shift: float
    mean: float
    std: float
    highest: float

    def apply(self, targets: np.ndarray) -> np.ndarray:
        """To the scale on which the networks and the boosted trees learn."""
        bent = targets if self.power == 1 else special.boxcox(targets + self.shift, self.power)
        return (bent - self.mean) / self.std

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Back to the target's units. Quantiles survive the trip, so bounds do."""
        values = np.asarray(values, np.float64)
        if self.power == 1:
            return values * self.std + self.mean
        # The ceiling keeps the exponential of an extrapolation from running away.
        bent = np.minimum(values, self.highest + 1) * self.std + self.mean
        bent = np.maximum(bent, -1 / self.power) if self.power else bent
        return special.inv_boxcox(bent, self.power) - self.shift


def fit_target_scale(targets: np.ndarray, guesses: np.ndarray) -> TargetScale:
    """For a skewed target that is never negative, the power that makes errors likeliest normal.

    Args:
      targets: [n].
      guesses: [n], out-of-fold predictions within the targets' range.
    """
    power, shift = 1.0, 0.0
    if targets.min() >= 0 and targets.std() > 1e-6 * targets.max() and stats.skew(targets) > 1:
        shift = float(np.quantile(targets[targets > 0], 0.05))
        shifted, guessed = targets + shift, guesses + shift

        def log_likelihood(power: float) -> float:
            errors = special.boxcox(shifted, power) - special.boxcox(guessed, power)
            return (power - 1) * np.log(shifted).mean() - np.log(np.mean(errors**2) + 1e-300) / 2

        power = max(_POWERS, key=log_likelihood)
    bent = TargetScale(power, shift, 0.0, 1.0, 0.0).apply(targets)
    scaler = fit_scaler(bent)
    return TargetScale(
        power, shift, float(scaler.mean), float(scaler.std), float(scaler.apply(bent.max()))
    )
