"""`piven shift`: train on the earliest flights, and test on windows ever further from them."""

import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from piven_jax.data import flights
from piven_jax.data.uci import Dataset
from piven_jax.errors import UserError, check_at_least, unknown
from piven_jax.experiments.comparison import describe, diverged_members, write_histories
from piven_jax.experiments.scoring import score_split, summarise
from piven_jax.experiments.settings import given
from piven_jax.experiments.split_runners import Runner, make_runner
from piven_jax.experiments.workdir import claim, read_results, write_predictions, write_results
from piven_jax.reports.shift_plots import intervals_by_window, scores_by_window

MOST_REPEATS = 100
MOST_WINDOWS = 50
_FEWEST_TRAINING_ROWS = 20
_VALIDATION_SHARE = 0.1
_SHOWN = ("picp", "mpiw", "interval_score", "rmse")
_UNITS = "MPIW and the interval score are in standard deviations of the delay, RMSE in minutes."


def run(config: ConfigDict, workdir: Path | str) -> dict[str, Any]:
    """Runs the experiment unless `workdir` holds it, prints the scores, and returns the results."""
    workdir = Path(workdir)
    if config.dataset not in flights.DATASETS:
        raise unknown("dataset", config.dataset, flights.DATASETS)
    names = list(dict.fromkeys(map(str, [config.method, *config.baselines])))
    runners = {
        name: make_runner(config, config.dataset, name, strict=len(names) == 1) for name in names
    }
    for setting in given(config.loss):
        if all(setting not in runner.settings.get("loss", ()) for runner in runners.values()):
            raise unknown("loss setting", setting, _loss_settings(runners))
    fields = ("dataset", "method", "alpha", "seed", "train_rows", "window_rows", "window_starts")
    size = config.sizes["full" if config.full else "default"]
    settings = {
        **{name: config[name] for name in (*fields, "drop", "validate")},
        "baselines": names[1:],
        "num_splits": size.num_splits if config.num_splits is None else config.num_splits,
        "num_members": runners[config.method].settings["num_members"],
        "methods": {name: runner.settings for name, runner in runners.items()},
    }
    _check(settings)
    with claim(workdir, "shift", settings) as finished:
        results = read_results(workdir) if finished else _run(workdir, settings, runners)
    print(describe(results, workdir, finished))
    return results


