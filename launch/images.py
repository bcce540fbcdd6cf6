"""Trains an ensemble of convolutional networks on images. The same command again resumes.

  piven images --config=images:hc18 --workdir=runs/first               # minutes on a CPU
  piven images --config=images:hc18 --methods=piven,qd --workdir=runs  # runs/hc18/METHOD
  piven images --config=images:folder --config.data.labels=labels.csv --workdir=runs/mine
  piven images --config=images:folder --config.dataset=tfds:NAME --workdir=runs/theirs
  piven predict --model=runs/mine --data=new_images --out=predictions.csv

Configs: hc18, folder, and the paper's imdb, utkface and bone_age, which want a GPU.
Methods: piven, qd, qd_plus, deep_ensemble, beta_nll, poo, moi, point, quantile, multi_quantile,
evidential, or module:name.
Fields: method, alpha, seed, num_members, num_splits, epochs, batch_size, learning_rate,
weight_decay, clip_norm, bound_bias, aggregation, calibration, optimizer, metrics, and NAME under
loss, schedule, data, network and augmentation. More epochs or splits extend a finished run.

The flags from --separator to --header_line say how to read the labels of images:folder.
"""

from absl import flags

from piven_jax.core.threads import reuse_memory
from piven_jax.launch.command import define_seeds, given, run_experiment
from piven_jax.launch.table_flags import define_table_flags, read_options


def main() -> None:
    """The binary."""
    flags.DEFINE_list("methods", None, "Several methods, each in WORKDIR/DATASET/METHOD.")
    flags.DEFINE_float("checkpoint_minutes", 5.0, "Save every so many minutes; 0 for never.")
    flags.DEFINE_integer("checkpoint_steps", 0, "Also save every so many steps.")
    define_seeds()
    define_table_flags()
    reuse_memory()
    passed_on = ("methods", "seeds", "checkpoint_steps", "checkpoint_minutes")
    run_experiment(
        __doc__,
        "images",
        configs=("images",),
        several_processes=True,
        options=lambda: {**given(*passed_on), "options": read_options()},
        extra="images",
    )


if __name__ == "__main__":
    main()
