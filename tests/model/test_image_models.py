"""`piven fit --image`, and the commands on its folder and on a workdir of `piven images`."""

import copy
import json
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from in_process import run_piven
from small_images import TINY, encoded, noisy, write_folder, write_weights

from piven_jax import PivenRegressor
from piven_jax.configs.images import fit_config
from piven_jax.core.errors import UserError
from piven_jax.data.tables.table import as_table
from piven_jax.learners.contract import fold_rows
from piven_jax.learners.images import ImageEnsembles
from piven_jax.learners.registry import get_learner, resolve_config
from piven_jax.model.images import image_spec, prepare_images
from piven_jax.model.judging import diagnostics
from piven_jax.model.plan import Plan
from piven_jax.model.roles import Roles
from piven_jax.neural.networks.backbones import ResNet18
from piven_jax.neural.training.interruptions import SavePolicy

OLD = Path(__file__).parents[1] / "fixtures" / "images_v1"
TINY_IMAGES = {"data": {"size": (8, 8)}}
BOUNDS = ["lower", "point", "upper"]
# The shapes of the other image tests, so that the compiled programs are shared.
FIELDS = {k: v for k, v in TINY.items() if k not in ("num_splits", "data.subject_column")} | {
    **{"network.backbone": "densenet", "network.weights": "", "network.frozen": False},
    **{"num_folds": 2, "epochs": 12, "method": "piven", "clip_norm": 0},
    **{"loss.beta": 0.5, "loss.softness": 160, "augmentation.rotation": 0},
}


def fit(labels, folder, *flags):
    fields = [f"--config.{name}={value}" for name, value in FIELDS.items()]
    named = [f"--data={labels}", "--target=target", "--image=file", f"--model={folder}"]
    run_piven("fit", *named, "--subject=subject", *fields, *flags)


def predicted(model, data, out, *flags):
    run_piven("predict", f"--model={model}", f"--data={data}", f"--out={out}", *flags)
    return pd.read_csv(out)


def coverage(rows):
    return rows.target.between(rows.lower, rows.upper).mean()


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), 100)


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("fresh"), 300, seed=1)


@pytest.fixture(scope="module")
def model(labels, tmp_path_factory):
    fit(labels, folder := tmp_path_factory.mktemp("fit") / "model")
    return folder


def test_a_fit_is_calibrated_at_any_level_and_has_a_report(model, fresh, tmp_path, capsys):
    assert "images, stretched to 8 x 8" in (model / "report.html").read_text()
    assert list(model.parent.iterdir()) == [model]
    rows = predicted(model, fresh, tmp_path / "95.csv")
    assert list(rows) == ["file", "target", *BOUNDS, "alpha", "flags"]
    assert coverage(rows) > 0.9 and (rows.upper - rows.lower).mean() < 0.9 * np.ptp(rows.target)
    half = predicted(model, fresh, tmp_path / "50.csv", "--alpha=0.5")
    assert coverage(half) == pytest.approx(0.5, abs=0.2)
    scores = tmp_path / "scores.json"
    run_piven("evaluate", f"--data={tmp_path / '95.csv'}", "--target=target", f"--out={scores}")
    assert json.loads(scores.read_text())["overall"]["coverage"] == pytest.approx(coverage(rows))
    by_folder = predicted(model, fresh.parent, tmp_path / "folder.csv").set_index("file")
    np.testing.assert_allclose(by_folder.loc[rows.file, BOUNDS], rows[BOUNDS], atol=1e-2)


def test_an_interrupted_fit_goes_on_to_the_same_model(model, labels, tmp_path, monkeypatch, capsys):
    after = SavePolicy.after

    def signalled(policy, step):
        if step == 7:
            signal.raise_signal(signal.SIGTERM)
        return after(policy, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="saved after step 7"):
        patch.setattr(SavePolicy, "after", signalled)
        fit(labels, tmp_path / "model")
    fit(labels, tmp_path / "model")
    assert "after step 7 of" in capsys.readouterr().err
    for name in ("predictor.npz", "calibration.npz"):
        np.testing.assert_equal(*(dict(np.load(it / name)) for it in (model, tmp_path / "model")))


def test_training_images_are_known_by_their_pixels(model, labels, tmp_path):
    moved = shutil.copytree(labels.parent, tmp_path / "moved")
    with pytest.raises(SystemExit, match="100 of the 100 calibration rows are identical"):
        run_piven("calibrate", f"--model={model}", f"--data={moved}", f"--out={tmp_path / 'new'}")


