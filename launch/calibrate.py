"""Calibrates a model again on rows that it has not seen, and writes it to a new folder.

  piven calibrate --model=model --data=recent.csv --out=model-june
  piven calibrate --model=model --data=recent.csv --out=model-by-town --group=town

Nothing is trained. The new rows replace the earlier calibration, and need known targets.
"""

from pathlib import Path

from absl import flags

from piven_jax.launch.command import run_command
from piven_jax.launch.table_flags import define_table_flags, read_options


def _run() -> None:
    from piven_jax.commands import calibrate

    given = flags.FLAGS
    calibrate.run(
        *(Path(path).expanduser() for path in (given.model, given.data, given.out)),
        target=given.target,
        group=given.group,
        options=read_options(),
        overwrite=given.overwrite,
        trust_method=given.trust_method,
    )


def main() -> None:
    """The binary."""
    flags.DEFINE_string("model", None, "A folder that piven fit or piven images wrote.")
    flags.DEFINE_string("data", None, "Rows with known targets that the model was not trained on.")
    flags.DEFINE_string("out", None, "A new folder for the calibrated model and its report.")
    flags.DEFINE_string("target", None, "The column of true values. Default: as in training.")
    flags.DEFINE_string(
        "group", None, "A column of segments to calibrate one by one. Default: as in training."
    )
    flags.DEFINE_bool("overwrite", False, "Replace a model that is already in --out.")
    flags.DEFINE_string("trust_method", None, "The module:name that the model may import.")
    define_table_flags()
    run_command(__doc__, _run, required=["model", "data", "out"])


if __name__ == "__main__":
    main()
