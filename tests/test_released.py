"""A program written against release 0.1.0: every public name, and every flag of every command.

It must go on passing as it is. Add to it when a release adds names, and take nothing away.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from in_process import run_piven

import piven_jax
from piven_jax import Interval, aggregation, conformal, losses, metrics

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(240, 2))
Y = 4 * X[:, 0] + 0.2 * RNG.normal(size=240)
# Widths 2 and 4; the second misses by 1.
BOUNDS = Interval(lower=np.array([0.0, 0]), upper=np.array([2.0, 4]), point=np.array([1.0, 2]))
TARGETS, BOTH = np.array([1.0, 5]), np.array([True, True])
COLUMNS = ["lower", "point", "upper", "alpha", "flags"]

TEXT_FLAGS = (
    *("--separator=semicolon", "--decimal=comma", "--encoding=cp1252"),
    *("--missing=-200", "--missing=-999", "--day_first", "--header_line=2"),
)
SHEET_FLAGS = ("--sheet=Sales", "--no_header", "--month_first")
FOREST = ("--config.method=quantile_forest", "--config.forest.num_trees=100")
NETWORK = ("--config.epochs=2", "--config.num_members=2", "--config.num_splits=1")
ONE_PROCESS = (
    *("--coordinator=127.0.0.1:29500", "--num_processes=1", "--process_id=0"),
    *("--peer_timeout=30", "--checkpoint_minutes=1"),
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_rendering(monkeypatch):
    """Plots are still built, but left blank: rendering them is slow, and other tests do it."""
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda figure, renderer: None)


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def write_text_table(frame, path):
    text = frame.to_csv(sep=";", decimal=",", index=False, date_format="%d/%m/%Y")
    Path(path).write_text(f"Verkäufe\n{text}", "cp1252")


def write_sheet(frame, path):
    frame.to_excel(path, sheet_name="Sales", header=False, index=False)


def test_metrics_and_losses():
    assert BOUNDS.map(np.negative).width.tolist() == [-2, -4]
    assert metrics.picp(BOUNDS, TARGETS, mask=BOTH) == 0.5
    assert metrics.mpiw(BOUNDS, mask=BOTH) == 3
    assert metrics.interval_score(BOUNDS, TARGETS, mask=BOTH, alpha=0.5) == 5
    assert metrics.rmse(BOUNDS, TARGETS, mask=BOTH) == pytest.approx(4.5**0.5)
    assert metrics.mae(BOUNDS, TARGETS, mask=BOTH) == 1.5
    assert metrics.quantile_loss(BOUNDS.point, TARGETS, mask=BOTH, quantile=0.5) == 0.75

    rows, soft = {"interval": BOUNDS, "targets": TARGETS, "mask": BOTH}, {"softness": 160.0}
    assert losses.piven_interval(lower=0.0, upper=4.0, share=0.25).point == 1
    assert losses.hard_capture(**rows).tolist() == [1, 0]
    np.testing.assert_allclose(losses.soft_capture(**rows, **soft), [1, 0], atol=1e-6)
    assert losses.captured_width(**rows) == pytest.approx(2, abs=0.01)
    width = losses.interval_loss(**rows, **soft, alpha=0.1, coverage_weight=10.0)
    assert width == pytest.approx(2 + 2**0.5 * 10 * 0.4**2, abs=0.01)
    kinds = ("mse", "mae", "huber")
    assert [losses.value_loss(**rows, kind=kind) for kind in kinds] == [4.5, 1.5, 1.25]
    whole = losses.piven_loss(**rows, **soft, alpha=0.1, beta=0.5, coverage_weight=10, value="mae")
    assert whole == pytest.approx((width + 1.5) / 2)
    assert piven_jax.piven_loss is losses.piven_loss
    shares = {"coverage_share": 0.9, "point_share": 1.0, "outside_weight": 10.0}
    assert losses.qd_plus_loss(**rows, **soft, **shares, alpha=0.1) == pytest.approx(4.5)
    exact, off = (
        losses.gaussian_loss(mean=mean, variance=np.ones(2), targets=TARGETS, mask=BOTH)
        for mean in (TARGETS, TARGETS + 2)
    )
    assert off - exact == pytest.approx(2, abs=1e-3)


def test_the_head_aggregation_and_calibration():
    head = piven_jax.PivenHead(bound_bias=2.0)
    start = head.apply(head.init(jax.random.key(0), X), X)
    np.testing.assert_allclose(start.width, 4, atol=0.2)

    members = BOUNDS.map(lambda values: np.stack([values - 1, values + 1]))
    merged = [
        aggregation.aggregate(members, mask=BOTH, alpha=0.05, margin=margin)
        for margin in ("none", "standard_error", "standard_deviation")
    ]
    assert 4 == merged[0].interval.upper[1] < merged[1].interval.upper[1]
    assert merged[1].interval.upper[1] < merged[2].interval.upper[1]
    assert merged[0].spread.point.shape == (2,)
    gaussian = aggregation.aggregate_gaussians(
        means=np.zeros((3, 2)), variances=np.ones((3, 2)), mask=BOTH, alpha=0.05
    )
    assert gaussian.upper[0] == pytest.approx(1.96, abs=0.001)

    assert conformal.rows_needed(alpha=0.05) == 19
    assert conformal.conformal_margin(scores=np.arange(1.0, 20), alpha=0.1) == 18
    unit, groups = Interval(-np.ones(19), np.ones(19), np.zeros(19)), ["a"] * 19
    calibration = conformal.calibrate(
        interval=unit, targets=np.arange(1.0, 20), groups=groups, floor=conformal.side_floor(unit)
    )
    assert calibration.margin(alpha=0.1, group="a") == pytest.approx(17)
    assert calibration.apply(interval=unit, alpha=0.1, groups=groups).upper == pytest.approx(18)


def test_ensembles_and_forests():
    piven_jax.use_all_cores()
    method = piven_jax.Method(
        output_biases={"lower": -3.0, "upper": 3.0, "point": 0.0},
        loss=lambda outputs, targets, settings, mask: losses.piven_loss(
            Interval(**outputs), targets, mask, alpha=settings["alpha"], beta=settings["beta"]
        ),
        interval=lambda outputs, settings: Interval(**outputs),
        **{"settings": {"beta": 0.5}, "limits": {"beta": (0, 1)}, "aggregations": {}},
        **{"recipe": {}, "perturb": None, "has_bounds": True},
    )
    recipe = piven_jax.Recipe(
        **{"hidden": (8,), "activation": "relu", "init_std": 0.2, "bound_bias": 3.0},
        **{"epochs": 80, "batch_size": 60, "learning_rate": 0.02, "decay": 0.95, "num_members": 2},
    )
    shared = {"method": method, "recipe": recipe, "seed": 1, "progress": False}
    ensemble = piven_jax.fit_ensemble(X, Y, alpha=0.1, settings={"beta": 0.3}, **shared)
    task = piven_jax.Task(rows=np.arange(240), split=0, settings={"alpha": 0.1, "beta": 0.3})
    [same] = piven_jax.fit_ensembles(features=X, targets=Y, tasks=[task], **shared)
    assert isinstance(same, piven_jax.Ensemble)
    np.testing.assert_array_equal(same.predict(X), ensemble.predict(X))
    assert metrics.rmse(ensemble.predict(features=X, aggregation="none"), Y) < Y.std() / 2
    assert ensemble.predict_members(X).point.shape == (2, 240)
    assert ensemble.spread(X).point.shape == (240,)
    assert "loss" in ensemble.history
    assert ensemble.diverged == ()

    forest = piven_jax.fit_forest(
        **{"features": X, "targets": Y, "kind": "quantile_forest", "num_trees": 100},
        **{"min_samples_leaf": 5, "max_features": 1.0, "max_samples": 200, "extra_trees": True},
        **{"max_leaf_targets": 64, "folds": np.arange(240) % 5, "seed": 1, "progress": False},
    )
    bounds = forest.predict(features=X, alpha=0.2)
    np.testing.assert_allclose(forest.quantiles(X, levels=[0.1, 0.9]).T, bounds[:2])
    values, weights = forest.distribution(X[:1])[0]
    assert values @ weights == pytest.approx(bounds.point[0], abs=0.1)
    assert metrics.picp(forest.out_of_bag(X, alpha=0.2), Y) > 0.7


@pytest.fixture
def sales():
    rows = np.arange(240)
    return pd.DataFrame(
        {
            **{"key": [f"k{row}" for row in rows], "area": X[:, 0], "noise": X[:, 1]},
            **{"town": np.where(rows % 2, "Zürich", "=Elm"), "floor": rows % 3, "rooms": rows % 5},
            "seller": rows // 2,
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(rows, "D"),
            "price": Y + 10,
        }
    )


def test_the_regressor(sales):
    X, y = sales.drop(columns="price"), sales.price
    model = piven_jax.PivenRegressor(
        "quantile_forest",
        **{"alpha": 0.2, "quality": "default", "calibration": "split", "calibration_share": 0.3},
        **{"num_folds": 3, "group": "town", "subject": "seller", "time": "sold"},
        **{"drop": ["noise"], "categorical": ["floor"], "numeric": ["rooms"]},
        **{"min_target": 0.0, "max_target": 20.0, "options": {"num_trees": 100}},
        **{"random_state": 1, "verbose": False},
    )
    assert model.fit(X=X[:180], y=y[:180]).calibrate(X=X[180:], y=y[180:]) is model
    assert (model.n_features_in_, list(model.feature_names_in_)) == (8, list(X))
    assert "category" in model.columns_["floor"]
    assert all(isinstance(note, str) for note in model.notes_)
    assert model.score(X, y) > 0.5
    interval = model.predict_interval(X=X, alpha=0.2)
    np.testing.assert_allclose(model.predict(X), interval.point)
    assert list(model.predict_frame(X, alpha=0.2, max_width=1.0)) == COLUMNS
    score = metrics.interval_score(interval, y.to_numpy(), alpha=0.2)
    assert piven_jax.interval_scorer(model, X, y) == pytest.approx(-score)
    model.save(folder="model", overwrite=True)
    loaded = piven_jax.PivenRegressor.load(folder="model", trust_method=None)
    np.testing.assert_array_equal(loaded.predict_interval(X), interval)
    with pytest.raises(piven_jax.UserError, match="alpha") as mistake:
        model.predict_interval(X, alpha=95)
    assert isinstance(mistake.value, ValueError)


def test_the_commands_on_a_text_file(sales):
    write_text_table(sales[:180], "train.csv")
    write_text_table(sales[180:], "new.csv")
    run_piven(
        *("fit", "--data=train.csv", "--target=price", "--model=model", "--alpha=0.2"),
        *("--quality=default", "--id=key", "--drop=noise", "--categorical=floor"),
        *("--numeric=rooms", "--group=town", "--subject=seller", "--time=sold", "--overwrite"),
        *("--calibration=split", "--calibration_share=0.3", "--min_target=0", "--max_target=20"),
        *("--config=fit:default", "--config.seed=1", "--config.num_folds=3", *FOREST, *TEXT_FLAGS),
    )
    model = ("--data=new.csv", "--trust_method=own:METHOD", "--overwrite", *TEXT_FLAGS)
    run_piven("calibrate", "--model=model", "--out=june", "--target=price", "--group=", *model)
    assert {"model", "others", "periods", "weak_segments"} < set(read_json("june/held_out.json"))
    output = ("--out=out.csv", "--alpha=0.1", "--max_width=0.01", "--noescape")
    run_piven("predict", "--model=model", *output, *model)
    rows = pd.read_csv("out.csv")
    assert [name for name in rows if name != "sold"] == ["key", "town", "price", *COLUMNS]
    assert rows.town[0] == "=Elm"
    assert rows["flags"].str.contains("too_wide").all()

    write_text_table(rows, "scored.csv")
    run_piven(
        *("evaluate", "--data=scored.csv", "--target=price", "--lower=lower", "--upper=upper"),
        *("--point=point", "--group=town", "--alpha=0.1", "--out=scores.json", "--overwrite"),
        *TEXT_FLAGS,
    )
    scores = read_json("scores.json")
    assert scores["overall"]["coverage"] == rows.price.between(rows.lower, rows.upper).mean()
    assert len(scores["by_group"]) == 2


def test_the_commands_on_a_sheet(sales):
    write_sheet(sales[["area", "price"]][:180], "train.xlsx")
    write_sheet(sales[["area", "price"]][180:], "new.xlsx")
    table = ("--data=train.xlsx", "--target=column_2", *SHEET_FLAGS)
    run_piven("fit", *table, "--model=model", "--calibration=none", *FOREST)
    run_piven("calibrate", "--model=model", "--data=new.xlsx", "--out=june", *SHEET_FLAGS)
    run_piven("predict", "--model=june", "--data=new.xlsx", "--out=out.parquet", *SHEET_FLAGS)
    write_sheet(pd.read_parquet("out.parquet")[["column_2", "lower", "upper"]], "scored.xlsx")
    bounds = ("--target=column_1", "--lower=column_2", "--upper=column_3")
    run_piven("evaluate", "--data=scored.xlsx", *bounds, "--out=scores.json", *SHEET_FLAGS)
    assert read_json("scores.json")["overall"]["coverage"] >= 0.95


@pytest.mark.filterwarnings("ignore")  # Runs this small earn warnings.
def test_the_experiments_on_tables(monkeypatch):
    materials = pd.DataFrame(RNG.normal(size=(90, 81))).add_prefix("x")
    Path("data/superconductivity").mkdir(parents=True)
    materials.assign(critical_temp=40 + materials.x0).to_csv(
        "data/superconductivity/sample.csv", index=False
    )
    monkeypatch.setenv("PIVEN_DATA_DIR", str(Path("data").resolve()))
    commands = {
        "tabular": ["uci:diabetes", "--methods=piven,quantile_forest", *ONE_PROCESS],
        "sweep": ["sweep:beta", "--config.values=0.5"],
        "synthetic": ["synthetic:sine", "--config.baselines="],
        "shift": [
            *("shift:nycflights13", "--config.baselines=", "--config.train_rows=500"),
            *(
                "--config.window_rows=100",
                "--config.window_starts=500,900",
            ),
        ],
        "forest": [
            *("forest:superconductivity", "--config.num_splits=2", "--config.leaf_sizes=1"),
            "--config.forest.num_trees=10",
        ],
    }
    for name, (config, *flags) in commands.items():
        sizes = NETWORK[:2] if name == "forest" else NETWORK
        run_piven(name, f"--config={config}", f"--workdir=runs/{name}", *sizes, *flags)
    run = "runs/tabular/diabetes/piven"
    header = list(pd.read_csv(f"{run}/predictions.csv"))
    assert header[:6] == ["split", "row", "target", "lower", "point", "upper"]
    keys = {"dataset", "method", "alpha", "splits", "summary", "target_std", "diverged", "plots"}
    assert keys | {"seconds", "paper"} < set(read_json(f"{run}/results.json"))
    run_piven("report", "runs", "--out=report.md", "--reference=quantile_forest", "--overwrite")
    text = Path("report.md").read_text("utf-8")
    assert "Paired differences from Quantile forest" in text
    assert all(f"<!-- table: {name}" in text for name in commands)


def test_the_experiment_on_images():
    small_images = pytest.importorskip("small_images")
    labels = pd.read_csv(small_images.write_folder(Path("scans")))
    write_text_table(labels, "scans/labels.csv")
    fields = small_images.TINY | {"epochs": 1, "num_splits": 1, "data.labels": "scans/labels.csv"}
    Path("tiny.py").write_text("from small_images import get_config\n")
    run = ["images", "--config=tiny.py", "--workdir=runs", "--methods=piven"]
    run += ["--checkpoint_steps=100", *ONE_PROCESS]
    run_piven(*run, *TEXT_FLAGS, *(f"--config.{name}={value}" for name, value in fields.items()))
    run_piven("predict", "--model=runs/folder/piven", "--data=scans", "--out=out.csv")
    rows = pd.read_csv("out.csv")
    assert (list(rows), len(rows)) == (["file", *COLUMNS], 60)

    write_sheet(labels, "scans/labels.xlsx")
    fields |= {"data.labels": "scans/labels.xlsx", "data.file_column": "column_1"}
    fields |= {"data.target_column": "column_2", "data.subject_column": "column_3"}
    run[2] = "--workdir=sheet"
    run_piven(*run, *SHEET_FLAGS, *(f"--config.{name}={value}" for name, value in fields.items()))
    first, second = (pd.read_csv(f"{it}/folder/piven/predictions.csv") for it in ("runs", "sheet"))
    pd.testing.assert_frame_equal(first, second)