def test_a_bad_image_keeps_its_row_in_predictions_and_stops_a_fit(model, tmp_path):
    labels = write_folder(tmp_path / "bad", 30, seed=2)
    whole = predicted(model, labels, tmp_path / "out.csv")
    (labels.parent / "01.png").unlink()
    (labels.parent / "03.png").write_text("no image")
    labels.write_text(labels.read_text().replace("05.png", ""))
    rows = predicted(model, labels, tmp_path / "out.csv")
    assert list(rows.index[rows["flags"] == "unreadable"]) == [1, 3, 5]
    pd.testing.assert_series_equal(rows.target, whole.target)
    whole.loc[[1, 3, 5], BOUNDS] = np.nan
    np.testing.assert_allclose(rows[BOUNDS], whole[BOUNDS], atol=1e-2)
    with pytest.raises(SystemExit, match=r"01\.png is missing; 03\.png is damaged.*line 7 has no"):
        fit(labels, tmp_path / "model")


def test_weights_steer_training(tmp_path):
    """Every image is listed twice, with targets 200 apart. The lower one counts 20 times."""
    labels = write_folder(tmp_path / "scans", 30)
    table = pd.read_csv(labels)
    both = pd.concat([table.assign(weight=20), table.assign(target=table.target + 200, weight=1)])
    both.to_csv(labels, index=False)
    fit(labels, tmp_path / "model", "--weight=weight", "--calibration=none")
    points = predicted(tmp_path / "model", labels, tmp_path / "out.csv").point[:30]
    assert (points - table.target).mean() < 50  # Without weights it would be 100.


def with_columns(labels):
    """The target rises by 150 for the site "north", and by the dose."""
    table = pd.read_csv(labels)
    random = np.random.default_rng(len(table))
    table["site"] = random.choice(["north", "south"], len(table))
    table["dose"] = random.uniform(0, 200, len(table))
    table["file"] = [labels.parent / name for name in table.file]
    return table.drop(columns="target"), table.target + 150 * (table.site == "north") + table.dose


@pytest.fixture(scope="module")
def regressor(labels, tmp_path_factory):
    """The default recipe, on a ResNet's stem with made-up weights."""
    weights = write_weights(tmp_path_factory.mktemp("weights") / "w.safetensors", ResNet18(0))
    network = {"stages": 0, "weights": weights, "convolutions": (8,)}
    options = {"network": network, "data": {"size": (8, 8), "views": 2}, "epochs": 40}
    estimator = PivenRegressor(image="file", subject="subject", num_folds=2, options=options)
    return estimator.fit(*with_columns(labels))


def test_the_default_recipe_learns_images_and_columns_from_python(regressor, fresh):
    X, y = with_columns(fresh)
    lower, upper, point = regressor.predict_interval(X)
    assert np.abs(point - y).mean() < 25  # Without any one of the three, it would be 50.
    assert y.between(lower, upper).mean() > 0.88 and (upper - lower).mean() < 180
    assert regressor.columns_["file"] == "images, stretched to 8 x 8"


@pytest.mark.parametrize("change", [{"site": "east"}, {"dose": np.nan}, {"dose": 900.0}])
def test_a_new_level_gap_or_range_beside_an_image_is_covered(regressor, fresh, change):
    X, y = with_columns(fresh)
    y += (change["dose"] - X.dose) if change == {"dose": 900.0} else 0
    with pytest.warns(UserWarning):
        lower, upper, _ = regressor.predict_interval(X.assign(**change))
    assert y.between(lower, upper).mean() > 0.93


def test_python_and_the_commands_share_a_model_of_images(regressor, fresh, tmp_path):
    X = with_columns(fresh)[0][:32]
    expected = regressor.predict_frame(X)[BOUNDS]
    regressor.save(tmp_path / "model")
    for same in PivenRegressor.load(tmp_path / "model"), pickle.loads(pickle.dumps(regressor)):
        pd.testing.assert_frame_equal(same.predict_frame(X)[BOUNDS], expected)
        assert same.image == "file"
    X.to_csv(tmp_path / "new.csv", index=False)
    rows = predicted(tmp_path / "model", tmp_path / "new.csv", tmp_path / "out.csv")
    np.testing.assert_allclose(rows[BOUNDS], expected, atol=0.01)
    with pytest.raises(SystemExit, match="also needs the columns 'site', 'dose'"):
        predicted(tmp_path / "model", fresh.parent, tmp_path / "out.csv")
    with pytest.raises(UserError, match="lacks the column 'dose'"):
        regressor.predict(X.drop(columns="dose"))


