"""`piven tabular`: a method over the train/test splits of a benchmark table."""

import importlib
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from piven_jax.data import uci
from piven_jax.errors import UserError, check_at_least, unknown
from piven_jax.experiments.scoring import score_split, summarise
from piven_jax.experiments.settings import given
from piven_jax.experiments.split_runners import Outcome, Runner, Splits, make_runner
from piven_jax.experiments.workdir import (
    claim,
    read_results,
    write_history,
    write_predictions,
    write_results,
)
from piven_jax.neural import distributed
from piven_jax.neural.training.resuming import Resume
from piven_jax.reports.paper import paper_row

MOST_SPLITS = 10_000
_LABELS = {
    "picp": "PICP",
    "mpiw": "MPIW (std)",
    "interval_score": "interval score (std)",
    "rmse": "RMSE",
    "mae": "MAE",
}


def run(
    config: ConfigDict,
    workdir: Path | str,
    methods: Sequence[str] | None = None,
    checkpoint_minutes: float = 5.0,
) -> list[dict[str, Any]]:
    """Runs what `workdir` does not hold yet, prints the scores, and returns each run's results.

    With `methods`, or the dataset "all", each run has the folder workdir/DATASET/METHOD.
    Dense ensembles save their state every `checkpoint_minutes`, and on SIGTERM or Ctrl-C.
    """
    check_at_least("checkpoint_minutes", checkpoint_minutes, 0)
    known = (uci.EMBEDDED, *uci.DATASETS, "all")
    if config.dataset not in known:
        raise unknown("dataset", config.dataset, known)
    every = [name for name in uci.DATASETS if config.full or name != "msd"]
    datasets = every if config.dataset == "all" else [config.dataset]
    names = list(dict.fromkeys(methods or [config.method]))
    # Everything is checked before anything runs.
    runners = {
        (dataset, name): make_runner(config, dataset, name, strict=len(names) == 1)
        for dataset in datasets
        for name in names
    }
    counts = {dataset: num_splits(config, dataset) for dataset in datasets}
    for setting in given(config.loss):
        if not any(setting in runner.settings.get("loss", ()) for runner in runners.values()):
            raise UserError(f"None of these methods has loss.{setting}. Leave that field out.")
    if config.quality != "default" and "auto" not in names:
        raise UserError("quality applies to the method auto alone. Leave that field out.")
    nested, every_result = bool(methods) or len(datasets) > 1, []
    for (dataset, name), runner in runners.items():
        # A colon, as in module:name, is not allowed in a Windows path.
        folder = Path(workdir, dataset, name.replace(":", ".")) if nested else Path(workdir)
        settings = {
            "dataset": dataset,
            "method": name,
            "alpha": config.alpha,
            "seed": config.seed,
            "num_splits": counts[dataset],
            **runner.settings,
        }
        resume = Resume(folder / "checkpoints", checkpoint_minutes)
        with claim(folder, "tabular", settings) as finished:
            results = (
                read_results(folder) if finished else _run_one(folder, settings, runner, resume)
            )
            if distributed.is_writer():
                shutil.rmtree(resume.folder, ignore_errors=True)
        if distributed.is_writer():
            print(_describe(results, folder, finished), flush=True)
        every_result.append(results)
    return every_result


def num_splits(config: ConfigDict, dataset: str) -> int:
    """The config's number of splits, or the protocol's for this dataset."""
    count = config.tuned[dataset].num_splits if config.num_splits is None else config.num_splits
    check_at_least("num_splits", count)
    if count > MOST_SPLITS:
        raise UserError(f"num_splits must be at most {MOST_SPLITS:,}.")
    if dataset == "msd" and count > 1:
        raise UserError("MSD has one split, its owners'. Leave num_splits out.")
    return count


