import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import config_context
from sklearn.base import clone
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from small_models import cheap, coverage, houses, quietly, shrink_auto

from piven_jax import PivenRegressor
from piven_jax.calibration.conformity import conformity_scores
from piven_jax.calibration.steps.learn_support import LearnSupport
from piven_jax.core.errors import UserError
from piven_jax.core.forecasts import Forecast
from piven_jax.model.scorer import interval_scorer

X, Y = houses()
NEW = houses(500, seed=1)


def forest(**parameters):
    return cheap("quantile_forest", **parameters)


@pytest.mark.filterwarnings("ignore::UserWarning")
@estimator_checks.parametrize_with_checks(
    [cheap("auto"), cheap("quantile_forest", {"num_trees": 8})],
    expected_failed_checks=lambda estimator: {
        "check_sample_weight_equivalence_on_dense_data": (
            "a row of weight 2 is one observation, and it is drawn into folds and batches as one"
        )
    },
)
def test_scikit_learns_checks(estimator, check, monkeypatch):
    shrink_auto(monkeypatch)
    check(estimator)


@pytest.mark.parametrize("method", ["auto", "piven"])
def test_other_methods_are_repeatable_and_survive_pickling(method):
    estimator = cheap(method).fit(X, Y)
    expected = estimator.predict_interval(X)
    for twin in (pickle.loads(pickle.dumps(estimator)), clone(estimator).fit(X, Y)):
        np.testing.assert_array_equal(twin.predict_interval(X), expected)
    np.testing.assert_array_equal(estimator.predict(X), expected.point)
    other = clone(estimator).set_params(random_state=1).fit(X, Y)
    assert not np.array_equal(other.predict(X), expected.point)


def test_a_grid_search_over_a_pipeline_picks_by_interval_score():
    features = X[["area"]].to_numpy()
    grid = [{"num_trees": 100, "min_samples_leaf": size} for size in (100, 10)]
    search = GridSearchCV(
        make_pipeline(StandardScaler(), forest()),
        {"pivenregressor__options": grid},
        scoring=interval_scorer,
        cv=2,
    ).fit(features, Y)
    assert search.best_index_ == 1
    best = search.best_estimator_
    lower, upper, _ = best[-1].predict_interval(best[:-1].transform(features))
    misses = np.maximum(lower - Y, 0) + np.maximum(Y - upper, 0)
    assert search.score(features, Y) == pytest.approx(-np.mean(upper - lower + 40 * misses))


def test_frames_match_by_name_and_arrays_by_position():
    numbers = X[["area", "rooms"]].astype(float)
    by_name = forest(categorical="rooms").fit(numbers, Y)
    by_position = forest(categorical=[1]).fit(numbers.to_numpy(), list(Y))
    expected = by_name.predict(numbers)
    shuffled = numbers[["rooms", "area"]].rename(columns=str.upper).assign(extra=1)
    for estimator, data in [
        (by_name, shuffled),
        (by_name, numbers.to_numpy()),
        (by_position, numbers.to_numpy().tolist()),
        (by_position, numbers),
    ]:
        np.testing.assert_array_equal(estimator.predict(data), expected)
    assert list(by_name.feature_names_in_) == ["area", "rooms"]
    with pytest.raises(UserError, match="lacks the column 'rooms'"):
        by_name.predict(numbers[["area"]])


def test_predict_frame_keeps_the_index_and_flags_wide_and_missed_rows():
    queries = NEW[0].assign(price=NEW[1]).set_index("ref")
    frame = forest().fit(X, Y).predict_frame(queries, 0.2, max_width=5)
    assert list(frame) == ["lower", "point", "upper", "alpha", "flags"]
    assert frame.index.equals(queries.index) and set(frame.alpha) == {0.2}
    wide, inside = frame.upper - frame.lower > 5, queries.price.between(frame.lower, frame.upper)
    assert 0.1 < wide.mean() < 0.9 and 0.7 < inside.mean() < 0.9
    assert list(frame["flags"].str.contains("too_wide")) == list(wide)
    assert list(frame["flags"].str.contains("target_outside")) == list(~inside)


