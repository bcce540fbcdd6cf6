"""Scores any tool's bounds against known targets.

  piven evaluate --data=predictions.csv --target=price
  piven evaluate --data=predictions.csv --target=price --group=town --out=scores.json
  piven evaluate --data=theirs.xlsx --target=y --lower=q05 --upper=q95 --alpha=0.1

Prints coverage with an error bar, width and interval score: overall, by group and by width. Then
the error that remains when the widest intervals are declined.
"""

from absl import flags

from piven_jax.launch.command import define_path, given, run_command
from piven_jax.launch.table_flags import define_table_flags, read_options


def _run() -> None:
    from piven_jax.commands import evaluate
    from piven_jax.messages import say, tell
    from piven_jax.reports.scores import as_text

    columns = given("target", "lower", "upper", "point", "group")
    scored = evaluate.run(
        flags.FLAGS.data, **columns, **given("alpha", "out", "overwrite"), options=read_options()
    )
    tell(scored.notes)
    say(as_text(scored.evaluation))


def main() -> None:
    """The binary."""
    define_path("data", "A table of targets and bounds: CSV, text, Parquet or Excel.")
    flags.DEFINE_string("target", None, "The column of true values.")
    flags.DEFINE_string("lower", "lower", "The column of lower bounds.")
    flags.DEFINE_string("upper", "upper", "The column of upper bounds.")
    flags.DEFINE_string("point", None, "The column of points. Default: point, or else the middle.")
    flags.DEFINE_string("group", None, "A column of segments to score one by one.")
    flags.DEFINE_float("alpha", None, "The miss rate aimed at. Default: column alpha, or 0.05.")
    define_path("out", "A .json file for all the figures.")
    flags.DEFINE_bool("overwrite", False, "Replace --out even if it holds something else.")
    define_table_flags()
    run_command(__doc__, _run, required=["data", "target"])


if __name__ == "__main__":
    main()
