"""The range of a real target: as the user states it, or as far as the training rows show it."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.shaped import at_bounds_as_limits

#: A share or a percentage is known by this many rows, and this part of all, in the last twentieth below 1 or 100.
CROWD = (5, 0.03)


class Range(NamedTuple):
    """The `ends` [2, C] of the outputs, which may be infinite, and whether any training row `is_on` each, [2, C]."""

    ends: Tensor
    is_on: Tensor
    is_stated: bool

    @classmethod
    def of(cls, y: Targets, bounds: Any, infers: bool) -> "Range":
        """Return the range that `bounds` states or, if that is None and the fit `infers`, what the targets show."""
        ends = y.values.new_tensor([[-math.inf], [math.inf]]).repeat(1, y.shape[1])
        if bounds is not None:
            ends[:] = ends.new_tensor(read_bounds(bounds))[:, None]
        elif infers and y.sigma is None:  # a known error is added to the true value
            ends = ends.new_tensor([_shown_ends(y, column) for column in range(y.shape[1])]).T
        varies = (y.values != y.values[0]).any(0)  # limits alone would leave nothing to fit
        is_on = ((y.values == ends[:, None]) & y.is_measured).any(1) & varies
        return cls(ends, is_on, bounds is not None)

    def with_limits(self, y: Targets) -> Targets:
        return at_bounds_as_limits(y, *self.ends.where(self.is_on, math.nan))

    def __str__(self) -> str:
        parts = []
        for word, ends, is_on in zip(("at least", "at most"), self.ends, self.is_on):
            if ends.isfinite().any():
                parts.append(
                    f"{word} {', '.join(f'{end:g}' for end in ends[:6])}" + ", with a mass there" * bool(is_on.any())
                )
        return "".join(f"; {part}" for part in parts)


def read_bounds(bounds: Any) -> tuple[float, float]:
    """Return the two ends, of which a None becomes infinite."""
    ends = list(bounds.tolist() if hasattr(bounds, "tolist") else bounds) if np.iterable(bounds) else []
    if len(ends) == 2 and all(end is None or isinstance(end, numbers.Real) for end in ends):
        low, high = (float(default if end is None else end) for end, default in zip(ends, (-math.inf, math.inf)))
        if low < high:
            return low, high
    raise ValueError(f"bounds must be (low, high) with low < high, where either may be None, but it is {bounds!r}.")


def check_inside(y: Targets, bounds: Any) -> None:
    """Refuse a target that lies outside the stated `bounds`."""
    if bounds is None:
        return
    low, high = read_bounds(bounds)
    outside = (((y.values < low) | (y.values > high)) & (y.entry_weights > 0)).nonzero()
    if len(outside):
        row, column = outside[0].tolist()
        raise ValueError(
            f"y holds {y.values[row, column]:.15g} at row {row}, which is outside bounds={bounds!r}. Widen the bounds, "
            "or correct the target."
        )


def _shown_ends(y: Targets, column: int) -> tuple[float, float]:
    """Return the values that one output piles up on, or else 0 if it is never negative, and a share's upper end."""
    values, counts = y.values[y.is_measured[:, column], column].unique(return_counts=True)
    if len(values) < 2:
        return -math.inf, math.inf
    # The true value of a limit may lie beyond all the others.
    is_open = [
        limits is not None and bool(limits.expand(y.shape)[:, column].any())
        for limits in (y.left_censored, y.right_censored)
    ]
    low = float(values[0]) if _is_pile(*counts[:2]) else 0.0 if (y.values[:, column] >= 0).all() else -math.inf
    high = float(values[-1]) if _is_pile(*counts[-2:].flip(0)) else math.inf
    for top in (1.0, 100.0):
        is_crowded = counts[values > 0.95 * top].sum() >= max(CROWD[0], CROWD[1] * counts.sum())
        if is_crowded and 0 <= values[0] < 0.9 * top and values[-1] <= top:
            high = min(high, top)
    return -math.inf if is_open[0] and low != 0 else low, math.inf if is_open[1] else high


def _is_pile(on_end: Tensor, beside: Tensor) -> bool:
    """Return whether more rows have the extreme value than the next, by two standard errors."""
    return bool(on_end - beside > 2 * (on_end + beside).sqrt())
