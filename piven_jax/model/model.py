"""The model behind the estimator, the commands and the experiments."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from piven_jax import metrics
from piven_jax.calibration.batches import Conditions
from piven_jax.calibration.chain import Chain
from piven_jax.calibration.default_chain import default_chain
from piven_jax.calibration.steps.conformalise import Conformalise
from piven_jax.calibration.steps.learn_support import LearnSupport
from piven_jax.core.arrays import Arrays
from piven_jax.core.errors import UserError, alpha_doubts
from piven_jax.core.forecasts import Forecast, concatenate
from piven_jax.core.intervals import Interval, ordered
from piven_jax.core.support import Support
from piven_jax.data.tables.cells import GAP_WORDS
from piven_jax.data.tables.schema import Encoded, join_flags
from piven_jax.data.tables.table import Table
from piven_jax.data.tables.targets import censoring, target_values
from piven_jax.learners.contract import Predictor, Spec, TextPredictor
from piven_jax.learners.registry import get_learner
from piven_jax.model.encoders import Encoder, identifying, schema_of
from piven_jax.model.plan import Plan
from piven_jax.model.roles import Limits, Roles
from piven_jax.model.row_diagnostics import Diagnostics, diagnose, pooled
from piven_jax.model.structure import Structure
from piven_jax.model.training_hashes import TrainingHashes
from piven_jax.model.updates.update_log import UpdateLog
from piven_jax.validation.hashes import hash_labels, hash_rows

_CHUNK_ROWS = 65_536
_GAP_SPELLINGS = hash_labels(["", *GAP_WORDS])


class Prediction(NamedTuple):
    """Intervals for new rows.

    Attributes:
      table: the rows, under the training table's names.
      targets: NaN where unknown; None if the rows have no such column.
      flags: bool [n] under the name of each flag that some row has.
      notes, warnings: what the user should be told about the rows as a whole.
      num_trained: how many of them were trained on.
    """

    table: Table
    interval: Interval
    alpha: float
    targets: np.ndarray | None
    flags: dict[str, np.ndarray]
    notes: tuple[str, ...]
    forecast: Forecast
    warnings: tuple[str, ...] = ()
    num_trained: int = 0

    def frame(self) -> pd.DataFrame:
        """The columns lower, point, upper, alpha and flags."""
        lower, upper, point = self.interval
        columns = {"lower": lower, "point": point, "upper": upper, "alpha": self.alpha}
        return pd.DataFrame(columns | {"flags": join_flags(self.flags, len(point))})


class History(NamedTuple):
    """The rows that a model has met.

    Attributes:
      calibrated_by: "cross", "split", "later", "online" after an update, or "none".
      doubts: why its quantiles and one-sided bounds may not hold, until it is calibrated again.
    """

    training: TrainingHashes = TrainingHashes()
    updates: UpdateLog = UpdateLog()
    calibrated_by: str = "none"
    doubts: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A row goes through the encoder, the predictor and the calibrator. `fitting` makes one.

    Attributes:
      structure: tells the calibrator what is new in a row.
      extras: summaries for reasons and totals, by name.
    """

    plan: Plan
    encoder: Encoder
    predictor: Predictor
    calibrator: Chain
    structure: Structure = dataclasses.field(default_factory=Structure)
    history: History = dataclasses.field(default_factory=History)
    extras: Mapping[str, Arrays] = dataclasses.field(default_factory=dict)

    @property
    def spec(self) -> Spec:
        """What was fitted."""
        return self.plan.spec

    @property
    def roles(self) -> Roles:
        """The columns that have a job."""
        return self.plan.roles

    @property
    def limits(self) -> Limits:
        """The user's limits for the target."""
        return self.plan.limits

    @property
    def alpha(self) -> float:
        """The miss rate that it was trained for, and gives unless asked for another."""
        return self.spec.alpha

    @property
    def calibrated_by(self) -> str:
        """See `History`."""
        return self.history.calibrated_by

    @property
    def conformal(self) -> Conformalise:
        """The step that holds the calibration rows' scores."""
        return self.calibrator.step(Conformalise)

    def with_roles(self, **roles: Any) -> "Model":
        """A copy in which these fields of `roles` differ."""
        plan = dataclasses.replace(self.plan, roles=dataclasses.replace(self.roles, **roles))
        return dataclasses.replace(self, plan=plan)

    def with_censoring(
        self, table: Table, targets: np.ndarray, sides: np.ndarray | None
    ) -> "Model":
        """A copy whose bounds open past the limits of targets such as "<8".

        Args:
          sides: see `Support.censored`. By default they are read from the table's target, if any.
        """
        if sides is None and self.roles.target and table.find(self.roles.target) is not None:
            sides = censoring(table, self.roles.target)
        step = self.calibrator.step(LearnSupport)
        step = dataclasses.replace(step, support=step.support.censored(targets, sides))
        return dataclasses.replace(self, calibrator=self.calibrator.replacing(step))

    def forecast(self, data: Any, encoded: Encoded | None = None) -> Forecast:
        """The calibrated forecast for a `Table`, a data frame or an array."""
        table = self.encoder.align(data)
        encoded = encoded or self.encoder.encode(table)
        return self.calibrated(table, self.uncalibrated(table, encoded), encoded)

    def uncalibrated(self, table: Table, encoded: Encoded | None = None) -> Forecast:
        """The learner's forecast of aligned rows."""
        inputs = self.structure.with_clocks_stopped((encoded or self.encoder.encode(table)).inputs)
        chunks = (slice(start, start + _CHUNK_ROWS) for start in range(0, len(inputs), _CHUNK_ROWS))
        forecast = concatenate([self.predictor.predict(inputs.take(rows)) for rows in chunks])
        values = forecast.quantile_function.values
        if not (finite := np.isfinite(values).all(axis=1) & np.isfinite(forecast.point)).all():
            raise UserError(
                f"{table.where(int(finite.argmin()))}: the model gives no finite bounds. "
                "Check the row for extreme values."
            )
        return around(forecast, self.roles.own_points(table))

    def calibrated(self, table: Table, raw: Forecast, encoded: Encoded | None = None) -> Forecast:
        """The `uncalibrated` forecast of `table`, after the calibrator's steps."""
        if self.calibrated_by != "none":
            raw = self.calibrator.apply(raw, self.conditions(table, encoded))
        return self.limited(raw)

    def conditions(self, table: Table, encoded: Encoded | None = None) -> Conditions:
        """What the calibrator is told of aligned rows."""
        found = Conditions()
        if (schema := schema_of(self.encoder)) is not None:
            encoded = self._with_new_words(encoded or self.encoder.encode(table))
            found = self.structure.conditions(table, encoded, schema)
        if (labels := self.roles.groups(table)) is None:
            return found
        groups = hash_labels(labels)
        # A group that a file spells "NA" is a gap once pandas has read it, and the reverse.
        if len(known := [it for it in _GAP_SPELLINGS if it in self.conformal.by_group]) == 1:
            groups = np.where(np.isin(groups, _GAP_SPELLINGS), known[0], groups)
        return found._replace(groups=groups)

    def limited(self, forecast: Forecast) -> Forecast:
        """Within the user's limits, which hold for their own points and without calibration too."""
        limits = self.limits.low, self.limits.high
        point = Support().within(*limits).clip(forecast.point)
        return dataclasses.replace(forecast, point=point, support=forecast.support.within(*limits))

    def bounds(self, forecast: Forecast, alpha: float, side: str = "both") -> Interval:
        """The interval that users get: within the limits, and uncrossed even if uncalibrated."""
        interval = self.limited(forecast).interval(alpha, side)
        return interval if forecast.is_calibrated or side != "both" else ordered(interval)

    def points(self, data: Any, encoded: Encoded | None = None) -> np.ndarray:
        """The points alone. They need no group, unless an update has moved each group's own."""
        model = self if self.calibrated_by == "online" else self.with_roles(group=None)
        return model.forecast(data, encoded).point

    def predict(
        self,
        data: Any,
        alpha: float | None = None,
        max_width: float | None = None,
        side: str = "both",
        *,
        is_whole: bool = True,
    ) -> Prediction:
        """Intervals and flags for a `Table`, a data frame or an array.

        Args:
          alpha: any miss rate that the calibration has enough rows for.
          max_width: wider intervals are flagged.
          side: see `Forecast.interval`.
          is_whole: false for a chunk, which gets no note on what most rows are like.
        """
        alpha = self.alpha if alpha is None else alpha
        if self.calibrated_by not in ("none", "online"):
            self.conformal.overall.conformal_quantile(alpha)  # Refuses a level before the work.
        if max_width is not None and not max_width > 0:
            raise UserError(f"max_width must be above 0, in the target's units, not {max_width}.")
        table = self.encoder.align(data)
        encoded = self.encoder.encode(table)
        forecast = self.forecast(table, encoded)
        interval = self.bounds(forecast, alpha, side)
        flags, notes, warnings = self.diagnostics(table, encoded, forecast, alpha, is_whole)
        if max_width is not None:
            flags["too_wide"] = interval.width > max_width
        targets, trained, training = None, 0, self.history.training
        if self.roles.target is not None and table.find(self.roles.target) is not None:
            targets = target_values(table, self.roles.target)
            flags["target_outside"] = ~metrics.captured(interval, targets) & ~np.isnan(targets)
            hashes = hash_rows(identifying(self.encoder, encoded.exact), targets)
            trained = int(np.isin(hashes, training.rows).sum())
            notes += training.notes(trained, len(table)) if is_whole else ()
        flags = {name: rows for name, rows in flags.items() if rows.any()}
        warnings += (*alpha_doubts(alpha), *(self.history.doubts if side != "both" else ()))
        return Prediction(
            table, interval, alpha, targets, flags, notes, forecast, warnings, trained
        )

    def diagnostics(
        self,
        table: Table,
        encoded: Encoded,
        forecast: Forecast | None = None,
        alpha: float | None = None,
        is_whole: bool = True,
    ) -> Diagnostics:
        """On aligned rows, and with their calibrated forecast, on their groups at this level."""
        falls_back = None
        if forecast is not None and forecast.groups is not None:
            by_group = [scores.falls_back(alpha or self.alpha) for scores in forecast.scores]
            falls_back = np.array(by_group)[forecast.groups]
        latest = self.history.updates.latest_dates
        found = diagnose(table, self._with_new_words(encoded), self.encoder, latest, falls_back)
        return pooled(found, len(table), encoded.absent) if is_whole else found

    def _with_new_words(self, encoded: Encoded) -> Encoded:
        """With a flag on texts that are new to the learner, since the encoder keeps no words."""
        schema = schema_of(self.encoder)
        if schema is None or not schema.text_names:
            return encoded
        reader = cast(TextPredictor, self.predictor)
        found = {
            f"unseen_text:{name}": reader.has_new_words(encoded.texts, column)
            for column, name in enumerate(schema.text_names)
        }
        return encoded._replace(flags=encoded.flags | found)

    def __getstate__(self) -> dict[str, Any]:
        # joblib pickles estimators between processes, and a method's functions do not pickle.
        return vars(self) | {"predictor": self.predictor.to_arrays()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec = state["plan"].spec
        predictor = get_learner(spec.method, spec.inputs).load(spec, state["predictor"])
        vars(self).update(state, predictor=predictor)


def uncalibrated_model(
    plan: Plan, encoder: Encoder, predictor: Predictor, floor: float, support: Support | None = None
) -> Model:
    """A fitted learner whose calibrator has seen no row. For the last two, see `LearnSupport`."""
    support = (support or Support()).within(plan.limits.low, plan.limits.high)
    calibrator = default_chain(support, floor, owns_point=plan.roles.around is None)
    return Model(plan, encoder, predictor, calibrator)


def around(errors: Forecast, centres: np.ndarray | None) -> Forecast:
    """The forecast of the target, from that of the errors of the user's own points, if any."""
    if centres is None:
        return errors
    return errors.with_values(centres, errors.quantile_function.values + centres[:, None])
