"""What each neural method outputs, minimises and predicts."""

import dataclasses
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from piven_jax import losses, metrics
from piven_jax.aggregation import MARGINS, aggregate, aggregate_gaussians, gaussian_interval
from piven_jax.errors import UserError, check_alpha, unknown
from piven_jax.intervals import Interval
from piven_jax.masking import Array
from piven_jax.split_normal import split_normal_mixture

Outputs = Mapping[str, Array]
Settings = Mapping[str, Array]
Predict = Callable[[Outputs, Settings], Interval]


def plain_interval(outputs: Outputs, settings: Settings) -> Interval:
    """The outputs named lower, upper and point, as they are."""
    return Interval(lower=outputs["lower"], upper=outputs["upper"], point=outputs["point"])


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """A neural method. The method is static under `jit`; the numbers in its settings are traced.

    `outputs` below is a dict of the network's raw outputs, each of shape [n], for a standardised
    target. `settings` is a dict of numbers that always has "alpha".

    Attributes:
      output_biases: the name and initial bias of each output.
      loss: (outputs, targets, settings, mask) -> one number. The mask may be None.
      interval: (outputs, settings) -> a member's interval, computed element by element.
      settings: the loss's numbers and their defaults. Each can be overridden and swept.
      limits: the closed range of any setting that has one.
      aggregations: by name, functions of (outputs of shape [members, n], settings) that give the
        ensemble's interval. The first is the default. The margins of `aggregate` are added.
      recipe: fields of `Recipe` that this method wants other than a dataset's usual ones.
      perturb: (inputs, the loss's gradient by the inputs, settings) -> inputs to train on as well.
      has_bounds: false if only the point means anything.
    """

    output_biases: Mapping[str, float]
    loss: Callable[[Outputs, Array, Settings, Array | None], Array]
    interval: Predict = plain_interval
    settings: Mapping[str, float] = dataclasses.field(default_factory=dict)
    limits: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    aggregations: Mapping[str, Predict] = dataclasses.field(default_factory=dict)
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    perturb: Callable[[Array, Array, Settings], Array] | None = None
    has_bounds: bool = True

    def __post_init__(self) -> None:
        margins = {margin: _with_margin(self.interval, margin) for margin in MARGINS}
        object.__setattr__(self, "aggregations", {**self.aggregations, **margins})

    def biases(self, bound_bias: float | None = None) -> dict[str, float]:
        """The initial biases, with any outputs named lower and upper at -+ `bound_bias`."""
        bounds = {} if bound_bias is None else {"lower": -bound_bias, "upper": bound_bias}
        return {name: bounds.get(name, bias) for name, bias in self.output_biases.items()}

    def resolve(
        self, alpha: float, overrides: Mapping[str, float] | None = None
    ) -> dict[str, float]:
        """The checked settings: the defaults, then `alpha`, then `overrides`."""
        settings = {**self.settings, "alpha": alpha}
        for name, value in (overrides or {}).items():
            if name not in settings:
                raise unknown("loss setting for this method,", name, settings)
            low, high = self.limits.get(name, (-math.inf, math.inf))
            if not (math.isfinite(value) and low <= value <= high):
                limits = f"from {low} to {high}" if name in self.limits else "that is finite"
                raise UserError(f"{name} must be a number {limits}, not {value}.")
            settings[name] = value
        check_alpha(settings["alpha"])
        return {name: float(value) for name, value in settings.items()}

    def perturbs(self, settings: Mapping[str, float]) -> bool:
        """Whether steps need `perturb`. A setting named "perturbation" switches it off at 0."""
        return self.perturb is not None and settings.get("perturbation", 1.0) != 0

    def aggregation_name(self, name: str | None) -> str:
        """`name` checked, or the default aggregation's."""
        if name is not None and name not in self.aggregations:
            raise unknown("aggregation for this method,", name, self.aggregations)
        return name or next(iter(self.aggregations))


def _with_margin(interval: Predict, margin: str) -> Predict:
    def aggregation(outputs: Outputs, settings: Settings) -> Interval:
        members = interval(outputs, settings)
        return aggregate(members, alpha=settings["alpha"], margin=margin).interval

    return aggregation


def _ordered(raw: Predict) -> Predict:
    """Far from the training rows bounds can cross; a prediction swaps them back."""

    def interval(outputs: Outputs, settings: Settings) -> Interval:
        crossed = raw(outputs, settings)
        lower = jnp.minimum(crossed.lower, crossed.upper)
        upper = jnp.maximum(crossed.lower, crossed.upper)
        return Interval(lower, upper, jnp.clip(crossed.point, lower, upper))

    return interval


def _minimise(loss: Callable[..., Array], raw: Predict) -> Callable[..., Array]:
    """A `Method.loss` from a function of `losses`, whose keywords are the settings."""
    return lambda outputs, targets, settings, mask: loss(
        raw(outputs, settings), targets, mask, **settings
    )


def _learnt_share(outputs: Outputs, settings: Settings) -> Interval:
    share = jax.nn.sigmoid(outputs["share"])
    return losses.piven_interval(outputs["lower"], outputs["upper"], share)


