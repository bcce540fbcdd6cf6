"""What `piven sweep` and `piven synthetic` share: ordinary runs, gathered in one workdir."""

import contextlib
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from piven_jax import metrics
from piven_jax.data import synthetic, uci
from piven_jax.errors import UserError, check_alpha, unknown
from piven_jax.experiments import tabular
from piven_jax.experiments.scoring import score_split, summarise
from piven_jax.experiments.settings import Neural, given, resolve_neural
from piven_jax.experiments.workdir import (
    claim,
    read_results,
    write_history,
    write_predictions,
    write_results,
)
from piven_jax.learners.trees.forests import FORESTS
from piven_jax.neural.ensemble import Ensemble, Task, fit_ensembles
from piven_jax.reports.runs import Run

# Without `full`, which keeps a run to a few minutes.
QUICK_TABLE_SPLITS = 5
QUICK_SYNTHETIC_SPLITS = 10


class Job(NamedTuple):
    """One run: its folder, its resolved `config.json`, and what to train."""

    folder: Path
    settings: dict[str, Any]
    neural: Neural


class _Data(NamedTuple):
    features: np.ndarray
    targets: np.ndarray
    means: np.ndarray | None
    splits: Sequence[tuple[np.ndarray, np.ndarray]]


def plan(config: ConfigDict, dataset: str, workdir: Path) -> list[Job]:
    """A checked job on `dataset` for the method and each baseline, in workdir/METHOD."""
    known = [*synthetic.PROBLEMS, uci.EMBEDDED, *uci.DATASETS]
    if dataset not in known:
        raise unknown("dataset", dataset, known)
    check_alpha(config.alpha)
    is_synthetic, num_splits = dataset in synthetic.PROBLEMS, tabular.num_splits(config, dataset)
    if config.num_splits is None and not config.full:
        num_splits = min(num_splits, QUICK_SYNTHETIC_SPLITS if is_synthetic else QUICK_TABLE_SPLITS)
    shared = {
        "dataset": dataset,
        "alpha": config.alpha,
        "seed": config.seed,
        "num_splits": num_splits,
    }
    if is_synthetic:
        shared |= {"train_rows": config.train_rows, "test_rows": config.test_rows}
        synthetic.check_sizes(num_splits, config.train_rows, config.test_rows)
    jobs = []
    for name in dict.fromkeys(map(str, (config.method, *config.baselines))):
        if name in (*FORESTS, "auto"):
            raise UserError(f"Only neural methods run here. For {name}, use piven tabular.")
        # The fields are for the method; a baseline takes those that it has.
        neural = resolve_neural(config, dataset, name, strict=name == config.method)
        settings = {**shared, "method": name, **neural.to_json()}
        jobs.append(Job(workdir / name.replace(":", "."), settings, neural))
    return jobs


def gathered_settings(config: ConfigDict) -> dict[str, Any]:
    """The `config.json` of the workdir that gathers the runs. Each run has its own, resolved."""
    fields = {name: value for name, value in config.to_dict().items() if name != "tuned"}
    return fields | {"loss": given(config.loss)}


@contextlib.contextmanager
def claim_gathering(
    workdir: Path, experiment: str, settings: Mapping[str, Any], may_change: Collection[str]
) -> Iterator[bool]:
    """`claim`, for the workdir that holds the runs' own."""
    with claim(workdir, experiment, settings, may_change) as finished:
        try:
            yield finished
        except UserError:
            # The empty folders of runs that were refused would block the corrected command.
            for folder in [path for path in workdir.iterdir() if path.is_dir()]:
                if all(path.is_dir() or path.name == ".lock" for path in folder.rglob("*")):
                    shutil.rmtree(folder)
            raise


def draws_of(settings: Mapping[str, Any]) -> synthetic.Draws:
    """The synthetic rows of the run that has these settings."""
    sizes = {name: settings[name] for name in ("num_splits", "train_rows", "test_rows", "seed")}
    return synthetic.draw(settings["dataset"], **sizes)


def _load(settings: Mapping[str, Any]) -> _Data:
    dataset = settings["dataset"]
    if dataset in synthetic.PROBLEMS:
        return _Data(*draws_of(settings))
    features, targets = uci.load(dataset)
    splits = [uci.split_rows(dataset, len(targets), n) for n in range(settings["num_splits"])]
    return _Data(features, targets, None, splits)


def run_together(experiment: str, jobs: Sequence[Job]) -> list[Run]:
    """Trains, as one program, the unfinished among jobs that differ only in the loss's numbers."""
    with contextlib.ExitStack() as held:
        waiting = [
            j for j in jobs if not held.enter_context(claim(j.folder, experiment, j.settings))
        ]
        if waiting:
            _train(experiment, waiting)
        return [Run.parse(job.folder, job.settings, read_results(job.folder)) for job in jobs]


def _train(experiment: str, jobs: Sequence[Job]) -> None:
    started, first = time.perf_counter(), jobs[0]
    data = _load(first.settings)
    tasks = [
        Task(train, split, job.neural.settings)
        for job in jobs
        for split, (train, _) in enumerate(data.splits)
    ]
    try:
        ensembles = fit_ensembles(
            data.features,
            data.targets,
            tasks,
            method=first.neural.method,
            recipe=first.neural.recipe,
            seed=first.settings["seed"],
            progress=True,
        )
    except UserError as error:
        raise UserError("{method} on {dataset}: ".format(**first.settings) + str(error)) from error
    seconds = (time.perf_counter() - started) / len(jobs)
    for number, job in enumerate(jobs):
        own = ensembles[number * len(data.splits) : (number + 1) * len(data.splits)]
        write_results(job.folder, experiment, _score(job, data, own) | {"seconds": seconds})


def _score(job: Job, data: _Data, ensembles: Sequence[Ensemble]) -> dict[str, Any]:
    """Writes the job's predictions and history, and returns its results."""
    tests = [test for _, test in data.splits]
    intervals = [
        ensemble.predict(data.features[test], job.neural.aggregation)
        for ensemble, test in zip(ensembles, tests, strict=True)
    ]
    # A synthetic table grows with the number of splits, and its test rows do not.
    target_std = float(data.targets.std() if data.means is None else data.targets[tests[0]].std())
    units = {"alpha": job.settings["alpha"], "target_std": target_std}
    scores = [
        score_split(interval, data.targets[test], **units, has_bounds=job.neural.method.has_bounds)
        for interval, test in zip(intervals, tests, strict=True)
    ]
    if data.means is not None:
        for score, interval, test in zip(scores, intervals, tests, strict=True):
            score["rmse_to_mean"] = float(metrics.rmse(interval, data.means[test]))
    write_predictions(job.folder, tests, data.targets, intervals)
    write_history(job.folder, [ensemble.history for ensemble in ensembles])
    named = ("dataset", "method", "setting", "value", "num_members", "aggregation")
    return {
        **{name: job.settings[name] for name in named if name in job.settings},
        **units,
        "summary": summarise(scores),
        "splits": [{"split": split, **score} for split, score in enumerate(scores)],
        "diverged": [
            {"split": split, "member": member}
            for split, ensemble in enumerate(ensembles)
            for member in ensemble.diverged
        ],
        "plots": [],
    }


def listed(runs: Sequence[Run], workdir: Path) -> list[dict[str, Any]]:
    """For the gathering `results.json`: each run's folder and scores."""
    named = ("dataset", "method", "value", "summary", "diverged")
    return [
        {"folder": run.folder.relative_to(workdir).as_posix()}
        | {name: run.results[name] for name in named if name in run.results}
        for run in runs
    ]
