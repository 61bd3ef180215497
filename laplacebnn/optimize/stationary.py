"""Parameters in which a curve has no slope at the mode, such as one that enters squared and is best at 0.

The Gauss-Newton matrix has no curvature there, although E rises either way. So the search cannot tell that it has
arrived, and the standard deviation is vast. The rise of E itself supplies the missing curvature.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

from laplacebnn.curvature.structures.square_root import SquareRootCurvature
from laplacebnn.optimize.base import TOLERANCE, OptimizeResult
from laplacebnn.optimize.least_squares import LinearSystem, PointObjective, search
from laplacebnn.optimize.objective import Objective

#: The curvature is that of a parabola which rises as E does, at this many of its standard deviations.
REACH = 2.0
#: It is supplied where it narrows a coordinate, with the others held, by more than this factor.
LEAST_NARROWING = 2.0


def with_stationary_parameters(mode: OptimizeResult, objective: Objective) -> tuple[OptimizeResult, list[int]]:
    """Return a curve's mode with the curvature that such coordinates lack, and those coordinates."""
    quadratic = mode.quadratic
    if not isinstance(quadratic.curvature, SquareRootCurvature):
        return mode, []
    points = PointObjective(objective, quadratic.model)
    positions = points.coordinates.positions
    slopes = quadratic.curvature.rows(quadratic.curvature_scale)[:, positions].norm(dim=0).cpu().numpy()
    # Only a parameter that, by its slope, the data cannot tell from 0 is worth the probes. A simplex has none at 0.
    sizes = quadratic.model.weights[positions].abs().cpu().numpy()
    suspects = np.flatnonzero((slopes * sizes < 0.5)[: points.coordinates.n_scalars])
    if not len(suspects):
        return mode, []
    system = points.linearise(points.start)
    missing = np.zeros_like(slopes)
    missing[suspects] = [_missing_root(points, system, index) for index in suspects.tolist()]
    if not missing.any():
        return mode, []

    def linearise(point: ndarray) -> LinearSystem:
        plain = points.linearise(point)
        return plain._replace(root=np.concatenate([plain.root, np.diag(missing)]))

    system, remaining, _ = search(linearise, linearise(points.start), points.sizes, points.bounds, 200, TOLERANCE / 100)
    quadratic = objective.expand(quadratic.model, points.weights(system.point))
    curvature = quadratic.curvature
    assert isinstance(curvature, SquareRootCurvature)
    assert quadratic.prior_expansion is not None
    by_weight = curvature.roots.new_tensor(missing) / quadratic.prior_expansion.tangent[positions].diagonal()
    roots = torch.zeros_like(curvature.roots)
    roots[0, positions, positions] = by_weight / quadratic.curvature_scale[0].sqrt()
    quadratic = replace(quadratic, curvature=curvature + SquareRootCurvature(curvature.jacobians, roots))
    converged = remaining < max(TOLERANCE, system.rounding)
    result = OptimizeResult(quadratic, converged, float(np.linalg.norm(system.gradient)), remaining)
    return result, np.flatnonzero(missing).tolist()


def _missing_root(points: PointObjective, system: LinearSystem, index: int) -> float:
    """Return the square root of the curvature that a coordinate lacks, or 0."""
    known = float(np.linalg.norm(system.root[:, index]))
    farthest = REACH / LEAST_NARROWING / max(known, 1e-100)
    distances = []
    for sign, bound in zip((-1, 1), points.bounds):
        room = abs(bound[index] - system.point[index])
        distances.append((room, _distance_of_rise(points, system, index, sign * min(room, farthest))))
    # One side may be cut short by a bound. Otherwise both must rise, or this is a plateau or a saddle.
    nearest = min(distance for _, distance in distances)
    widest = max(distance for room, distance in distances if room >= nearest) if nearest < math.inf else math.inf
    return math.sqrt((REACH / widest) ** 2 - known**2) if widest < math.inf else 0.0


def _distance_of_rise(points: PointObjective, system: LinearSystem, index: int, limit: float) -> float:
    """Return the distance, within the step `limit`, at which E has steadily risen by REACH^2 / 2, or else inf."""

    def rise(step: float) -> float:
        point = system.point.copy()
        point[index] += step
        return points.value(point.clip(*points.bounds)) - system.value

    target = REACH**2 / 2
    # Far away a periodic function comes back, so one low value does not clear the coordinate.
    if all(rise(limit / divisor) < target for divisor in (1, 3, 7)):
        return math.inf
    near, far = -400.0, 0.0  # powers of 2
    for _ in range(16):
        middle = (near + far) / 2
        near, far = (middle, far) if rise(limit * 2**middle) < target else (near, middle)
    step = limit * 2**far
    inner = np.array([rise(step / 2**power) for power in range(12)])
    is_steady = np.isfinite(inner).all() and inner[0] >= target and inner[1] > 0.01 and inner.min() > -1e-3
    return abs(step) if is_steady else math.inf
