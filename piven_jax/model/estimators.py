"""The scikit-learn face of the calibrated model."""

import ast
import dataclasses
import functools
import numbers
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pandas as pd

from piven_jax.core.errors import UserError
from piven_jax.core.forecasts import Forecast
from piven_jax.core.intervals import Interval
from piven_jax.core.messages import warn
from piven_jax.core.origins import Origin, made_from
from piven_jax.data.tables.schema import Schema
from piven_jax.data.tables.table import Table, made_up
from piven_jax.learners.registry import resolve
from piven_jax.model import arguments, calibrating, fitting, saving, totals
from piven_jax.model.calibrating import HeldOut
from piven_jax.model.images import image_column, image_spec, prepare_images, table_schema
from piven_jax.model.judging import diagnostics
from piven_jax.model.judging.assessment import advice, assess
from piven_jax.model.model import Model, Prediction
from piven_jax.model.reasons import shapley
from piven_jax.model.roles import Limits, Roles
from piven_jax.model.row_diagnostics import flag_notes
from piven_jax.model.scikit import BaseEstimator, RegressorMixin, check_is_fitted
from piven_jax.model.updates import updating

if TYPE_CHECKING:
    from sklearn.utils import Tags

ColumnKey = str | int
_PARAMETERS = "parameters"
_TYPES: dict[tuple[str, ...], tuple[Any, str]] = {
    ("method", "quality", "calibration"): (str, "a name"),
    ("alpha", "calibration_share"): (numbers.Real, "a number"),
    ("min_target", "max_target", "time_limit"): (numbers.Real | None, "a number"),
    ("num_folds",): (numbers.Integral | None, "a whole number"),
    ("group", "subject", "time", "around", "image"): (
        Hashable,
        "one column's label or position in X",
    ),
    ("options",): (Mapping | None, "a dict"),
}


