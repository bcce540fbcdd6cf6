"""What might put the rows in order of time: a date, a counter, or the order of the rows."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from piven_jax.data.tables.columns import DateColumn, NumberColumn
from piven_jax.data.tables.date_columns import DAYS_A_YEAR
from piven_jax.model.rehearsals.stage import Stage
from piven_jax.model.structure import Timeline
from piven_jax.validation import orders

_TIME_NAME = re.compile(r"(?i)(?:^|[\W_])(?:t|timestamp|date|year|yr|week|period|step)(?:$|[\W_])")
_YEAR = 12 * 31.0
# The parts of a date, and what one of each is worth. The first that a table has is taken.
_CALENDARS = (
    {"year|yr": _YEAR, "month|mnth|mon": 31.0, "day|day_?of_?month": 1.0},
    {"year|yr": _YEAR, "week|wk": 7.0},
    {"year|yr": _YEAR, "quarter|qtr": 93.0},
)
_CLOCK_NAME = re.compile(r"(?i)(?:^|[\W_])(?:year|yr|quarter|season|month|mnth|week|day|time)")
_PERIODS = (4, 12, 53)
_FEWEST_TIMES, _FINE = 4, 20
_FOLLOWS = 0.85  # A counter with this rank correlation to a date adds nothing to it.
_SAMPLE = 5000


class Candidate(NamedTuple):
    """A timeline, each training row's time on it, and whether those are days."""

    timeline: Timeline
    times: np.ndarray
    is_date: bool = False

    @property
    def year(self) -> float:
        """The length of one, in its times; infinite if they are no calendar's."""
        if self.is_date or _YEAR in self.timeline.units:
            return DAYS_A_YEAR if self.is_date else _YEAR
        return self.timeline.periods or np.inf


def candidates(stage: Stage) -> Iterator[Candidate]:
    """From the likeliest. The user's `time`, if given, is the only one."""
    if stage.roles.time is not None:
        yield from filter(_has_enough, [_candidate(stage, {stage.roles.time: 1.0})])
        return
    kinds = {column.name: type(column) for column in stage.schema.columns}
    dates = [_candidate(stage, {name: 1.0}) for name in kinds if kinds[name] is DateColumn]
    # The date that the rows follow, or else the latest: that of a visit, and not of a birth.
    dates = [*filter(_has_enough, dates)]
    yield from sorted(dates, key=lambda it: (not _is_in_order(it.times), -it.timeline.last))
    yield from filter(_has_enough, [] if dates else _calendar(stage, kinds))

    numbers = {
        name: _timeline(stage, {name: 1.0}).read(stage.table, stage.features)
        for name in stage.unassigned
        if kinds.get(name, NumberColumn) is NumberColumn
    }
    targets = stage.rows.targets
    by_target = max(orders.rising_share(targets), orders.rising_share(-targets)) > 0.995
    counters = {
        name: times
        for name, times in numbers.items()
        if (not by_target and (orders.counts_up(times) or orders.counts_up(-times)))
        or (_is_whole(times) and (name not in kinds or _TIME_NAME.search(name) or _periods(times)))
    }
    found = [
        _candidate(stage, {name: 1.0})
        for name, times in counters.items()
        if len(np.unique(times)) >= _FEWEST_TIMES
        and all(orders.rank_correlation(times, it.times) < _FOLLOWS for it in dates)
    ]
    found = [it for it in filter(_has_enough, found) if _is_learned_or_drifts(stage, it)]
    found.sort(key=lambda it: (it.timeline.places[0] < 0, -len(np.unique(it.times))))
    if any(_is_in_order(it.times) and _TIME_NAME.search(it.timeline.columns[0]) for it in found):
        # The rows follow the year of the sale, so the year of building is only a number.
        found = [it for it in found if _is_in_order(it.times) or it.timeline.places[0] < 0]
    is_first = list(map(_is_better_than_the_order, found))
    yield from (it for it, first in zip(found, is_first, strict=True) if first)
    in_order = Candidate(Timeline(last=len(targets) - 1.0), np.arange(len(targets), dtype=float))
    if not by_target and _is_learned_or_drifts(stage, in_order):
        yield in_order
    yield from (it for it, first in zip(found, is_first, strict=True) if not first)


