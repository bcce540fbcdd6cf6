"""Decides from the training rows what kind of column each one is."""

import re
from typing import NamedTuple

import numpy as np

from piven_jax.data.tables.cells import Cells, matches, quote
from piven_jax.data.tables.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    TimeColumn,
    weekday,
)
from piven_jax.data.tables.dates import Dates, check_dates, parse_dates, parse_times
from piven_jax.data.tables.numbers import Numbers, check_numbers
from piven_jax.data.tables.table import Table

MAX_LEVELS = 100  # Codes of one category, the pooled one included.
MIN_LEVEL_ROWS = 5
RANGE_MARGIN = 0.05  # Fresh rows pass the training extremes by chance; by this much, seldom.
_FEW_VALUES = 12

_ID_NAME = re.compile(r"(?i:(^|[\W_])(p|u|uu|gu)?id)$|[a-z]I[dD]$")
_AMOUNT = r"[-+<>~≈±(\p{Sc} ]*\p{Nd}[\p{Nd}.,\x{ff0e}\x{ff0c}]*[-+*)]? ?[\pL\p{Sc}%]{0,4}"
_SUBJECT_NAME = re.compile(r"(?i)(subject|patient|participant|person|customer|user)[\W_]*(no|nr)?")
_COUNTER_NAME = re.compile(r"(?i)index|idx|order|instant|row|no\.?|nr\.?|#|key|unnamed: 0|column_1")


class Finding(NamedTuple):
    """A column to learn from, or in words why there is none.

    Attributes:
      marker: a value that seems to stand for a gap, though the user has not said so.
    """

    column: Column | str
    warning: str | None = None
    marker: float | None = None


def infer_column(table: Table, name: str, kind: str | None = None) -> Finding:
    """Decides how to treat a column. `kind` is "category" or "number" if the user has said."""
    cells = table.cells(name)
    finding = _infer(table, cells, kind)
    is_category = isinstance(finding.column, CategoryColumn) or finding.column == "constant"
    if is_category and finding.warning is None and not cells.holds_numbers:
        return finding._replace(warning=_merged_cases(cells))
    return finding


def count_subjects(table: Table, name: str) -> int:
    """How many values a column has, if it seems to name who or what several rows are about."""
    if not (_ID_NAME.search(name) or _SUBJECT_NAME.fullmatch(name)):
        return 0
    distinct, codes = table.cells(name).distinct
    return len(distinct) if _FEW_VALUES < len(distinct) <= (codes >= 0).sum() / 2 else 0


def _merged_cases(cells: Cells) -> str | None:
    """A warning if two common spellings differ only in case, as the genotypes AA and Aa do."""
    distinct, codes = cells.distinct
    counts = np.bincount(codes[codes >= 0], minlength=len(distinct))
    first_spellings: dict[str, str] = {}
    for spelling in distinct.filter(counts >= MIN_LEVEL_ROWS).to_pylist():
        first = first_spellings.setdefault(spelling.casefold(), spelling)
        if first != spelling:
            return (
                f"Column {quote(cells.name)}: {quote(first)} and {quote(spelling)} count as one "
                "level. If they mean different things, rename one."
            )
    return None


def _infer(table: Table, cells: Cells, kind: str | None) -> Finding:
    if kind == "category" or (kind is None and cells.series.dtype.name == "category"):
        return Finding(_category(cells, declared=True))
    if cells.holds_dates and kind is None:
        return Finding(_date(cells, parse_dates(cells)))
    numbers = table.parse_numbers(cells)
    if kind == "number":
        return _number(cells, numbers)
    if _is_grades(cells):
        return Finding(_category(cells, declared=False))
    if not numbers.strays.any() and not numbers.unit:
        return _bare_numbers(table, cells, numbers)
    if numbers.share <= 0.5 or numbers.unit:
        if (dates := parse_dates(cells)).share > 0.5:
            return Finding(_date(cells, dates))
        if (times := parse_times(cells)).share > 0.5:
            return Finding(_time(cells, times))
    if not numbers.strays.any():
        return _number(cells, numbers)
    return _text(cells, numbers)


def suspected_marker(values: np.ndarray) -> float | None:
    """A repeated extreme such as -200 or 9999 that lies far from every other value."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) <= _FEW_VALUES:
        return None
    low, high = distinct[0], distinct[-1]
    if counts[0] > 2 and low % 1 == 0 and low <= -9 and distinct[1] > low / 4:
        return float(low)
    if counts[-1] > 2 and re.fullmatch(r"9{3,}\.0", str(high)) and distinct[-2] < high / 2:
        return float(high)
    return None


def _is_grades(cells: Cells) -> bool:
    """Among a few marks, "2-" and "(2)" are labels and not an accountant's negative numbers."""
    if cells.holds_numbers or not matches(cells.text, r"\d-|\(\d\)").any():
        return False
    return bool(matches(cells.distinct[0], r"\d[-+]?|\(\d\)|\D*").all())


