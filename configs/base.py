"""The fields that every experiment's config starts from."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def base_config() -> ConfigDict:
    """The fields that every experiment has."""
    return ConfigDict({"method": "piven", "alpha": 0.05, "seed": 0, "num_members": 5})


def neural_config() -> ConfigDict:
    """With the fields of a dense ensemble. Each that is None takes the method's tuned value."""
    config = base_config()
    config.num_splits = placeholder(int)
    config.epochs = placeholder(int)
    config.batch_size = placeholder(int)
    config.learning_rate = placeholder(float)
    config.decay = placeholder(float)
    config.hidden = placeholder(tuple)
    config.activation = placeholder(str)
    config.init_std = placeholder(float)
    config.bound_bias = placeholder(float)
    config.network = placeholder(str)  # module:name of your own Flax module
    config.optimizer = placeholder(str)  # module:name, from a learning rate to optax
    config.aggregation = placeholder(str)
    # Takes any number of the method's loss, as in --config.loss.beta=0.3.
    config.loss = ConfigDict()
    # Takes any other setting of the learner, as in --config.options.penalty=3.
    config.options = ConfigDict()
    return config


def forest_fields() -> ConfigDict:
    """The settings of `forest_trees` and `quantile_forest`."""
    return ConfigDict(
        {"num_trees": 200, "min_samples_leaf": placeholder(int), "max_features": 1 / 3}
    )
