"""A fitted model's report, as a page and for the terminal."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from piven_jax import metrics
from piven_jax.evaluation import Evaluation, Scores
from piven_jax.intervals import Interval
from piven_jax.model.assessment import CONSTANT_WIDTH, Assessment
from piven_jax.model.model import HeldOut, Model
from piven_jax.reports import plots
from piven_jax.reports.page import render
from piven_jax.reports.tables import Cell, Column, Table

_MOST_DRAWN = 300
_PRINTED_GROUPS = 20
_BASELINES = (
    '"Constant width" is the same points plus and minus one calibrated amount. "No model" is the '
    "targets' own quantiles. The interval score is the width plus 2 / alpha times the distance "
    "of a miss: lower is better."
)


def promise(model: Model) -> str:
    """What the model's calibration can and cannot vouch for, in a sentence or two."""
    if model.calibration is None:
        return "Not calibrated: nothing holds coverage to the level that was asked for."
    rows = f"{len(model.calibration.scores):,}"
    if model.calibrated_by == "cross":
        return (
            f"Cross-calibrated on {rows} training rows, each predicted without its fold. "
            "Coverage is measured, not guaranteed."
        )
    start = f"Calibrated on {rows} rows that training never saw."
    if model.roles.time is not None or model.roles.subject is not None:
        why = "in time order" if model.roles.time is not None else "of one subject"
        return f"{start} Rows {why} are not independent, so coverage is measured, not guaranteed."
    return f"{start} Coverage is guaranteed on average, if new rows are drawn as those were."


def _table(title: str, text: list[list[str]], caption: str = "") -> Table:
    """From `Evaluation.tables`, where a last column without a heading holds a warning."""
    header, *rows = text
    columns = [Column(label, numeric=bool(place and label)) for place, label in enumerate(header)]
    # A group's name is the user's text: no line break or terminal code in it takes effect.
    cells = [[Cell(cell if cell.isprintable() else repr(cell)) for cell in row] for row in rows]
    return Table(title, columns, cells, caption)


def _named_scores(heading: str, scores: dict[str, Scores]) -> list[list[str]]:
    rows = Evaluation(0.5, next(iter(scores.values())), scores, [], []).tables()["By group"]
    return [[heading, *rows[0][1:]], *rows[1:]]


def _comparison(assessment: Assessment, caption: str = "") -> Table:
    evaluations = {"this model": assessment.evaluation, **assessment.others}
    scores = {name: evaluation.overall for name, evaluation in evaluations.items()}
    level = 100 * (1 - assessment.evaluation.alpha)
    return _table(f"Held-out rows, asked for {level:g}%", _named_scores("", scores), caption)


def columns_table(treatments: dict[str, str]) -> Table:
    """`Schema.describe` as a table."""
    rows = [["column", "treatment"], *map(list, treatments.items())]
    headings = [Column("column", numeric=False), Column("treatment", numeric=False)]
    return Table("Columns", headings, _table("", rows).rows)


def as_text(assessment: Assessment) -> str:
    """The comparison, and any groups and periods, for a terminal."""
    tables = [_comparison(assessment)]
    if groups := assessment.evaluation.tables().get("By group"):
        hidden = len(groups) - 1 - _PRINTED_GROUPS
        more = f"The report has {hidden:,} more that cover no less." if hidden > 0 else ""
        tables.append(_table("By group", groups[: _PRINTED_GROUPS + 1], more))
    if periods := _periods(assessment):
        tables.append(_table("By period", _named_scores("period", periods)))
    return "\n\n".join(table.text() for table in tables)


def _periods(assessment: Assessment) -> dict[str, Scores]:
    return {
        f"{place}: {first}" + f" to {last}" * (last != first): scores
        for place, (first, last, scores) in enumerate(assessment.periods, 1)
    }


def _draw_intervals(path: Path, interval: Interval, targets: np.ndarray) -> None:
    order = np.argsort(interval.point, kind="stable")
    order = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_DRAWN)).astype(int)]
    shown, truth, places = interval.map(lambda a: a[order]), targets[order], np.arange(len(order))
    hit = metrics.captured(shown, truth)
    with plots.figure(path, (6.4, 3.9)) as drawing:
        axes = drawing.subplots()
        axes.fill_between(
            places, shown.lower, shown.upper, step="mid", alpha=0.25, lw=0, label="interval"
        )
        axes.plot(places, shown.point, color=plots.BLUE, lw=1.2, label="point")
        axes.plot(places[hit], truth[hit], ".", color="black", ms=2.5, label="target")
        axes.plot(places[~hit], truth[~hit], "x", color=plots.RED, ms=4.5, label="missed")
        axes.set(xlabel=f"{len(order):,} held-out rows, by point", ylabel="target", xticks=[])
        axes.legend(loc="upper left")


