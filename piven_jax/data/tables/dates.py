"""Dates and times of day in their common spellings, as days since 1970 on the local clock.

Each distinct cell is read in Python. Arrow would compile its patterns on every call, which takes
longer than a whole prediction for one row.
"""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from piven_jax.data.tables.cells import GAP_WORDS, Cells, matches, spread

SECONDS_A_DAY = 86_400
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_DATE_THEN_CLOCK = re.compile(
    r"(?ai)(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>"
    r"\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}|\d{4}[-/]\d\d|\d\d?/\d{4}|(?:19|20)\d{6}"
    r"|\d\d?(?:st|nd|rd|th|\.)?[-/ ]?[a-z]{3,9}[-/., ]*(?:\d{4}|\d\d)"
    r"|[a-z]{3,9}[-/. ]+(?:\d\d?(?:st|nd|rd|th)?[-/, ]+)?\d{4}|\d{4}[-/ ][a-z]{3,9}[-/ ]\d\d?"
    r")(?:(?:T|,? +)(?P<clock>\d.*))?"
)
_CLOCK = re.compile(
    r"(?ai)(\d\d?)[:.]?([0-5]\d)(?:[:.]?([0-5]\d(?:\.\d+)?))?"
    r" ?([ap]m)? ?(Z|UTC|GMT|([-+])([01]\d|2[0-3])(?::?([0-5]\d))?)?"
)
_DAY_NUMBER = r"[2-5]\d{4}(?:[.,]\d+)?"  # 1954 to 2064
# The parts of a date, with the letters of strftime.
_PARTS = {"Y": r"\d{4}", "y": r"\d\d", "m": r"\d\d?", "b": "|".join(MONTHS), "d": r"\d\d?"}
_UNAMBIGUOUS = ("Ymd", "Ym", "mY", "dbY", "bdY", "Ybd", "bY", "dby")
_EPOCH = datetime.date(1970, 1, 1).toordinal()


class Dates(NamedTuple):
    """A column read as dates, or as times of day.

    Attributes:
      days: float64 [n]; NaN for gaps and strays. A time of day alone lies in [0, 1).
      strays: bool [n]; the cells that are neither a date nor a gap.
      share: of the distinct cells, those that are dates.
      day_first: the order of day and month, if the cells have one and it is known.
      unsure: bool [n]; cells that nothing in the column or the options settles.
      zone: on whose clock `days` are, such as "Europe/Zurich" or "+02:00", if the cells have one.
    """

    days: np.ndarray
    strays: np.ndarray
    share: float
    day_first: bool | None
    unsure: np.ndarray
    zone: str | None = None


def parse_dates(cells: Cells, day_first: bool | None = None, zone: str | None = None) -> Dates:
    """Reads what it can of a column, and raises nothing.

    Args:
      day_first: the order to take if the column and the options leave it open.
      zone: the clock to which cells with a zone are moved; by default the column's own.
    """
    if cells.holds_dates:
        moments, nowhere = pd.DatetimeIndex(cells.series), np.zeros(len(cells.series), bool)
        seconds = _seconds(moments.to_numpy(moments.dtype.base))
        if moments.tz is None:
            return Dates(_days(seconds), nowhere, 1.0, None, nowhere)
        zone = zone or pa.timestamp("s", moments.tz).tz
        return Dates(_days(_on_clock(seconds, zone)), nowhere, 1.0, None, nowhere, zone)
    texts = cells.distinct[0].to_pylist()
    found = (_DATE_THEN_CLOCK.fullmatch(text) for text in texts)
    parts = [match.groups("0:00") if match else ("", "") for match in found]
    readings = _each(_read_date, [date for date, _ in parts], 4)
    days, day_first, unsure = _settle_order(readings, cells.options.day_first, day_first)
    seconds, offsets = _each(_read_clock, [clock for _, clock in parts], 2)
    days = days + seconds / SECONDS_A_DAY
    zoned = ~np.isnan(offsets + days)
    if not zoned.any():
        return _by_row(cells, texts, days, day_first, unsure)
    # Summer time, if there are two offsets, so that no midnight falls back into the day before.
    hours, minutes = divmod(abs(int(offsets[zoned].max())) // 60, 60)
    zone = zone or f"{'-' if offsets[zoned].max() < 0 else '+'}{hours:02}:{minutes:02}"
    days[zoned] = _days(_on_clock((days * SECONDS_A_DAY - offsets)[zoned].round(), zone))
    return _by_row(cells, texts, days, day_first, unsure)._replace(zone=zone)


def parse_times(cells: Cells) -> Dates:
    """As `parse_dates`, for a column of times of day such as 18:30, 6:30 pm or 18.30.00."""
    texts = cells.distinct[0].to_pylist()
    # Without a colon or two points, it is a number.
    clocks = [text if ":" in text or re.search(r"\.\d\d\.", text) else "" for text in texts]
    days = _each(_read_clock, clocks, 2)[0] / SECONDS_A_DAY
    return _by_row(cells, texts, days, None, np.zeros(len(texts), bool))


def check_dates(
    cells: Cells, dates: Dates, expected: str = "a date", otherwise: str = ""
) -> np.ndarray:
    """The days, once every cell is known to be a date or a gap."""
    if dates.strays.any() and not cells.strays_are_gaps:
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
    cells: Cells, texts: list[str], days: np.ndarray, day_first: bool | None, unsure: np.ndarray
) -> Dates:
    codes, valid = cells.distinct[1], ~np.isnan(days)
    filled = np.array([text.lower() not in GAP_WORDS for text in texts], bool)
    return Dates(
        days=spread(days, codes, np.nan),
        strays=spread(filled & ~valid, codes, False),
        share=float(valid.sum() / max(filled.sum(), 1)),
        day_first=day_first,
        unsure=spread(unsure, codes, False),
    )


