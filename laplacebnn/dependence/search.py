"""Newton's method on a smooth function of a few hyperparameters, with derivatives from differences.

The differences are taken along a triangular root of the inverse Hessian. So each step is a small share of a standard
deviation, and the later steps leave the first coordinates, which are the costly ones to change, as they are.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

Function: TypeAlias = Callable[[ndarray], float]

#: The step of a difference, in standard deviations.
STEP = 0.02
#: No coordinate moves further than this in one step, and none that is a logarithm has a larger standard deviation.
LONGEST = 3.0
#: A search ends once a step would gain less than this many nats.
TOLERANCE = 1e-9
#: A coordinate on its way to a limit stops where its slope, and so what is left to gain, is below this.
FADING_SLOPE = 1e-4


class Search(NamedTuple):
    """Where a search ended, what it gained, and a lower triangular R [d, d] for which R R' is the inverse Hessian."""

    point: ndarray
    gain: float
    root: ndarray


def derivatives(function: Function, point: ndarray, root: ndarray) -> tuple[float, ndarray, ndarray]:
    """Return the value, the gradient [d] and the Hessian [d, d]."""
    steps = STEP * root.T
    size = len(point)
    ahead, behind, both = np.zeros(size), np.zeros(size), np.zeros((size, size))
    for first, step in enumerate(steps):
        behind[first] = function(point - step)
        ahead[first] = function(point + step)
        for second in range(first + 1, size):
            both[first, second] = both[second, first] = function(point + step + steps[second])
    value = function(point)
    with np.errstate(invalid="ignore"):
        hessian = both - ahead - ahead[:, None] + value
        hessian[np.diag_indices(size)] = ahead + behind - 2 * value
        gradient = (ahead - behind) / 2
    inverse = np.linalg.inv(steps)
    # A direction in which the function ends counts as flat.
    gradient, hessian = (np.nan_to_num(own, nan=0, posinf=0, neginf=0) for own in (gradient, hessian))
    return value, inverse @ gradient, inverse @ hessian @ inverse.T


def minimise(function: Function, point: ndarray, root: ndarray, steps: int, are_locations: ndarray) -> Search:
    """Take at most so many steps from `point`. `root` is that of an earlier search, or a guess."""
    gain = 0.0
    for _ in range(steps * bool(len(point))):
        value, gradient, hessian = derivatives(function, point, root)
        curvatures, directions = np.linalg.eigh(hessian)
        root = _triangular(directions * _widths(curvatures, directions, are_locations))
        slopes = gradient @ directions
        # At a saddle, such as a spread of 0 that should be larger, the slope is no guide.
        is_saddle = curvatures < -0.01
        lengths = (abs(slopes) / abs(curvatures).clip(min=1e-12)).clip(0.3 * is_saddle, None)
        lengths = np.minimum(lengths, np.where(are_locations @ directions**2 > 0.5, 10, 1) * LONGEST)
        lengths[(abs(slopes) < FADING_SLOPE) & (abs(curvatures) < 10 * FADING_SLOPE)] = 0
        predicted = abs(slopes) @ lengths / 2 + is_saddle.any()
        if predicted < TOLERANCE:
            break
        step = directions @ np.where(slopes > 0, -lengths, lengths)
        length, found = _line_search(function, point, step, value, predicted)
        if not found < value - TOLERANCE / 10:
            break
        point = point + length * step
        gain += value - found
        if predicted < 100 * TOLERANCE:  # the next step would be far shorter still
            break
    return Search(point, gain, root)


def _line_search(
    function: Function, point: ndarray, step: ndarray, value: float, predicted: float
) -> tuple[float, float]:
    """Return a length of the step and the value there. Where the gain exceeds a quadratic's, a longer step may pay."""
    length = 1.0
    found = function(point + step)
    if value - found > 1.1 * predicted and (further := function(point + 2 * step)) < found:
        return 2.0, further
    while not found < value and length > 1e-4:
        length /= 3
        found = function(point + length * step)
    return length, found


def _widths(curvatures: ndarray, directions: ndarray, are_locations: ndarray) -> ndarray:
    widest = np.where(are_locations @ directions**2 > 0.5, 1e3, LONGEST)
    return np.minimum(abs(curvatures).clip(min=1e-12) ** -0.5, widest)


def _triangular(root: ndarray) -> ndarray:
    return np.linalg.qr(root.T)[1].T


def covariance_root(function: Function, point: ndarray, root: ndarray, are_locations: ndarray) -> ndarray:
    """Return a lower triangular root of the covariance of exp(-function) around its mode.

    Near a spread of 0 the function is quartic, and its curvature all but vanishes. So a direction is narrowed until
    one standard deviation along it costs at most a nat.
    """
    if not len(point):
        return root
    value, _, hessian = derivatives(function, point, root)
    curvatures, directions = np.linalg.eigh(hessian)
    axes = (directions * _widths(curvatures, directions, are_locations)).T
    for axis in axes:
        for _ in range(20):
            if function(point + axis) < value + 1 or function(point - axis) < value + 1:
                break
            axis /= math.sqrt(2)
    return _triangular(axes.T)
