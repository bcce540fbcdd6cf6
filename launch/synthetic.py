"""Draws PIVEN beside QD on one feature with skewed noise, where the middle is a poor point.

  piven synthetic --config=synthetic:sine --workdir=runs/sine
  piven synthetic --config=synthetic:skew_normal --config.baselines=qd,moi --workdir=runs/skew

Datasets: sine, skew_normal, and sine_gaussian, whose noise is symmetric. None needs a download.
Fields: baselines, train_rows, test_rows, full (50 draws of the training rows, not 10), and the
method and training fields of `piven tabular`.
"""

from pathlib import Path

from ml_collections import ConfigDict

from piven_jax.launch.command import run_experiment


def _run(config: ConfigDict, workdir: Path) -> None:
    from piven_jax.experiments import synthetic

    synthetic.run(config, workdir)


def main() -> None:
    """The binary."""
    run_experiment(__doc__, _run, configs=("synthetic",), default_config="synthetic:sine")


if __name__ == "__main__":
    main()
