"""The kinds of column that a model learns from: how each is encoded, flagged and described."""

import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np

from piven_jax.data.tables.cells import GAP_WORDS, quote, spread
from piven_jax.data.tables.dates import check_dates, date_text, parse_dates, parse_times
from piven_jax.data.tables.numbers import check_numbers
from piven_jax.data.tables.table import Table

DAYS_A_YEAR = 365.2425
_TRUTHS = {"1": "true", "yes": "true", "0": "false", "no": "false"}


class Block(NamedTuple):
    """One column's part of the feature matrix.

    Attributes:
      features: an array of shape [n] for each of the column's features.
      gaps: bool [n].
      flags: bool [n] for each kind of warning.
    """

    features: list[np.ndarray]
    gaps: np.ndarray
    flags: dict[str, np.ndarray]
    notes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class NumberColumn:
    """Numbers, passed on as they are. Rows beyond `margin` of the training range are flagged."""

    kind: ClassVar[str] = "number"
    name: str
    gaps: int
    low: float
    high: float
    margin: float
    unit: str
    decimal: str | None

    @property
    def features(self) -> dict[str, bool]:
        """Each feature's name, and whether it is categorical."""
        return {self.name: False}

    def describe(self) -> str:
        """How the column is treated, in words."""
        unit = {"": "", "%": " (percentages as fractions)"}.get(self.unit, f" in {self.unit}")
        return f"number{unit} from {self.low:.7g} to {self.high:.7g}"

    def encode(self, table: Table) -> Block:
        """The column's features and flags for the rows of `table`."""
        cells = table.cells(self.name)
        if cells.series.dtype.kind == "b":
            cells = dataclasses.replace(cells, series=cells.series.astype("Float64"))
        numbers = table.parse_numbers(cells, self.decimal)
        values = check_numbers(cells, numbers)
        if numbers.unit not in ("", self.unit):
            remedy = f"Write it {f'in {self.unit}' if self.unit else 'as a bare number'}."
            raise cells.error(~np.isnan(values), "has another unit than in training", *[remedy] * 2)
        outside = (values < self.low - self.margin) | (values > self.high + self.margin)
        return Block([values], np.isnan(values), {"out_of_range": outside})


@dataclasses.dataclass(frozen=True)
class CategoryColumn:
    """Categories as codes: a level's place in `levels`, and one more code for all of `pooled`."""

    kind: ClassVar[str] = "category"
    name: str
    gaps: int
    levels: tuple[str, ...]
    pooled: tuple[str, ...]

    @property
    def features(self) -> dict[str, bool]:
        """Each feature's name, and whether it is categorical."""
        return {self.name: True}

    @property
    def gap_level(self) -> str | None:
        """The commonest level such as "NA" or "None". Gaps join it, as pandas makes it a gap."""
        rare = () if self.gaps else self.pooled  # Many gaps must not vanish among the rare levels.
        return next((level for level in (*self.levels, *rare) if level in GAP_WORDS), None)

    def describe(self) -> str:
        """How the column is treated, in words."""
        shown = ", ".join(map(quote, self.levels[:4])) + (", ..." if len(self.levels) > 4 else "")
        pooled = f" and {len(self.pooled):,} rare, pooled" if self.pooled else ""
        count = len(self.levels)
        joined = f"; a gap counts as {quote(self.gap_level)}" if self.gap_level else ""
        return f"category with {count} level{'s' * (count > 1)} ({shown}){pooled}{joined}"

    def encode(self, table: Table) -> Block:
        """The column's features and flags for the rows of `table`."""
        labels, places = table.cells(self.name).labels
        code_of = dict.fromkeys(self.pooled, len(self.levels))
        code_of |= {level: code for code, level in enumerate(self.levels)}
        if set(code_of) <= {"true", "false"}:
            code_of |= {word: code_of[same] for word, same in _TRUTHS.items() if same in code_of}
        # "NA" is a level if it was one in training, and otherwise a gap.
        gap = code_of.get(self.gap_level or "", np.nan)
        codes = np.array(
            [code_of.get(label, gap if label in GAP_WORDS else np.nan) for label in labels], float
        )
        unseen = np.isnan(codes) & np.array([label not in GAP_WORDS for label in labels], bool)
        codes, unseen = spread(codes, places, gap), spread(unseen, places, False)
        return Block([codes], np.isnan(codes) & ~unseen, {"unseen_category": unseen})


