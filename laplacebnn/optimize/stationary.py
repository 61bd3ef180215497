"""Parameters in which a curve has no slope at the mode, such as one that enters squared and is best at 0.

The Gauss-Newton matrix has no curvature there, although E rises either way. So the search cannot tell that it has
arrived, and the standard deviation is vast. The rise of E itself supplies the missing curvature.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

from laplacebnn.curvature.structures.square_root import SquareRootCurvature
from laplacebnn.optimize.base import TOLERANCE, OptimizeResult
from laplacebnn.optimize.least_squares import THE_CURVE, as_result, point_objective
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.points import PointObjective
from laplacebnn.optimize.trust_region import LinearSystem, SearchResult, search
from laplacebnn.priors.coordinates import Coordinates
from laplacebnn.priors.product import as_product

#: The curvature is that of a parabola which rises as E does, at this many of its standard deviations.
REACH = 2.0
#: It is supplied where it narrows a coordinate, with the others held, by more than this factor.
LEAST_NARROWING = 2.0


def with_stationary_parameters(mode: OptimizeResult, objective: Objective) -> tuple[OptimizeResult, list[int]]:
    """Return a curve's mode with the curvature that such coordinates lack, and those coordinates."""
    quadratic = mode.quadratic
    if not isinstance(quadratic.curvature, SquareRootCurvature):
        return mode, []
    coordinates = as_product(quadratic.model.weight_prior).laplace
    positions = coordinates.positions
    slopes = quadratic.curvature.rows(quadratic.curvature_scale).norm(dim=0)
    slopes, values = torch.stack([slopes, quadratic.model.weights])[:, None, positions].cpu().numpy()
    suspects = are_suspects(slopes, values, coordinates)
    if not suspects.any():
        return mode, []
    points = point_objective(objective, quadratic.model)
    system = points.linearise(points.points(quadratic.model.weights[None]), THE_CURVE)
    (missing,) = missing_roots(points, system, THE_CURVE, suspects)
    if not missing.any():
        return mode, []
    result = search_with_roots(points, system.point, THE_CURVE, missing[None])
    quadratic = objective.expand(quadratic.model, points.as_tensor(points.weights(result.system.point)[0]))
    curvature = quadratic.curvature
    assert isinstance(curvature, SquareRootCurvature)
    assert quadratic.prior_expansion is not None
    by_weight = curvature.roots.new_tensor(missing) / quadratic.prior_expansion.tangent[positions].diagonal()
    roots = torch.zeros_like(curvature.roots)
    roots[0, positions, positions] = by_weight / quadratic.curvature_scale[0].sqrt()
    quadratic = replace(quadratic, curvature=curvature + SquareRootCurvature(curvature.jacobians, roots))
    return as_result(result, quadratic), np.flatnonzero(missing).tolist()


def are_suspects(slopes: ndarray, values: ndarray, coordinates: Coordinates) -> ndarray:
    """Return which coordinates [B, size] are worth the probes, given their parameters' values and slopes.

    Those are the parameters that, by their slope, the data cannot tell from 0. A simplex has none at 0.
    """
    suspects = slopes * abs(values) < 0.5
    suspects[:, coordinates.n_scalars :] = False
    return suspects


def search_with_roots(objective: PointObjective, points: ndarray, which: ndarray, missing: ndarray) -> SearchResult:
    """Search on from the points, with the `missing_roots` as further rows of each system's root."""
    rows = missing[:, None] * np.eye(missing.shape[1])

    def linearise(points: ndarray, searches: ndarray) -> LinearSystem:
        plain = objective.linearise(points, which[searches])
        return plain._replace(root=np.concatenate([plain.root, rows[searches]], 1))

    start = linearise(points, np.arange(len(points)))
    return search(linearise, start, objective.sizes(points), objective.bounds, 200, TOLERANCE / 100)


@np.errstate(all="ignore")
def missing_roots(objective: PointObjective, system: LinearSystem, which: ndarray, suspects: ndarray) -> ndarray:
    """Return the square root [B, size] of the curvature that each of the `suspects` lacks, or 0."""
    rows, columns = suspects.nonzero()
    known = system.column_norms[rows, columns]
    farthest = REACH / LEAST_NARROWING / np.maximum(known, 1e-100)
    rooms = abs(np.array(objective.bounds)[:, columns] - system.point[rows, columns])
    limits = np.array([[-1], [1]]) * np.minimum(rooms, farthest)
    both = np.tile(rows, 2)
    steps = limits.reshape(-1, 1) * np.eye(suspects.shape[1])[np.tile(columns, 2)]
    distances = abs(limits) * _share_of_rise(objective, system.take(both), which[both], steps).reshape(2, -1)
    distances = np.fmin(distances, np.inf)
    # One side may be cut short by a bound. Otherwise both must rise, or this is a plateau or a saddle.
    nearest = distances.min(0)
    widest = np.where(rooms >= nearest, distances, nearest).max(0)
    missing = np.zeros(suspects.shape)
    missing[rows, columns] = np.where(widest < np.inf, np.sqrt((REACH / widest) ** 2 - known**2), 0)
    return missing


def _share_of_rise(objective: PointObjective, system: LinearSystem, which: ndarray, steps: ndarray) -> ndarray:
    """Return the share [b] of each step at which E has steadily risen by REACH^2 / 2, or else inf."""

    def rise(shares: ndarray, index: ndarray) -> ndarray:
        """Return the rise [S, m] at `shares` [S, m] of the steps of the m probes in `index`."""
        points = (system.point[index] + shares[..., None] * steps[index]).clip(*objective.bounds)
        values = objective.values(points.reshape(-1, steps.shape[1]), np.tile(which[index], len(points)))
        return values.reshape(len(points), -1) - system.value[index]

    target = REACH**2 / 2
    found = np.full(len(steps), np.inf)
    # Far away a periodic function comes back, so one low value does not clear the coordinate.
    index = np.flatnonzero((rise(1 / np.array([[1], [3], [7]]), np.arange(len(steps))) >= target).any(0))
    if not len(index):
        return found
    near, far = np.full(len(index), -400.0), np.zeros(len(index))  # powers of 2
    for _ in range(16):
        middle = (near + far) / 2
        is_low = rise(2 ** middle[None], index)[0] < target
        near, far = np.where(is_low, middle, near), np.where(is_low, far, middle)
    inner = rise(2 ** (far - np.arange(12)[:, None]), index)
    is_steady = np.isfinite(inner).all(0) & (inner[0] >= target) & (inner[1] > 0.01) & (inner.min(0) > -1e-3)
    found[index] = np.where(is_steady, 2**far, np.inf)
    return found
