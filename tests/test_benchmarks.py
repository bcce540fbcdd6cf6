"""The benchmarks that are run on other machines, at toy sizes."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_the_gpu_benchmark_runs_small_and_writes_every_figure(tmp_path):
    pytest.importorskip("tensorflow_datasets")
    out = tmp_path / "gpu.jsonl"
    command = [sys.executable, BENCHMARKS / "gpu.py", "--small", "--torch=", f"--out={out}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout == out.read_text(), done.stdout + done.stderr
    steps = {line["step"]: line for line in map(json.loads, done.stdout.splitlines())}
    assert steps["devices"]["devices"] == "2 x cpu" and steps["check"]["passed"]
    assert steps["uci"]["tables"] == 1 and steps["auto"]["second_fit_seconds"] > 0
    assert steps["image epoch"]["first_run_seconds"] > 0 and "skipped" in steps["torch, 2 members"]
    assert all(steps[f"{it}, 2 members"]["member_steps_a_second"] > 0 for it in ("ours", "plain"))


@pytest.mark.parametrize(
    ("first", "second", "passed"),
    [(1e-4, 1e-4, True), (1e-2, 1e-2, False), (0, 1e-9, False), (np.nan, np.nan, False)],
)
def test_the_gpu_check_fails_on_a_wrong_or_changing_result(monkeypatch, first, second, passed):
    monkeypatch.syspath_prepend(BENCHMARKS)
    gpu = importlib.import_module("gpu")
    runs = [dict.fromkeys(gpu.TOLERANCES, np.array([0, value])) for value in (0, first, second)]
    assert gpu.compare(*runs)["passed"] is passed