@dataclasses.dataclass(frozen=True)
class DateColumn:
    """Dates, as a trend and the cycles that the training rows went through.

    New rows are nearly always later than the training rows, so that alone earns no flag. The
    trend stops at the last training day, where a network would run on in a straight line, and
    only dates further away than the training period is long are flagged.
    """

    kind: ClassVar[str] = "date"
    name: str
    gaps: int
    first: float
    last: float
    day_first: bool | None
    weekdays: tuple[int, ...]
    yearly: bool
    daily: bool

    @property
    def features(self) -> dict[str, bool]:
        """Each feature's name, and whether it is categorical."""
        parts = ["trend"] + ["weekday"] * bool(self.weekdays)
        parts += ["year sine", "year cosine"] * self.yearly + [*_CLOCK_PARTS] * self.daily
        return {f"{self.name} ({part})": part == "weekday" for part in parts}

    def describe(self) -> str:
        """How the column is treated, in words."""
        order = {None: "", True: " (day first)", False: " (month first)"}[self.day_first]
        parts = ["trend"] + ["weekday"] * bool(self.weekdays)
        parts += ["time of year"] * self.yearly + ["time of day"] * self.daily
        period = f"from {date_text(self.first)} to {date_text(self.last)}"
        return f"date{order} {period}, learned as {', '.join(parts)}"

    def encode(self, table: Table) -> Block:
        """The column's features and flags for the rows of `table`."""
        cells = table.cells(self.name)
        days = check_dates(cells, parse_dates(cells, self.day_first))
        reach = self.last - self.first
        flags = {"out_of_range": (days < self.first - reach) | (days > self.last + reach)}
        features = [np.clip(days, self.first, self.last)]
        if self.weekdays:
            same = weekday(days)[:, None] == np.array(self.weekdays)
            features.append(np.where(same.any(axis=1), same.argmax(axis=1), np.nan))
            flags["unseen_category"] = ~same.any(axis=1) & ~np.isnan(days)
        if self.yearly:
            features += _cycle(days / DAYS_A_YEAR)
        if self.daily:
            features += _clock_features(days)
        notes = []
        if self.day_first is not None and (unsure := parse_dates(cells).unsure).any():
            order = "day" if self.day_first else "month"
            notes.append(cells.point_at(unsure, f"was read with the {order} first, as in training"))
        if later := int((days > self.last).sum()):
            notes.append(
                f"Column {quote(self.name)}: {later:,} of {len(days):,} rows are later than the "
                f"training rows, which end on {date_text(self.last)}. The trend is held there; "
                "calibrate on recent rows to keep coverage."
            )
        return Block(features, np.isnan(days), flags, tuple(notes))


@dataclasses.dataclass(frozen=True)
class TimeColumn:
    """Times of day. `first` and `last` are shares of a day."""

    kind: ClassVar[str] = "time"
    name: str
    gaps: int
    first: float
    last: float

    @property
    def features(self) -> dict[str, bool]:
        """Each feature's name, and whether it is categorical."""
        return {f"{self.name} ({part})": False for part in _CLOCK_PARTS}

    def describe(self) -> str:
        """How the column is treated, in words."""
        return "time of day, learned as the hour and its place in the daily cycle"

    def encode(self, table: Table) -> Block:
        """The column's features and flags for the rows of `table`."""
        cells = table.cells(self.name)
        days = check_dates(cells, parse_times(cells), "a time of day")
        hour = 1 / 24
        outside = (days < self.first - hour) | (days > self.last + hour)
        return Block(_clock_features(days), np.isnan(days), {"out_of_range": outside})


Column = NumberColumn | CategoryColumn | DateColumn | TimeColumn
COLUMN_KINDS: dict[str, type[Column]] = {
    "number": NumberColumn,
    "category": CategoryColumn,
    "date": DateColumn,
    "time": TimeColumn,
}
_CLOCK_PARTS = ("hour", "day sine", "day cosine")


def weekday(days: np.ndarray) -> np.ndarray:
    """0 for Monday to 6 for Sunday. 1970 began on a Thursday."""
    return (np.floor(days) + 3) % 7


def _cycle(turns: np.ndarray) -> list[np.ndarray]:
    # Rounded, or a sine that is 0 at midnight and at noon would be scaled up into a signal.
    return [wave(2 * np.pi * turns).round(9) for wave in (np.sin, np.cos)]


def _clock_features(days: np.ndarray) -> list[np.ndarray]:
    hours = (24 * (days % 1)).round(6)
    return [hours, *_cycle(hours / 24)]
