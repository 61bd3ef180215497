"""The coordinates in which named parameters have no bounds, or only those of flat priors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from laplacebnn.priors.named import NamedPrior
from laplacebnn.priors.support import Support


def _constraint(low: float, high: float) -> Any:
    if low == -math.inf:
        return None if high == math.inf else constraints.less_than(high)
    return constraints.greater_than(low) if high == math.inf else constraints.interval(low, high)


class Coordinates:
    """A map from points [S, size] to the named parameters' values [S, K], as `torch.distributions.biject_to` gives it.

    Parameters
    ----------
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
        ranges: list[tuple[float, float]] = []
        remaining: list[tuple[float, float]] = []
        scalars: list[int] = []
        simplexes = []
        whole = (-math.inf, math.inf)
        count = 0
        for prior in priors:
            entries = list(range(count, count + prior.shape.numel()))
            count += len(entries)
            if prior.on_simplex:
                simplexes.append((entries, Support(constraints.simplex, len(entries))))
                continue
            own = list(zip(prior.low.flatten().tolist(), prior.high.flatten().tolist()))
            stays = prior.distribution is None and not maps_bounds
            ranges += [whole] * len(own) if stays else own
            remaining += own if stays else [whole] * len(own)
            scalars += entries
        # One `Support` for each range keeps the coordinates in an order that is known here.
        by_range: dict[tuple[float, float], list[int]] = {}
        for entry, ends in zip(scalars, ranges):
            by_range.setdefault(ends, []).append(entry)
        self._blocks = [(own, Support(_constraint(*ends), len(own))) for ends, own in by_range.items()] + simplexes
        self.is_identity = all(support.is_unconstrained for _, support in self._blocks)
        self.n_scalars = len(scalars)
        like = priors[0].low
        positions = [entry for entries, support in self._blocks for entry in entries[: support.size]]
        mapped = [not support.is_unconstrained for _, support in self._blocks for _ in range(support.size)]
        bounds = dict(zip(scalars, remaining))
        self.size = len(positions)
        self.positions = like.new_tensor(positions, dtype=torch.int64)
        self.is_mapped = like.new_tensor(mapped, dtype=torch.bool)
        self.low, self.high = like.new_tensor([bounds.get(entry, whole) for entry in positions]).T
        in_blocks = [entry for entries, _ in self._blocks for entry in entries]
        self._inverse_order = self.positions.new_tensor(in_blocks).argsort()

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values [S, K] of points [S, size], and the map's log determinant [S]."""
        if self.is_identity:
            return points, points.new_zeros(len(points))
        pieces = points.split([support.size for _, support in self._blocks], 1)
        values, log_dets = zip(*(support.constrain(piece) for (_, support), piece in zip(self._blocks, pieces)))
        return torch.cat(values, 1)[:, self._inverse_order], sum(log_dets[1:], log_dets[0])

    def unconstrain(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points of values [S, K], and whether each [S] is within every range."""
        points = values
        inside = torch.ones(len(values), dtype=torch.bool, device=values.device)
        if not self.is_identity:
            pieces, insides = zip(*(support.unconstrain(values[:, entries]) for entries, support in self._blocks))
            points = torch.cat(pieces, 1)
            inside = torch.stack(insides).all(0)
        return points, inside & ((self.low <= points) & (points <= self.high)).all(1)
