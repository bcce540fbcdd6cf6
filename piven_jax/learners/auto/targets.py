"""The scale on which the parts learn the target: tamed, evened out and standardised."""

import dataclasses

import numpy as np

# In units of the target's mean distance from its median. The widest bend is a straight line.
_BENDS = (4.0, 2.0, 1.0, 0.5)
_STRAIGHT = 1e4
_LEAST_GAIN = 0.02  # In log-likelihood for each row, to be worth a bend.


def tame(targets: np.ndarray) -> np.ndarray:
    """Pulls in values far beyond all the others, such as a slipped decimal point."""
    ordered = np.sort(targets)
    beyond = min(max(1, len(targets) // 100), (len(targets) - 1) // 2)
    low, high = ordered[beyond], ordered[-1 - beyond]
    margin = 10 * (high - low) if high > low else np.inf
    return np.clip(targets, low - margin, high + margin)


@dataclasses.dataclass(frozen=True)
class TargetScale:
    """asinh((target - centre) / bend), standardised: straight near the centre, and a log beyond.

    Attributes:
      std: 0 for a constant target.
      least, most: on this scale. They keep an extrapolation's exponential from running away.
    """

    centre: float
    bend: float
    mean: float
    std: float
    least: float
    most: float

    def apply(self, targets: np.ndarray) -> np.ndarray:
        """From the target's units."""
        bent = np.arcsinh((targets - self.centre) / self.bend)
        return np.clip((bent - self.mean) / (self.std or 1), self.least, self.most)

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Back to the target's units. Quantiles survive the trip."""
        bent = np.clip(values.astype(np.float64), self.least, self.most) * self.std + self.mean
        return np.sinh(bent) * self.bend + self.centre

    def slope(self, values: np.ndarray) -> np.ndarray:
        """In proportion to the target's units that a step on this scale is worth."""
        return np.cosh(np.clip(values, self.least, self.most) * self.std + self.mean)


def fit_target_scale(targets: np.ndarray, guesses: np.ndarray) -> TargetScale:
    """The scale on which the errors of held-out guesses at the first targets are most normal."""
    centres = np.quantile(targets, [0.01, 0.5, 0.99])
    unit = np.abs(targets - centres[1]).mean() or 1.0

    def log_likelihood(choice: tuple[float, float]) -> float:
        centre, bend = choice
        given, guessed = (targets[: len(guesses)] - centre) / bend, (guesses - centre) / bend
        error = np.mean((np.arcsinh(given) - np.arcsinh(guessed)) ** 2) + 1e-300
        cost = _LEAST_GAIN * (bend < _STRAIGHT * unit)
        return -np.log(bend * np.hypot(1, given)).mean() - np.log(error) / 2 - cost

    bent = [(centre, bend * unit) for centre in centres for bend in _BENDS]
    centre, bend = max([(centres[1], _STRAIGHT * unit), *bent], key=log_likelihood)
    values = np.arcsinh((targets - centre) / bend)
    mean, std = values.mean(), values.std()
    # Three times the targets' range beyond either end.
    ends = np.array([targets.min(), targets.max()]) + 3 * np.ptp(targets) * np.array([-1, 1])
    least, most = (np.arcsinh((ends - centre) / bend) - mean) / (std or 1)
    return TargetScale(centre, bend, mean, std, least, most)
