"""Trains on the earliest flights of a year, and tests on windows ever further from them.

  piven shift --workdir=runs/shift                                 # New York, 2013; no network
  piven shift --config.drop=Month,DayofMonth --workdir=runs/no-date
  piven shift --config=shift:flights2008 --workdir=runs/2008       # the paper's; needs its files

Fields: method, baselines (the methods beside it), alpha, seed, num_members, num_splits (repeats),
full (20 repeats in place of 3), train_rows, window_rows, window_starts, drop (features),
validate (test on the last tenth of the training rows, to choose settings), time (the column that
orders a file), online_batches (how often in a window the line "online" learns the truth; 0 for no
such line), and the training fields of `piven tabular`.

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
        "shift",
        configs=("shift",),
        default_config="shift:nycflights13",
        options=lambda: {"options": read_options()},
    )


if __name__ == "__main__":
    main()
