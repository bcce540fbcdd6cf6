"""Scores a file of bounds and targets, whichever tool wrote it."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from piven_jax.data.tables.options import ReadOptions
from piven_jax.data.tables.reading import read_table
from piven_jax.data.tables.schema import read_target
from piven_jax.data.tables.table import Table
from piven_jax.errors import UserError, alpha_doubts, check_alpha
from piven_jax.evaluation import Evaluation, evaluate
from piven_jax.files import read_json, write_json
from piven_jax.intervals import Interval

DEFAULT_ALPHA = 0.05


class ScoredFile(NamedTuple):
    """The scores, and what the user should know about the rows behind them."""

    evaluation: Evaluation
    notes: tuple[str, ...]


def run(
    data: Path,
    *,
    target: str,
    lower: str = "lower",
    upper: str = "upper",
    point: str | None = None,
    group: str | None = None,
    alpha: float | None = None,
    out: Path | None = None,
    options: ReadOptions | None = None,
    overwrite: bool = False,
) -> ScoredFile:
    """Scores the rows of `data` that have a target and both bounds.

    Args:
      point: by default the column "point", or else the middle of the bounds.
      alpha: by default the column "alpha", or else 0.05.
      out: a JSON file for the figures. Earlier figures are replaced.
      overwrite: whether to replace an `out` that holds anything else.
    """
    if out is not None:
        _check_out(out, overwrite)
    table = read_table(data, options)
    lower, upper = table.require(lower, "--lower"), table.require(upper, "--upper")
    point = table.find("point") if point is None else table.require(point, "--point")
    group = None if group is None else table.require(group, "--group")
    if len({lower, upper, table.require(target, "--target")}) < 3:
        raise UserError("--target, --lower and --upper must name three different columns.")

    table, alpha = _at_one_alpha(table, alpha)
    table = _with_bounds(table.noting(*alpha_doubts(alpha)), lower, upper)
    table, targets = read_target(table, target)
    table, interval = _read_interval(table, lower, upper, point)
    groups = None if group is None else table.labels(group, as_written=True)
    scored = ScoredFile(evaluate(interval, targets, alpha=alpha, groups=groups), table.notes)
    if out is not None:
        write_json(out, scored.evaluation.to_json() | {"notes": scored.notes})
    return scored


def _check_out(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() != ".json" or out.is_dir():
        raise UserError(f"Cannot write the figures to {out}. Give --out a name that ends in .json.")
    if overwrite or not out.exists() or not out.stat().st_size:
        return
    with contextlib.suppress(UserError):
        if {"format_version", "overall", "by_group", "by_width"} <= read_json(out).keys():
            return
    raise UserError(
        f"{out} exists and holds something other than these figures. "
        "Name another file, or pass --overwrite."
    )


def _at_one_alpha(table: Table, alpha: float | None) -> tuple[Table, float]:
    """The rows to score and their miss rate, from the flag and the column "alpha"."""
    if alpha is not None:
        check_alpha(alpha)
    stated = np.empty(0)
    if (column := table.find("alpha")) is not None:
        cells = table.cells(column)
        # With the flag, a column of that name that holds something else does no harm.
        stated = table.numbers(column) if alpha is None else table.parse_numbers(cells).values
        if alpha is None and (wrong := (stated <= 0) | (stated >= 1)).any():
            raise UserError(f"{cells.point_at(wrong, 'is no miss rate')} Pass --alpha.")
    levels = np.unique(stated[(stated > 0) & (stated < 1)])
    listed = ", ".join(f"{level:g}" for level in levels[:6])
    if alpha is None:
        if len(levels) > 1:
            raise UserError(f"{table.title} has rows at alpha {listed}. Pick one with --alpha.")
        if len(levels) == 1:
            return table, float(levels[0])
        note = f"Assumed alpha {DEFAULT_ALPHA}. Pass --alpha if the bounds are not for 95%."
        return table.noting(note), DEFAULT_ALPHA
    chosen = np.isclose(stated, alpha)
    if len(levels) and not chosen.any():
        return table.noting(f"Scored at --alpha={alpha:g}, though the file says {listed}."), alpha
    if len(levels) > 1:
        note = f"Scored the {chosen.sum():,} of {len(table):,} rows whose alpha is {alpha:g}."
        return table.take(chosen).noting(note), alpha
    return table, alpha


def _with_bounds(table: Table, lower: str, upper: str) -> Table:
    lowers, uppers = (table.numbers(name, infinite=True) for name in (lower, upper))
    gaps = np.isnan(lowers) | np.isnan(uppers)
    if gaps.all():
        raise UserError(f"{table.title} has no row with both bounds. Check --lower and --upper.")
    if not gaps.any():
        return table
    return table.take(~gaps).noting(f"Left out rows without both bounds: {_count(table, gaps)}.")


def _read_interval(
    table: Table, lower: str, upper: str, point: str | None
) -> tuple[Table, Interval]:
    """The interval, and the table with notes on what is odd about it."""
    lowers, uppers = (table.numbers(name, infinite=True) for name in (lower, upper))
    crossed = lowers > uppers
    if crossed.mean() > 0.5:
        raise UserError(
            f"The lower bound is above the upper in {_count(table, crossed)}. "
            "Swap --lower and --upper."
        )
    if (empty := (lowers == np.inf) | (uppers == -np.inf)).any():
        raise UserError(f"A bound is infinite on the wrong side in {_count(table, empty)}. Fix it.")
    if crossed.any():
        table = table.noting(f"Crossed bounds count as misses: {_count(table, crossed)}.")
    if (unbounded := np.isinf(lowers) | np.isinf(uppers)).any():
        table = table.noting(f"Infinite bounds make the mean infinite: {_count(table, unbounded)}.")

    points = np.full(len(table), np.nan) if point is None else table.numbers(point)
    if (absent := np.isnan(points)).any():
        which = "" if absent.all() else f" in {_count(table, absent)}"
        table = table.noting(f"No point{which}: errors are measured from the middle of the bounds.")
    with np.errstate(invalid="ignore"):  # An interval without ends has no middle.
        points = np.where(absent, (lowers + uppers) / 2, points)
    return table, Interval(lowers, uppers, points)


def _count(table: Table, rows: np.ndarray) -> str:
    first = table.where(int(np.argmax(rows)))
    return f"{rows.sum():,} of {len(rows):,} rows (the first: {first})"
