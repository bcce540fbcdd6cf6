"""The paper's sweeps: alpha on its tables (Table 3), and beta and lambda on the sine (Figure 4).

    piven sweep --config=sweep:alpha --workdir=runs/sweep-alpha

That takes a few minutes, on 5 splits of the five small tables. `--config.full` gives the nine
tables and all of their splits. `sweep:beta` and `sweep:lambda` take seconds.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from piven_jax.configs.synthetic import comparison_config
from piven_jax.configs.uci import tuned_settings
from piven_jax.errors import unknown
from piven_jax.reports.paper import SWEPT_ALPHAS

_VALUES = {"alpha": SWEPT_ALPHAS, "beta": (0.1, 0.5, 0.99), "lambda": (1.0, 15.0, 100.0)}


def get_config(setting: str = "alpha") -> ConfigDict:
    """`sweep:SETTING`. Sweep any other with the fields `setting` and `values`."""
    if setting not in _VALUES:
        raise unknown("sweep", setting, _VALUES)
    config = comparison_config()
    config.tuned.update(tuned_settings())
    config.setting = setting
    config["values"] = _VALUES[setting]
    config.datasets = placeholder(tuple)  # None: the small tables, or with `full` all nine
    if setting != "alpha":
        config.datasets, config.baselines = ("sine",), ()
    return config
