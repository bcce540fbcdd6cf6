"""What each part of `auto` earns: the interval score without it, over the whole recipe's.

python benchmarks/auto_parts.py [TABLE ...]

It runs on development splits, five of each small table and one of each large one.
"""

import functools
import sys
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
from score_tables import ALPHA, DEVELOPMENT, cases, run_entries, summarise

from piven_jax import conformal
from piven_jax.intervals import Interval
from piven_jax.learners.auto.model import PART_NAMES
from piven_jax.learners.auto.recipe import fit_parts

RESULTS = Path(__file__).parent / "results/auto_parts.csv"
NETWORKS = tuple(name for name in PART_NAMES if name.endswith("networks"))
# The parts that each entry leaves out.
ENTRIES = {
    "whole": (),
    "no networks": NETWORKS,
    "no waves": ("wavy networks", "sharp networks"),
    "no forest": ("forest",),
    "no boosting": ("boosted trees",),
    "no error forest": ("error forest",),
    "networks alone": ("forest", "boosted trees", "error forest"),
}
# The entries of one split share its parts.
_fitted = {}


def without(
    left_out: tuple[str, ...],
    train: pd.DataFrame,
    targets: np.ndarray,
    test: pd.DataFrame,
    seed: int,
) -> Interval:
    """The recipe, blended and calibrated afresh from the parts that remain."""
    if _fitted.get("train") is not train:
        fitted = fit_parts(train.to_numpy(), targets, alpha=ALPHA, seed=seed)
        queries = fitted.dense.apply(test.to_numpy())
        _fitted.update(train=train, fit=(fitted, queries, fitted.parts.predict(queries, ALPHA)))
    fitted, queries, by_fold = _fitted["fit"]
    kept = itemgetter([name not in left_out for name in PART_NAMES])
    blend, out_of_fold = fitted.fit_blend(
        fitted.out_of_fold.map(kept), with_error_forest="error forest" not in left_out
    )
    interval = blend.predict(queries, [parts.map(kept) for parts in by_fold])
    return conformal.calibrate(out_of_fold, targets).apply(interval, ALPHA)


def main(tables: list[str]) -> None:
    entries = {name: functools.partial(without, parts) for name, parts in ENTRIES.items()}
    for table in tables:
        splits = cases([table], first_split=100, max_splits=DEVELOPMENT[table] // 4)
        run_entries(entries, splits, RESULTS)
    scores = summarise(RESULTS).score.unstack()[list(ENTRIES)]
    ratios = scores.div(scores.pop("whole"), axis="index")
    ratios.loc["geometric mean"] = np.exp(np.log(ratios).mean())
    print(ratios.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main(sys.argv[1:] or list(DEVELOPMENT))
