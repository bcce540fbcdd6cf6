"""How good any tool's bounds are: overall, by group, by width, and after declining the widest."""

import dataclasses
import math
import statistics
from typing import Any, NamedTuple

import numpy as np

from piven_jax import metrics
from piven_jax.errors import UserError, check_alpha
from piven_jax.intervals import Interval

FORMAT_VERSION = 1
MAX_GROUPS = 1000
WIDTH_BINS = 5
DECLINED_SHARES = (0.0, 0.05, 0.1, 0.25, 0.5)
_ROWS_A_BIN = 20
_CONFIDENCE = 0.95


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

    def tables(self) -> dict[str, list[list[str]]]:
        """Tables of plain text under their titles, each with its header first."""
        tables = {"Overall": _score_table("", [("all rows", self.overall)])}
        if self.by_group:
            groups = [(name or "(empty)", scores) for name, scores in self.by_group.items()]
            tables["By group"] = _score_table("group", groups)
        if len(self.by_width) > 1:
            bins = [
                (f"{_amount(part.narrowest)} to {_amount(part.widest)}", part.scores)
                for part in self.by_width
            ]
            tables["By width"] = _score_table("width", bins)
        if len(self.declined) > 1:
            header = ["declined", "wider than", "rows left", "coverage", "MAE", "RMSE"]
            tables["Declining the widest"] = [header] + [
                [
                    f"{share:.0%}",
                    _amount(max_width),
                    f"{kept.rows:,}",
                    f"{kept.coverage:.1%}",
                    _amount(kept.mae),
                    _amount(kept.rmse),
                ]
                for share, max_width, kept in self.declined
            ]
        return tables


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


def coverage_range(hits: int, rows: int, confidence: float = _CONFIDENCE) -> tuple[float, float]:
    """Wilson's confidence interval for a share, which stays useful at 0 of 5 and at 5 of 5."""
    z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
    centre = (hits + z**2 / 2) / (rows + z**2)
    radius = z * math.sqrt(hits * (rows - hits) / rows + z**2 / 4) / (rows + z**2)
    return max(centre - radius, 0.0), min(centre + radius, 1.0)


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
        short=_chance_of_so_few(hits, rows, alpha) < (1 - _CONFIDENCE) / 2 / comparisons,
    )


def _chance_of_so_few(hits: int, rows: int, alpha: float) -> float:
    """The chance of `hits` or fewer if each row is covered with probability 1 - alpha."""
    counts = np.arange(1, hits + 1)
    steps = np.log((rows - counts + 1) / counts * (1 - alpha) / alpha)
    return float(np.exp(rows * math.log(alpha) + np.append(0, np.cumsum(steps))).sum())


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


def _score_table(title: str, parts: list[tuple[str, Scores]]) -> list[list[str]]:
    header = [title, "rows", "coverage", "95% range", "mean width", "interval score", "MAE", ""]
    return [header] + [
        [
            name,
            f"{scores.rows:,}",
            f"{scores.coverage:.1%}",
            f"{scores.coverage_low:.1%} to {scores.coverage_high:.1%}",
            _amount(scores.mean_width),
            _amount(scores.interval_score),
            _amount(scores.mae),
            "covers too little" if scores.short else "",
        ]
        for name, scores in parts
    ]


def _amount(value: float) -> str:
    """Four significant digits, without an exponent for a price."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}".removesuffix(".")
