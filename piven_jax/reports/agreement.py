"""Whether runs reproduce the rows of the paper's tables."""

import math
from collections.abc import Sequence

from piven_jax.reports.cells import HEADINGS
from piven_jax.reports.runs import Run, grouped
from piven_jax.reports.tables import TextTable

_COVERAGE_SLACK, _FACTOR = 0.03, 1.06
_SLACK = {"mpiw": 0.01, "rmse": 0.005}
_ROUNDING = 0.005  # The paper prints two decimals.


def _is_reached(run: Run, metric: str) -> bool:
    ours, theirs = run.summary[metric][0], run.paper[metric][0]
    if metric == "picp":
        return ours >= theirs - _COVERAGE_SLACK
    return ours <= _FACTOR * theirs + _SLACK[metric]


def _side(run: Run, metric: str) -> int:
    """-1 if our figure is below the paper's, 1 if above, and 0 if the two agree."""
    (ours, our_error), (theirs, their_error) = run.summary[metric], run.paper[metric]
    noise = 2 * math.hypot(our_error or 0, their_error or 0) + _ROUNDING
    return (ours > theirs + noise) - (ours < theirs - noise)


def agreement_table(runs: Sequence[Run]) -> TextTable | None:
    """For each method, the rows that reach the paper's, and the figures that differ from it."""
    rows = []
    for label, own in grouped((run for run in runs if run.paper), lambda run: run.label).items():
        figures = [(run, metric) for run in own for metric in run.paper if metric in run.summary]
        missed = [figure for figure in figures if not _is_reached(*figure)]
        sides = [_side(*figure) for figure in figures]
        rows.append(
            [
                label,
                f"{len(own) - len({run for run, _ in missed})} of {len(own)}",
                ", ".join(f"{HEADINGS[metric]} on {run.dataset}" for run, metric in missed),
                " / ".join(str(sides.count(side)) for side in (-1, 0, 1)),
            ]
        )
    caption = (
        f"A row is reproduced if its PICP is at least the paper's less {_COVERAGE_SLACK}, its MPIW "
        f"at most {_FACTOR} times the paper's plus {_SLACK['mpiw']}, and its RMSE at most "
        f"{_FACTOR} times the paper's plus {_SLACK['rmse']}. A figure agrees if it is within two "
        f"standard errors of the difference, plus {_ROUNDING} for the paper's rounding."
    )
    columns = ["Method", "Rows reproduced", "Missed", "Figures lower / agreeing / higher"]
    return TextTable("Agreement with the paper", columns, rows, caption) if rows else None
