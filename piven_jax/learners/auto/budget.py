"""How much of each part the recipe trains. It follows from the number of rows and the quality."""

from typing import NamedTuple

import numpy as np

# Effort relative to the default.
_EFFORTS = {"fast": 0.3, "default": 1.0, "best": 4.0}


class Budget(NamedTuple):
    """The sizes of the parts. Each is for one fold's model.

    Attributes:
      inner_folds: on how many parts of its rows the effects of levels and words are cross-fitted.
      num_members: networks of each kind.
      steps: of the networks, on a table whose noise is half of the target's spread.
      epochs: in place of `steps`.
      num_trees: in each forest.
      num_leaves: the most in a whole forest, which is what bounds the model's size.
      num_centres: of the kernel regression.
    """

    inner_folds: int
    hidden: int
    batch_size: int
    steps: int
    epochs: int | None
    num_members: int
    boosting_rounds: int
    boosting_rate: float
    num_trees: int
    num_leaves: int
    num_centres: int
    kernel_steps: int


def num_folds(rows: int, quality: str) -> int:
    """More folds leave each model more rows, and calibrate on models closer to the final one."""
    return max(2, min(rows, {"fast": 3, "default": 5, "best": 10}[quality]))


def budget_for(rows: int, quality: str, folds: int) -> Budget:
    """Steps and trees level off, so that time grows more slowly than the rows."""
    effort = _EFFORTS[quality]
    return Budget(
        inner_folds=4 if effort < 1 or rows > 50_000 else 8,
        hidden=64,
        batch_size=64 if rows < 4000 else 128 if rows < 100_000 else 256,
        steps=round(
            min(effort, 1) * np.clip(20 * rows**0.5 * max(1, rows / 2400) ** 0.25, 400, 2e4)
        ),
        epochs=None,
        num_members=2 if effort > 1 else 1,
        boosting_rounds=round(300 * effort**0.7),
        boosting_rate=0.08 / effort**0.6,
        num_trees=max(4, round(effort**0.7 * np.clip(1e4 / rows**0.5, 100, 200) / folds)),
        num_leaves=round(effort * 400_000 / folds),
        num_centres=round(384 * effort**0.5),
        kernel_steps=round(8 * effort**0.5),
    )
