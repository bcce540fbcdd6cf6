"""The `auto` recipe and its parts, on data whose right answer is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor

from piven_jax import conformal, metrics
from piven_jax.errors import UserError
from piven_jax.intervals import Interval, ordered
from piven_jax.learners.auto.blending import Blend, point_weights, side_weights
from piven_jax.learners.auto.boosting import copy_booster, join_boosters
from piven_jax.learners.auto.recipe import AutoModel, fit_auto
from piven_jax.learners.auto.targets import fit_target_scale, natural_limits, tame
from piven_jax.neural.networks.waves import wave

# Every fit has this many rows and columns, so that they share one compiled program.
ROWS = 600
RNG = np.random.default_rng(0)
FEATURES, NOISE = RNG.uniform(-1, 1, (ROWS + 4000, 4)), RNG.normal(size=ROWS + 4000)
TRAIN, TEST = slice(ROWS), slice(ROWS, None)


def intervals(targets, features=FEATURES, **options):
    options = {"alpha": 0.1, "quality": "fast", **options}
    model, out_of_fold = fit_auto(features[TRAIN], targets[TRAIN], **options)
    calibration = conformal.calibrate(out_of_fold, targets[TRAIN])
    return calibration.apply(model.predict(features[TEST]), options["alpha"])


def test_it_comes_near_the_best_interval_there_is():
    mean, std = 3 * np.sin(3 * FEATURES[:, 0]), 0.6 + 0.5 * FEATURES[:, 1]
    targets = mean + std * NOISE
    found = intervals(targets)
    best = Interval(*stats.norm.interval(0.9, mean, std), mean).map(lambda a: a[TEST])
    score, least = (metrics.interval_score(i, targets[TEST], alpha=0.1) for i in (found, best))
    assert score < 1.2 * least
    assert metrics.picp(found, targets[TEST]) == pytest.approx(0.9, abs=0.035)
    assert np.corrcoef(found.width, std[TEST])[0, 1] > 0.8


def test_a_skewed_target_gets_skewed_intervals():
    targets = np.exp(1.5 * FEATURES[:, 0] + 0.6 * NOISE)
    found = intervals(targets)
    assert (found.upper - found.point).mean() > 1.4 * (found.point - found.lower).mean()
    assert metrics.picp(found, targets[TEST]) == pytest.approx(0.9, abs=0.035)


def test_whole_numbers_get_whole_bounds_within_their_caps():
    targets = np.clip(np.round(3 + 3 * FEATURES[:, 0] + 0.7 * NOISE), 1, 5)
    found = intervals(targets)
    assert set(np.unique(found[:2])) == {1, 2, 3, 4, 5}
    assert metrics.picp(found, targets[TEST]) > 0.88


def test_a_constant_target_is_returned_exactly():
    largest_seed = 2**31 - 1
    np.testing.assert_array_equal(intervals(np.full(len(NOISE), 0.7), seed=largest_seed), 0.7)


def test_one_wild_target_and_one_wild_feature_change_little():
    targets, features = FEATURES[:, 0] + 0.1 * NOISE, FEATURES.copy()
    targets[0], features[1, 0] = 1e12, 1e12
    assert metrics.mpiw(intervals(targets, features)) < 1.3 * 0.1 * 2 * stats.norm.isf(0.05)


def test_folds_by_subject_stop_every_part_from_remembering_it():
    # The target is a property of the subject alone, so nothing can be learnt about a new one.
    subjects = np.arange(len(NOISE)) // 10
    features, targets = FEATURES[subjects] + 1e-3 * FEATURES, NOISE[subjects]
    by_subject = intervals(targets, features, folds=subjects[TRAIN] % 3)
    assert metrics.picp(by_subject, targets[TEST]) > 0.8
    assert metrics.picp(intervals(targets, features), targets[TEST]) < 0.7


def test_categories_and_gaps_are_learnt_and_survive_storage(tmp_path):
    features = FEATURES.copy()
    features[:, 2] = np.arange(len(features)) % 3
    features[::5, 3] = np.nan
    targets = 5 * (features[:, 2] == 1) + 3 * np.isnan(features[:, 3]) + 0.1 * NOISE
    options = {"categorical": np.arange(4) == 2, "quality": "fast"}
    model, out_of_fold = fit_auto(features[TRAIN], targets[TRAIN], **options)
    assert metrics.rmse(out_of_fold, targets[TRAIN]) < 0.13
    assert model.blend.point_weights.sum() == pytest.approx(1)
    np.savez(tmp_path / "model.npz", **model.to_arrays())
    copy = AutoModel.from_arrays(np.load(tmp_path / "model.npz", allow_pickle=False))
    queries = features[TEST] * np.where(np.arange(4000) % 2, 1e30, 1)[:, None]
    found = model.predict(queries)
    np.testing.assert_array_equal(copy.predict(queries), found)
    np.testing.assert_array_equal(ordered(found), found)
    assert np.isfinite(found).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quality": "great"}, "fast, default, best"),
        ({"num_members": 0}, "num_members must be at least 1"),
        ({"folds": np.zeros(ROWS, int)}, "folds must be at least 2"),
        ({"alpha": 0.001}, "at least 999 calibration rows"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(UserError, match=message):
        intervals(NOISE, **options)


def test_copied_boosters_predict_as_scikit_learn_does():
    features = FEATURES.astype(np.float32)
    models = [
        HistGradientBoostingRegressor(max_iter=rounds).fit(features[TRAIN], 9 + FEATURES[TRAIN, by])
        for rounds, by in ((20, 2), (7, 1))
    ]
    trees, importance = zip(*map(copy_booster, models), strict=True)
    expected = [model.predict(features) for model in models]
    np.testing.assert_allclose(join_boosters(trees).predict(features), expected)
    assert np.argmax(importance, axis=1).tolist() == [2, 1]


def test_disagreement_does_not_cancel_between_folds():
    only_disagreement = np.array([0, 0, 0, 1, 0])
    blend = Blend(0.1, np.full(2, 0.5), only_disagreement, None, np.array([-9, 9]), np.nan)
    one, other = (Interval(*np.full((3, 2, 1), points)) for points in ([[1], [3]], [[3], [1]]))
    alone, both = blend.predict(FEATURES[:1], [one]), blend.predict(FEATURES[:1], [one, other])
    assert alone.width > 2
    np.testing.assert_allclose(both, alone)


def test_points_are_weighted_by_their_precision():
    points = np.random.default_rng(1).normal(size=(3, 20_000)) * [[1], [2], [100]]
    np.testing.assert_allclose(point_weights(points, np.zeros(20_000)), [0.8, 0.2, 0], atol=0.02)


def test_the_side_that_knows_the_noise_gets_its_normal_quantile():
    std, noise, useless = np.random.default_rng(2).normal(size=(3, 20_000))
    guesses = np.array([[np.exp(std), np.exp(useless)]] * 2)
    weights = side_weights(guesses, np.exp(std) * noise, 0.05)
    np.testing.assert_allclose(weights, [1.96, 0], atol=0.08)


@pytest.mark.parametrize(
    ("bend", "power"), [(np.exp, 0), (lambda values: (values.clip(-2) + 2) ** 2, 0.5)]
)
def test_the_targets_scale_is_the_one_on_which_errors_are_even(bend, power):
    signal = np.random.default_rng(3).exponential(size=len(NOISE)).clip(max=4) - 1
    targets = bend(signal + 0.2 * NOISE)
    scale = fit_target_scale(targets, bend(signal))
    assert scale.power == power
    np.testing.assert_allclose(scale.invert(scale.apply(targets)), targets, atol=1e-9)


@given(st.lists(st.floats(-1e12, 1e12), min_size=4, max_size=50))
def test_taming_and_limits_keep_the_middle_and_the_order(values):
    targets = np.sort(values)
    tamed, (least, most) = tame(targets, 0.05), natural_limits(targets)
    np.testing.assert_array_equal(tamed[1:-1], targets[1:-1])
    assert least <= targets[0] <= tamed[0] <= tamed[1]
    assert tamed[-2] <= tamed[-1] <= targets[-1] <= most


def test_a_wave_is_nearly_a_sine():
    turns = np.linspace(-3, 3, 1000)
    np.testing.assert_allclose(wave(turns), np.sin(2 * np.pi * turns), atol=0.06)