def test_a_file_that_was_replaced_is_read_again(regressor, tmp_path):
    row, points = pd.DataFrame({"file": [tmp_path / "a.png"], "site": "north", "dose": 99}), []
    for level in (20, 200):
        row.file[0].write_bytes(encoded(noisy(level, 0)))
        points.extend(regressor.predict(row))
    assert points[1] - points[0] == pytest.approx(180, abs=60)


def test_a_forecast_is_the_mean_of_views_that_no_other_row_changes(regressor, fresh):
    X, predictor = with_columns(fresh)[0][:40], regressor.model_.predictor
    inputs = regressor.model_.encoder.encode(regressor.model_.encoder.align(X)).inputs
    points = predictor.predict(inputs).point
    np.testing.assert_allclose(
        predictor.predict(inputs.take(slice(None, None, -1))).point, points[::-1]
    )
    plain = predictor._replace(setup=predictor.setup._replace(predicted_views=1))
    assert 0 < np.abs(plain.predict(inputs).point - points).mean() < 10


def test_a_model_of_images_and_columns_follows_drift(regressor, fresh):
    X, y = with_columns(fresh)
    updated = copy.deepcopy(regressor).update(X[:200], y[:200] + 60)
    assert (updated.predict(X[200:]) - regressor.predict(X[200:])).mean() > 30


def test_a_column_that_gives_the_target_away_is_pointed_out(labels):
    table = pd.read_csv(labels)
    table["in_years"], plan = (
        table.target / 12,
        Plan(image_spec("auto", {"data": {"size": (8, 8)}})),
    )
    rows = as_table(table[["file", "in_years"]]), table.target.to_numpy(float)
    _, doubts = diagnostics.review(prepare_images(*rows, plan, "file", labels.parent))
    assert "'in_years'" in "".join(doubts)


def test_a_fit_that_ends_worse_than_no_model_says_so(labels, tmp_path, capsys):
    fit(labels, tmp_path / "model", "--config.learning_rate=0.2", "--config.epochs=1")
    assert "Training diverged: its MAE is" in capsys.readouterr().err


def test_so_does_one_without_folds(labels, tmp_path, capsys, monkeypatch):
    predict = ImageEnsembles.predict

    def wide_of_the_mark(predictor, inputs):
        forecast = predict(predictor, inputs)
        return forecast.with_values(forecast.point + 100, forecast.quantile_function.values + 100)

    fit(labels, tmp_path / "sound", "--calibration=split")
    assert "diverged" not in capsys.readouterr().err
    monkeypatch.setattr(ImageEnsembles, "predict", wide_of_the_mark)
    fit(labels, tmp_path / "model", "--calibration=split")
    assert "Training diverged: its MAE is" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("subjects", "chosen", "trained", "epochs"),
    [
        (2000, {}, [1600], 30),
        (20, {}, [1600] * 5, 10),  # A fifth of them would be four subjects to calibrate on.
        (2000, {"num_folds": 2}, [1000] * 2, 30),
        (2000, {"calibration": "cross"}, [1600] * 5, 10),
        (2000, {"roles": Roles(time="id")}, [1600] * 5, 10),
        (2000, {"spec": image_spec("auto", TINY_IMAGES, alpha=0.001)}, [1600] * 5, 10),
        (2000, {"calibration": "none"}, [2000], 30),
    ],
)
def test_many_subjects_get_one_network_and_few_get_folds(labels, subjects, chosen, trained, epochs):
    rows = np.arange(2000)
    table = pd.DataFrame({"file": [f"{n % 100:02}.png" for n in rows], "id": rows % subjects})
    plan = Plan(**{"spec": image_spec("auto", TINY_IMAGES), "roles": Roles(subject="id")} | chosen)
    job = prepare_images(as_table(table), np.sqrt(rows), plan, "file", labels.parent).job()
    assert [len(some) for some in fold_rows(job)] == trained
    assert get_learner(plan.spec.method, "images").set_up(plan.spec, job).course.epochs == epochs


def prepared_from(table, folder, **chosen):
    rows = as_table(table.drop(columns="target")), table.target.to_numpy(float)
    return prepare_images(*rows, Plan(image_spec("auto", TINY_IMAGES), **chosen), "file", folder)


@pytest.mark.parametrize("calibration", ["cross", "split"])
def test_a_picture_stays_on_one_side_whatever_is_beside_it(fresh, calibration):
    once = pd.read_csv(fresh)[["file", "target"]]
    table = pd.concat(
        [once.assign(rater=who, target=once.target + n) for n, who in enumerate("abc")]
    )
    prepared = prepared_from(table, fresh.parent, calibration=calibration)
    files = pd.Series(prepared.table.labels("file"))
    assert (pd.Series(prepared.rows.folds).groupby(files).nunique() == 1).all()
    assert (files.value_counts() == 3).all()


