"""Finds columns that give the target away, and so will not be known when predicting."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from piven_jax.data.tables.dense import count_common
from piven_jax.data.tables.table import list_names

_SAMPLE_ROWS = 4000
_MIN_ROWS = 20
_MOST_TOGETHER = 6
_UNEXPLAINED = 1e-4  # Share of the target's variance that rounding may leave.
_RANK_CORRELATION = 0.998


def find_leaks(
    features: np.ndarray, categorical: np.ndarray, names: Sequence[str], targets: np.ndarray
) -> list[str]:
    """Warnings on columns that fix the target: one alone, or a few by their sum or product.

    Args:
      features: float64 [n, d] as `Schema.encode` gives them.
      categorical: bool [d].
      names: [d].
      targets: [n], without gaps.
    """
    rows = np.random.default_rng(0).permutation(len(targets))[:_SAMPLE_ROWS]
    features, targets = features[rows], targets[rows]
    if len(rows) < _MIN_ROWS or np.ptp(targets) == 0:
        return []
    alone = [
        column
        for column, values in enumerate(features.T)
        if (_sorts_into_levels if categorical[column] else _ranks_alike)(values, targets)
    ]
    warnings = [
        f"Column {list_names([names[column]])} gives the target away. Drop it, unless it will be "
        "known when you predict."
        for column in alone
    ]
    others = np.setdiff1d(np.flatnonzero(~categorical), alone)
    together = others[_linear_parts(features[:, others], targets)]
    if not len(together):  # A product or a ratio is a sum of logarithms.
        logs = np.log(np.where(features[:, others] > 0, features[:, others], np.nan))
        together = others[_linear_parts(logs[targets > 0], np.log(targets[targets > 0]))]
    if len(together):
        warnings.append(
            f"Columns {list_names([names[column] for column in together])} together give the "
            "target away. Drop them, unless they will be known when you predict."
        )
    return warnings


def _ranks_alike(values: np.ndarray, targets: np.ndarray) -> bool:
    known = ~np.isnan(values)
    if known.sum() < _MIN_ROWS:
        return False
    values, targets = values[known], targets[known]
    if values.min() == values.max() or targets.min() == targets.max():
        return False
    ranks = pd.DataFrame({"column": values, "target": targets}).rank().to_numpy()
    return bool(abs(np.corrcoef(ranks.T)[0, 1]) >= _RANK_CORRELATION)


def _sorts_into_levels(codes: np.ndarray, targets: np.ndarray) -> bool:
    # Rare levels are pooled, or the id of rows that have a copy would pass for a leak.
    levels = pd.Series(targets).groupby(np.minimum(codes, count_common(codes)), dropna=False)
    spare_rows = len(targets) - levels.ngroups
    return bool(spare_rows >= _MIN_ROWS and (levels.nunique() == 1).all())


def _linear_parts(features: np.ndarray, targets: np.ndarray) -> list[int]:
    """The two or more columns of which the target is a weighted sum, if a few are enough."""
    if len(targets) < _MIN_ROWS or features.shape[1] < 2:
        return []
    # Large weights in a fit on every column name the suspects; a fit on them alone decides.
    filled = np.nan_to_num(_standardise(features))
    gram = filled.T @ filled + 1e-6 * len(targets) * np.eye(filled.shape[1])
    weights = np.linalg.solve(gram, filled.T @ np.nan_to_num(_standardise(targets)))
    suspects = np.argsort(-np.abs(weights))[:_MOST_TOGETHER].tolist()
    for count in range(2, len(suspects) + 1):
        parts = suspects[:count]
        if _explains(features[:, parts], targets):
            for column in parts[::-1]:
                fewer = [part for part in parts if part != column]
                if len(fewer) > 1 and _explains(features[:, fewer], targets):
                    parts = fewer
            return sorted(parts)
    return []


def _explains(features: np.ndarray, targets: np.ndarray) -> bool:
    complete = ~np.isnan(features).any(axis=1)
    if complete.sum() < _MIN_ROWS or np.ptp(targets[complete]) == 0:
        return False
    inputs, outputs = _standardise(features[complete]), _standardise(targets[complete])
    residuals = outputs - inputs @ np.linalg.lstsq(inputs, outputs)[0]
    # Against the bulk's spread too: a fit that only passes through one outlier explains nothing.
    bulk = np.median(np.abs(outputs - np.median(outputs))) or 1.0
    return bool(np.mean(residuals**2) < _UNEXPLAINED and np.median(np.abs(residuals)) < bulk / 50)


def _standardise(values: np.ndarray) -> np.ndarray:
    """Mean 0 and spread 1 down each column, leaving gaps as they are."""
    frame = pd.DataFrame(values)
    frame = frame / frame.abs().max().replace(0, 1)  # Or squares could overflow.
    scaled = (frame - frame.mean()) / frame.std(ddof=0).replace(0, 1)
    return scaled.to_numpy().reshape(values.shape)
