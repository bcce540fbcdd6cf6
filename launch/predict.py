"""Gives each row of a table a lower bound, a point and an upper bound.

  piven predict --model=model --data=new.csv --out=predictions.csv
  piven predict --model=model --data=new.csv --out=predictions.parquet --alpha=0.2 --max_width=5e4

Writes one row for each row read, in order: the id, group and target columns if present, then
lower, point, upper, alpha and flags. Flags mark the rows to treat with care.

For a model of images, --data is a folder of images or a table of their file names.
"""

from pathlib import Path
from typing import Any

from absl import flags

from piven_jax.launch.command import run_command, start_jax
from piven_jax.launch.table_flags import define_table_flags, read_options


def _run() -> None:
    from piven_jax.commands import predict
    from piven_jax.messages import say, tell

    given = flags.FLAGS
    start_jax()
    model, data, out = (Path(path).expanduser() for path in (given.model, given.data, given.out))
    names = ("alpha", "max_width", "escape", "overwrite", "trust_method")
    choices: dict[str, Any] = {name: given[name].value for name in names}
    prediction = predict.run(model, data, out, options=read_options(), **choices)
    tell(prediction.notes)
    say(f"Wrote {given.out}: {predict.summary(prediction)}")


def main() -> None:
    """The binary."""
    flags.DEFINE_string("model", None, "A folder that piven fit, calibrate or images wrote.")
    flags.DEFINE_string("data", None, "The new rows: CSV, text, Parquet or Excel.")
    flags.DEFINE_string("out", None, "A .csv, .tsv or .parquet file for the intervals.")
    flags.DEFINE_float("alpha", None, "The miss rate: 0.2 gives 80%. Default: the model's own.")
    flags.DEFINE_float("max_width", None, "Flag intervals wider than this, in the target's units.")
    flags.DEFINE_bool("escape", True, "Defuse text that a spreadsheet would run as a formula.")
    flags.DEFINE_bool("overwrite", False, "Replace --out even if it does not hold predictions.")
    flags.DEFINE_string("trust_method", None, "The module:name that the model may import.")
    define_table_flags()
    run_command(__doc__, _run, required=["model", "data", "out"])


if __name__ == "__main__":
    main()
