"""The checks of weights that need all the rows."""

import math
from dataclasses import dataclass

from laplacebnn.core.errors import warn
from laplacebnn.data.targets import Targets

ALL_ZERO = "weight is 0 for every target, from row 0 on, so there is nothing to fit. Give some a positive weight."


@dataclass
class WeightTally:
    """The sum of the rows' weights, and the number of rows whose weight is not 0."""

    total: float = 0.0
    rows: int = 0

    def add(self, y: Targets) -> None:
        if y.weight is None:
            self.total += len(y)
            self.rows += len(y)
            return
        weights = y.row_weights
        self.total += float(weights.sum())
        self.rows += int(weights.count_nonzero())

    def check(self, are_frequencies: bool) -> None:
        """Refuse weights that are all 0. If they count as rows, refuse normalised ones and warn of other small ones."""
        if not self.rows:
            raise ValueError(ALL_ZERO)
        if not are_frequencies or self.total >= self.rows / 4:
            return
        message = (
            f"The weights of {self.rows:,} rows add up to {self.total:.3g}. A weight is a frequency, so they count "
            "as that many rows, which widens the error bars. Scale them to a mean of 1 or, if they are "
            "1 / variance, pass the standard deviations as sigma."
        )
        if math.isclose(self.total, 1, rel_tol=1e-3):
            raise ValueError(message)
        warn(message)
