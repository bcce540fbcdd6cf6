"""Draws PIVEN beside QD on one feature with skewed noise, where the middle is a poor point.

  piven synthetic --config=synthetic:sine --workdir=runs/sine
  piven synthetic --config=synthetic:skew_normal --config.baselines=qd,moi --workdir=runs/skew

Datasets: sine, skew_normal, and sine_gaussian, whose noise is symmetric. None needs a download.
Fields: baselines, train_rows, test_rows, full (50 draws of the training rows, not 10), and the
method and training fields of `piven tabular`.
"""

from piven_jax.launch.command import run_experiment


def main() -> None:
    """The binary."""
    run_experiment(__doc__, "synthetic", configs=("synthetic",), default_config="synthetic:sine")


if __name__ == "__main__":
    main()
