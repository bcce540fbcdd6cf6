"""The one recipe for any table, calibrated, on the splits of the paper's tables.

    piven tabular --config=auto:concrete --workdir=runs/auto-concrete

Its settings follow from the training rows; `--config.quality` trades time for width.
"""

from ml_collections import ConfigDict

from piven_jax.configs import uci


def get_config(dataset: str = "diabetes") -> ConfigDict:
    """`auto:DATASET`."""
    config = uci.get_config(dataset)
    config.method = "auto"
    return config
