"""PIVEN beside QD where the noise is skewed (the paper's Figures 2 and 5).

    piven synthetic --config=synthetic:sine --workdir=runs/sine

That takes seconds. Each split is a fresh draw of the paper's 100 training rows.
"""

from ml_collections import ConfigDict

from piven_jax.configs.base import neural_config
from piven_jax.data.synthetic import PROBLEMS

# The paper gives the layer and says "until convergence"; the schedule is ours.
_RECIPE = {"hidden": (100,), "epochs": 2000, "learning_rate": 0.02, "decay": 0.9}


def comparison_config() -> ConfigDict:
    """The fields that `synthetic` and `sweep` share."""
    config = neural_config()
    config.baselines = ("qd",)
    config.train_rows = 100
    config.test_rows = 2000
    config.tuned = ConfigDict({name: {"num_splits": 50, "default": _RECIPE} for name in PROBLEMS})
    return config


def get_config(dataset: str = "sine") -> ConfigDict:
    """`synthetic:DATASET`."""
    config = comparison_config()
    config.dataset = dataset
    return config
