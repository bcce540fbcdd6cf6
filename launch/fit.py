"""Learns calibrated intervals from a table, and writes a model folder with a report.

  piven fit --data=train.csv --target=price --model=model
  piven fit --data=train.csv --target=price --model=model --id=ref --group=town --min_target=0
  piven fit --data=visits.xlsx --target=dose --model=model --subject=patient --calibration=split
  piven fit --data=train.csv --target=price --model=model --config.method=qd --config.epochs=100
  piven fit --data=labels.csv --target=age --model=model --image=file

Methods: auto (the default), piven, qd, qd_plus, deep_ensemble, poo, moi, point, quantile,
forest_trees, quantile_forest, or module:name for your own.
Fields: method, seed, num_folds, num_members, epochs, batch_size, learning_rate, decay, hidden,
activation, init_std, bound_bias, aggregation, loss.NAME, forest.NAME.
With --image the methods and fields are those of `piven images`, and the same command again resumes.
"""

from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from piven_jax.core.threads import reuse_memory
from piven_jax.launch.command import announce_devices, run_command
from piven_jax.launch.table_flags import define_table_flags, read_options


def _run(config: ConfigDict) -> None:
    if flags.FLAGS.image:
        reuse_memory()  # Now, since imports start threads.
    from piven_jax.commands import fit
    from piven_jax.learners.registry import resolve_config
    from piven_jax.model.fitting import Plan
    from piven_jax.model.roles import Limits, Roles

    given = flags.FLAGS
    announce_devices()
    for name in ("alpha", "quality", "time_limit"):
        if given[name].present:
            config[name] = given[name].value
    plan = Plan(
        resolve_config(config.to_dict())[0],
        Roles(
            given.target,
            tuple(given.id),
            given.group,
            given.subject,
            given.time,
            given.weight,
            given.around,
        ),
        Limits(given.min_target, given.max_target),
        given.calibration,
        given.calibration_share,
        config.get("num_folds"),
        given.drop,
        given.categorical,
        given.numeric,
        given.text,
    )
    data, folder = Path(given.data).expanduser(), Path(given.model).expanduser()
    fit.run(
        data, folder, plan, image=given.image, options=read_options(), overwrite=given.overwrite
    )


def main() -> None:
    """The binary."""
    flags.DEFINE_string("data", None, "The training table: CSV, text, Parquet or Excel.")
    flags.DEFINE_string("target", None, "The column to predict.")
    flags.DEFINE_string("model", None, "A new folder for the model and its report.")
    flags.DEFINE_string("image", None, "A column of image files, relative to --data, to learn.")
    flags.DEFINE_float("alpha", 0.05, "The miss rate to aim at: 0.05 gives 95% intervals.")
    flags.DEFINE_string("quality", "default", "fast, default or best: more time, better scores.")
    flags.DEFINE_float(
        "time_limit", None, "Seconds to train for: the best model that fits in them."
    )
    flags.DEFINE_multi_string("id", [], "Columns to carry to predictions and not learn: a,b.")
    flags.DEFINE_multi_string("drop", [], "Columns not to learn from: a,b.")
    flags.DEFINE_multi_string("categorical", [], "Columns of labels, whatever they look like.")
    flags.DEFINE_multi_string("numeric", [], "Columns of amounts, whatever they look like.")
    flags.DEFINE_multi_string("text", [], "Columns of free text, whatever they look like.")
    flags.DEFINE_string("group", None, "A column of segments to calibrate and report one by one.")
    flags.DEFINE_string("subject", None, "Whose rows these are, if not as fit finds. Not learned.")
    flags.DEFINE_string("time", None, "The column that orders the rows, if not as fit finds.")
    flags.DEFINE_string("weight", None, "A column of how much each row counts. Not learned.")
    flags.DEFINE_string("around", None, "A column of your own model's held-out predictions.")
    flags.DEFINE_string(
        "calibration",
        "auto",
        "cross uses every row; split holds some out, for a guarantee; none. auto is cross, but "
        "split for the images of 2,000 subjects or more.",
    )
    flags.DEFINE_float("calibration_share", 0.2, "The share of the rows that split holds out.")
    flags.DEFINE_float("min_target", None, "The least that the target can be, such as 0.")
    flags.DEFINE_float("max_target", None, "The most that the target can be.")
    flags.DEFINE_bool("overwrite", False, "Replace a model that is already in the folder.")
    define_table_flags()
    run_command(
        __doc__,
        _run,
        required=["data", "target", "model"],
        configs=["fit"],
        default_config=lambda: "fit:images" if flags.FLAGS.image else "fit:default",
    )


if __name__ == "__main__":
    main()