class PivenRegressor(RegressorMixin, BaseEstimator):
    """Calibrated prediction intervals for arrays and data frames, with text, dates and gaps.

        model = PivenRegressor().fit(X, y)
        interval = model.predict_interval(X_new, alpha=0.1)  # .lower, .upper, .point

    Columns are named by label or, failing that, by position. A list of them may be a mask.

    Args:
      method: "auto", a neural method such as "piven", a forest, or "module:name".
      alpha: the miss rate to train for, and to predict at unless another is asked for.
      quality: "fast", "default" or "best"; how long "auto" works.
      time_limit: seconds in which "auto" trains the best model that it can.
      calibration: "cross" uses every row; "split" holds some out, for a guarantee; or "none".
        "auto" is "cross", but "split" for the images of 2,000 subjects or more.
      calibration_share: of the rows, that "split" holds out.
      num_folds: by default the method's own.
      group: a column of segments, each calibrated on its own.
      subject: a column whose rows are held out together, in place of any that `fit` would find.
        It is not learned.
      time: a column of dates or numbers that orders the rows, in place of any that `fit` finds.
      around: a column of held-out predictions from your own model. They stay the point, and the
        distribution of their errors is learned.
      image: a column of paths to images, which are learned with the other columns. "auto" is then
        the default recipe for images. It needs the extra `images`.
      drop: columns not to learn from.
      categorical, numeric, text: columns of labels, amounts or free text, whatever they look like.
      missing: further markers for a gap, as in `--missing`, such as "-1" or "age:0".
      min_target, max_target: values that the target cannot pass, such as 0 for a price.
      options: the method's own settings, such as {"epochs": 100, "loss": {"beta": 0.3}}.
      random_state: the seed.
      verbose: whether to draw a progress bar on a terminal.

    Attributes:
      columns_: how each column was treated, in words.
      notes_: the notes of the last `fit`, `calibrate` or `update`, as the command prints them.
        Those on rows to predict come as warnings of the class `PivenNote`.
      model_: the fitted `Model`.
    """

    model_: Model
    _origin: Origin  # The folders that it was loaded from and saved to.

    def __init__(
        self,
        method: str = "auto",
        *,
        alpha: float = 0.05,
        quality: str = "default",
        time_limit: float | None = None,
        calibration: str = "auto",
        calibration_share: float = 0.2,
        num_folds: int | None = None,
        group: ColumnKey | None = None,
        subject: ColumnKey | None = None,
        time: ColumnKey | None = None,
        around: ColumnKey | None = None,
        image: ColumnKey | None = None,
        drop: Sequence[ColumnKey] = (),
        categorical: Sequence[ColumnKey] = (),
        numeric: Sequence[ColumnKey] = (),
        text: Sequence[ColumnKey] = (),
        missing: Sequence[str] = (),
        min_target: float | None = None,
        max_target: float | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.alpha = alpha
        self.quality = quality
        self.time_limit = time_limit
        self.calibration = calibration
        self.calibration_share = calibration_share
        self.num_folds = num_folds
        self.group = group
        self.subject = subject
        self.time = time
        self.around = around
        self.image = image
        self.drop = drop
        self.categorical = categorical
        self.numeric = numeric
        self.text = text
        self.missing = missing
        self.min_target = min_target
        self.max_target = max_target
        self.options = options
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains and calibrates. Doubts about the data, such as a leak, come as warnings.

        Args:
          sample_weight: how much each row counts, in training and calibration. 0 drops a row.
        """
        for names, (kind, words) in _TYPES.items():
            for name in names:
                _check_type(name, getattr(self, name), kind, words)
        table = arguments.read_rows(X, fitting.MIN_ROWS, self.missing)
        table, targets, weights, censored = arguments.read_labelled(X, y, sample_weight, table)
        plan = self._plan(X, table, getattr(y, "name", None))
        more: dict[str, Any] = {"weights": weights, "censored": censored}
        if self.image is None:
            encoder = functools.partial(fitting.table_encoder, allow_constant=True)
            prepared = fitting.prepare(table, targets, plan, fit_encoder=encoder, **more)
        else:
            column = arguments.column_name(X, table, self.image)
            prepared = prepare_images(table, targets, plan, column, **more)
        notes, doubts = diagnostics.review(prepared)
        warn([], doubts)
        model, held_out = fitting.fit(prepared, progress=self.verbose)
        warn([], diagnostics.calibration_warnings(model, held_out))
        notes += _tips(model, held_out)
        given = {name: it for name, it in self.get_params(deep=False).items() if _is_literal(it)}
        literals = {"literal": np.array(repr(given))}
        model = dataclasses.replace(model, extras={**model.extras, _PARAMETERS: literals})
        self.n_features_in_ = len(table.names)
        self.__dict__.pop("feature_names_in_", None)
        if (labels := arguments.feature_names(X, table)) is not None:
            self.feature_names_in_ = labels
        self._origin = {}
        self._adopt(model, notes)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's typical value. These do not add up to a total: see `predict_total`."""
        return self._points(self._aligned(X))

    def predict_interval(
        self, X: Any, alpha: float | None = None, *, side: str = "both"
    ) -> Interval:
        """Arrays `lower`, `upper` and `point` at any miss rate. Levels nest.

        Args:
          side: "upper" gives an upper bound that all but `alpha` of the targets stay under, and
            "lower" a lower one. The open side is infinite, or the target's limit.
        """
        prediction = self._prediction(X, alpha, side=side)
        warn(flag_notes(prediction.flags))
        return prediction.interval

    def predict_distribution(self, X: Any) -> Forecast:
        """Each row's calibrated distribution, with `quantile`, `cdf`, `mean` and `sample`."""
        table = self._aligned(X)
        model, encoded = self.model_, self.model_.encoder.encode(table)
        forecast = model.forecast(table, encoded)
        flags, notes, doubts = model.diagnostics(table, encoded, forecast)
        warn([*notes, *flag_notes(flags)], [*doubts, *model.history.doubts])
        return forecast

    def predict_frame(
        self,
        X: Any,
        alpha: float | None = None,
        *,
        max_width: float | None = None,
        side: str = "both",
    ) -> pd.DataFrame:
        """The columns lower, point, upper, alpha and flags of `piven predict`, on `X`'s index."""
        frame = self._prediction(X, alpha, max_width, side).frame()
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def predict_total(self, X: Any, by: Any = None, *, weight: ColumnKey | None = None) -> Forecast:
        """The distribution of the rows' sum, with the fit's error and the errors that rows share.

        Args:
          by: a column, a list of columns, or an array with a label for each row. The result has a
            row for each group, in sorted order.
          weight: a column by which each row is multiplied, such as the exposure of a rate.
        """
        table = self._aligned(X)
        if (keys := arguments.read_labels(X, by, len(table))) is None:
            names = (table.require(name, "by") for name in arguments.column_names(X, table, by))
            keys = [totals.sort_key(table, name) for name in names]
        factors = totals.read_factors(table, arguments.column_name(X, table, weight))
        found = totals.predict_total(
            self.model_, table, totals.group_codes(keys, len(table)), factors
        )
        warn(found.notes, found.warnings)
        return found.forecast

    def explain(self, X: Any, of: str = "point", *, alpha: float | None = None) -> pd.DataFrame:
        """`base`, and how far each column moved each row's "point" or "width": its summands."""
        table = self._aligned(X)
        frame = shapley.explain(self.model_, table, of, alpha, self.verbose)
        warn(*self.model_.diagnostics(table, self.model_.encoder.encode(table))[1:])
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Replaces the calibration with one from these rows, which training must not have seen."""
        table, targets, weights, censored = self._labelled(X, y, sample_weight)
        model = self.model_.with_censoring(table, targets, censored)
        held_out, doubts = calibrating.hold_out(model, table, targets, weights)
        model = calibrating.calibrated_on(model, held_out.batch, "later")
        warn([], [*doubts, *diagnostics.calibration_warnings(model, held_out)])
        self._adopt(model, [*held_out.table.notes, *_tips(model, held_out)])
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the points. `interval_scorer` scores the intervals."""
        from sklearn.metrics import r2_score

        table, targets, weights, _ = self._labelled(X, y, sample_weight)
        return float(r2_score(targets, self._points(table), sample_weight=weights))

    def update(self, X: Any, y: Any, sample_weight: Any = None, *, force: bool = False) -> Self:
        """Follows drift with rows whose truth has arrived, in batches of any size.

        Points and bounds move, and nothing is trained. Rows that were given before count once.

        Args:
          force: follow even a batch that cannot be the target, such as one in another unit.
        """
        table, targets, weights, censored = self._labelled(X, y, sample_weight)
        updated = updating.update(
            self.model_, table, targets, weights, censored=censored, force=force
        )
        warn([], updated.warnings)
        self._adopt(updated.model, updated.notes)
        return self

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Writes a model folder, which `load` and the commands read. It holds no pickle."""
        check_is_fitted(self)
        folder = Path(folder).expanduser()
        with made_from(self._origin):
            saving.save_model(self.model_, folder, overwrite=overwrite)
        self._origin = {**self._origin, **saving.origin(folder)}

    @classmethod
    def load(cls, folder: str | Path, *, trust_method: str | None = None) -> Self:
        """Reads a folder from `save`, `piven fit` or `piven calibrate`.

        Args:
          trust_method: the "module:name" that the model may import, if its method is your own.
        """
        origin = saving.origin(Path(folder).expanduser())
        model = saving.load_model(Path(folder).expanduser(), trust_method=trust_method)
        if (schema := table_schema(model.encoder)) is None:
            raise UserError(f"{folder} holds no model of a table. Use it with `piven predict`.")
        parameters = _parameters(model) | {"missing": schema.missing}
        parameters |= {"image": image_column(model.encoder)} | _as_given(model)
        estimator = cls(**cast(dict[str, Any], parameters))
        inputs = [name for name in schema.names if name != schema.target]
        estimator.n_features_in_ = len(inputs)
        if not made_up(schema.names):
            estimator.feature_names_in_ = np.array(inputs, object)
        estimator._origin = origin
        estimator._adopt(model, [])
        return estimator

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _adopt(self, model: Model, notes: Sequence[str]) -> None:
        self.model_, self.columns_, self.notes_ = model, model.encoder.describe(), list(notes)

    def _points(self, table: Table) -> np.ndarray:
        encoded = self.model_.encoder.encode(table)
        points = self.model_.points(table, encoded)
        warn(*self.model_.diagnostics(table, encoded)[1:], stacklevel=3)
        return points

    def _labelled(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[Table, np.ndarray, np.ndarray | None, np.ndarray]:
        return arguments.read_labelled(X, y, sample_weight, self._aligned(X))

    def _prediction(
        self, X: Any, alpha: float | None, max_width: float | None = None, side: str = "both"
    ) -> Prediction:
        _check_type("alpha", alpha, numbers.Real | None, "one number a call")
        table = self._aligned(X)
        prediction = self.model_.predict(table, alpha, max_width, side)
        warn(prediction.notes, prediction.warnings, stacklevel=3)
        return prediction

    def _plan(self, X: Any, table: Table, target: object) -> fitting.Plan:
        name = functools.partial(arguments.column_name, X, table)
        names = functools.partial(arguments.column_names, X, table)
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            from sklearn.utils import check_random_state

            seed = check_random_state(seed).randint(2**31 - 1)
        named = isinstance(target, str) and table.find(target) is None
        common: dict[str, Any] = {"alpha": self.alpha, "quality": self.quality, "seed": int(seed)}
        common["time_limit"], options = self.time_limit, self.options or {}
        return fitting.Plan(
            resolve([self.method], options, **common)[0]
            if self.image is None
            else image_spec(self.method, options, **common),
            Roles(
                target=str(target) if named else None,
                group=name(self.group),
                subject=name(self.subject),
                time=name(self.time),
                around=name(self.around),
            ),
            Limits(self.min_target, self.max_target),
            self.calibration,
            self.calibration_share,
            self.num_folds,
            *map(names, (self.drop, self.categorical, self.numeric, self.text)),
        )

    def _aligned(self, X: Any) -> Table:
        check_is_fitted(self)
        encoder = self.model_.encoder
        schema = cast(Schema, table_schema(encoder))
        return encoder.align(arguments.read_new_rows(X, schema, self.n_features_in_))


def _parameters(model: Model) -> dict[str, Any]:
    """Those that would fit the model again, with its columns by name."""
    plan, spec, roles = model.plan, model.spec, model.roles
    settings = ("calibration", "calibration_share", "num_folds", "categorical", "numeric", "text")
    return {
        **{name: getattr(spec, name) for name in ("method", "alpha", "quality", "time_limit")},
        **{name: getattr(plan, name) for name in settings},
        **{name: getattr(roles, name) for name in ("group", "subject", "time", "around")},
        "drop": (*roles.ids, *plan.drop),
        "min_target": plan.limits.low,
        "max_target": plan.limits.high,
        "options": dict(spec.options) or None,
        "random_state": spec.seed,
    }


def _as_given(model: Model) -> dict[str, Any]:
    """The parameters of a fit from Python, as the user wrote them."""
    given = ast.literal_eval(str(model.extras.get(_PARAMETERS, {}).get("literal", "{}")))
    if not isinstance(given.get("group"), int):  # `piven calibrate` may have named another.
        given.pop("group", None)
    return given


def _is_literal(value: Any) -> bool:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True


def _check_type(name: str, value: Any, kind: Any, words: str) -> None:
    if not isinstance(value, kind):
        raise UserError(f"{name} must be {words}, not a {type(value).__name__}.")


def _tips(model: Model, held_out: HeldOut | None) -> list[str]:
    if held_out is None or model.conformal.overall.falls_back(model.alpha):
        return []
    return advice(model, held_out, assess(model, held_out, explained=False))
