"""Everything that the user may choose about a fit. A model keeps it."""

import dataclasses
from collections.abc import Sequence

from piven_jax.core.errors import UserError, check_at_least, unknown
from piven_jax.learners.contract import Spec
from piven_jax.model.roles import Limits, Roles

CALIBRATIONS = ("auto", "cross", "split", "none")
MAX_FOLDS = 100


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that the user may choose about a fit.

    Attributes:
      spec: from `registry.resolve`, which checks it.
      calibration: one of `CALIBRATIONS`. "auto" is "cross", unless the learner prefers "split".
      calibration_share: of the rows, that "split" holds out.
      num_folds: None leaves it to the method.
      drop, categorical, numeric, text: columns whose treatment the user sets.
    """

    spec: Spec = dataclasses.field(default_factory=Spec)
    roles: Roles = dataclasses.field(default_factory=Roles)
    limits: Limits = dataclasses.field(default_factory=Limits)
    calibration: str = "auto"
    calibration_share: float = 0.2
    num_folds: int | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    text: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.calibration not in CALIBRATIONS:
            raise unknown("calibration", self.calibration, CALIBRATIONS)
        if not 0 < self.calibration_share < 1:
            raise UserError(
                f"calibration_share must lie between 0 and 1, not {self.calibration_share}."
            )
        if self.num_folds is not None:
            check_at_least("num_folds", self.num_folds, 2)
            if self.num_folds > MAX_FOLDS:
                raise UserError(f"num_folds must be at most {MAX_FOLDS}, not {self.num_folds}.")
