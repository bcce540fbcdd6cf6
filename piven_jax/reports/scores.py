"""An `Evaluation` as tables, for `piven evaluate` and a model's report."""

from collections.abc import Mapping

from piven_jax.evaluation import Evaluation, Scores
from piven_jax.reports.tables import Cell, TextTable


def amount(value: float) -> str:
    """Four significant digits, without an exponent for a price."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}".removesuffix(".")


def score_table(
    title: str, heading: str, parts: Mapping[str, Scores], alpha: float, caption: str = ""
) -> TextTable:
    """A row for each named set of rows. On a page, its coverage is drawn beside the level."""
    least = min([1 - 2 * alpha, *(scores.coverage_low for scores in parts.values())])
    rows: list[list[Cell | str]] = []
    for name, scores in parts.items():
        shares = (scores.coverage_low, scores.coverage, scores.coverage_high, 1 - alpha)
        bar = tuple((share - least) / (1 - least) for share in shares)
        rows.append(
            [
                name or "(empty)",
                f"{scores.rows:,}",
                f"{scores.coverage:.1%}",
                Cell(f"{scores.coverage_low:.1%} to {scores.coverage_high:.1%}", bar=bar),
                *map(amount, (scores.mean_width, scores.interval_score, scores.mae)),
                "covers too little" if scores.short else "",
            ]
        )
    headings = [heading, "rows", "coverage", "95% range", "mean width", "interval score", "MAE", ""]
    return TextTable(title, headings, rows, caption)


def breakdowns(evaluation: Evaluation) -> list[TextTable]:
    """Scores by group and by width, and after declining the widest; those that say something."""
    alpha, tables = evaluation.alpha, []
    if evaluation.by_group:
        caption = "Lowest coverage first."
        tables.append(score_table("By group", "group", evaluation.by_group, alpha, caption))
    if len(evaluation.by_width) > 1:
        bins = {f"{amount(low)} to {amount(high)}": own for low, high, own in evaluation.by_width}
        caption = "Whether the narrow intervals are as honest as the wide ones."
        tables.append(score_table("By width", "width", bins, alpha, caption))
    if len(evaluation.declined) > 1:
        headings = ["declined", "wider than", "rows left", "coverage", "MAE", "RMSE"]
        rows = [
            [
                *(f"{share:.0%}", amount(max_width), f"{kept.rows:,}"),
                *(f"{kept.coverage:.1%}", amount(kept.mae), amount(kept.rmse)),
            ]
            for share, max_width, kept in evaluation.declined
        ]
        caption = "The error left if the widest intervals get no answer."
        tables.append(TextTable("Declining the widest", headings, rows, caption))
    return tables


def as_text(evaluation: Evaluation) -> str:
    """Everything, for a terminal."""
    alpha, overall = evaluation.alpha, evaluation.overall
    opening = (
        f"Asked for {100 * (1 - alpha):g}% coverage (alpha {alpha:g}). "
        f"{overall.below:.1%} of targets lie below their interval and {overall.above:.1%} above."
    )
    tables = [score_table("Overall", "", {"all rows": overall}, alpha), *breakdowns(evaluation)]
    return "\n\n".join([opening, *(it.head(40, "--out writes them all").text() for it in tables)])
