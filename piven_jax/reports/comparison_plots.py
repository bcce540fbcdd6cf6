"""Plots of several runs: methods over datasets, scores over a sweep, and fits to one feature."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from piven_jax.reports.cells import HEADINGS
from piven_jax.reports.comparisons import pairs_with
from piven_jax.reports.plots import BLUE, COLOURS, GREY, ORANGE, Destination, figure, legend
from piven_jax.reports.runs import Run, grouped

_METRICS = ("picp", "mpiw", "interval_score", "rmse")
_COLOURS = (*COLOURS, "#17becf", "#8c564b")  # The paper's tables have eight methods.
_MARKERS = "osD^vPX"  # Seven against eight colours, so that 56 labels pass before a look repeats.
_MOST_PERCENT = 100  # One failed run must not flatten the others.
_PANELS_ACROSS = 3


def _looks(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    return {
        label: {"color": _COLOURS[n % len(_COLOURS)], "marker": _MARKERS[n % len(_MARKERS)]}
        for n, label in enumerate(dict.fromkeys(run.label for run in runs))
    }


def methods_by_dataset(path: Destination, runs: Sequence[Run], reference: str) -> None:
    """Every run's coverage, then its width, score and error against the reference's."""
    looks, datasets = _looks(runs), list(dict.fromkeys(run.dataset for run in runs))
    offsets = dict(zip(looks, np.linspace(-0.5, 0.5, len(looks) + 2)[1:-1], strict=True))
    height = min(40, 1.3 + len(datasets) * (0.2 + 0.09 * len(looks)))
    with figure(path, (11, height)) as drawing:
        coverage, *panels = drawing.subplots(1, len(_METRICS), sharey=True)

        def mark(axes: Axes, run: Run, mean: float, stderr: float | None, **look: str) -> None:
            place = datasets.index(run.dataset) + offsets[run.label]
            style: dict[str, Any] = {"ms": 4, "lw": 1, "ls": "none", **looks[run.label], **look}
            axes.errorbar(mean, place, xerr=stderr, **style)

        for run in runs:
            if "picp" in run.summary:
                mark(coverage, run, *run.summary["picp"], label=run.label)
        coverage.axvline(1 - runs[0].alpha, color=GREY, ls="--", lw=1)
        coverage.set(title="PICP", xlabel="share of test rows covered")
        for axes, metric in zip(panels, _METRICS[1:], strict=True):
            for run, other in pairs_with(runs, reference):
                if difference := run.less(other, metric):
                    if difference.percent[0] > _MOST_PERCENT:
                        mark(axes, run, _MOST_PERCENT, None, marker=">")
                    else:
                        mark(axes, run, *difference.percent, label=run.label)
            axes.axvline(0, color=looks[reference]["color"], lw=1)
            axes.set(title=HEADINGS[metric], xlabel=f"% above {reference}")
        for axes in drawing.axes:
            for place in range(0, len(datasets), 2):
                axes.axhspan(place - 0.5, place + 0.5, color=GREY, alpha=0.07, lw=0)
            axes.tick_params(left=False)
        coverage.set_yticks(range(len(datasets)), datasets)
        coverage.set_ylim(len(datasets) - 0.5, -0.5)
        legend(drawing)


def scores_over_sweep(path: Destination, runs: Sequence[Run], setting: str) -> None:
    """A row of panels for each dataset, with a line for each method (Figures 3 and 7 to 9)."""
    looks, by_dataset = _looks(runs), grouped(runs, lambda run: run.dataset)
    values = np.unique([run.swept[1] for run in runs if run.swept])
    logarithmic = values[0] > 0 and values[-1] / values[0] >= 50
    with figure(path, (11, 0.9 + 1.9 * len(by_dataset))) as drawing:
        grid = drawing.subplots(len(by_dataset), len(_METRICS), sharex=True, squeeze=False)
        for row, (dataset, own) in zip(grid, by_dataset.items(), strict=True):
            row[0].set_ylabel(dataset, fontweight="bold")
            aims = values if setting == "alpha" else np.full(len(values), own[0].alpha)
            row[0].plot(values, 1 - aims, color=GREY, ls="--", lw=1, label="aim")
            for axes, metric in zip(row, _METRICS, strict=True):
                for label, line in grouped(own, lambda run: run.label).items():
                    points = [
                        (r.swept[1], *r.summary[metric])
                        for r in line
                        if r.swept and metric in r.summary
                    ]
                    if points:
                        x, y, stderr = np.array(points, float).T
                        axes.errorbar(
                            x, y, np.nan_to_num(stderr), ms=4, label=label, **looks[label]
                        )
        for top, bottom, metric in zip(grid[0], grid[-1], _METRICS, strict=True):
            top.set_title(HEADINGS[metric])
            bottom.set(xlabel=setting, xscale="log" if logarithmic else "linear")
            if logarithmic:  # Its own labels are mathtext, which the house style turns off.
                bottom.xaxis.set_major_formatter("{x:g}")
        legend(drawing)


def fitted_intervals(
    path: Path,
    runs: Sequence[Run],
    feature: np.ndarray,
    targets: np.ndarray,
    means: Any,
    train: np.ndarray,
) -> None:
    """Each run's first split over its training rows (Figures 2, 4 and 5)."""
    across = min(len(runs), _PANELS_ACROSS)
    down = -(-len(runs) // across)
    with figure(path, (min(11, 5.5 * across), 0.6 + 3.2 * down)) as drawing:
        panels = drawing.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
        for axes, run in zip(panels, runs, strict=False):
            tested = run.predictions[run.predictions["split"] == 0]
            tested = tested[np.argsort(feature[tested["row"].astype(int)])]
            rows = tested["row"].astype(int)
            x, bounds = feature[rows], (tested["lower"], tested["upper"])
            axes.fill_between(x, *bounds, color=BLUE, alpha=0.16, lw=0, label="interval")
            axes.plot(x, tested["point"], color=BLUE, lw=1.8, label="point")
            axes.plot(x, means[rows], color=ORANGE, ls="--", lw=1.5, label="true mean")
            axes.plot(feature[train], targets[train], "k.", ms=3.5, label="training rows")
            axes.set_title(run.label + (", {} = {:g}".format(*run.swept) if run.swept else ""))
            axes.set(xlabel="x", ylabel="y")
            axes.label_outer()
        for unused in panels[len(runs) :]:
            unused.remove()
        legend(drawing)
