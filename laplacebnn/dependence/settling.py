"""Levenberg-Marquardt searches of all the groups at once, each with its own damping."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from laplacebnn.dependence.blocks import dots, inverse_and_log_det, stiffened, times

#: A group has settled once a step would gain less than this many nats. What is left is allowed for, to second order.
SETTLED = 1e-11
MOST_STEPS = 100


class Systems(NamedTuple):
    """Each group's error [G], its gradient [G, k] and its Gauss-Newton curvature [G, k, k]."""

    errors: ndarray
    gradient: ndarray
    curvature: ndarray


def is_held(points: ndarray, gradient: ndarray, low: ndarray, high: ndarray) -> ndarray:
    """Return whether each coordinate [G, k] lies on a bound that its gradient pushes it against."""
    return points == np.where(gradient > 0, low, high)


def settle(expand: Callable[[ndarray], Systems], points: ndarray, low: ndarray, high: ndarray) -> ndarray:
    """Return the minimum [G, k] of each group's error, from these `points` and between the bounds [k]."""
    points = points.copy(order="F")
    errors, gradient, curvature = expand(points)
    damping = np.zeros(len(points))
    for _ in range(MOST_STEPS):
        held = is_held(points, gradient, low, high)
        damped = stiffened(curvature, damping[:, None] + 1e30 * held)
        steps = -times(inverse_and_log_det(damped)[0], gradient) * ~held
        predicted = -dots(gradient + times(curvature, steps) / 2, steps)
        moves = predicted > SETTLED + 1e-15 * abs(errors)
        if not moves.any():
            break
        trial = np.where(moves[:, None], points + steps, points).clip(low, high)
        found = expand(trial)
        gain = errors - found.errors
        better = (gain > 0) & np.isfinite(found.gradient.sum(1) + found.curvature.sum((1, 2)))
        damping = np.where(better & (gain > predicted / 4), damping / 10, np.maximum(4 * damping, 0.01))
        for own, new in zip((points, errors, gradient, curvature), (trial, *found)):
            np.copyto(own.T, new.T, where=better)
    return points