def test_split_calibration_rows_touch_nothing_but_the_margin():
    first = forest(calibration="split").fit(X, Y)
    assert (len(first.model_.history.training.rows), len(first.model_.conformal.scores)) == (
        160,
        40,
    )
    times = X.assign(order=np.arange(200.0))
    early = np.arange(200) < 160
    fits = [
        forest(calibration="split", time="order").fit(
            times.assign(area=X.area.where(early, X.area + shift)), Y.where(early, Y + shift)
        )
        for shift in (0, 50)
    ]
    assert fits[0].model_.encoder.columns == fits[1].model_.encoder.columns
    assert (
        fits[0].model_.calibrator.step(LearnSupport).floor
        == fits[1].model_.calibrator.step(LearnSupport).floor
    )
    np.testing.assert_array_equal(fits[0].predict(times), fits[1].predict(times))
    assert np.diff([fit.model_.conformal.overall.conformal_quantile(0.05) for fit in fits]) > 10


def test_cross_calibration_scores_each_row_by_the_ensemble_that_left_it_out():
    model = cheap("piven").fit(X, Y).model_
    inputs = model.predictor.dense.apply(model.encoder.encode(X).features)
    folds = np.empty(200, int)
    folds[np.random.default_rng(0).permutation(200)] = np.arange(200) // 40
    scores = np.empty(200)
    for fold, ensemble in enumerate(model.predictor.ensembles):
        assert ensemble.target_scaler.mean == pytest.approx(Y[folds != fold].mean())
        interval = ensemble.predict(inputs[folds == fold])
        forecast = Forecast.from_interval(interval, 0.05).rising(
            model.calibrator.step(LearnSupport).floor
        )
        scores[folds == fold] = conformity_scores(forecast, Y[folds == fold])
    np.testing.assert_allclose(scores, model.conformal.scores, rtol=1e-10)


def test_intervals_approach_the_known_quantiles_of_skewed_noise():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(6000, 1))
    y = 5 * x[:, 0] + (1 + 2 * x[:, 0]) * rng.exponential(size=6000)
    interval = forest(alpha=0.2).fit(x, y).predict_interval([[0], [1]])
    expected = stats.expon(loc=[0, 5], scale=[1, 3]).ppf([[0.1], [0.9]])
    np.testing.assert_allclose(interval[:2], expected, rtol=0.06, atol=0.05)


def test_without_calibration_there_is_one_level_until_rows_are_brought():
    estimator = cheap("piven", calibration="none").fit(X[:160], Y[:160])
    (ensemble,) = estimator.model_.predictor.ensembles
    inputs = estimator.model_.predictor.dense.apply(estimator.model_.encoder.encode(X).features)
    np.testing.assert_array_equal(estimator.predict_interval(X), ensemble.predict(inputs))
    with pytest.raises(UserError, match="not calibrated"):
        estimator.predict_interval(X, 0.2)
    interval = estimator.calibrate(*NEW).predict_interval(X[160:], 0.5)
    assert 0.3 < coverage(interval, Y[160:]) < 0.7


def test_too_few_rows_for_the_level_give_points_but_no_intervals():
    with pytest.warns(UserWarning, match="need 19 calibration rows, and there are 18"):
        estimator = forest().fit(X[:18], Y[:18])
    assert np.isfinite(estimator.predict(X)).all()
    assert np.isfinite(estimator.predict_interval(X, 0.1)).all()
    with pytest.raises(UserError, match="at least 19"):
        estimator.predict_interval(X)


def test_a_table_appended_to_itself_still_covers_new_rows():
    estimator = cheap("forest_trees").fit(pd.concat([X] * 3), pd.concat([Y] * 3))
    assert "600 of 600 rows have a copy. Copies are held out together" in estimator.notes_[0]
    assert coverage(estimator.predict_interval(NEW[0]), NEW[1]) > 0.9


