"""Dates and times of day in their common spellings, as days since 1970 on the local clock."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from piven_jax.data.tables.cells import Cells, is_gap_word, matches, spread

SECONDS_A_DAY = 86_400

_DATE_THEN_CLOCK = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>"
    r"\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}|\d{4}[-/]\d\d|\d\d?/\d{4}|(?:19|20)\d{6}"
    r"|\d\d?(?:st|nd|rd|th|\.)?[-/ ]?[a-z]{3,9}[-/., ]*(?:\d{4}|\d\d)"
    r"|[a-z]{3,9}[-/. ]+(?:\d\d?(?:st|nd|rd|th)?[-/, ]+)?\d{4}|\d{4}[-/ ][a-z]{3,9}[-/ ]\d\d?"
    r")(?:(?:T|,? +)(?P<clock>\d.*))?$"
)
_CLOCK = (
    r"(?i)^(?P<hour>\d\d?)(?P<mark>[:.]?)(?P<minute>[0-5]\d)(?:[:.]?(?P<second>[0-5]\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?$"
)
_DAY_NUMBER = r"[2-5]\d{4}(?:[.,]\d+)?"  # 1954 to 2064
_UNAMBIGUOUS = (
    *("%Y %m %d", "%Y %m", "%m %Y"),
    *("%d %b %Y", "%b %d %Y", "%Y %b %d", "%b %Y", "%d %b %y"),
)


class Dates(NamedTuple):
    """A column read as dates, or as times of day.

    Attributes:
      days: float64 [n]; NaN for gaps and strays. A time of day alone lies in [0, 1).
      strays: bool [n]; the cells that are neither a date nor a gap.
      share: of the distinct cells, those that are dates.
      day_first: the order of day and month, if the cells have one and it is known.
      unsure: bool [n]; cells that nothing in the column or the options settles.
    """

    days: np.ndarray
    strays: np.ndarray
    share: float
    day_first: bool | None
    unsure: np.ndarray


def parse_dates(cells: Cells, usual_day_first: bool | None = None) -> Dates:
    """Reads what it can of a column, and raises nothing.

    Args:
      usual_day_first: the order to take if the column and the options leave it open.
    """
    if cells.holds_dates:
        nowhere = np.zeros(len(cells.series), bool)
        return Dates(_days(pd.DatetimeIndex(cells.series)), nowhere, 1.0, None, nowhere)
    distinct, codes = cells.distinct
    date, clock = pc.extract_regex(distinct, _DATE_THEN_CLOCK).flatten()
    # Many timestamps share a day, and days are the slow part.
    calendar = pc.dictionary_encode(date)
    places = calendar.indices.fill_null(-1).to_numpy()
    days, day_first, unsure = _read_calendar(
        calendar.dictionary, cells.options.day_first, usual_day_first
    )
    clock = pc.if_else(pc.equal(clock, ""), "0:00", clock)
    moments = spread(days, places, np.nan) + _read_clock(clock)
    return _by_row(moments, distinct, codes, day_first, spread(unsure, places, False))


def parse_times(cells: Cells) -> Dates:
    """As `parse_dates`, for a column of times of day such as 18:30, 6:30 pm or 18.30.00."""
    distinct, codes = cells.distinct
    # Without a colon or two points, it is a number.
    clocks = pc.if_else(pc.match_substring_regex(distinct, r":|\.\d\d\."), distinct, None)
    return _by_row(_read_clock(clocks), distinct, codes, None, np.zeros(len(distinct), bool))


def check_dates(
    cells: Cells, dates: Dates, expected: str = "a date", otherwise: str = ""
) -> np.ndarray:
    """The days, once every cell is known to be a date or a gap."""
    if dates.strays.any():
        if expected == "a date" and matches(cells.text, _DAY_NUMBER)[dates.strays].all():
            raise cells.error(
                dates.strays,
                "looks like a spreadsheet's day number, not a date",
                "Format the column as dates, and save it again.",
                'Convert it with pandas.to_datetime(column, unit="D", origin="1899-12-30").',
            )
        if dates.day_first is not None:
            expected += f" with the {'day' if dates.day_first else 'month'} first"
        elif expected == "a date":
            expected += " such as 2024-01-31"
        raise cells.stray_error(dates.strays, expected, otherwise)
    if dates.unsure.any():
        raise cells.error(
            dates.unsure,
            "can be read as more than one date",
            f"Pass --day_first or --month_first{otherwise}.",
            f"Convert it with pandas.to_datetime{otherwise}.",
        )
    return dates.days


def date_text(days: float) -> str:
    """The day as 2024-01-31."""
    return str(np.datetime64(int(np.floor(days)), "D"))


def _by_row(
    days: np.ndarray,
    distinct: pa.Array,
    codes: np.ndarray,
    day_first: bool | None,
    unsure: np.ndarray,
) -> Dates:
    valid, gaps = ~np.isnan(days), is_gap_word(distinct)
    return Dates(
        days=spread(days, codes, np.nan),
        strays=spread(~valid & ~gaps, codes, False),
        share=float(valid.sum() / max((~gaps).sum(), 1)),
        day_first=day_first,
        unsure=spread(unsure, codes, False),
    )


def _days(moments: pd.DatetimeIndex) -> np.ndarray:
    # To the nearest second, as spreadsheets store 18:00 as 17:59:59.999.
    stamps = moments.tz_localize(None).round("s").as_unit("s").to_numpy()
    days, seconds = np.divmod(stamps.astype(np.int64), SECONDS_A_DAY)
    return np.where(np.isnat(stamps), np.nan, days + seconds / SECONDS_A_DAY)


def _read_calendar(
    dates: pa.Array, day_first: bool | None, usual_day_first: bool | None
) -> tuple[np.ndarray, bool | None, np.ndarray]:
    """Days since 1970, the order of day and month, and the dates that stay ambiguous."""
    dates = pc.utf8_lower(dates)
    for pattern, replacement in [
        (r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3"),
        (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
        (r"([a-z]{3})[a-z]*", r" \1 "),
        (r"[-/., ]+", " "),
    ]:
        dates = pc.replace_substring_regex(dates, pattern, replacement)
    spaced = np.array(pc.utf8_trim_whitespace(dates).to_pylist(), dtype=object)

    def read(*formats: str, only: np.ndarray) -> np.ndarray:
        days = np.full(len(spaced), np.nan)
        for spelling in formats:
            if (left := only & np.isnan(days)).any():
                days[left] = _days(pd.to_datetime(spaced[left], format=spelling, errors="coerce"))
        return days

    days = read(*_UNAMBIGUOUS, only=np.ones(len(spaced), bool))
    left = np.isnan(days)
    by_day, by_month = (read(f"{o} %Y", f"{o} %y", only=left) for o in ("%d %m", "%m %d"))
    ordered = ~np.isnan(by_day) | ~np.isnan(by_month)
    unsure = np.zeros(len(spaced), bool)
    if not ordered.any():
        return days, None, unsure
    if day_first is None:
        lead = int(np.isnan(by_month).sum() - np.isnan(by_day).sum())
        proven = (np.isnan(by_day) != np.isnan(by_month)).any()
        if not np.isnan(read("%y %m %d", only=ordered)[ordered]).any():  # 24/01/31
            day_first = usual_day_first
            unsure = ordered & (day_first is None)
        elif proven:
            day_first = lead >= 0
        else:
            day_first = usual_day_first
            unsure = ordered & (by_day != by_month) & (day_first is None)
    if day_first is None:
        return np.where(left, np.fmax(by_day, by_month), days), None, unsure
    return np.where(left, by_day if day_first else by_month, days), day_first, unsure


def _read_clock(clocks: pa.Array) -> np.ndarray:
    """Shares of a day; NaN for what is no time."""
    hour, _, minute, second, half = pc.extract_regex(clocks, _CLOCK).flatten()
    hours, minutes, seconds = (
        pc.if_else(pc.equal(part, ""), "0", part).cast(pa.float64()).to_numpy(zero_copy_only=False)
        for part in (hour, minute, second)
    )
    am, pm = (
        pc.equal(pc.utf8_lower(half), word).fill_null(False).to_numpy(zero_copy_only=False)
        for word in ("am", "pm")
    )
    total = 3600 * np.where(am | pm, hours % 12 + 12 * pm, hours) + 60 * minutes + seconds.round()
    valid = (total <= SECONDS_A_DAY) & ~((am | pm) & (hours > 12))
    return np.where(valid, total / SECONDS_A_DAY, np.nan)
