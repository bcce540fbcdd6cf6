"""What `piven fit` trains. The fields that are None take the method's own values.

piven fit --data=train.csv --target=price --model=model --config.method=qd --config.epochs=100
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from piven_jax.configs import images
from piven_jax.configs.base import neural_config
from piven_jax.errors import unknown


def get_config(variant: str = "default") -> ConfigDict:
    """`fit:default`, or `fit:images` for --image."""
    if variant == "images":
        return images.fit_config()
    if variant != "default":
        raise unknown("config", f"fit:{variant}", ["fit:default", "fit:images"])
    config = neural_config()
    del config.num_splits, config.num_members
    config.method = "auto"
    config.quality = "default"
    config.num_members = placeholder(int)
    config.num_folds = placeholder(int)
    config.forest = ConfigDict(
        {
            "num_trees": placeholder(int),
            "min_samples_leaf": placeholder(int),
            "max_features": placeholder(float),
            "max_samples": placeholder(int),
        }
    )
    return config
