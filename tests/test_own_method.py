"""The example of docs/methods.md, run by the commands that the page gives."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from piven_jax.experiments.workdir import read_results

PAGE = (Path(__file__).parents[1] / "docs" / "methods.md").read_text(encoding="utf-8")


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_documented_method_is_benchmarked_swept_and_reported(piven, tmp_path):
    assert len([line for line in block("python").splitlines() if line]) <= 20
    (tmp_path / "winkler.py").write_text(block("python"))
    smaller = {"tabular": ["--config.num_splits=5"], "sweep": ["--config.num_splits=2"]}
    for command in block("sh").replace("\\\n", "").splitlines():
        _, name, *arguments = shlex.split(command)
        done = piven(name, *arguments, *smaller.get(name, ()), cwd=tmp_path)
        assert done.returncode == 0, done.stderr

    rows = pd.read_csv(tmp_path / "runs/winkler/diabetes/winkler.METHOD/predictions.csv")
    assert rows.point.between(rows.lower, rows.upper).all()
    assert rows.target.between(rows.lower, rows.upper).mean() > 0.8
    assert np.std(rows.point - rows.target) < 0.85 * rows.target.std()
    swept = read_results(tmp_path / "runs/point-weight")["runs"]
    assert [run["value"] for run in swept] == [0.1, 1, 10]
    errors = [run["summary"]["rmse_to_mean"]["mean"] for run in swept]
    assert errors[-1] < min(0.15, errors[0] / 2)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Sweep of point_weight" in page
    assert "| diabetes | winkler:METHOD | 5 |" in page
