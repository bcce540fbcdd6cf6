"""The house style, and the plots of every tabular run."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib import rcsetup
from matplotlib.figure import Figure

from piven_jax import metrics
from piven_jax.files import atomic_path
from piven_jax.intervals import Interval

BLUE, ORANGE, GREEN, RED, PURPLE, GREY = COLOURS = (
    *("#2166ac", "#e08214", "#1b9e77"),
    *("#d6304a", "#7b5ab5", "#606770"),
)
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": rcsetup.cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "font.size": 10,
    "legend.frameon": False,
    "text.parse_math": False,  # A column named $x$ is text.
}
_MOST_DRAWN = 400


@contextlib.contextmanager
def figure(
    path: Path,
    size: tuple[float, float] = (7.0, 4.0),
    layout: Literal["constrained"] | None = "constrained",
) -> Iterator[Figure]:
    """Yields a figure of `size` inches to draw on, then saves it atomically as a PNG."""
    with mpl.rc_context(_STYLE):
        drawing = Figure(figsize=size, dpi=110, layout=layout)
        yield drawing
        with atomic_path(path) as partial:
            drawing.savefig(partial)


def training_curves(
    path: Path, histories: Sequence[Mapping[str, np.ndarray]], *, alpha: float, title: str
) -> None:
    """Each recorded number by epoch: the mean over splits, and their range."""
    names = list(histories[0])
    labels = {"picp": "PICP", "mpiw": "MPIW, in std", "rmse": "RMSE, in std"}
    # Fixed margins: a layout engine would draw everything twice, a tenth of a short run.
    with figure(path, (2.8 * max(len(names), 2), 3.2), layout=None) as drawing:
        drawing.subplots_adjust(left=0.08, right=0.98, bottom=0.16, top=0.8, wspace=0.28)
        drawing.suptitle(f"{title}: training batches, mean and range over splits")
        for axes, name in zip(
            drawing.subplots(1, len(names), squeeze=False)[0], names, strict=True
        ):
            curves = np.stack([history[name] for history in histories])
            epochs, mean = np.arange(1, curves.shape[1] + 1), curves.mean(axis=0)
            axes.fill_between(epochs, curves.min(axis=0), curves.max(axis=0), alpha=0.2, lw=0)
            axes.plot(epochs, mean, lw=1.2, marker="." if len(epochs) < 10 else None)
            if name == "picp":
                axes.axhline(1 - alpha, color=GREY, ls="--", lw=1)
            axes.set_title(labels.get(name, name), y=1)
            axes.set_xlabel("epoch")
            axes.locator_params(nbins=4)


def sorted_intervals(
    path: Path, interval: Interval, targets: np.ndarray, *, title: str, has_bounds: bool = True
) -> None:
    """Intervals against the targets in rising order; evenly thinned when there are many."""
    order = np.argsort(targets, kind="stable")
    order = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_DRAWN)).astype(int)]
    shown, truth, places = interval.map(lambda a: a[order]), targets[order], np.arange(len(order))
    missed = ~metrics.captured(shown, truth) & has_bounds
    with figure(path, (8, 4.2), layout=None) as drawing:
        axes = drawing.add_axes((0.1, 0.13, 0.88, 0.77))
        if has_bounds:
            width = min(4.0, 330 / len(order))
            axes.vlines(places, shown.lower, shown.upper, alpha=0.3, lw=width, label="interval")
        axes.plot(places, shown.point, ".", color=BLUE, ms=4, label="point")
        axes.plot(places[~missed], truth[~missed], ".", color="black", ms=3, label="target")
        if missed.any():
            axes.plot(places[missed], truth[missed], "x", color=RED, ms=5, label="target, missed")
        axes.set(xlabel="test rows, by target", ylabel="target")
        axes.set_title(title, y=1)
        axes.legend(loc="upper left")
