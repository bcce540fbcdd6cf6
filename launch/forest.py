"""Cross-validates both kinds of forest interval by leaf size, beside PIVEN, on superconductors.

  piven forest --workdir=runs/forest
  piven forest --config.method=quantile_forest --config.leaf_sizes=1,10 --workdir=runs/quantile
  piven forest --config.full --workdir=runs/full                   # 21,263 rows, 1,000 trees

The method's errors, outliers and widest regions are studied in detail. It is forest_trees,
quantile_forest, or a neural method, which then stands beside the forests in PIVEN's place.
Fields: method, alpha, seed, num_splits (folds), leaf_sizes, forest.num_trees, forest.max_features,
forest.min_samples_leaf (of the forest studied), max_rows, full, and the network's training fields
as in `piven tabular`.
"""

from piven_jax.launch.command import run_experiment


def main() -> None:
    """The binary."""
    run_experiment(
        __doc__, "forest", configs=("forest",), default_config="forest:superconductivity"
    )


if __name__ == "__main__":
    main()