def _middle(outputs: Outputs, settings: Settings) -> Interval:
    lower, upper = outputs["lower"], outputs["upper"]
    return Interval(lower=lower, upper=upper, point=(lower + upper) / 2)


def _split_normals(outputs: Outputs, settings: Settings) -> Interval:
    return split_normal_mixture(plain_interval(outputs, settings), alpha=settings["alpha"])


def _moments(outputs: Outputs) -> tuple[Array, Array]:
    return outputs["mean"], jax.nn.softplus(outputs["variance"]) + 1e-6


def _gaussian_loss(outputs: Outputs, targets: Array, settings: Settings, mask: Array) -> Array:
    return losses.gaussian_loss(*_moments(outputs), targets, mask)


def _gaussian(outputs: Outputs, settings: Settings) -> Interval:
    return gaussian_interval(*_moments(outputs), alpha=settings["alpha"])


def _merged_gaussians(outputs: Outputs, settings: Settings) -> Interval:
    return aggregate_gaussians(*_moments(outputs), alpha=settings["alpha"])


def _fast_gradient_sign(inputs: Array, gradient: Array, settings: Settings) -> Array:
    return inputs + settings["perturbation"] * jnp.sign(gradient)


def _point_alone(outputs: Outputs, settings: Settings) -> Interval:
    return Interval(lower=outputs["point"], upper=outputs["point"], point=outputs["point"])


def _point_loss(outputs: Outputs, targets: Array, settings: Settings, mask: Array) -> Array:
    return losses.value_loss(_point_alone(outputs, settings), targets, mask)


def _quantiles_loss(outputs: Outputs, targets: Array, settings: Settings, mask: Array) -> Array:
    tail = settings["alpha"] / 2
    return sum(
        metrics.quantile_loss(outputs[name], targets, mask, quantile=quantile)
        for name, quantile in {"lower": tail, "point": 0.5, "upper": 1 - tail}.items()
    )


_BOUNDS = {"lower": -3.0, "upper": 3.0}
_QD = {"coverage_weight": 15.0, "softness": 160.0}
_PIVEN = {"beta": 0.5, **_QD}
_LIMITS = dict.fromkeys(("beta", "coverage_share", "point_share"), (0.0, 1.0)) | dict.fromkeys(
    ("coverage_weight", "softness", "outside_weight", "perturbation"), (0.0, math.inf)
)

METHODS: dict[str, Method] = {
    "piven": Method(
        output_biases={**_BOUNDS, "share": 0.01},
        loss=_minimise(losses.piven_loss, _learnt_share),
        interval=_ordered(_learnt_share),
        settings=_PIVEN,
        limits=_LIMITS,
    ),
    "qd": Method(
        output_biases=_BOUNDS,
        loss=_minimise(losses.interval_loss, _middle),
        interval=_ordered(_middle),
        settings=_QD,
        limits=_LIMITS,
    ),
    "qd_plus": Method(
        output_biases={"lower": 0.0, "upper": 0.0, "point": 0.0},
        loss=_minimise(losses.qd_plus_loss, plain_interval),
        settings={
            "coverage_share": 0.99,
            "point_share": 0.3,
            "outside_weight": 10.0,
            "softness": 160.0,
        },
        limits=_LIMITS,
        aggregations={"snm": _split_normals},
        recipe={"hidden": (50, 50), "init_std": None, "bound_bias": None, "learning_rate": 0.007},
    ),
    "deep_ensemble": Method(
        output_biases={"mean": 0.0, "variance": 1.0},
        loss=_gaussian_loss,
        interval=_gaussian,
        settings={"perturbation": 0.0},
        limits=_LIMITS,
        aggregations={"gaussian": _merged_gaussians},
        perturb=_fast_gradient_sign,
    ),
    "poo": Method(
        output_biases={**_BOUNDS, "point": 0.01},
        loss=_minimise(losses.piven_loss, plain_interval),
        settings=_PIVEN,
        limits=_LIMITS,
    ),
    "moi": Method(
        output_biases=_BOUNDS,
        loss=_minimise(losses.piven_loss, _middle),
        interval=_ordered(_middle),
        settings=_PIVEN,
        limits=_LIMITS,
    ),
    "point": Method(
        output_biases={"point": 0.0},
        loss=_point_loss,
        interval=_point_alone,
        aggregations={"mean": _with_margin(_point_alone, "none")},
        has_bounds=False,
    ),
    "quantile": Method(
        output_biases={**_BOUNDS, "point": 0.0},
        loss=_quantiles_loss,
        interval=_ordered(plain_interval),
    ),
}


def get_method(name: str) -> Method:
    """The method of that name, or the `Method` that `module:name` names outside the package."""
    if ":" not in name:
        if name not in METHODS:
            raise unknown("method", name, [*METHODS, "module:name"])
        return METHODS[name]
    module, _, attribute = name.partition(":")
    try:
        method = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot load the method {name!r}: {error}. "
            "Its module must be in the current folder or on PYTHONPATH."
        ) from error
    if not isinstance(method, Method):
        raise UserError(f"{name!r} is a {type(method).__name__}; it must be a piven_jax.Method.")
    return method
