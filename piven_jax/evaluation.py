"""How good any tool's bounds are: overall, by group, by width, and after declining the widest."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from piven_jax import metrics
from piven_jax.errors import UserError, check_alpha
from piven_jax.estimates import SIGNIFICANCE, chance_of_so_few, coverage_range
from piven_jax.intervals import Interval

FORMAT_VERSION = 1
MAX_GROUPS = 1000
WIDTH_BINS = 5
DECLINED_SHARES = (0.0, 0.05, 0.1, 0.25, 0.5)
_ROWS_A_BIN = 20


class Scores(NamedTuple):
    """The scores of some rows, in the target's units.

    Attributes:
      coverage_low, coverage_high: a 95% confidence interval, if rows are independent.
      below, above: the shares of targets that miss on each side.
      short: whether coverage is below 1 - alpha by more than chance explains.
    """

    rows: int
    coverage: float
    coverage_low: float
    coverage_high: float
    below: float
    above: float
    mean_width: float
    median_width: float
    interval_score: float
    mae: float
    rmse: float
    short: bool


class WidthBin(NamedTuple):
    """The rows whose width lies in a range."""

    narrowest: float
    widest: float
    scores: Scores


class Declined(NamedTuple):
    """What remains when the rows wider than `max_width`, a `share` of all, get no answer."""

    share: float
    max_width: float
    scores: Scores


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Everything that `evaluate` measures. `by_group` starts with the lowest coverage."""

    alpha: float
    overall: Scores
    by_group: dict[str, Scores]
    by_width: list[WidthBin]
    declined: list[Declined]

    def to_json(self) -> dict[str, Any]:
        """The figures as flat records."""

        def flat(record: WidthBin | Declined) -> dict[str, Any]:
            fields = record._asdict()
            scores = fields.pop("scores")
            return fields | scores._asdict()

        return {
            "format_version": FORMAT_VERSION,
            "alpha": self.alpha,
            "overall": self.overall._asdict(),
            "by_group": [{"group": name, **s._asdict()} for name, s in self.by_group.items()],
            "by_width": [flat(part) for part in self.by_width],
            "declined": [flat(part) for part in self.declined],
        }


def evaluate(
    interval: Interval, targets: np.ndarray, *, alpha: float, groups: np.ndarray | None = None
) -> Evaluation:
    """Scores intervals against their targets.

    Args:
      interval: NumPy arrays of shape [n], without NaN.
      targets: shape [n].
      alpha: the miss rate that the bounds aim at.
      groups: each row's label, shape [n].
    """
    check_alpha(alpha)
    if not len(targets):
        raise UserError("There are no rows to evaluate. Give rows with a target and bounds.")

    def score(rows: np.ndarray, comparisons: int = 1) -> Scores:
        return _score(interval.map(lambda a: a[rows]), targets[rows], alpha, comparisons)

    by_group = {}
    if groups is not None:
        members = _rows_by_label(groups)
        by_group = {name: score(rows, len(members)) for name, rows in members.items()}
        by_group = dict(sorted(by_group.items(), key=lambda item: (item[1].coverage, item[0])))

    widths = _comparable(interval.width)
    count = min(WIDTH_BINS, max(len(widths) // _ROWS_A_BIN, 1))
    edges = np.quantile(widths, np.arange(1, count) / count, method="inverted_cdf")
    places = np.searchsorted(edges, widths)
    bins = [places == place for place in np.unique(places)]
    by_width = [
        WidthBin(float(widths[rows].min()), float(widths[rows].max()), score(rows, len(bins)))
        for rows in bins
    ]
    ordered = np.sort(widths)
    limits = {ordered[-1 - int(share * len(widths))] for share in DECLINED_SHARES}
    declined = [
        Declined(float(np.mean(widths > limit)), float(limit), score(widths <= limit))
        for limit in sorted(limits, reverse=True)
    ]
    return Evaluation(alpha, _score(interval, targets, alpha, 1), by_group, by_width, declined)


def _score(interval: Interval, targets: np.ndarray, alpha: float, comparisons: int) -> Scores:
    rows, hits = len(targets), int(metrics.captured(interval, targets).sum())
    low, high = coverage_range(hits, rows)
    return Scores(
        rows=rows,
        coverage=hits / rows,
        coverage_low=low,
        coverage_high=high,
        below=float(np.mean(targets < interval.lower)),
        above=float(np.mean(targets > interval.upper)),
        mean_width=float(metrics.mpiw(interval)),
        median_width=float(np.median(interval.width)),
        interval_score=float(metrics.interval_score(interval, targets, alpha=alpha)),
        mae=float(metrics.mae(interval, targets)),
        rmse=float(metrics.rmse(interval, targets)),
        # Among 100 groups a few look short by luck, so they share one allowance for that.
        short=bool(chance_of_so_few(hits, rows, alpha) < SIGNIFICANCE / 2 / comparisons),
    )


def _rows_by_label(labels: np.ndarray) -> dict[str, np.ndarray]:
    code_of: dict[Any, int] = {}
    codes = np.array([code_of.setdefault(x, len(code_of)) for x in np.asarray(labels).tolist()])
    if len(code_of) > MAX_GROUPS:
        raise UserError(
            f"There are {len(code_of):,} groups and the limit is {MAX_GROUPS:,}. "
            "Give --group a column of broader segments."
        )
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(map(str, code_of), members, strict=True))


def _comparable(widths: np.ndarray) -> np.ndarray:
    """Widths with those that differ only by rounding made equal, so that they stay together."""
    distinct, places = np.unique(widths, return_inverse=True)
    starts = np.append(True, ~np.isclose(distinct[1:], distinct[:-1], rtol=1e-9, atol=0))
    ends = np.append(starts[1:], True)
    return distinct[ends][np.cumsum(starts) - 1][places]