def place_windows(
    num_rows: int, train_rows: int, window_rows: int, window_starts: Sequence[int]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The training rows and each window's. If they do not fit, all shrink by the same factor."""
    needed = max(window_starts) + window_rows

    def scaled(rows: int) -> int:
        return rows * min(num_rows, needed) // needed

    if scaled(train_rows) < _FEWEST_TRAINING_ROWS or scaled(window_rows) < 1:
        raise UserError(
            f"{num_rows:,} flights leave {scaled(train_rows)} to train on and "
            f"{scaled(window_rows)} in a window. Raise train_rows and window_rows."
        )
    windows = [scaled(start) + np.arange(scaled(window_rows)) for start in window_starts]
    return np.arange(scaled(train_rows)), windows


def _loss_settings(runners: Mapping[str, Runner]) -> list[str]:
    return sorted({name for runner in runners.values() for name in runner.settings.get("loss", ())})


def _check(settings: Mapping[str, Any]) -> None:
    for name in ("num_splits", "train_rows", "window_rows"):
        check_at_least(name, settings[name])
    if settings["num_splits"] > MOST_REPEATS:
        raise UserError(f"num_splits must be at most {MOST_REPEATS}.")
    starts = settings["window_starts"]
    if not 0 < len(starts) <= MOST_WINDOWS or not all(isinstance(row, int) for row in starts):
        raise UserError(f"window_starts must list 1 to {MOST_WINDOWS} row numbers, not {starts}.")
    if min(starts) < settings["train_rows"]:
        raise UserError(
            f"The window at row {min(starts):,} overlaps the {settings['train_rows']:,} training "
            "rows. Raise window_starts or lower train_rows."
        )
    if (np.diff(starts) < settings["window_rows"]).any():
        raise UserError(f"window_starts must rise by at least window_rows each time, not {starts}.")
    for name in settings["drop"]:
        if name not in flights.FEATURES:
            raise unknown("feature", name, flights.FEATURES)
    if set(settings["drop"]) == set(flights.FEATURES):
        raise UserError("drop names every feature. Leave at least one.")


def _dates(features: np.ndarray, rows: np.ndarray) -> str:
    first, last = (f"{month:02.0f}-{day:02.0f}" for month, day in features[rows[[0, -1]], :2])
    return f"{first} to {last}"


def _choose_rows(num_rows: int, settings: Mapping[str, Any]) -> tuple[np.ndarray, list[np.ndarray]]:
    sizes = (settings[name] for name in ("train_rows", "window_rows", "window_starts"))
    train, windows = place_windows(num_rows, *sizes)
    if settings["dataset"] == "flights2008" and len(train) < settings["train_rows"]:
        warnings.warn(
            f"2008.csv has only {num_rows:,} usable flights, so the training rows and the windows "
            "were scaled down to fit. They are not the paper's.",
            stacklevel=2,
        )
    if settings["validate"]:
        train, *windows = np.split(train, [round((1 - _VALIDATION_SHARE) * len(train))])
    return train, windows


def _run(
    workdir: Path, settings: Mapping[str, Any], runners: Mapping[str, Runner]
) -> dict[str, Any]:
    started, main = time.perf_counter(), settings["method"]
    features, targets = flights.load(settings["dataset"])
    train, windows = _choose_rows(len(targets), settings)
    test = np.concatenate(windows)
    data = Dataset(features[:, ~np.isin(flights.FEATURES, settings["drop"])], targets)
    repeats = [(train, test)] * settings["num_splits"]
    outcomes = {name: runner.run(data, repeats) for name, runner in runners.items()}
    units = {"alpha": settings["alpha"], "target_std": float(targets.std())}

    def scores(name: str, places: np.ndarray) -> list[dict[str, float]]:
        truth, has_bounds = targets[test[places]], runners[name].has_bounds
        parts = (outcome.interval.map(lambda a: a[places]) for outcome in outcomes[name])
        return [score_split(part, truth, **units, has_bounds=has_bounds) for part in parts]

    places = np.split(np.arange(len(test)), len(windows))
    dates = [_dates(features, window) for window in windows]
    by_window = [
        {"first row": int(window[0]), "dates": date, "method": name}
        | {key: value for key, value in summarise(scores(name, own)).items() if key in _SHOWN}
        for window, date, own in zip(windows, dates, places, strict=True)
        for name in runners
    ]
    overall = scores(main, np.arange(len(test)))
    caption = (
        f"{1 - units['alpha']:.0%} intervals from {len(train):,} flights "
        f"({_dates(features, train)}), on windows of {len(windows[0]):,}."
    )
    if len(repeats) > 1:
        caption += f" Mean ± standard error over {len(repeats)} repeats."
    if settings["drop"]:
        caption += f" Without {', '.join(settings['drop'])}."
    intervals = [outcome.interval for outcome in outcomes[main]]
    write_predictions(workdir, [test] * len(repeats), targets, intervals)
    write_histories(workdir, outcomes)
    scores_by_window(workdir / "windows.png", by_window, alpha=units["alpha"], title=caption)
    first_repeat = {name: splits[0].interval for name, splits in outcomes.items()}
    intervals_by_window(workdir / "bounds.png", first_repeat, targets[test], dates)
    results = {
        **{name: settings[name] for name in ("dataset", "method", "num_members")},
        **units,
        "train_rows": len(train),
        "window_rows": len(windows[0]),
        "splits": [{"split": split, **score} for split, score in enumerate(overall)],
        "summary": summarise(overall),
        "tables": [{"title": "By window", "caption": f"{caption} {_UNITS}", "rows": by_window}],
        "diverged": diverged_members(outcomes),
        "plots": ["windows.png", "bounds.png"],
        "seconds": time.perf_counter() - started,
    }
    return write_results(workdir, "shift", results)
