"""`piven forest`: both kinds of forest interval by leaf size, beside a network, cross-validated."""

import dataclasses
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict
from sklearn.model_selection import KFold

from piven_jax import metrics
from piven_jax.data import superconductivity
from piven_jax.data.superconductivity import Materials
from piven_jax.data.uci import Dataset
from piven_jax.errors import UserError, check_at_least
from piven_jax.experiments import interval_study as study
from piven_jax.experiments.comparison import describe, diverged_members, write_histories
from piven_jax.experiments.scoring import score_split, summarise
from piven_jax.experiments.settings import given
from piven_jax.experiments.split_runners import Runner, Splits, make_runner
from piven_jax.experiments.workdir import claim, read_results, write_predictions, write_results
from piven_jax.intervals import Interval
from piven_jax.learners.trees.forests import (
    DEFAULT_LEAF_SIZES,
    FORESTS,
    Distribution,
    Forest,
    fit_forest,
)
from piven_jax.progress import progress_bar
from piven_jax.reports import forest_plots as plots

MOST_FOLDS = 100
_FEWEST_ROWS_A_FOLD = 10
_OUTLIERS = 10
_EXAMPLES = 5
_DECLINED_SHARES = np.array([0, 0.1, 0.25, 0.5, 0.75])


class Model(NamedTuple):
    """A method, and its leaf size if it is a forest."""

    method: str
    leaf_size: int | None = None

    def __str__(self) -> str:
        return self.method + (f", leaves of {self.leaf_size}" if self.leaf_size else "")


def run(config: ConfigDict, workdir: Path | str) -> dict[str, Any]:
    """Runs the study unless `workdir` holds it, prints its tables, and returns the results."""
    workdir = Path(workdir)
    if config.method == "auto":
        raise UserError("The study takes a forest or a neural method. For auto, use piven tabular.")
    size = config.sizes["full" if config.full else "default"]
    network = "piven" if config.method in FORESTS else config.method
    runner = make_runner(config, "superconductivity", network, strict=True)
    if not runner.has_bounds:
        raise UserError(f"The method {network} gives no intervals to study. Choose another.")
    forest = {
        "num_trees": size.num_trees,
        "min_samples_leaf": DEFAULT_LEAF_SIZES.get(config.method),
    }
    settings = {
        "dataset": "superconductivity",
        **{name: config[name] for name in ("method", "alpha", "seed", "num_splits", "full")},
        "leaf_sizes": config.leaf_sizes,
        "max_rows": size.max_rows if config.max_rows is None else config.max_rows,
        "forest": forest | given(config.forest),
        "network": network,
        **runner.settings,
    }
    _check(settings)
    with claim(workdir, "forest", settings) as finished:
        results = read_results(workdir) if finished else _run(workdir, settings, runner)
    print(describe(results, workdir, finished))
    return results


def _check(settings: Mapping[str, Any]) -> None:
    if not 2 <= settings["num_splits"] <= MOST_FOLDS:
        raise UserError(f"num_splits counts folds here, and must be from 2 to {MOST_FOLDS}.")
    sizes = settings["leaf_sizes"]
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise UserError(f"leaf_sizes must list whole numbers from 1, such as 1,100, not {sizes}.")
    if settings["forest"]["min_samples_leaf"] is not None:
        check_at_least("forest.min_samples_leaf", settings["forest"]["min_samples_leaf"])
    check_at_least("max_rows", settings["max_rows"])


def _load(settings: Mapping[str, Any]) -> tuple[Materials, np.ndarray, Splits]:
    """The materials studied, their row numbers in the file, and the folds."""
    table = superconductivity.load(whole=settings["full"])
    rows = np.random.default_rng(settings["seed"]).permutation(len(table.targets))
    rows = np.sort(rows[: settings["max_rows"]])
    if len(rows) < _FEWEST_ROWS_A_FOLD * settings["num_splits"]:
        raise UserError(
            f"{len(rows)} rows of {table.path} are too few for {settings['num_splits']} folds of "
            f"{_FEWEST_ROWS_A_FOLD}. Use more rows, or lower num_splits."
        )
    folds = KFold(settings["num_splits"], shuffle=True, random_state=settings["seed"]).split(rows)
    return (
        table._replace(features=table.features[rows], targets=table.targets[rows]),
        rows,
        list(folds),
    )


