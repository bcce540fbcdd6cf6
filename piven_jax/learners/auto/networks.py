"""Networks that give every level at once. One forward pass serves JAX and NumPy.

They extend PIVEN's head to many levels: a point, and positive steps away from it on each side, so
that quantiles cannot cross. A plain network is slow to learn sharp detail along one feature, so it
also sees waves of the leading ones at fixed random frequencies (Tancik et al. 2020).
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from piven_jax.learners.auto.parts import MEDIAN, SCORES, Opinion

# From the steps to the quantiles. Equal steps give tails a little heavier than a normal's.
_GAPS = np.arange(len(SCORES) - 1)
_SIGNS = (np.arange(len(SCORES))[:, None] > _GAPS).astype(int) - (_GAPS < MEDIAN)
_RUNNING_SUMS = (_SIGNS * np.diff(SCORES * (1 + 0.04 * SCORES**2))).astype(np.float32)
NUM_OUTPUTS = len(SCORES) + 1
_ROWS_AT_ONCE, _ROWS_A_BLOCK = 256, 16


def wave(turns: Any, xp: Any = np) -> Any:
    """Two parabolas within 0.06 of sin(2 pi turns), at a fraction of a sine's cost on a CPU."""
    phase = turns - xp.floor(turns + 0.5)
    return phase * (8 - 16 * abs(phase))


def _blockwise(weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """A product in blocks of one size: BLAS rounds by the size, which would tie rows to a batch."""

    def blocks(array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:-1], -1, _ROWS_A_BLOCK).swapaxes(-2, -3)

    product = np.empty((*units.shape[:-2], weights.shape[-2], units.shape[-1]), units.dtype)
    np.matmul(weights[..., None, :, :], blocks(units), out=blocks(product))
    return product


def forward(params: Mapping[str, Any], inputs: Any, xp: Any = np) -> Any:
    """[..., levels, n] from [..., features, n]. Square roots stand in for slower exponentials."""
    times = _blockwise if xp is np else xp.matmul

    def positive(values: Any) -> Any:
        return (values + xp.sqrt(values * values + 1)) / 2

    def layer(number: int, units: Any) -> Any:
        return times(params[f"weights_{number}"], units) + params[f"biases_{number}"][..., None]

    waved = inputs[..., None, : params["phases"].shape[-1], :]
    turns = params["frequencies"][..., None] * waved + params["phases"][..., None]
    waves = params["amplitudes"][..., None, :, None] * wave(turns, xp)
    waves = waves.reshape(*waves.shape[:-3], -1, waves.shape[-1])
    units = xp.concatenate([params["gains"][..., None] * inputs, waves], axis=-2)
    for number in range(2):
        units = layer(number, units)
        units = units * (0.5 + 0.5 * units / xp.sqrt(units * units + 2))
    outputs = layer(2, units)
    point, width, steps = outputs[..., :1, :], outputs[..., 1:2, :], outputs[..., 2:, :]
    return point + times(_RUNNING_SUMS, positive(steps) * (2 * positive(width) ** 2))


@dataclasses.dataclass(frozen=True, eq=False)
class QuantileNetworks:
    """Networks of one kind. All arrays start with the axes [folds, members].

    Attributes:
      columns: the features that each takes, of which the first get waves.
      gains, amplitudes: what quietens each feature, and its waves.
    """

    columns: np.ndarray
    gains: np.ndarray
    amplitudes: np.ndarray
    frequencies: np.ndarray
    phases: np.ndarray
    weights_0: np.ndarray
    biases_0: np.ndarray
    weights_1: np.ndarray
    biases_1: np.ndarray
    weights_2: np.ndarray
    biases_2: np.ndarray

    def predict(self, features: np.ndarray, folds: slice) -> Opinion:
        """The members' mean quantiles."""
        params = {name: array[folds] for name, array in vars(self).items()}
        rows = len(features)
        features = features.take(range(rows + -rows % _ROWS_A_BLOCK), axis=0, mode="clip")
        quantiles = [
            forward(params, features[first : first + _ROWS_AT_ONCE].T[params["columns"]]).mean(
                axis=1
            )
            for first in range(0, len(features), _ROWS_AT_ONCE)
        ]
        return Opinion.of_quantiles(np.concatenate(quantiles, axis=-1)[..., :rows])