def _draw_widths(path: Path, assessment: Assessment) -> None:
    widths = np.sort(assessment.interval.width)
    shares = np.linspace(0, 0.99, 199)
    with plots.figure(path, (6.4, 3.9)) as drawing:
        axes = drawing.subplots()
        axes.plot(100 * shares, np.quantile(widths, shares), lw=2, label="this model")
        constant = assessment.others[CONSTANT_WIDTH].overall.mean_width
        axes.axhline(constant, color=plots.GREY, ls="--", lw=1.2, label=CONSTANT_WIDTH)
        axes.set(xlabel="% of held-out rows, narrowest first", ylabel="width", xlim=(0, 100))
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper left")


def _figures(held_out: HeldOut, assessment: Assessment) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        intervals, widths = Path(folder, "intervals.png"), Path(folder, "widths.png")
        _draw_intervals(intervals, assessment.interval, held_out.targets)
        _draw_widths(widths, assessment)
        return {"Intervals and targets": intervals.read_bytes(), "Widths": widths.read_bytes()}


def _breakdowns(model: Model, assessment: Assessment) -> list[dict[str, object]]:
    """Sets of rows whose coverage is drawn with its error bar."""
    evaluation, group = assessment.evaluation, model.roles.group
    pooled = assessment.pooled.by_group if assessment.pooled else {}
    parts = [
        (
            "Segments that are covered too little",
            "Found among the categories. Calibrating with --group on such a column evens it out.",
            "segment",
            {f"{column}: {level}": scores for column, level, scores in assessment.weak},
        ),
        (f"By {group}", "Lowest coverage first.", "group", evaluation.by_group),
        (
            f"By {group}, had one margin served them all",
            "What calibration by group changed.",
            "group",
            {} if pooled == evaluation.by_group else pooled,
        ),
        (f"By {model.roles.time}", "Consecutive periods.", "period", _periods(assessment)),
    ]
    found = [
        (title, caption, _named_scores(heading, scores), list(scores.values()))
        for title, caption, heading, scores in parts
        if scores
    ]
    if by_width := evaluation.tables().get("By width"):
        caption = "Whether the narrow intervals are as honest as the wide ones."
        found.append(("By width", caption, by_width, [part.scores for part in evaluation.by_width]))
    return [
        {"title": title, "caption": caption, "text": text, "scores": scores}
        for title, caption, text, scores in found
    ]


def model_page(
    model: Model,
    held_out: HeldOut | None,
    assessment: Assessment | None,
    *,
    source: str,
    tips: Sequence[str],
    notes: Sequence[str],
    warnings: Sequence[str],
) -> str:
    """One self-contained HTML page. `source` names the file that was fitted or calibrated on."""
    learner, limits = model.predictor.learner, model.limits
    settings = {
        "method": f"{learner.method} ({model.predictor.describe()})",
        "quality": learner.quality if learner.method == "auto" else None,
        **learner.options,
        "alpha": learner.alpha,
        "seed": learner.seed,
        "training rows": f"{len(model.seen.rows):,}",
        "calibration": model.calibrated_by,
        **{role: getattr(model.roles, role) for role in ("group", "subject", "time")},
        "min_target": limits.low,
        "max_target": limits.high,
    }
    values: dict[str, object] = {"assessed": False}
    if held_out is not None and assessment is not None:
        declined = assessment.evaluation.tables().get("Declining the widest")
        about = "The error left if the widest intervals get no answer; predict takes --max_width."
        values = {
            "assessed": True,
            "overall": assessment.evaluation.overall,
            "comparison": _comparison(assessment, _BASELINES),
            "figures": _figures(held_out, assessment),
            "breakdowns": _breakdowns(model, assessment),
            "declined": declined and _table("Declining the widest", declined, about),
        }
    return render(
        "model.html",
        target=model.roles.target or "the target",
        level=1 - model.alpha,
        source=source,
        promise=promise(model),
        tips=tips,
        notes=notes,
        warnings=warnings,
        columns=columns_table(model.schema.describe()),
        settings={name: value for name, value in settings.items() if value is not None},
        **values,
    )
