"""The paper's Table 1 and Figures 10 to 13, from the runs of `piven images` on one dataset.

    python -m benchmarks.images.paper runs/bone_age docs/results/pictures/bone-age

It prints the table, and draws PREFIX-training.png and PREFIX-extremes.png. Neither shows an image.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from piven_jax.core.files import read_json
from piven_jax.reports import image_plots
from piven_jax.reports.plots import GREY, figure

NAMES = {"point": "Point only", "qd": "QD", "deep_ensemble": "DE", "piven": "PIVEN"}
EXTREME = 0.05  # the share of the targets at each end
BANDS = [0, EXTREME, 0.15, 0.3, 0.5, 0.7, 0.85, 1 - EXTREME, 1]


def tested(run: Path) -> pd.DataFrame:
    """Each test image's scores, and the band of targets that it lies in."""
    rows = pd.read_csv(run / "predictions.csv")
    rows["band"] = pd.qcut(rows.target, BANDS, labels=False, duplicates="drop")
    rows["mae"] = (rows.target - rows.point).abs()
    rows["picp"] = rows.target.between(rows.lower, rows.upper)
    rows["mpiw"] = (rows.upper - rows.lower) / read_json(run / "results.json")["target_std"]
    return rows


def mean_and_error(rows: pd.DataFrame, name: str, digits: int) -> str:
    each = rows.groupby("split")[name].mean()
    return f"{each.mean():.{digits}f}" + f" ± {each.sem():.{digits}f}" * (len(each) > 1)


def table_row(label: str, rows: pd.DataFrame) -> str:
    ends = rows[rows.band.isin([0, rows.band.max()])]
    cells = [(rows, "picp", 3), (rows, "mpiw", 2), (rows, "mae", 2)]
    cells += [(ends, "picp", 2), (ends, "mae", 1)]
    shown = [
        mean_and_error(*cell) if rows.mpiw.any() or cell[1] == "mae" else "–" for cell in cells
    ]
    return f"| {label} | {' | '.join(shown)} |"


def draw_extremes(path: Path, runs: dict[str, pd.DataFrame]) -> None:
    with figure(path, (8, 3.4)) as drawing:
        errors, coverage = drawing.subplots(1, 2)
        for place, (label, rows) in enumerate(runs.items()):
            means = rows.groupby("band").mean()
            errors.plot(means.target, means.mae, ".-", color=f"C{place}", label=label)
            if rows.mpiw.any():
                coverage.plot(means.target, means.picp, ".-", color=f"C{place}")
        coverage.axhline(0.95, color=GREY, ls="--", lw=0.8)
        errors.set(title="MAE", xlabel="true age", ylim=(0, None))
        coverage.set(title="PICP", xlabel="true age")
        drawing.legend(loc="outside lower center", ncols=len(runs))


def main(folder: str, prefix: str) -> None:
    workdirs = {label: Path(folder, method) for method, label in NAMES.items()}
    runs = {label: tested(workdir) for label, workdir in workdirs.items()}
    print("| method | PICP | MPIW | MAE | PICP at the extremes | MAE there |")
    print("|---|" + "--:|" * 5)
    print(*(table_row(*run) for run in runs.items()), sep="\n")
    targets = runs["PIVEN"].target
    print(f"The extremes end at {np.quantile(targets, [EXTREME, 1 - EXTREME])}.")
    print(f"The median alone has an MAE of {(targets - targets.median()).abs().mean():.1f}.")
    curves, _ = image_plots.compare_runs(workdirs).values()
    Path(f"{prefix}-training.png").write_bytes(curves)
    draw_extremes(Path(f"{prefix}-extremes.png"), runs)


if __name__ == "__main__":
    main(*sys.argv[1:])
