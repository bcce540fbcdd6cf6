"""`piven sweep`: one number of the loss at several values, all trained by one program."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from piven_jax.data import synthetic, uci
from piven_jax.errors import UserError, unknown
from piven_jax.experiments.comparison import last_line
from piven_jax.experiments.jobs import (
    Job,
    claim_gathering,
    draws_of,
    gathered_settings,
    listed,
    plan,
    run_together,
)
from piven_jax.experiments.settings import given
from piven_jax.experiments.workdir import read_results, write_results
from piven_jax.reports import comparison_plots
from piven_jax.reports.paper import ALPHA
from piven_jax.reports.runs import Run, grouped, in_table_order
from piven_jax.reports.sweeps import sweep_tables

MOST_VALUES = 50
SMALL_TABLES = ("boston", "concrete", "energy", "wine", "yacht")


def run(config: ConfigDict, workdir: Path | str) -> dict[str, Any]:
    """Runs what `workdir` does not hold yet, prints the tables, and returns the results.

    Each run has the folder workdir/DATASET/METHOD/SETTING=VALUE, so the same command with more
    datasets, baselines or values does only those.
    """
    workdir = Path(workdir)
    setting = "coverage_weight" if config.setting == "lambda" else config.setting
    values, datasets = _values(config, setting), _datasets(config)
    # Everything is checked before anything runs.
    programs = [
        [_at_value(job, setting, value, config.method) for value in values]
        for dataset in datasets
        for job in plan(config, dataset, workdir / dataset)
    ]
    resolved = {"setting": setting, "values": values, "datasets": datasets}
    settings = gathered_settings(config) | resolved
    may_change = ("values", "datasets", "baselines")
    with claim_gathering(workdir, "sweep", settings, may_change) as finished:
        runs = []
        for jobs in programs:
            runs += run_together("sweep", jobs)
            print(f"{runs[-1].label} on {runs[-1].dataset}: done", flush=True)
        reference, runs = runs[0].label, in_table_order(runs)
        if not finished:
            plots = _draw(workdir, runs, setting)
            results = {"runs": listed(runs, workdir), "plots": plots}
            write_results(workdir, "sweep", {"method": config.method} | resolved | results)
        for table in sweep_tables(runs, setting, reference).values():
            print(f"\n{table.text()}")
        print(f"\n{last_line(workdir, finished)}")
        return read_results(workdir)


def _values(config: ConfigDict, setting: str) -> list[float]:
    if setting in given(config.loss) or (setting == "alpha" and config.alpha != ALPHA):
        raise UserError(f"{setting} is swept, so it cannot be fixed too. Set --config.values.")
    values = config["values"]
    if not values or not all(isinstance(value, int | float) for value in values):
        raise UserError(f"values must be numbers, as in --config.values=0.1,0.2; not {values}.")
    if len(values) > MOST_VALUES:
        raise UserError(f"A sweep takes at most {MOST_VALUES} values, not {len(values)}.")
    return sorted(set(map(float, values)))


def _datasets(config: ConfigDict) -> list[str]:
    if config.datasets is None:
        return [name for name in uci.DATASETS if name != "msd"] if config.full else [*SMALL_TABLES]
    if not config.datasets:
        raise UserError("datasets is empty. Name some, as in --config.datasets=yacht,sine.")
    return list(dict.fromkeys(map(str, config.datasets)))


def _at_value(job: Job, setting: str, value: float, method: str) -> Job:
    usual, name = job.neural.settings, job.settings["method"]
    if setting not in usual and name == method:
        raise unknown(f"setting to sweep for {name},", setting, usual)
    if setting not in usual:
        raise UserError(
            f"The baseline {name} has no {setting} to sweep. Name others, or none: "
            "--config.baselines="
        )
    numbers = job.neural.method.resolve(usual["alpha"], usual | {setting: value})
    neural = job.neural._replace(settings=numbers)
    swept = {"alpha": numbers["alpha"], "setting": setting, "value": value}
    return Job(job.folder / f"{setting}={value}", job.settings | neural.to_json() | swept, neural)


def _draw(workdir: Path, runs: Sequence[Run], setting: str) -> list[str]:
    plots = ["scores.png"]
    comparison_plots.scores_over_sweep(workdir / plots[0], runs, setting)
    for dataset, own in grouped(runs, lambda run: run.dataset).items():
        if dataset in synthetic.PROBLEMS:
            plots.append(f"fits_{dataset}.png")
            draws = draws_of(own[0].config)
            comparison_plots.fitted_intervals(workdir / plots[-1], own, draws)
    return plots
