"""How much of each part the recipe trains. It follows from the number of rows and the quality."""

from typing import NamedTuple

import numpy as np

from piven_jax.errors import unknown

# Effort relative to the default.
QUALITIES = {"fast": 0.3, "default": 1.0, "best": 3.0}
_MANY_ROWS = 20_000


class Budget(NamedTuple):
    """The sizes of the networks, of the boosted trees and of the two forests."""

    hidden: tuple[int, ...]
    batch_size: int
    steps: int
    num_members: int
    boosting_rounds: int
    boosting_rate: float
    num_trees: int
    rows_a_tree: int


def _effort(quality: str) -> float:
    if quality not in QUALITIES:
        raise unknown("quality", quality, QUALITIES)
    return QUALITIES[quality]


def num_folds(rows: int, quality: str = "default") -> int:
    """More folds leave each member more rows, and calibrate on models closer to the final one."""
    return max(2, min(rows, round(5 * _effort(quality) ** 0.4)))


def budget_for(rows: int, quality: str) -> Budget:
    """Steps and trees level off, so that time grows more slowly than the rows."""
    effort = _effort(quality)
    # On few rows, wider or longer-trained networks overfit, so further effort buys more of them.
    grown, more = (effort > 1 and rows > _MANY_ROWS), (effort > 1 and rows <= _MANY_ROWS)
    length = 1 if more else effort
    return Budget(
        hidden=(128, 128) if grown else (64, 64),
        batch_size=64 if rows < 4000 else 128 if rows < 100_000 else 256,
        steps=round(length * min(max(50 * rows**0.5, min(6 * rows, 1200)), 20_000)),
        num_members=round(effort) if more else 1,
        boosting_rounds=round(400 * effort),
        boosting_rate=0.1 / effort**0.6,
        num_trees=int(max(100, effort**0.7 * np.clip(2e6 / rows, 200, 400))),
        rows_a_tree=round(30_000 * min(effort, 1) ** 0.5),
    )