def _grow(
    data: Materials, rows: np.ndarray, size: int, settings: Mapping[str, Any]
) -> dict[str, Forest]:
    """Both kinds of forest, on the same trees."""
    fields = {**settings["forest"], "min_samples_leaf": size, "seed": settings["seed"]}
    forest = fit_forest(data.features[rows], data.targets[rows], kind="quantile_forest", **fields)
    return {
        "forest_trees": dataclasses.replace(forest, leaf_targets=None),
        "quantile_forest": forest,
    }


def _cross_validate_forests(
    data: Materials,
    folds: Splits,
    sizes: Sequence[int],
    settings: Mapping[str, Any],
    examples: np.ndarray,
) -> tuple[dict[Model, list[Interval]], dict[Model, list[Distribution]]]:
    """Each forest's intervals by fold, and its distributions of `examples`, from the first fold."""
    intervals: dict[Model, list[Interval]] = {
        Model(kind, size): [] for kind in FORESTS for size in sizes
    }
    distributions = {}
    with progress_bar(len(sizes) * len(folds), "Growing forests", True) as bar:
        for size, (train, test) in ((size, fold) for size in sizes for fold in folds):
            for kind, forest in _grow(data, train, size, settings).items():
                model = Model(kind, size)
                intervals[model].append(forest.predict(data.features[test], settings["alpha"]))
                if model not in distributions:
                    distributions[model] = forest.distribution(data.features[examples])
            bar.update()
    return intervals, distributions


def _from_half_the_rows(
    data: Materials, folds: Splits, model: Model, runner: Runner, settings: Mapping[str, Any]
) -> list[Interval]:
    random = np.random.default_rng(settings["seed"])
    halves = [(random.permutation(train)[::2], test) for train, test in folds]
    if model.leaf_size is None:
        return [fit.interval for fit in runner.run(Dataset(data.features, data.targets), halves)]
    forests = (_grow(data, train, model.leaf_size, settings)[model.method] for train, _ in halves)
    return [
        forest.predict(data.features[test], settings["alpha"])
        for forest, (_, test) in zip(forests, halves, strict=True)
    ]


def _in_row_order(intervals: Sequence[Interval], folds: Splits) -> Interval:
    order = np.argsort(np.concatenate([test for _, test in folds]))
    return Interval(*np.concatenate(intervals, axis=1)[:, order])


def _fold_scores(
    intervals: Sequence[Interval], folds: Splits, targets: np.ndarray, alpha: float
) -> list[dict[str, float]]:
    return [
        score_split(interval, targets[test], alpha=alpha, target_std=targets.std())
        for interval, (_, test) in zip(intervals, folds, strict=True)
    ]


def _model_row(
    model: Model, intervals: Sequence[Interval], folds: Splits, targets: np.ndarray, alpha: float
) -> dict[str, Any]:
    summary = summarise(_fold_scores(intervals, folds, targets, alpha))
    pooled = _in_row_order(intervals, folds)
    bounds = ((pooled.lower, alpha / 2), (pooled.upper, 1 - alpha / 2))
    losses = [metrics.quantile_loss(bound, targets, quantile=level) for bound, level in bounds]
    return {
        "method": model.method,
        "leaf size": model.leaf_size,
        **{name: summary[name] for name in ("picp", "mpiw", "interval_score", "rmse")},
        "quantile loss": np.mean(losses),
        "width-error r": study.width_error_correlation(pooled, targets)["r"],
    }


