"""Every neural method, fitted on data whose right answer is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from piven_jax import metrics
from piven_jax.errors import UserError
from piven_jax.neural.ensemble import Ensemble, Recipe, Task, fit_ensemble, fit_ensembles
from piven_jax.neural.methods import METHODS, Method, get_method
from piven_jax.neural.training.step import Batch, init_member, member_step

QUICK = {"epochs": 100, "learning_rate": 0.01, "num_members": 2}


def line(rows, seed):
    """y = 1000 + 20 x + normal(0, 10), beside a constant column. The best width is 39.2."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    return np.column_stack([x, np.full(rows, 0.3)]), 1000 + 20 * x + rng.normal(0, 10, rows)


TRAIN, TEST = line(1000, 0), line(4000, 1)


def fit(name, **options):
    recipe = Recipe(**{**get_method(name).recipe, **QUICK})
    return fit_ensemble(*TRAIN, method=name, recipe=recipe, **options)


@pytest.mark.parametrize("name", METHODS)
def test_each_method_finds_the_known_interval(name):
    ensemble = fit(name)
    interval = ensemble.predict(TEST[0])
    assert metrics.rmse(interval, TEST[1]) < 11
    if METHODS[name].has_bounds:
        assert 0.92 < metrics.picp(interval, TEST[1]) < 0.995
        assert 35 < metrics.mpiw(interval) < 56
    if name not in ("poo", "qd_plus"):
        far = ensemble.predict(np.random.default_rng(2).normal(0, 1e4, (4000, 2)))
        assert metrics.picp(far, far.point) == 1
    copy = Ensemble.from_arrays(ensemble.to_arrays(), METHODS[name])
    np.testing.assert_array_equal(copy.predict(TEST[0]), interval)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("count", [1, 5])
def test_identical_members_aggregate_to_the_member(name, count):
    method, settings = METHODS[name], METHODS[name].resolve(0.05)
    starts = {"lower": -1.0, "upper": 2.0}
    outputs = {name: jnp.linspace(0, 1, 6) + starts.get(name, 0) for name in method.output_biases}
    members = {name: jnp.tile(values, (count, 1)) for name, values in outputs.items()}
    found = jax.jit(lambda: [rule(members, settings) for rule in method.aggregations.values()])()
    for interval in found:
        np.testing.assert_allclose(interval, method.interval(outputs, settings), atol=1e-3)


def test_the_spread_grows_away_from_the_training_rows():
    near, far = fit("piven").spread([[0.0, 0.3], [30.0, 0.3]]).point
    assert far > 10 * near > 0


def test_the_adversarial_step_adds_the_worst_nearby_inputs():
    # Mean w x, with w = 2 and variance 1: the worst input moves the mean away from the target.
    x, y, method = np.array([1.0, 2.0]), np.array([3.0, 1.0]), METHODS["deep_ensemble"]
    unit_variance = jnp.full(2, np.log(np.e - 1))
    state, _ = member_step(
        init_member(2.0, optax.sgd(1.0)),
        Batch(x, y),
        {"perturbation": 0.1},
        forward=lambda w, _, inputs: ({"mean": w * inputs, "variance": unit_variance}, None),
        method=method,
        optimizer=optax.sgd(1.0),
        perturb=method.perturbs({"perturbation": 0.1}),
    )
    both = np.stack([x, x + np.array([-0.1, 0.1])])
    assert float(state.params) == pytest.approx(2 - np.mean((2 * both - y) * both), 1e-4)
    assert not method.perturbs(method.resolve(0.05))


def test_rows_outside_a_task_touch_nothing():
    features, targets = (np.concatenate(pair) for pair in zip(TRAIN, TEST, strict=True))
    features[1000:] *= 1e6
    targets[1000:] *= -7
    [ensemble] = fit_ensembles(features, targets, [Task(np.arange(1000))], recipe=Recipe(**QUICK))
    np.testing.assert_array_equal(ensemble.predict(TEST[0]), fit("piven").predict(TEST[0]))


def test_each_task_has_its_own_alpha():
    tasks = [Task(np.arange(1000), settings={"alpha": alpha}) for alpha in (0.05, 0.3)]
    ensembles = fit_ensembles(*TRAIN, tasks, method="quantile", recipe=Recipe(**QUICK))
    coverage = [metrics.picp(ensemble.predict(TEST[0]), TEST[1]) for ensemble in ensembles]
    assert coverage == pytest.approx([0.95, 0.7], abs=0.04)


def test_a_member_that_diverges_is_named_and_left_out():
    def fragile(outputs, targets, settings, mask):
        # An output that nothing trains is above 0 in some members; those turn to NaN.
        poison = jnp.where(outputs["coin"].mean() > 0, jnp.nan, 1.0)
        return poison * ((outputs["point"] - targets) ** 2).mean()

    method = Method({"point": 0.0, "coin": 0.0}, fragile, METHODS["point"].interval)
    with pytest.warns(UserWarning, match=r"Split 0: member \d.* diverged"):
        ensemble = fit_ensemble(*TRAIN, method=method, recipe=Recipe(epochs=3, num_members=16))
    members = ensemble.predict_members(TEST[0])
    assert 0 < len(members.point) == 16 - len(ensemble.diverged) < 16
    assert np.isfinite(members).all()


def test_a_huge_learning_rate_is_named():
    with pytest.raises(UserError, match=r"diverged.*learning_rate"):
        fit_ensemble(*TRAIN, recipe=dataclasses.replace(Recipe(**QUICK), learning_rate=1e6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1.0}, "alpha must lie between 0 and 1"),
        ({"method": "pivn"}, "Did you mean 'piven'"),
        ({"method": "no_such_module:method"}, "Cannot load the method"),
        ({"method": "math:pi"}, "must be a piven_jax.Method"),
        ({"settings": {"beta": 2}}, "beta must be a number from 0.0 to 1.0"),
        ({"method": "qd", "settings": {"beta": 0.5}}, "Unknown loss setting"),
        ({"seed": -1}, "seed must be"),
        ({"features": np.full((1000, 2), np.nan)}, "Row 0, column 0"),
        ({"targets": TRAIN[1][:, None]}, "one for each row"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(UserError, match=message):
        fit_ensemble(**{"features": TRAIN[0], "targets": TRAIN[1], **options})
