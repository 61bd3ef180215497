"""Jacobians by central differences, for functions that autograd cannot differentiate."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

#: Maps vectors of parameters [m, P], and the index [m] of the point that each was moved from, to their outputs [m, M].
ArrayFunction: TypeAlias = Callable[[ndarray, ndarray], ndarray]

EPSILON = float(np.finfo(float).eps)
#: The first step, as a share of the parameter's size. It balances rounding and truncation if that is its only scale.
RELATIVE_STEP = EPSILON ** (1 / 3)


def one_by_one(function: Callable[[ndarray], ndarray]) -> ArrayFunction:
    """Return a function of one flat vector as a function of several."""
    return lambda points, _: np.stack([function(point).ravel() for point in points])


@np.errstate(all="ignore")
def central_differences(function: ArrayFunction, points: ndarray, outputs: ndarray) -> ndarray:
    """Return the derivatives [B, P, M] of `function` at `points` [B, P], where its values are `outputs` [B, M].

    Each takes the best of a few steps, since a parameter's size need not be its scale. The date of a narrow peak needs
    a far smaller step, which the second difference shows. An offset near 0 needs a far larger one, or the first
    difference is lost in rounding.
    """
    sizes = abs(outputs).max(1)
    best = np.zeros((points.size, outputs.shape[1]))
    least_error = np.full(points.size, np.inf)
    # The derivatives that are still wanted, by their place in `points.flat`.
    wanted = np.arange(points.size)
    step = RELATIVE_STEP * np.where(points != 0, abs(points), 1).ravel()
    for _ in range(6):
        owner, index = np.divmod(wanted, points.shape[1])
        value = points[owner, index]
        step = np.maximum((value + step) - value, np.spacing(abs(value)))  # exact in floating point
        moves = step[:, None] * (index[:, None] == np.arange(points.shape[1]))
        ahead = function(points[owner] + moves, owner) - outputs[owner]
        behind = outputs[owner] - function(points[owner] - moves, owner)
        slopes = ahead + behind
        change = abs(slopes).max(1)
        bend = abs(ahead - behind).max(1)
        rounding = np.where(change > 0, EPSILON * sizes[owner] / change, np.inf)
        truncation = np.where(bend > 8 * EPSILON * sizes[owner], (bend / change) ** 2, 0)
        # The function may end within the step, as it may at a bound. One side must then do, until a shorter step works.
        ends = ~np.isfinite(change)
        if ends.any():
            slopes[ends] = 2 * np.where(np.isfinite(ahead[ends]), ahead[ends], behind[ends])
        error = np.where(ends, np.inf, rounding + truncation)
        is_better = (error < least_error[wanted]) | (ends & (least_error[wanted] == np.inf))
        best[wanted[is_better]] = (slopes / (2 * step[:, None]))[is_better]
        least_error[wanted[is_better]] = error[is_better]

        goes_on = least_error[wanted] >= 1e-8  # a smaller relative error is not worth another trial
        if not goes_on.any():
            break
        shorter = np.maximum(RELATIVE_STEP / np.sqrt(truncation), 1e-4)
        longer = np.minimum(rounding / RELATIVE_STEP**2, 1e8)
        is_too_long = (truncation > rounding) | ((truncation > 0) & (change == 0))
        step = (step * np.where(ends, 0.01, np.where(is_too_long, shorter, longer)))[goes_on]
        wanted = wanted[goes_on]
    return best.reshape(*points.shape, -1)


class Differenced(torch.autograd.Function):
    """Runs a function of a flat array on a tensor [P], with central differences as its backward pass."""

    @staticmethod
    def forward(context: Any, point: Tensor, function: Callable[[ndarray], ndarray]) -> Tensor:
        context.function = function
        context.point = point.detach().cpu().numpy().copy()
        context.output = function(context.point)
        return point.new_tensor(context.output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        slopes = central_differences(one_by_one(context.function), context.point[None], context.output.reshape(1, -1))
        return cotangent.new_tensor(slopes[0]) @ cotangent.flatten(), None
