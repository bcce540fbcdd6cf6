"""`piven synthetic`: methods side by side on skewed problems of one feature."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from piven_jax.data.synthetic import PROBLEMS
from piven_jax.errors import unknown
from piven_jax.experiments.comparison import last_line
from piven_jax.experiments.jobs import (
    claim_gathering,
    draws_of,
    gathered_settings,
    listed,
    plan,
    run_together,
)
from piven_jax.experiments.workdir import read_results, write_results
from piven_jax.files import write_text
from piven_jax.reports.comparison_plots import fitted_intervals
from piven_jax.reports.comparisons import paired_table, scores_table


def run(config: ConfigDict, workdir: Path | str) -> dict[str, Any]:
    """Runs each method that workdir/METHOD does not hold yet, prints and returns the results."""
    workdir = Path(workdir)
    if config.dataset not in PROBLEMS:
        raise unknown("synthetic dataset", config.dataset, PROBLEMS)
    jobs = plan(config, config.dataset, workdir)
    settings = gathered_settings(config)
    with claim_gathering(workdir, "synthetic", settings, may_change=["baselines"]) as finished:
        runs = [run_together("synthetic", [job])[0] for job in jobs]
        if not finished:
            fitted_intervals(workdir / "fits.png", runs, draws_of(runs[0].config))
            for name in ("predictions.csv", "history.csv"):  # As in any workdir: the method's.
                write_text(workdir / name, (runs[0].folder / name).read_text(encoding="utf-8"))
            about = {name: config[name] for name in ("dataset", "method", "alpha")}
            results = {"runs": listed(runs, workdir), "plots": ["fits.png"]}
            write_results(workdir, "synthetic", about | results)
        print(scores_table(runs, "Scores on fresh rows").text())
        if len(runs) > 1:
            print(f"\n{paired_table(runs, runs[0].label).text()}")
        print(f"\n{last_line(workdir, finished)}")
        return read_results(workdir)