def _seconds(stamps: np.ndarray) -> np.ndarray:
    """To the nearest second, as spreadsheets store 18:00 as 17:59:59.999. NaN for a gap."""
    ticks = 1000 ** ("s", "ms", "us", "ns").index(np.datetime_data(stamps.dtype)[0])
    seconds, rest = np.divmod(stamps.view(np.int64), ticks)
    return np.where(np.isnat(stamps), np.nan, seconds + (2 * rest >= ticks))


def _on_clock(seconds: np.ndarray, zone: str) -> np.ndarray:
    """From UTC to a zone's clock. Its rules cannot be asked about years such as 9999."""
    within = np.nan_to_num(seconds).clip(-9e9, 9e9).astype("datetime64[s]")
    local = pd.DatetimeIndex(within, tz="UTC").tz_convert(zone).tz_localize(None)
    return seconds + (local.to_numpy() - within) / np.timedelta64(1, "s")


def _days(seconds: np.ndarray) -> np.ndarray:
    days = np.floor(seconds / SECONDS_A_DAY)
    return days + (seconds - days * SECONDS_A_DAY) / SECONDS_A_DAY


def _each(read: Callable[[str], Sequence[float]], texts: list[str], results: int) -> np.ndarray:
    """[results, n]. Many timestamps share a day or a time, which is read once."""
    places: dict[str, int] = {}
    rows = [places.setdefault(text, len(places)) for text in texts]
    return np.array(list(map(read, places)), float).reshape(-1, results)[rows].T


def _settle_order(
    readings: np.ndarray, day_first: bool | None, usual_day_first: bool | None
) -> tuple[np.ndarray, bool | None, np.ndarray]:
    """Days since 1970, the order of day and month, and the dates that stay ambiguous."""
    days, by_day, by_month, by_year = readings
    ordered = ~np.isnan(by_day) | ~np.isnan(by_month)
    unsure = np.zeros(len(days), bool)
    if not ordered.any():
        return days, None, unsure
    if day_first is None:
        lead = int(np.isnan(by_month).sum() - np.isnan(by_day).sum())
        if not np.isnan(by_year[ordered]).any():  # 24/01/31
            day_first = usual_day_first
            unsure = ordered & (day_first is None)
        elif (np.isnan(by_day) != np.isnan(by_month)).any():
            day_first = lead >= 0
        else:
            day_first = usual_day_first
            unsure = ordered & (by_day != by_month) & (day_first is None)
    chosen = {None: np.fmax(by_day, by_month), True: by_day, False: by_month}[day_first]
    return np.where(ordered, chosen, days), day_first, unsure


@functools.lru_cache(maxsize=2**14)
def _read_date(text: str) -> tuple[float, ...]:
    """Days since 1970 if there is one reading, else those with the day, month or year first."""
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", text.lower())
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", text)
    spaced = " ".join(map("".join, re.findall(r"(\d+)|([a-z]{3})[a-z]*", text)))
    if not math.isnan(day := _day(spaced, *_UNAMBIGUOUS)):
        return day, math.nan, math.nan, math.nan
    return day, _day(spaced, "dmY", "dmy"), _day(spaced, "mdY", "mdy"), _day(spaced, "ymd")


def _day(spaced: str, *orders: str) -> float:
    for order in orders:
        if match := _pattern(order).fullmatch(spaced):
            part = match.groupdict()
            year = int(part["Y"]) if "Y" in part else 1969 + (int(part["y"]) - 69) % 100
            month = int(part["m"]) if "m" in part else MONTHS.index(part["b"]) + 1
            with contextlib.suppress(ValueError):
                return datetime.date(year, month, int(part.get("d", 1))).toordinal() - _EPOCH
    return math.nan


@functools.cache
def _pattern(order: str) -> re.Pattern[str]:
    return re.compile(" ".join(f"(?P<{letter}>{_PARTS[letter]})" for letter in order))


def _read_clock(text: str) -> tuple[float, float]:
    """Seconds since midnight, and ahead of UTC; NaN for what the text does not give."""
    if not (match := _CLOCK.fullmatch(text)):
        return math.nan, math.nan
    hour, minute, second, half, zone, sign, zone_hours, zone_minutes = match.groups("")
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    seconds = 3600 * hours + 60 * int(minute) + round(float(second or 0))
    if seconds > SECONDS_A_DAY or (half and int(hour) > 12):
        return math.nan, math.nan
    offset = 3600 * int(zone_hours or 0) + 60 * int(zone_minutes or 0)
    return seconds, math.nan if not zone else -offset if sign == "-" else offset