def _run_one(
    folder: Path, settings: Mapping[str, Any], runner: Runner, resume: Resume
) -> dict[str, Any]:
    started, dataset = time.perf_counter(), settings["dataset"]
    data = uci.load(dataset)
    splits = [uci.split_rows(dataset, len(data.targets), n) for n in range(settings["num_splits"])]
    # Compilation leaves a core idle, which is the time to load Matplotlib.
    loading = threading.Thread(target=importlib.import_module, args=["piven_jax.reports.plots"])
    loading.start()
    try:
        outcomes = runner.run(data, splits, resume)
    finally:
        loading.join()
    units = {"alpha": settings["alpha"], "target_std": float(data.targets.std())}
    scores = [
        score_split(outcome.interval, data.targets[test], **units, has_bounds=runner.has_bounds)
        for outcome, (_, test) in zip(outcomes, splits, strict=True)
    ]
    results = {
        **{
            name: settings.get(name) for name in ("dataset", "method", "num_members", "aggregation")
        },
        **units,
        "summary": summarise(scores),
        "paper": paper_row(
            dataset, settings["method"], settings["num_members"], alpha=settings["alpha"]
        ),
        "splits": [{"split": split, **score} for split, score in enumerate(scores)],
        "diverged": [
            {"split": split, "member": member}
            for split, outcome in enumerate(outcomes)
            for member in outcome.diverged
        ],
    }
    if not distributed.is_writer():
        return results
    tests, intervals = [test for _, test in splits], [outcome.interval for outcome in outcomes]
    write_predictions(folder, tests, data.targets, intervals)
    write_history(folder, [outcome.history for outcome in outcomes])
    results["plots"] = _draw(folder, results, outcomes, splits, data.targets, runner.has_bounds)
    return write_results(folder, "tabular", results | {"seconds": time.perf_counter() - started})


def _draw(
    folder: Path,
    results: Mapping[str, Any],
    outcomes: Sequence[Outcome],
    splits: Splits,
    targets: np.ndarray,
    has_bounds: bool,
) -> list[str]:
    from piven_jax.reports import plots

    title = f"{results['method']} on {results['dataset']}"
    plots.sorted_intervals(
        folder / "intervals.png",
        outcomes[0].interval,
        targets[splits[0][1]],
        title=f"{title}: first split",
        has_bounds=has_bounds,
    )
    if not outcomes[0].history:
        return ["intervals.png"]
    shown = [name for name in outcomes[0].history if has_bounds or name not in ("picp", "mpiw")]
    histories = [{name: outcome.history[name] for name in shown} for outcome in outcomes]
    plots.training_curves(folder / "training.png", histories, alpha=results["alpha"], title=title)
    return ["intervals.png", "training.png"]


def _estimate(mean: float, stderr: float | None, *, decimals: int) -> str:
    return f"{mean:.{decimals}f}" + ("" if stderr is None else f" ± {stderr:.{decimals}f}")


def _describe(results: Mapping[str, Any], folder: Path, from_before: bool) -> str:
    summary, paper, count = results["summary"], results["paper"] or {}, len(results["splits"])
    level = 100 * (1 - results["alpha"])
    lines = [
        f"{results['method']} on {results['dataset']}, {level:g}% intervals: "
        + (f"mean ± standard error over {count} splits" if count > 1 else "one split")
    ]
    for name, label in _LABELS.items():
        if name in summary:
            ours = _estimate(**summary[name], decimals=3 if summary[name]["mean"] > 0.1 else 4)
            theirs = f"paper {_estimate(*paper[name], decimals=2)}" if name in paper else ""
            lines.append(f"  {label:<22}{ours:<20}{theirs}".rstrip())
    if outside := summary.get("point_outside", {}).get("mean"):
        lines.append(f"  The point lies outside its interval on {outside:.2%} of rows.")
    if results["diverged"]:
        named = "; ".join("split {split} member {member}".format(**d) for d in results["diverged"])
        lines.append(f"  Diverged and left out: {named}.")
    lines.append(f"  {'Already finished in' if from_before else 'Written to'} {folder}")
    return "\n".join(lines)
