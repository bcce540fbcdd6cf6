"""Hamidieh's critical temperatures of superconductors, with 81 features of each material."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from piven_jax.data.download import RawFile, damaged, fetch, find, read_columns
from piven_jax.data.uci import UCI

SOURCE = RawFile(
    "superconductivity/train.csv",
    UCI + "00464/superconduct.zip",
    "4dfb6e3a1f6ffd969e5a5e42f093c4800d1e2a6c8b1e309f8fcd9f23d86952f3",
    member="train.csv",
)
SAMPLE = "superconductivity/sample.csv"
NUM_ROWS = 21_263
NUM_FEATURES = 81
TARGET = "critical_temp"


class Materials(NamedTuple):
    """Features [n, 81], their names, critical temperatures [n] in kelvin, and the file read."""

    features: np.ndarray
    names: list[str]
    targets: np.ndarray
    path: Path


def load(*, whole: bool = False) -> Materials:
    """The owners' table, or, unless `whole`, any of its rows that the user has put at `SAMPLE`."""
    sample = None if whole else find(SAMPLE)
    path = sample or fetch(SOURCE)
    frame = read_columns(path)
    if frame.shape[1] != NUM_FEATURES + 1 or TARGET not in frame:
        raise damaged(path, f"it should have {NUM_FEATURES} features and {TARGET}")
    if sample is None and len(frame) != NUM_ROWS:
        raise damaged(path, f"it has {len(frame):,} rows, not {NUM_ROWS:,}")
    try:
        incomplete = ~np.isfinite(frame.to_numpy(np.float64)).all(axis=1)
    except ValueError as error:
        raise damaged(path, error) from error
    if incomplete.any():
        raise damaged(path, f"data row {np.argmax(incomplete) + 1} lacks a number")
    targets = frame.pop(TARGET).to_numpy(np.float64)
    return Materials(frame.to_numpy(np.float64), list(frame), targets, path)
