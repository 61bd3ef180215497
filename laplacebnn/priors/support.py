"""The map between a density's own coordinates (values) and those that the methods move in (points)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.distributions.constraints import Constraint

from laplacebnn.core.torch_compat import has_bijection


class Range(NamedTuple):
    """The whole numbers that a discrete coordinate can take, from `low` to `high`, which may be infinite."""

    low: int
    high: float


class _Block(NamedTuple):
    """The continuous coordinates that share one constraint. They take up `size` entries of a point."""

    coordinates: list[int]
    constraint: Constraint
    transform: Transform
    size: int


class BlockMap:
    """The map from unconstrained points to values whose coordinates each have a constraint.

    A point holds `n_continuous` unconstrained reals, and then one discrete coordinate for each of `ranges`.

    Parameters
    ----------
    groups : sequence of (constraint, list of int)
        Each constraint with the coordinates of a value that it governs. Every coordinate is in one of them.

    Attributes
    ----------
    order : list of int
        The coordinate of a value that each entry of a point stands for. A simplex has no entry for its last.
    dim, size : int
        The lengths of a value and of a point. They differ on a simplex.
    is_unconstrained : bool
        Whether every coordinate is a free real number, so that the map is the identity.
    """

    def __init__(self, groups: Sequence[tuple[Constraint, list[int]]]) -> None:
        self.ranges: list[Range] = []
        self._blocks: list[_Block] = []
        self._discrete: list[int] = []
        for constraint, coordinates in groups:
            if constraint.is_discrete:
                self.ranges += _discrete_ranges(constraint, len(coordinates))
                self._discrete += coordinates
            else:
                self._blocks.append(_continuous_block(constraint, coordinates))
        self.n_continuous = sum(block.size for block in self._blocks)
        self.size = self.n_continuous + len(self.ranges)
        self.is_unconstrained = all(constraint is constraints.real for constraint, _ in groups)
        self.order = [own for block in self._blocks for own in block.coordinates[: block.size]] + self._discrete
        by_block = [own for block in self._blocks for own in block.coordinates] + self._discrete
        self.dim = len(by_block)
        # Where each of the density's coordinates stands, when they are listed block by block.
        self._positions = sorted(range(self.dim), key=by_block.__getitem__)

    def point_indices(self, coordinate: int) -> Sequence[int]:
        """Return the entries of a point on which this coordinate of the value depends."""
        if self.size == self.dim:
            return [self._positions[coordinate]]
        return range(self.size)

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values [S, dim] of points [S, size], and the log determinant of the map [S]."""
        log_det = points.new_zeros(len(points))
        if self.is_unconstrained:
            return points, log_det
        *continuous, discrete = points.split([block.size for block in self._blocks] + [len(self.ranges)], 1)
        parts = []
        for block, unconstrained in zip(self._blocks, continuous):
            constrained = block.transform(unconstrained)
            log_jacobian = block.transform.log_abs_det_jacobian(unconstrained, constrained)
            log_det = log_det + log_jacobian.reshape(len(points), -1).sum(1)
            parts.append(constrained)
        return torch.cat([*parts, discrete], 1)[:, self._positions], log_det

    def unconstrain(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points of values [S, dim], and whether each value [S] is inside the support.

        A value outside the support gives the origin.
        """
        discrete = values[:, self._discrete]
        low, high = values.new_tensor(self.ranges).reshape(-1, 2).T
        inside = ((discrete == discrete.round()) & (low <= discrete) & (discrete <= high)).all(1)
        parts = []
        for block in self._blocks:
            constrained = values[:, block.coordinates]
            unconstrained = block.transform.inv(constrained)
            allowed = block.constraint.check(constrained).reshape(len(values), -1)
            inside = inside & allowed.all(1) & unconstrained.isfinite().all(1)
            parts.append(unconstrained)
        points = torch.cat([*parts, discrete], 1)
        return points.where(inside[:, None], self.origin(values)), inside

    def origin(self, like: Tensor) -> Tensor:
        """Return the point [size] whose continuous entries are 0 and whose discrete ones are at their lowest."""
        lowest = like.new_tensor([span.low for span in self.ranges])
        return torch.cat([like.new_zeros(self.n_continuous), lowest])


class Support(BlockMap):
    """The set on which a density in `dim` dimensions lives: one constraint of torch's, or one for each coordinate."""

    def __init__(self, support: Any, dim: int) -> None:
        super().__init__(_group_by_constraint(support, dim))


def _or_real(constraint: Constraint | None) -> Constraint:
    """Return `constraints.real` itself for None and for a copy of it, such as a pickle makes."""
    if constraint is None or type(constraint) is type(constraints.real):
        return constraints.real
    return constraint


def _group_by_constraint(support: Any, dim: int) -> list[tuple[Constraint, list[int]]]:
    """Check the user's `support`, and return the coordinates under each of its constraints."""
    if support is None or isinstance(support, Constraint):
        return [(_or_real(support), list(range(dim)))]
    if not isinstance(support, Sequence) or not all(item is None or isinstance(item, Constraint) for item in support):
        raise TypeError("support must be one of torch.distributions.constraints, or a list with one per coordinate.")
    if len(support) != dim:
        raise ValueError(f"support has {len(support)} constraints, but dim is {dim}. Give one, or one per coordinate.")
    groups: dict[Constraint, list[int]] = {}
    for coordinate, constraint in enumerate(support):
        if constraint is not None and constraint.event_dim:
            raise ValueError(f"The support {constraint} ties coordinates together, so it must be the only one given.")
        groups.setdefault(_or_real(constraint), []).append(coordinate)
    return list(groups.items())


def _continuous_block(constraint: Constraint, coordinates: list[int]) -> _Block:
    if constraint.event_dim > 1 or not has_bijection(constraint):
        raise ValueError(f"The support {constraint} is not a range of numbers or a simplex. Reparameterise it.")
    transform = biject_to(constraint)
    # For a range with bounds, `inverse_shape` would import sympy, which takes half a second.
    (size,) = transform.inverse_shape((len(coordinates),)) if constraint.event_dim else (len(coordinates),)
    return _Block(coordinates, constraint, transform, size)


def _discrete_ranges(constraint: Any, count: int) -> list[Range]:
    """Return the range of each of the `count` coordinates under a discrete constraint."""
    constraint = getattr(constraint, "base_constraint", constraint)
    if type(constraint) is type(constraints.boolean):
        return [Range(0, 1)] * count
    if not hasattr(constraint, "lower_bound"):
        raise ValueError(f"The discrete support {constraint} is not offered. Use boolean, or integers from a bound up.")
    lows = torch.as_tensor(constraint.lower_bound, device="cpu").expand(count)
    highs = torch.as_tensor(getattr(constraint, "upper_bound", math.inf), device="cpu").expand(count)
    return [Range(int(low), float(high)) for low, high in zip(lows.tolist(), highs.tolist())]