def test_a_training_picture_is_known_beside_other_values(regressor, labels):
    X, y = with_columns(labels)
    with pytest.raises(UserError, match="100 of the 100 calibration rows are identical"):
        copy.deepcopy(regressor).calibrate(X.assign(dose=100.0), y)


def test_a_category_of_many_small_levels_is_taken_for_the_subject(fresh):
    table = pd.read_csv(fresh).rename(columns={"subject": "patient"}).assign(site=["a", "b"] * 150)
    table["patient"] = [f"p{row // 5}" for row in range(300)]
    prepared = prepared_from(table, fresh.parent)
    assert (pd.Series(prepared.rows.folds).groupby(table.patient).nunique() == 1).all()
    assert [column.name for column in prepared.encoder.columns] == ["site"]
    assert "'patient'" in "".join(diagnostics.review(prepared)[0])
    assert prepared_from(table, fresh.parent, categorical=["patient"]).plan.roles.subject is None


def test_the_default_recipe_fine_tunes_and_stores_no_features(labels, fresh, tmp_path, monkeypatch):
    """On a ResNet's first stage with made-up weights."""
    monkeypatch.setenv("PIVEN_CACHE_DIR", str(tmp_path / "cache"))
    network = {"stages": 1, "weights": write_weights(tmp_path / "w.safetensors", ResNet18(1))}
    options = {"network": network | {"convolutions": (8,)}, "data": {"size": (8, 8)}}
    split = {"calibration": "split", "calibration_share": 0.5}
    fitted = PivenRegressor(image="file", subject="subject", options=options, **split)
    fitted.fit(*with_columns(fresh)).save(tmp_path / "model")
    assert "2 of its blocks fine-tuned" in fitted.model_.predictor.describe()
    assert not (tmp_path / "cache" / "features").exists()
    X, y = with_columns(labels)
    lower, upper, point = PivenRegressor.load(tmp_path / "model").predict_interval(X)
    np.testing.assert_array_equal(point, fitted.predict(X))
    assert np.abs(point - y).mean() < 25 and y.between(lower, upper).mean() > 0.88


def test_the_command_and_python_have_the_same_default_recipe():
    specs = image_spec("auto", {}), *resolve_config(fit_config().to_dict())
    ours, theirs = (get_learner(spec.method, "images").set_up(spec) for spec in specs)
    assert ours == theirs and ours.blueprint.network.architecture.fine_tune == 4


def test_a_dropped_column_is_not_learned(model, labels, tmp_path):
    table = pd.read_csv(labels)
    table["file"] = [labels.parent / name for name in table.file]
    table.assign(leak=table.target).to_csv(tmp_path / "labels.csv", index=False)
    fit(tmp_path / "labels.csv", tmp_path / "model", "--drop=leak")
    ours, theirs = (dict(np.load(it / "predictor.npz")) for it in (tmp_path / "model", model))
    np.testing.assert_equal(ours, theirs)


def test_a_stored_model_predicts_what_it_did(tmp_path):
    stored = OLD.with_name("images_v2")
    rows = predicted(stored, write_folder(tmp_path, 6, seed=3), tmp_path / "out.csv")
    expected = pd.read_csv(stored / "expected.csv")[BOUNDS]
    np.testing.assert_allclose(rows[BOUNDS], expected, atol=0.01)
    paths = pd.DataFrame({"file": [tmp_path / name for name in rows.file]})
    from_python = PivenRegressor.load(stored).predict_frame(paths)
    np.testing.assert_allclose(from_python[BOUNDS], expected, atol=0.01)


def test_an_old_workdir_is_calibrated_for_other_levels(fresh, labels, tmp_path, capsys):
    assert coverage(predicted(OLD, labels, tmp_path / "out.csv")) < 0.7
    run_piven("calibrate", f"--model={OLD}", f"--data={fresh}", f"--out={tmp_path / 'new'}")
    assert "no record of its training rows" in capsys.readouterr().err
    rows = predicted(tmp_path / "new", labels, tmp_path / "out.csv", "--alpha=0.2")
    assert coverage(rows) == pytest.approx(0.8, abs=0.1)


def test_a_stored_model_of_images_and_columns_predicts_what_it_did(tmp_path):
    stored, (rows, _) = OLD.with_name("images_v3"), with_columns(write_folder(tmp_path, 6, seed=3))
    rows.loc[0, "dose"] = np.nan
    found = PivenRegressor.load(stored).predict_frame(rows)[BOUNDS]
    np.testing.assert_allclose(found, pd.read_csv(stored / "expected.csv"), atol=0.05)