def _bare_numbers(table: Table, cells: Cells, numbers: Numbers) -> Finding:
    """Whole numbers may be codes, ids or dates rather than amounts."""
    values = check_numbers(cells, numbers)
    known = values[~np.isnan(values)]
    if not len(known) or (known != np.floor(known)).any():
        return _number(cells, numbers)
    if known.min() > 19000100 and known.max() < 21000000 and table.has_header:
        dates = parse_dates(cells)
        if dates.share == 1:
            return Finding(_date(cells, dates))
    padded = not cells.holds_numbers and matches(cells.text, r"0\d+").any()
    if padded or _ID_NAME.search(cells.name):
        return Finding(_category(cells, declared=False))
    warning = None
    if table.has_header and len(known) >= 20 and known.max() < known.min() + 2 * len(known):
        if _COUNTER_NAME.fullmatch(cells.name) and len(np.unique(known)) == len(known):
            return Finding("a row number")
        if known[0] in (0, 1) and (np.diff(known) == 1).all() and len(table.names) > 2:
            warning = f"Column {quote(cells.name)} counts the rows. Drop it if it is an id."
    # A spreadsheet counts 1980 to 2040 as these days. Few amounts keep to so narrow a band.
    in_serial_range = table.has_header and known.min() > 29_000 and known.max() < 51_200
    if in_serial_range and ("date" in cells.name.lower() or 0 < np.ptp(known) < 4000):
        warning = (
            f"Column {quote(cells.name)} may hold a spreadsheet's day numbers, and is learned as "
            "a plain number. If so, format it as dates to learn weekdays and seasons too."
        )
    return _number(cells, numbers)._replace(warning=warning)


def _number(cells: Cells, numbers: Numbers) -> Finding:
    values = check_numbers(cells, numbers)
    if reason := _nothing_to_learn(values):
        return Finding(reason)
    known = values[~np.isnan(values)]
    # From the bulk's spread, so that one outlier does not switch the flag off.
    bottom, top = RANGE_MARGIN * np.quantile(known, [0.01, 0.99], method="nearest")
    column = NumberColumn(
        name=cells.name,
        gaps=len(values) - len(known),
        low=float(known.min()),
        high=float(known.max()),
        margin=float(top - bottom),
        unit=numbers.unit,
        decimal=numbers.decimal,
    )
    return Finding(column, marker=suspected_marker(known))


def _text(cells: Cells, numbers: Numbers) -> Finding:
    """Words are categories, unless they are a few slips among numbers."""
    distinct, codes = cells.distinct
    if numbers.share < 0.5 or (numbers.unit and len(distinct) <= _FEW_VALUES):
        column = _category(cells, declared=False)
        amounts = matches(distinct, _AMOUNT).mean()
        if amounts <= 0.8 or len(distinct) <= _FEW_VALUES:
            return Finding(column)
    else:
        repeats = np.unique(codes[numbers.strays], return_counts=True)[1]
        scale = len(distinct) <= _FEW_VALUES and repeats.min() >= MIN_LEVEL_ROWS  # 1, 2, 3, "4+"
        references = len(repeats) > max(_FEW_VALUES, len(distinct) / 10)  # 113803, "PC 17599"
        if not (scale or references):
            expected = f"a number in {numbers.unit}" if numbers.unit else "a number"
            raise cells.stray_error(numbers.strays, expected, cells.or_labels())
        column = _category(cells, declared=False)
    problem = "is not a number like the others, so the column is treated as text"
    return Finding(column, cells.point_at(numbers.strays, problem))


def _category(cells: Cells, *, declared: bool) -> Column | str:
    labels, codes = cells.labels
    if reason := _nothing_to_learn(np.where(codes < 0, np.nan, codes)):
        return reason
    counts = np.bincount(codes[codes >= 0], minlength=len(labels))
    rows = int(counts.sum())
    # By name within a count, so that codes do not depend on the order of the rows.
    least = min(MIN_LEVEL_ROWS, max(2, len(codes) // 20))
    common = sorted(np.flatnonzero(counts >= least), key=lambda i: (-counts[i], labels[i]))
    mostly_unique = len(labels) > max(rows / 2, _FEW_VALUES)
    if (mostly_unique and not declared) or (not common and rows > len(codes) / 2):
        return f"an id or free text ({len(labels):,} different values in {rows:,} rows)"
    if not common:
        return f"nearly empty ({rows:,} values)"
    if len(labels) > MAX_LEVELS:
        common = common[: MAX_LEVELS - 1]
    return CategoryColumn(
        name=cells.name,
        gaps=len(codes) - rows,
        levels=tuple(labels[common]),
        pooled=tuple(sorted(np.delete(labels, common))),
    )


def _date(cells: Cells, dates: Dates) -> Column | str:
    days = check_dates(cells, dates, otherwise=cells.or_labels())
    if reason := _nothing_to_learn(days):
        return reason
    known = days[~np.isnan(days)]
    period = np.ptp(known)
    calendar = np.unique(np.floor(known))
    weekdays = np.unique(weekday(calendar)).astype(int)
    # A cycle is learned only if the rows have been round it, and often enough to see it.
    step = np.median(np.diff(calendar)) if len(calendar) > 1 else 0
    weekly = period >= 13 and step < 28 and len(weekdays) > 1
    return DateColumn(
        name=cells.name,
        gaps=len(days) - len(known),
        first=float(known.min()),
        last=float(known.max()),
        day_first=dates.day_first,
        weekdays=tuple(weekdays.tolist()) if weekly else (),
        yearly=bool(period + step >= 360 and step < 360),
        daily=bool(period >= 1 and np.ptp(known % 1) > 1e-6),
    )


def _time(cells: Cells, times: Dates) -> Column | str:
    days = check_dates(cells, times, "a time of day", cells.or_labels())
    return _nothing_to_learn(days) or TimeColumn(
        cells.name, int(np.isnan(days).sum()), float(np.nanmin(days)), float(np.nanmax(days))
    )


def _nothing_to_learn(values: np.ndarray) -> str | None:
    """One value with gaps is kept: such a column is a tick box."""
    if np.isnan(values).all():
        return "empty"
    return "constant" if (values == values[0]).all() else None
