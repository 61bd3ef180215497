"""The coordinates in which named parameters have no bounds, or only those of flat priors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from laplacebnn.priors.named import NamedPrior
from laplacebnn.priors.support import BlockMap
from laplacebnn.priors.wide_interval import WIDE_BELOW, WideInterval


def _constraint(low: float, high: float) -> Any:
    if low == -math.inf:
        return constraints.real if high == math.inf else constraints.less_than(high)
    if high == math.inf:
        return constraints.greater_than(low)
    return WideInterval(low, high) if low < WIDE_BELOW and high > 0 else constraints.interval(low, high)


class Coordinates(BlockMap):
    """A map from points [S, size] to the named parameters' values [S, K], as `torch.distributions.biject_to` gives it.

    Parameters
    ----------
    priors : sequence of NamedPrior
    maps_bounds : bool
        Whether a flat prior's bounds are mapped away too. If not, its values are their own coordinates.

    Attributes
    ----------
    low, high : Tensor [size]
        The bounds that remain on the points.
    positions : Tensor [size]
        The value that each coordinate stands for. A simplex has none for its last.
    is_mapped : Tensor [size]
        Whether a coordinate differs from its value.
    """

    def __init__(self, priors: Sequence[NamedPrior], maps_bounds: bool) -> None:
        whole = (-math.inf, math.inf)
        # Each entry's range is either mapped away, or kept as bounds on its coordinate.
        by_mapped_range: dict[tuple[float, float], list[int]] = {}
        kept_ranges = {}
        simplexes = []
        count = 0
        for prior in priors:
            entries = list(range(count, count + prior.shape.numel()))
            count += len(entries)
            if prior.on_simplex:
                simplexes.append((constraints.simplex, entries))
                continue
            stays = prior.distribution is None and not maps_bounds
            for entry, ends in zip(entries, zip(prior.low.flatten().tolist(), prior.high.flatten().tolist())):
                by_mapped_range.setdefault(whole if stays else ends, []).append(entry)
                kept_ranges[entry] = ends if stays else whole
        super().__init__([(_constraint(*ends), entries) for ends, entries in by_mapped_range.items()] + simplexes)
        self.is_identity = self.is_unconstrained
        self.n_scalars = len(kept_ranges)
        like = priors[0].low
        unmapped = set(by_mapped_range.get(whole, ()))
        self.positions = like.new_tensor(self.order, dtype=torch.int64)
        self.is_mapped = like.new_tensor([entry not in unmapped for entry in self.order], dtype=torch.bool)
        self.low, self.high = like.new_tensor([kept_ranges.get(entry, whole) for entry in self.order]).T

    def unconstrain(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points of values [S, K], and whether each [S] is within every range."""
        points, inside = (values, True) if self.is_identity else super().unconstrain(values)
        return points, ((self.low <= points) & (points <= self.high)).all(1) & inside