def _run(workdir: Path, settings: Mapping[str, Any], runner: Runner) -> dict[str, Any]:
    started, alpha, network = time.perf_counter(), settings["alpha"], Model(settings["network"])
    data, rows, folds = _load(settings)
    targets = data.targets
    studied = network
    if settings["method"] in FORESTS:
        studied = Model(settings["method"], settings["forest"]["min_samples_leaf"])
    sizes = sorted(size for size in {*settings["leaf_sizes"], studied.leaf_size} if size)
    by_target = folds[0][1][np.argsort(targets[folds[0][1]])]
    examples = by_target[((np.arange(_EXAMPLES) + 0.5) / _EXAMPLES * len(by_target)).astype(int)]

    # Every forest would repeat any warning about its settings.
    with warnings.catch_warnings(record=True, action="always") as raised:
        intervals, distributions = _cross_validate_forests(data, folds, sizes, settings, examples)
        outcomes = {network.method: runner.run(Dataset(data.features, targets), folds)}
        from_half = _in_row_order(
            _from_half_the_rows(data, folds, studied, runner, settings), folds
        )
    for message in {str(warning.message): warning.message for warning in raised}.values():
        warnings.warn(message, stacklevel=2)
    intervals[network] = [outcome.interval for outcome in outcomes[network.method]]

    by_model = [_model_row(*pair, folds, targets, alpha) for pair in intervals.items()]
    pooled = {model: _in_row_order(parts, folds) for model, parts in intervals.items()}
    contrasted = [Model("forest_trees", sizes[0]), *(Model(kind, sizes[-1]) for kind in FORESTS)]
    shown = {str(model): pooled[model] for model in (*contrasted, network, studied)}
    interval = pooled[studied]
    correlation = study.width_error_correlation(interval, targets)
    outliers = study.furthest_outside(interval, targets, _OUTLIERS)
    regions = study.widest_regions(data.features, data.names, targets, interval, from_half, alpha)
    shares = np.linspace(0, 0.9, 46)
    curves = {name: study.remaining_error(own, targets, shares) for name, own in shown.items()}

    drawn = [
        plots.by_leaf_size(workdir, by_model, alpha),
        plots.target_histogram(workdir, targets),
        plots.small_tree(workdir, data.features[folds[0][0]], data.names, targets[folds[0][0]]),
        plots.sample_intervals(workdir, shown, targets, settings["seed"]),
        plots.row_distributions(
            workdir,
            {str(m): distributions[m] for m in contrasted},
            rows[examples],
            targets[examples],
        ),
        plots.width_against_error(workdir, interval, targets, correlation, str(studied)),
        plots.declined(workdir, shares, curves),
        plots.outliers(workdir, interval, targets, outliers, rows, str(studied)),
        plots.regions(workdir, regions, str(studied)),
    ]
    in_file = np.zeros(rows[-1] + 1)
    in_file[rows] = targets
    write_predictions(workdir, [rows[test] for _, test in folds], in_file, intervals[studied])
    write_histories(workdir, outcomes)
    scores = _fold_scores(intervals[studied], folds, targets, alpha)
    caption = (
        f"{1 - alpha:.0%} intervals for {len(rows):,} materials of {data.path.name}, "
        f"{settings['forest']['num_trees']:,} trees. Mean ± standard error over {len(folds)} folds."
        " MPIW and the interval score are in standard deviations of the target; errors in kelvin."
    )
    results = {
        **{name: settings[name] for name in ("dataset", "method", "alpha")},
        "num_members": None if studied.leaf_size else settings["num_members"],
        "target_std": targets.std(),
        "splits": [{"split": fold, **score} for fold, score in enumerate(scores)],
        "summary": summarise(scores),
        "width_error_correlation": correlation,
        "tables": [
            {"title": "By leaf size", "caption": caption, "rows": by_model},
            _declined_table(shown, targets),
            _outlier_table(studied, interval, targets, outliers, rows),
            {
                "title": "Where intervals are widest",
                "caption": f"{studied}, in kelvin. More data helps where the two MAEs differ.",
                "rows": regions,
            },
        ],
        "diverged": diverged_members(outcomes),
        "plots": drawn,
        "seconds": time.perf_counter() - started,
    }
    return write_results(workdir, "forest", results)


def _declined_table(intervals: Mapping[str, Interval], targets: np.ndarray) -> dict[str, Any]:
    headings = [f"{share:.0%} declined" for share in _DECLINED_SHARES]
    errors = {
        name: study.remaining_error(own, targets, _DECLINED_SHARES)
        for name, own in intervals.items()
    }
    return {
        "title": "Declining the widest intervals",
        "caption": "MAE of the materials that remain, in kelvin.",
        "rows": [
            {"model": name} | dict(zip(headings, own, strict=True)) for name, own in errors.items()
        ],
    }


def _outlier_table(
    model: Model, interval: Interval, targets: np.ndarray, outliers: np.ndarray, rows: np.ndarray
) -> dict[str, Any]:
    columns = {"row": rows, "target": targets}
    columns |= {name: getattr(interval, name) for name in ("lower", "point", "upper")}
    return {
        "title": "Furthest outside their intervals",
        "caption": f"{model}, in kelvin. Rows are counted from 0 in the data file.",
        "rows": [{name: values[place] for name, values in columns.items()} for place in outliers],
    }
