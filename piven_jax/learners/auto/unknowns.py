"""How much less is known of a row whose level is new, or whose text column is absent.

The parts learn that by themselves only where training had many such rows. For the other columns it
is measured: some rows are predicted without the column, and set beside their held-out forecasts.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from piven_jax.learners.auto.parts import MASSES, SCORES
from piven_jax.rows import Inputs

_ROWS_TO_LEARN_FROM = 100
_MOST_TRIED_ROWS = 4000


@dataclasses.dataclass(frozen=True, eq=False)
class Unknowns:
    """The variance that is added for a gap in each feature, and for the lack of each text."""

    by_feature: np.ndarray
    by_text: np.ndarray

    def widen(self, inputs: Inputs, quantiles: np.ndarray) -> np.ndarray:
        """[levels, n] quantiles with that much more normal noise."""
        added = np.isnan(inputs.features) @ self.by_feature
        if inputs.texts is not None:
            added += np.equal(inputs.texts, np.array(None)) @ self.by_text
        if not added.any():
            return quantiles
        middle = quantiles[len(SCORES) // 2]
        distances = np.sqrt((quantiles - middle) ** 2 + np.outer(SCORES**2, added))
        return np.where(added > 0, middle + np.sign(SCORES)[:, None] * distances, quantiles)


def _numbered(values: ArrayLike) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _settles(codes: np.ndarray, others: np.ndarray) -> bool:
    """Whether each of the `codes` goes with only one of the `others`."""
    example = np.empty(codes.max() + 1, int)
    example[codes] = others
    return bool((example[codes] == others).all())


def _moments(quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = MASSES @ quantiles
    return mean, MASSES @ (quantiles - mean) ** 2


def measure_unknowns(
    inputs: Inputs, folds: np.ndarray, held_out: np.ndarray, predict: Callable[[Inputs], np.ndarray]
) -> Unknowns:
    """From rows in random order, and their [levels, n] held-out quantiles."""
    texts = np.empty((len(inputs), 0), object) if inputs.texts is None else inputs.texts
    categories = np.flatnonzero(inputs.categorical)
    levels = {column: _numbered(inputs.features[:, column]) for column in categories}
    wordings = [_numbered([hash(text) for text in own]) for own in texts.T]
    rows = np.arange(len(inputs))[: np.clip(_MOST_TRIED_ROWS // (len(levels) + 1), 64, 512)]
    mean, variance = _moments(held_out[:, rows])

    def added_without(codes: np.ndarray) -> float:
        # A new make means a new model too, and a name may be both a category and a text.
        features, words = inputs.features[rows], texts[rows]
        features[:, [column for column, own in levels.items() if _settles(own, codes)]] = np.nan
        words[:, [_settles(own, codes) and _settles(codes, own) for own in wordings]] = None
        lacking = _moments(predict(Inputs(features, inputs.categorical, words)))
        # A few levels understate how far a new one can lie from them.
        caution = (codes.max() + 2) / max(codes.max(), 1)
        return max(0, np.mean(caution * (lacking[0] - mean) ** 2 + variance - lacking[1]))

    by_feature = np.zeros(len(inputs.categorical))
    for column, codes in levels.items():
        folds_with = np.bincount(np.unique(codes * (folds.max() + 1) + folds) // (folds.max() + 1))
        unknown = (folds_with[codes] == 1) | np.isnan(inputs.features[:, column])
        if unknown.sum() < min(_ROWS_TO_LEARN_FROM, len(codes) / 4):
            by_feature[column] = added_without(codes)
    return Unknowns(by_feature, np.array([added_without(codes) for codes in wordings]))
