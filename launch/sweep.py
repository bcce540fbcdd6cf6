"""Trains at several values of alpha, or of any other number that the method has.

  piven sweep --config=sweep:alpha --workdir=runs/alpha      # PIVEN against QD on five tables
  piven sweep --config=sweep:beta --workdir=runs/beta        # fitted intervals on the sine
  piven sweep --config=sweep:lambda --workdir=runs/lambda
  piven sweep --config=sweep:beta --config.setting=softness --config.values=10,40,160 \\
      --config.datasets=yacht,energy --workdir=runs/softness

The same command again does only what is left, also with more datasets, values or baselines.
Fields: setting, values, datasets, baselines, full (the paper's size), train_rows and test_rows
(of a synthetic dataset), and the method and training fields of `piven tabular`.

With a grid or ranges it searches: each split chooses a setting on validation rows, and only that
choice is tested.

  piven sweep --config=sweep:search --config.dataset=yacht --workdir=runs/search \\
      --config.grid.learning_rate=0.003,0.01,0.03 --config.grid.loss.beta=0.3,0.7
  piven sweep --config=sweep:equal_budget --workdir=runs/equal   # four methods, one random search
  piven sweep --config=sweep:hc18 --config.grid.learning_rate=0.003,0.01 --workdir=runs/hc18

Fields of a search: grid.FIELD, ranges.FIELD (low,high), num_draws, rivals (searched alike),
baselines (not searched), select_by, validation_share, early_stopping.

For a file of your own, add --config.dataset=mine.csv --config.target=price. The flags from
--separator to --header_line say how to read it.
"""

from absl import flags

from piven_jax.launch.command import given, run_experiment
from piven_jax.launch.table_flags import define_table_flags, read_options


def main() -> None:
    """The binary."""
    flags.DEFINE_float("checkpoint_minutes", 5.0, "How often a search saves its networks.")
    define_table_flags()
    run_experiment(
        __doc__,
        "sweep",
        configs=("sweep",),
        default_config="sweep:alpha",
        options=lambda: given("checkpoint_minutes") | {"options": read_options()},
    )


if __name__ == "__main__":
    main()
