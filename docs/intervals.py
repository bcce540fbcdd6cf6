"""Draws the README's picture from a default `PivenRegressor`. Takes under a minute.

python docs/intervals.py
"""

from pathlib import Path

import numpy as np

from piven_jax import PivenRegressor, use_all_cores
from piven_jax.reports import plots


def simulate(rows, rng):
    """A curve whose noise is skewed upwards and grows to the right."""
    x = rng.uniform(0, 10, rows)
    spread = 0.12 + 0.012 * x**2
    return x[:, None], np.sin(x) + 0.3 * x + spread * (rng.gamma(2, 0.7, rows) - 1.4)


def main():
    use_all_cores()
    rng = np.random.default_rng(0)
    model = PivenRegressor().fit(*simulate(3000, rng))
    (X, y), grid = simulate(5000, rng), np.linspace(0, 10, 120)
    with plots.figure(Path(__file__).with_suffix(".png"), (7.4, 3.3)) as drawing:
        axes = drawing.subplots()
        for alpha, opacity in [(0.05, 0.16), (0.5, 0.34)]:
            lower, upper, _ = model.predict_interval(X, alpha)
            held = np.mean((lower <= y) & (y <= upper))
            label = f"{1 - alpha:.0%} interval: holds {held:.1%} of new rows"
            band = model.predict_interval(grid[:, None], alpha)
            axes.fill_between(
                grid, band.lower, band.upper, color=plots.BLUE, alpha=opacity, lw=0, label=label
            )
        axes.plot(grid, band.point, color=plots.BLUE, lw=1.6, label="point")
        label = "600 of those 5,000 simulated rows"
        axes.plot(X[:600, 0], y[:600], ".", color="#222222", ms=2.2, label=label)
        axes.set(xlabel="feature", ylabel="target", xlim=(0, 10))
        axes.legend(loc="upper left")


if __name__ == "__main__":
    main()