def _calendar(stage: Stage, kinds: dict[str, type]) -> list[Candidate]:
    """A date that is spread over columns. Without a year, the rows must be in its order."""
    numbers = [name for name in kinds if kinds[name] is NumberColumn]
    for parts in _CALENDARS:
        named = [[it for it in numbers if re.fullmatch(part, it, re.I)] for part in parts]
        units = {names[0]: unit for names, unit in zip(named, parts.values(), strict=True) if names}
        if named[1] and len(units) > 1:
            candidate = _candidate(stage, units)
            unused = (re.fullmatch("year|yr", it, re.I) for it in stage.schema.unused)
            return [candidate] if named[0] or any(unused) or _is_in_order(candidate.times) else []
    return []


def _is_whole(values: np.ndarray) -> bool:
    return not np.nan_to_num(values % 1).any() and not np.isnan(values).all()


def _is_in_order(times: np.ndarray) -> bool:
    """From the oldest row, or from the newest."""
    return orders.is_sorted(times) or orders.is_sorted(-times)


def _is_better_than_the_order(candidate: Candidate) -> bool:
    timeline, is_fine = candidate.timeline, len(np.unique(candidate.times)) >= _FINE
    return bool(timeline.periods) or (
        is_fine and (timeline.places[0] < 0 or _is_in_order(candidate.times))
    )


def _periods(values: np.ndarray) -> int:
    """How many a year has, if the values are a year and a period in one, as 201512 is; else 0."""
    known = values[~np.isnan(values)]
    for count in _PERIODS if len(known) else ():
        years, periods = np.divmod(known, 10 ** len(str(count)))
        if np.mean((abs(years - 2000) < 100) & np.isin(periods, range(1, count + 1))) > 0.99:
            return count
    return 0


def _has_enough(candidate: Candidate) -> bool:
    known = candidate.times[~np.isnan(candidate.times)]
    return len(np.unique(known)) >= _FEWEST_TIMES and len(known) > len(candidate.times) / 2


def _is_learned_or_drifts(stage: Stage, candidate: Candidate) -> bool:
    """If the learner never saw a time, then whatever changes with it shows in the errors."""
    if max(candidate.timeline.places, default=-1) >= 0:
        return True
    order = np.argsort(candidate.times, kind="stable")[: np.sum(~np.isnan(candidate.times))]
    return orders.drifts((stage.rows.targets - stage.centres)[order])


def _timeline(stage: Stage, units: dict[str, float]) -> Timeline:
    kinds = {column.name: type(column) for column in stage.schema.columns}
    places = [
        int(stage.places[name][0]) if kinds.get(name) in (NumberColumn, DateColumn) else -1
        for name in units
    ]
    return Timeline(tuple(units), tuple(places), tuple(units.values()))


def _candidate(stage: Stage, units: dict[str, float]) -> Candidate:
    timeline = _timeline(stage, units)
    if len(units) == 1 and not units.keys() & stage.encoded.dates.keys():
        timeline = timeline._replace(periods=_periods(timeline.read(stage.table, stage.features)))
    times = orders.without_strays(timeline.read(stage.table, stage.features))
    known = np.sort(times[~np.isnan(times)])
    if not len(known):
        return Candidate(timeline, times)
    some, features = slice(None, None, len(times) // _SAMPLE + 1), stage.rows.inputs.features
    clocks = [
        place
        for column in stage.schema.columns
        if isinstance(column, NumberColumn | DateColumn) and column.name != stage.roles.around
        for place in stage.places[column.name][:1]
        if _is_a_clock(column.name, features[some, place], times[some])
        or timeline.places == (place,)
    ]
    clocks_at = np.nanmax(features[~np.isnan(times)][:, clocks], axis=0)
    restarts = timeline.places[0] < 0 and bool(np.mean(np.diff(known) == 1) > 0.98)
    name = next(iter(units))
    is_date = name in stage.encoded.dates
    timeline = timeline._replace(
        last=float(known[-1]), restarts=restarts, clocks=np.array(clocks, int), clocks_at=clocks_at
    )
    return Candidate(timeline, times, is_date)


def _is_a_clock(name: str, values: np.ndarray, times: np.ndarray) -> bool:
    """Whether a feature only tells the time again. A price that has always risen does not."""
    known = ~np.isnan(values + times)
    in_time = values[known][np.argsort(times[known], kind="stable")]
    if not (orders.is_sorted(in_time) and np.ptp(times[known])):
        return False
    return bool(_CLOCK_NAME.search(name) or np.corrcoef(values[known], times[known])[0, 1] > 0.999)
