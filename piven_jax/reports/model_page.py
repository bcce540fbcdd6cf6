"""A fitted model's report, as a page and for the terminal."""

from collections.abc import Sequence

import numpy as np

from piven_jax.evaluation import Scores
from piven_jax.model.assessment import CONSTANT_WIDTH, Assessment
from piven_jax.model.model import HeldOut, Model
from piven_jax.reports import plots
from piven_jax.reports.page import render
from piven_jax.reports.scores import breakdowns, score_table
from piven_jax.reports.tables import TextTable

_PRINTED_GROUPS = 20
_BASELINES = (
    '"Constant width" is the same points plus and minus one calibrated amount. "No model" is the '
    "targets' own quantiles. The interval score is the width plus 2 / alpha times the distance "
    "of a miss: lower is better."
)


def promise(model: Model) -> str:
    """What the model's calibration can and cannot vouch for, in a sentence or two."""
    if model.calibrated_by == "none":
        return "Not calibrated: nothing holds coverage to the level that was asked for."
    rows = f"{len(model.calibrator.scores):,}"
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


def _comparison(assessment: Assessment, caption: str = "") -> TextTable:
    evaluations = {"this model": assessment.evaluation, **assessment.others}
    scores = {name: evaluation.overall for name, evaluation in evaluations.items()}
    alpha = assessment.evaluation.alpha
    title = f"Held-out rows, asked for {100 * (1 - alpha):g}%"
    return score_table(title, "", scores, alpha, caption)


def columns_table(treatments: dict[str, str]) -> TextTable:
    """`Schema.describe` as a table."""
    return TextTable("Columns", ["column", "treatment"], list(treatments.items()))


def as_text(assessment: Assessment) -> str:
    """The comparison, and any groups and periods, for a terminal."""
    evaluation, tables = assessment.evaluation, [_comparison(assessment)]
    for heading, parts in (("group", evaluation.by_group), ("period", _periods(assessment))):
        if parts:
            table = score_table(f"By {heading}", heading, parts, evaluation.alpha)
            tables.append(table.head(_PRINTED_GROUPS, "the report has them all"))
    return "\n\n".join(table.text() for table in tables)


def _periods(assessment: Assessment) -> dict[str, Scores]:
    return {
        f"{place}: {first}" + f" to {last}" * (last != first): scores
        for place, (first, last, scores) in enumerate(assessment.periods, 1)
    }


def _draw_intervals(path: plots.Destination, held_out: HeldOut, assessment: Assessment) -> None:
    with plots.figure(path, (6.4, 3.9)) as drawing:
        axes = drawing.subplots()
        plots.draw_intervals(axes, assessment.interval, held_out.targets, assessment.interval.point)
        axes.set(xlabel="held-out rows, by point", ylabel="target", xticks=[])
        axes.legend(loc="upper left")


def _draw_widths(path: plots.Destination, assessment: Assessment) -> None:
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


def _breakdowns(model: Model, assessment: Assessment) -> list[TextTable]:
    evaluation, group = assessment.evaluation, model.roles.group
    pooled = assessment.pooled.by_group if assessment.pooled else {}
    parts = [
        (
            "Segments that are covered too little",
            "Found among the categories. Calibrating with --group on such a column evens it out.",
            "segment",
            {f"{column}: {level}": scores for column, level, scores in assessment.weak},
        ),
        (
            f"By {group}, had one margin served them all",
            "What calibration by group changed.",
            "group",
            {} if pooled == evaluation.by_group else pooled,
        ),
        (f"By {model.roles.time}", "Consecutive periods.", "period", _periods(assessment)),
    ]
    return breakdowns(evaluation) + [
        score_table(title, heading, scores, model.alpha, caption)
        for title, caption, heading, scores in parts
        if scores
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
    learner, limits = model.spec, model.limits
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
        values = {
            "assessed": True,
            "overall": assessment.evaluation.overall,
            "comparison": _comparison(assessment, _BASELINES),
            "figures": {
                "Intervals and targets": plots.png(_draw_intervals, held_out, assessment),
                "Widths": plots.png(_draw_widths, assessment),
            },
            "breakdowns": _breakdowns(model, assessment),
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
        columns=columns_table(model.encoder.describe()),
        settings={name: value for name, value in settings.items() if value is not None},
        **values,
    )