def test_a_coarse_table_keeps_calibration_rows_that_match_by_chance():
    rng = np.random.default_rng(0)
    x, y = rng.integers(3, size=(600, 2)), rng.integers(5, size=600)
    estimator = forest().fit(x[:400], y[:400])
    assert "by chance" in estimator.notes_[0]
    with pytest.warns(UserWarning, match="identical to training rows .* They are kept"):
        assert len(estimator.calibrate(x[400:], y[400:]).model_.conformal.scores) == 200


def test_calibrating_on_known_or_few_subjects_is_warned_of():
    estimator = forest(subject="who").fit(X.assign(who=np.arange(200) // 5), Y)
    with pytest.warns(UserWarning, match="trained on 10 of these subjects"):
        estimator.calibrate(NEW[0].assign(who=30 + np.arange(500) // 5), NEW[1])
    with pytest.warns(UserWarning, match="only 5 subjects"):
        estimator.calibrate(NEW[0].assign(who=99 + np.arange(500) // 100), NEW[1])


def test_a_leak_is_warned_of():
    with pytest.warns(UserWarning, match="'tax' gives the target away"):
        forest().fit(X.assign(tax=0.2 * Y), Y)


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"method": "quantile_forrest", "options": None}, "Did you mean 'quantile_forest'"),
        ({"options": {"epochs": 3}}, "quantile_forest has no use for epochs"),
        ({"method": "qd", "options": {"loss": {"beta": 0.3}}}, "qd has no use for loss.beta"),
        ({"quality": "best"}, "quality applies to the method auto"),
        ({"method": "auto", "quality": "good", "options": None}, "Unknown quality"),
        ({"calibration": "jackknife"}, "Unknown calibration"),
        ({"alpha": 95}, "alpha must lie between"),
        ({"calibration_share": 20}, "calibration_share must lie between"),
        ({"calibration": "split", "alpha": 0.005}, "Split calibration takes 199 rows"),
        ({"num_folds": 1}, "num_folds must be at least 2"),
        ({"group": "twon"}, "Did you mean 'town'"),
        ({"drop": [7]}, "none at position 7"),
        ({"time": "rooms"}, "Row 1 has no 'rooms'"),
        ({"min_target": 3}, "Row 1: the target .* is below min_target"),
        ({"min_target": 3, "max_target": 3}, "must be below max_target"),
    ],
)
def test_mistakes_are_named_before_training(parameters, message):
    with quietly(), pytest.raises(UserError, match=message):
        forest().set_params(**parameters).fit(X, Y)


def test_the_default_is_auto_with_cross_calibration():
    assert PivenRegressor().get_params()["method"] == "auto"
    with quietly():
        assert forest().fit(X, Y).model_.calibrated_by == "cross"


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("beside_another", [False, True])
def test_a_search_weighs_the_interval_score(routed, beside_another):
    weights, features = np.where(X.area > 0.5, 3.0, 1), X[["area"]]
    train, test = np.arange(100), np.arange(100, 200)
    alone = PivenRegressor("ridge:RIDGE").fit(features.iloc[train], Y[train], weights[train])
    lower, upper, _ = alone.predict_interval(features.iloc[test])
    scores = upper - lower + 40 * np.abs(Y[test] - Y[test].clip(lower, upper))
    with config_context(enable_metadata_routing=routed):
        estimator, other = PivenRegressor("ridge:RIDGE"), get_scorer("r2")
        if routed:
            estimator.set_fit_request(sample_weight=True)
            other.set_score_request(sample_weight=True)
        scoring = {"score": interval_scorer, "r2": other} if beside_another else interval_scorer
        search = GridSearchCV(
            estimator, {"alpha": [0.05]}, scoring=scoring, cv=[(train, test)], refit=False
        )
        search.fit(features, Y, sample_weight=weights)
    expected = -np.average(scores, weights=weights[test])
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(expected)
