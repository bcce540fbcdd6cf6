"""Runs a method over the train/test splits of a benchmark table.

  piven tabular --workdir=runs/first                                  # embedded; no network
  piven tabular --config=uci:concrete --workdir=runs/concrete         # the paper's recipe
  piven tabular --config=uci:yacht --config.method=qd --config.num_splits=5 --workdir=runs/qd
  piven tabular --config=auto:concrete --workdir=runs/auto            # one recipe for any table
  piven tabular --config=uci:all --methods=piven,qd --workdir=runs/uci

Tables: diabetes, boston, concrete, energy, kin8nm, naval, power, protein, wine, yacht, msd;
`all` is the nine from boston to yacht, and with --config.full also msd.
Methods: piven, qd, qd_plus, deep_ensemble, poo, moi, point, quantile, forest_trees,
quantile_forest, auto, or module:name for your own.
Fields: method, alpha, seed, num_members, num_splits, epochs, batch_size, learning_rate, decay,
hidden, activation, init_std, bound_bias, aggregation, loss.NAME, forest.NAME, quality, full.
"""

from absl import flags

from piven_jax.launch.command import given, run_experiment


def main() -> None:
    """The binary."""
    flags.DEFINE_list("methods", None, "Several methods, each in WORKDIR/TABLE/METHOD.")
    flags.DEFINE_float(
        "checkpoint_minutes", 5.0, "How often a long run saves; the same command again resumes."
    )
    run_experiment(
        __doc__,
        "tabular",
        configs=("uci", "auto"),
        default_config="uci:diabetes",
        several_processes=True,
        options=lambda: given("methods", "checkpoint_minutes"),
    )


if __name__ == "__main__":
    main()
