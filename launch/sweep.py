"""Trains at several values of alpha, or of any other number that the method has.

  piven sweep --config=sweep:alpha --workdir=runs/alpha      # PIVEN against QD on five tables
  piven sweep --config=sweep:beta --workdir=runs/beta        # fitted intervals on the sine
  piven sweep --config=sweep:lambda --workdir=runs/lambda
  piven sweep --config=sweep:beta --config.setting=softness --config.values=10,40,160 \\
      --config.datasets=yacht,energy --workdir=runs/softness

The same command again does only what is left, also with more datasets, values or baselines.
Fields: setting, values, datasets, baselines, full (the paper's size), train_rows and test_rows
(of a synthetic dataset), and the method and training fields of `piven tabular`.

For a file of your own, add --config.dataset=mine.csv --config.target=price. The flags from
--separator to --header_line say how to read it.
"""

from piven_jax.launch.command import run_experiment
from piven_jax.launch.table_flags import define_table_flags, read_options


def main() -> None:
    """The binary."""
    define_table_flags()
    run_experiment(
        __doc__,
        "sweep",
        configs=("sweep",),
        default_config="sweep:alpha",
        options=lambda: {"options": read_options()},
    )


if __name__ == "__main__":
    main()
