"""Prediction intervals for regression, in JAX.

The public names are listed in `docs/api.md`. They load on first use, so importing the package
imports no library and starts no backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from piven_jax import aggregation, conformal, losses, metrics
    from piven_jax.ensemble import Ensemble, Recipe, Task, fit_ensemble, fit_ensembles
    from piven_jax.errors import UserError
    from piven_jax.estimators import PivenRegressor, interval_scorer
    from piven_jax.forests import fit_forest
    from piven_jax.intervals import Interval
    from piven_jax.losses import piven_loss
    from piven_jax.methods import Method
    from piven_jax.models.heads import PivenHead
    from piven_jax.sharding import use_all_cores

__version__ = "0.1.0"

_MODULES = ("aggregation", "conformal", "losses", "metrics")
_HOMES = {
    **dict.fromkeys(("Ensemble", "Recipe", "Task", "fit_ensemble", "fit_ensembles"), "ensemble"),
    "Interval": "intervals",
    "Method": "methods",
    "PivenHead": "models.heads",
    "PivenRegressor": "estimators",
    "UserError": "errors",
    "fit_forest": "forests",
    "interval_scorer": "estimators",
    "piven_loss": "losses",
    "use_all_cores": "sharding",
}
__all__ = [
    "Ensemble",
    "Interval",
    "Method",
    "PivenHead",
    "PivenRegressor",
    "Recipe",
    "Task",
    "UserError",
    "aggregation",
    "conformal",
    "fit_ensemble",
    "fit_ensembles",
    "fit_forest",
    "interval_scorer",
    "losses",
    "metrics",
    "piven_loss",
    "use_all_cores",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
