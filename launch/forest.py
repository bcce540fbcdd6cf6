"""Cross-validates both kinds of forest interval by leaf size, beside PIVEN, on superconductors.

  piven forest --workdir=runs/forest
  piven forest --config.method=quantile_forest --config.leaf_sizes=1,10 --workdir=runs/quantile
  piven forest --config.full --workdir=runs/full                   # 21,263 rows, 1,000 trees

The method's errors, outliers and widest regions are studied in detail. It is forest_trees,
quantile_forest, or any other method, which then stands beside the forests in PIVEN's place.
Fields: method, alpha, seed, num_splits (folds), leaf_sizes, forest.num_trees, forest.max_features,
forest.min_samples_leaf (of the forest studied), max_rows, full, and the network's training fields
as in `piven tabular`.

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
        "forest",
        configs=("forest",),
        default_config="forest:superconductivity",
        options=lambda: {"options": read_options()},
    )


if __name__ == "__main__":
    main()
