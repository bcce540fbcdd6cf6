"""The one type that metrics, calibration, forests and output share."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Interval(NamedTuple):
    """A lower bound, an upper bound and a point for each row. A pytree.

    The three are NumPy or JAX arrays of one shape: [n], or [members, n] before aggregation.
    """

    lower: Any
    upper: Any
    point: Any

    @property
    def width(self) -> Any:
        """Upper less lower; negative where the bounds have crossed."""
        return self.upper - self.lower

    def map(self, function: Callable[[Any], Any]) -> "Interval":
        """Applies `function` to each array, as in `interval.map(lambda a: a[rows])`."""
        return Interval(function(self.lower), function(self.upper), function(self.point))
