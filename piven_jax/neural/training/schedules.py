"""When the learning rate falls. It ignores the number of epochs, so a run can be extended."""

import dataclasses
from typing import NamedTuple

import numpy as np

from piven_jax.core.errors import UserError, check_at_least, unknown

_KINDS = ("step", "plateau", "annealed")
_WARM_UP = 0.05  # of an annealed schedule


class Rates(NamedTuple):
    """By member: its learning rate, and the epochs that count towards the next fall."""

    rate: np.ndarray
    waited: np.ndarray


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The rate is multiplied by `factor` after so many `epochs`.

    Attributes:
      kind: "step" counts every epoch; "plateau" only those in a row with no new lowest
        validation loss; "annealed" warms up, gets there along half a cosine, and stays.
    """

    kind: str = "step"
    epochs: int = 30
    factor: float = 0.1

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise unknown("schedule.kind", self.kind, _KINDS)
        check_at_least("schedule.epochs", self.epochs)
        if not 0 < self.factor <= 1:
            raise UserError(f"schedule.factor must be above 0 and at most 1, not {self.factor}.")

    def during_epoch(self, rates: Rates, share: float) -> np.ndarray:
        """Each member's rate for the step that ends this share of an epoch."""
        if self.kind != "annealed":
            return rates.rate
        # Adam's first steps are all of full size, and would wreck pretrained weights.
        warmth = np.minimum((rates.waited + share) / (_WARM_UP * self.epochs), 1)
        return warmth * self._annealed(rates, share)

    def after_epoch(self, rates: Rates, improved: np.ndarray) -> Rates:
        """The next epoch's rates, given which members reached a new lowest validation loss."""
        if self.kind == "annealed":
            return Rates(self._annealed(rates, 1), rates.waited + 1)
        waited = np.where(improved & (self.kind == "plateau"), 0, rates.waited + 1)
        falls = waited >= self.epochs
        rate = np.where(falls, rates.rate * self.factor, rates.rate)
        return Rates(rate, np.where(falls, 0, waited))

    def _annealed(self, rates: Rates, share: float) -> np.ndarray:
        angles = np.pi * np.minimum([rates.waited, rates.waited + share], self.epochs) / self.epochs
        before, after = self.factor + (1 - self.factor) * (1 + np.cos(angles)) / 2
        return rates.rate * after / before
