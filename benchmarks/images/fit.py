"""The defaults of `piven fit --image` on a fifth of a dataset that is held back.

    python -m benchmarks.images.fit bone_age --learn=male
    python -m benchmarks.images.fit utkface
    python -m benchmarks.images.fit hc18 --learn="pixel size(mm)"
    python -m benchmarks.images.fit hc18 --validation --config.network.backbone=dinov2

With --validation the fifth is not touched. The scores are then those of the fit's own held-out
images, and settings may be chosen on them. --images=N thins the training images.

The images are first written to the cache as a user has them: files, with train.csv and test.csv.
"""

import argparse
import io
import json
import resource
import sys
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from piven_jax import metrics, use_all_cores
from piven_jax.configs import images
from piven_jax.core.files import atomic_folder, cache_dir
from piven_jax.core.intervals import Interval
from piven_jax.data import download
from piven_jax.data.images.archives import index_files
from piven_jax.data.images.listings import DataSettings, find_listing
from piven_jax.data.tables.options import ReadOptions
from piven_jax.data.tables.table import as_table
from piven_jax.launch.overrides import apply_overrides, split_overrides
from piven_jax.learners.registry import resolve_config
from piven_jax.model import fitting
from piven_jax.model.images import prepare_images
from piven_jax.model.roles import Roles
from piven_jax.neural.sharding import use_compilation_cache

ALPHA = 0.05
LABELS = {"hc18": "training_set_pixel_size_and_HC.csv", "bone_age": "boneage-training-dataset.csv"}


def as_files(dataset: str) -> Path:
    """The dataset's folder in the cache. A subject, or the copies of a picture, are on one side."""
    if (folder := cache_dir() / "benchmarks" / dataset).exists():
        return folder
    entries = find_listing(dataset, DataSettings((1, 1)), ReadOptions(), print).entries()
    table = pd.DataFrame(index=range(len(entries)))
    if dataset in LABELS:
        labels = index_files(download.expected_at(dataset))[LABELS[dataset]]
        table = pd.read_csv(io.BytesIO(labels()))
    with atomic_folder(folder) as partial:
        rows = []
        for entry in entries:
            if entry.read and not entry.is_test:
                (partial / entry.name).write_bytes(content := entry.read())
                subject = entry.subject or f"copy{zlib.crc32(content)}"
                rows.append((entry.row, entry.name, entry.target, subject))
        table = pd.DataFrame(rows, columns=["row", "file", "target", "subject"]).join(table, "row")
        subjects = np.random.RandomState(0).permutation(table.subject.unique())
        is_test = table.subject.isin(subjects[: len(subjects) // 5])
        table[is_test].to_csv(partial / "test.csv", index=False)
        table[~is_test].to_csv(partial / "train.csv", index=False)
    return folder


def scores(interval: Interval, targets: np.ndarray) -> dict[str, float]:
    """Beside the best constant width around the same points, which is chosen in hindsight."""
    reach = np.quantile(np.abs(targets - interval.point), 1 - ALPHA)
    constant = Interval(interval.point - reach, interval.point + reach, interval.point)
    return {
        "mae": float(metrics.mae(interval, targets)),
        "coverage": float(metrics.picp(interval, targets)),
        "width": float(metrics.mpiw(interval)),
        "score": float(metrics.interval_score(interval, targets, alpha=ALPHA)),
        "constant_width": float(2 * reach),
        "constant_score": float(metrics.interval_score(constant, targets, alpha=ALPHA)),
    }


def fit(given: argparse.Namespace, overrides: Mapping[str, str]) -> tuple[Any, Any]:
    """The model and its held-out rows."""
    folder, config = as_files(given.dataset), apply_overrides(images.fit_config(), overrides)
    train = pd.read_csv(folder / "train.csv")
    if given.images:
        train = train.sample(given.images, random_state=0)
    plan = fitting.Plan(
        resolve_config(config.to_dict())[0],
        Roles(subject="subject"),
        calibration=given.calibration,
        num_folds=config.num_folds,
    )
    table = as_table(train[["file", "subject", *given.learn]])
    prepared = prepare_images(table, train.target.to_numpy(float), plan, "file", folder)
    return fitting.fit(prepared, progress=True)


def main() -> None:
    use_all_cores()
    use_compilation_cache()
    arguments, overrides = split_overrides(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["bone_age", "utkface", "hc18"])
    parser.add_argument("--learn", action="append", default=[], help="a column of the label file")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--images", type=int)
    parser.add_argument("--calibration", default="auto")
    given = parser.parse_args(arguments)
    folder, started = as_files(given.dataset), time.perf_counter()
    model, held_out = fit(given, overrides)
    cost = {"minutes": (time.perf_counter() - started) / 60}
    cost["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    if given.validation:
        forecast, targets = model.calibrated(held_out.table, held_out.forecast), held_out.targets
    else:
        test = pd.read_csv(folder / "test.csv")
        forecast, targets = model.forecast(test[["file", *given.learn]]), test.target.to_numpy()
    found = scores(forecast.interval(ALPHA), targets) | cost
    print(json.dumps({"images": len(targets)} | {k: round(v, 3) for k, v in found.items()}))


if __name__ == "__main__":
    main()
