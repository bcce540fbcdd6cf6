"""From a config to a method, its recipe and its loss settings.

A training field that is None in the config takes its tuned value. From weakest to strongest:
`Recipe`'s defaults, `config.tuned[dataset].default`, the method's own `recipe`,
`config.tuned[dataset][method]`, and the fields that are set.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from piven_jax.errors import check_seed
from piven_jax.neural.ensemble import Recipe
from piven_jax.neural.methods import Method, get_method

RECIPE_FIELDS = tuple(field.name for field in dataclasses.fields(Recipe))


class Neural(NamedTuple):
    """Everything that `fit_ensembles` and `Ensemble.predict` take from a config."""

    method: Method
    recipe: Recipe
    settings: dict[str, float]
    aggregation: str

    def to_json(self) -> dict[str, Any]:
        """The resolved fields, named as in the config."""
        loss = {name: value for name, value in self.settings.items() if name != "alpha"}
        return {**dataclasses.asdict(self.recipe), "aggregation": self.aggregation, "loss": loss}


def given(section: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config's section that are set."""
    return {name: value for name, value in section.items() if value is not None}


def tuned_for(config: ConfigDict, dataset: str | None, method_name: str) -> dict[str, Any]:
    """The recipe's fields, and "loss", that this method has on this dataset."""
    method = get_method(method_name)
    tuned = config.to_dict().get("tuned", {}).get(dataset, {})
    layers = [tuned.get("default", {}), method.recipe, tuned.get(method_name, {})]
    fields = dataclasses.asdict(Recipe()) | {k: v for layer in layers for k, v in layer.items()}
    loss = {k: v for layer in layers for k, v in layer.get("loss", {}).items()}
    return fields | {"loss": {k: v for k, v in loss.items() if k in method.settings}}


def resolve_neural(
    config: ConfigDict,
    dataset: str | None = None,
    method_name: str | None = None,
    *,
    strict: bool = True,
) -> Neural:
    """Resolves and checks a config that has the fields of `configs.base.neural_config`.

    Args:
      config: the config.
      dataset: the key into `config.tuned`, if there is one.
      method_name: in place of `config.method`.
      strict: if false, a loss setting or aggregation that this method lacks is passed over, since
        the config serves several methods.
    """
    check_seed(config.seed)
    method_name = method_name or config.method
    method, tuned = get_method(method_name), tuned_for(config, dataset, method_name)
    fields = tuned | given(config)
    loss = {k: v for k, v in given(config.loss).items() if strict or k in method.settings}
    known = strict or config.aggregation in method.aggregations
    return Neural(
        method,
        Recipe(**{name: fields[name] for name in RECIPE_FIELDS}),
        method.resolve(config.alpha, tuned["loss"] | loss),
        method.aggregation_name(config.aggregation if known else None),
    )
